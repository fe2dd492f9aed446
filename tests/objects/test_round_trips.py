import argparse
import collections
import dataclasses
import datetime
import enum
import gzip
import io
import pathlib
import types

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import statekeep as sk
from statekeep.runtime.buffers import BLOCK
from support import assert_same, python

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
plain = scalars | st.complex_numbers() | st.binary() | st.dates() | st.datetimes() | st.times() | st.timedeltas()
plain |= st.frozensets(st.integers()) | st.sets(st.text())
numbers = npst.scalar_dtypes().filter(lambda dtype: dtype.isnative)
arrays = npst.arrays(numbers, npst.array_shapes(min_dims=0, min_side=0))
keys = st.text("abc.: é", max_size=4) | st.integers()
trees = st.recursive(
    plain | arrays,
    lambda inner: st.lists(inner, max_size=4) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=12,
)


def through_memory(state, **options):
    sk.save(state, file := io.BytesIO(), **options)
    return sk.load(io.BytesIO(file.getvalue()))


@given(trees, st.booleans())
def test_any_tree_comes_back_the_same(tree, compression):
    assert_same(through_memory(tree, compression=compression), tree)


@given(
    st.lists(st.sampled_from([0, 1, 700, 4095, 4096, 4097, 300_000, BLOCK - 1, BLOCK + 1]), max_size=5), st.booleans()
)
def test_a_path_and_a_stream_get_the_same_bytes(tmp_path, sizes, compression):
    state = [np.resize(np.arange(251, dtype=np.uint8) + index, size) for index, size in enumerate(sizes)]
    sk.save({"arrays": state}, tmp_path / "file", compression=compression)
    sk.save({"arrays": state}, stream := io.BytesIO(), compression=compression)
    assert (tmp_path / "file").read_bytes() == stream.getvalue()
    assert_same(sk.load(tmp_path / "file")["arrays"], state)


@pytest.mark.parametrize(
    "value",
    [
        -(10**5000),
        -0.0,
        float("-inf"),
        "\ud800 lone",
        b"\xff" * 100_000,
        bytearray(b"ab"),
        range(1, 9, 2),
        pathlib.Path("a/b"),
        pathlib.PureWindowsPath("c:/x"),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        np.dtype(">i4"),
        np.dtype(ml_dtypes.bfloat16),
        np.float64(1.5),
        np.bool_(True),
        np.array(["ab", "é"]),
        np.array([(1, 2.0)], [("a", "i2"), ("b", "f8")]),
        np.arange(4).astype(ml_dtypes.float8_e5m2),
        np.arange(4).astype(ml_dtypes.int4),
        {(1, "a"): 1, None: 2, 0: 3, 2.5: 4},
        collections.OrderedDict(b=1, a=2),
        collections.Counter({3: 1}),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], maxlen=3),
        argparse.Namespace(lr=0.1),
        types.SimpleNamespace(a=(1, [2])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_standard_types_survive(value):
    back = through_memory({"x": value})["x"]
    assert_same(back, value)
    for attribute in ("maxlen", "default_factory"):
        assert getattr(back, attribute, None) == getattr(value, attribute, None)


@pytest.mark.parametrize(
    "view",
    [lambda a: a.T, lambda a: a[::-2, 1::3], lambda a: a.astype(">f4"), lambda a: np.broadcast_to(a[0], a.shape)],
)
def test_any_layout_is_stored_in_c_order(view, path):
    array = view(np.arange(1500 * 1501, dtype=np.float32).reshape(1500, 1501))
    sk.save(array, path)
    assert_same(sk.load(path), np.ascontiguousarray(array, "<f4"))


def test_a_tied_array_is_stored_once_and_tied_again(path):
    weight = np.ones(100_000)
    sk.save({"a": weight, "b": [weight]}, path)
    state = sk.load(path)
    assert state["a"] is state["b"][0]
    assert path.stat().st_size < 1.1 * weight.nbytes


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Config:
    colour: Colour
    pair: Pair
    layer: type = dict


def test_own_classes_load_as_fields_and_come_back_through_like(path):
    sk.save(Config(Colour.BLUE, Pair(np.arange(3), 2)), path)
    assert_same(sk.load(path), {"colour": "blue", "pair": {"left": np.arange(3), "right": 2}, "layer": "builtins.dict"})
    template = Config(Colour.RED, Pair(np.zeros(3, int), 0))
    made = sk.load(path, like=template)
    assert (made.colour, made.layer, made.pair.right, made.pair.left.tolist()) == (Colour.BLUE, dict, 2, [0, 1, 2])
    assert not template.pair.left.any()
    with pytest.raises(sk.UnsupportedValueError, match="like=target"):
        sk.restore(template, path)


def test_a_registered_type_comes_back_and_is_plain_elsewhere(path):
    class Vocabulary:
        def __init__(self, words):
            self.words = words

    sk.register(Vocabulary, name="test.vocabulary", to_state=lambda v: v.words, from_state=Vocabulary)
    sk.save({"v": Vocabulary(["a", "b"])}, path)
    target = {"v": Vocabulary([])}
    sk.restore(target, path)
    assert sk.load(path)["v"].words == target["v"].words == ["a", "b"]
    assert python("import statekeep, sys; print(statekeep.load(sys.argv[1]))", path).stdout == "{'v': ['a', 'b']}\n"
    with pytest.raises(ValueError, match="already registered"):
        sk.register(Pair, name="test.vocabulary", to_state=tuple, from_state=tuple)


def cyclic():
    state = {"a": []}
    state["a"].append(state)
    return state


def deep():
    state = {"x": 1}
    for _ in range(5000):
        state = {"x": state}
    return state


def exponential():
    state = [np.zeros(1)]
    for _ in range(60):
        state = [state] * 2000
    return state


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": {"b": [object()]}}, "a/b/0 is a builtins.object"),
        (lambda: {"f": len}, "f is a builtins.builtin_function"),
        (lambda: {"o": np.array([None])}, "o is an array of dtype object"),
        (lambda: {"m": np.ma.array([1])}, "m is a masked array"),
        (lambda: {0: 1, "0": 2}, "Two entries have the name 0"),
        (lambda: {"a/b": 1, "a": {"b": 2}}, "Two entries have the name a/b"),
        (lambda: {"__metadata__": np.zeros(1)}, "reserves the name __metadata__"),
        (lambda: {"text": "x" * 100_000_000}, "the limit is 100,000,000"),
        (cyclic, "a/0 contains itself"),
        (deep, "more than 100 levels deep"),
        (exponential, "past 1,000,000 entries"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name_before_any_write(make, message, tmp_path):
    with pytest.raises(sk.UnsupportedValueError, match=message):
        sk.save(make(), tmp_path / "new" / "file")
    assert not list(tmp_path.iterdir())


def test_a_hundred_thousand_arrays_work(path):
    sk.save({f"a{i}": np.full(2, i) for i in range(100_000)}, path)
    state = sk.load(path)
    assert len(state) == 100_000
    assert state["a99999"].tolist() == [99_999] * 2


class OneWay(io.RawIOBase):
    """Cannot seek, and moves only a few bytes at a time."""

    def __init__(self, data=b""):
        self.data = bytearray(data)

    def write(self, data):
        self.data += data[:1000]
        return len(data[:1000])

    def readinto(self, out):
        count = min(len(out), len(self.data), 1000)
        out[:count] = self.data[:count]
        del self.data[:count]
        return count


def test_file_objects_work_whether_or_not_they_seek(tmp_path):
    state = {"w": np.arange(5000.0)}
    sk.save(state, pipe := OneWay())
    assert_same(sk.load(pipe), state)
    with gzip.open(tmp_path / "z", "wb") as file:
        sk.save(state, file)
    with gzip.open(tmp_path / "z") as file:
        assert_same(sk.load(file), state)
    (shared := io.BytesIO()).write(b"prefix")
    sk.save(state, shared)
    shared.seek(6)
    assert_same(sk.load(shared), state)
    with pytest.raises(TypeError, match="text mode"):
        sk.save(state, io.StringIO())


def test_an_array_that_changes_between_the_two_passes_fails_the_save():
    array = np.zeros(10)

    class Meddler(io.BytesIO):
        def write(self, data):
            array[0] = 1
            return super().write(data)

    with pytest.raises(sk.CheckpointError, match="w changed while it was being saved"):
        sk.save({"w": array}, Meddler())


def test_open_lists_without_reading_and_reads_on_demand(path):
    sk.save({"a": {"w": np.ones((2, 3), "f4")}, "n": 3, "l": [1, 2], "e": {}}, path, metadata={"run": {"id": (1, 2)}})
    with sk.open(path) as found:
        assert (found.format, found.metadata) == ("statekeep", {"run": {"id": (1, 2)}})
        assert found.arrays == {"a/w": sk.ArrayInfo(np.dtype("f4"), (2, 3), 24)}
        assert found.values == {"n": 3, "l": [1, 2], "e": {}}
        assert_same(found["a/w"], np.ones((2, 3), "f4"))
    with pytest.raises(ValueError, match="closed"):
        found["a/w"]
