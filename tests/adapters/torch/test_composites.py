"""Sparse tensors, quantized tensors and tensor subclasses come back bit for bit."""

import dataclasses
import enum
import io

import pytest

import statekeep as sk
from support import assert_same, module
from support.relaunching import assert_resumes_exactly

torch = module("torch")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|[Ss]parse|TypedStorage):UserWarning")


class Rounding(enum.Enum):
    UP = 1
    DOWN = 2


@dataclasses.dataclass(frozen=True)
class Recipe:
    rounding: Rounding
    gain: float


class Scaled(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale, recipe):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scale, recipe):
        self.codes, self.scale, self.recipe = codes, scale, recipe

    def __tensor_flatten__(self):
        return ["codes", "scale"], {"recipe": self.recipe}

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, stride):
        return Scaled(inner["codes"], inner["scale"], context["recipe"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        first = args[0]
        if func is torch.ops.aten.copy_.default:
            first.codes.copy_(args[1].codes), first.scale.copy_(args[1].scale)
            return first
        return Scaled(func(first.codes), func(first.scale), first.recipe)


def scaled(scales=4):
    recipe = Recipe(Rounding(int(torch.randint(1, 3, ()))), float(torch.rand(())))
    return Scaled(torch.randint(-9, 9, (4, 6), dtype=torch.int8), torch.rand(scales), recipe)


def thin(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.3)


def per_tensor(dtype):
    return torch.quantize_per_tensor(torch.rand(3, 5), float(torch.rand(())) / 9, int(torch.randint(3, ())), dtype)


def per_channel(dtype, axis, zero_points):
    return torch.quantize_per_channel(torch.rand(3, 3), torch.rand(3) / 9, zero_points, axis, dtype)


KINDS = {
    "coo": lambda: thin(4, 6).to_sparse(),
    "uncoalesced": lambda: torch.sparse_coo_tensor(torch.randint(2, (2, 9)), torch.randn(9), (4, 6)),
    "hybrid": lambda: thin(4, 6, 2).bfloat16().to_sparse(2),
    "empty": lambda: torch.zeros(4, 6).to_sparse(),
    "csr": lambda: thin(4, 6).to_sparse_csr(),
    "batched csr": lambda: torch.randn(2, 3, 4).to_sparse_csr(),
    "csc": lambda: thin(4, 6).to_sparse_csc(),
    "bsr": lambda: thin(4, 6).to_sparse_bsr((2, 1)),
    "bsc": lambda: thin(4, 6).to_sparse_bsc((1, 2)),
    "qint8": lambda: per_tensor(torch.qint8),
    "qint32": lambda: per_tensor(torch.qint32),
    "transposed quint8": lambda: per_tensor(torch.quint8).t(),
    "quint4x2": lambda: per_tensor(torch.quint4x2),
    "per channel": lambda: per_channel(torch.qint8, 1, torch.randint(3, (3,))),
    "per channel, float zero points": lambda: per_channel(torch.quint8, 0, torch.rand(3)),
    "subclass": scaled,
}


def bits(tensor):
    tensor = tensor.detach()
    if isinstance(tensor, Scaled):
        return [tensor.codes.clone(), tensor.scale.clone(), tensor.recipe]
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            return [tensor.dtype, tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
        channels = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()]
        return [tensor.dtype, tensor.qscheme(), tensor.int_repr(), *channels]
    if tensor.is_sparse:
        return [tensor.shape, tensor.is_coalesced(), tensor._indices().clone(), tensor._values().clone()]
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    indices = (tensor.crow_indices, tensor.col_indices) if by_row else (tensor.ccol_indices, tensor.row_indices)
    return [tensor.layout, tensor.shape, *(part().clone() for part in (*indices, tensor.values))]


def holder(tensor):
    model = nn.Linear(2, 2)
    model.register_buffer("held", tensor)
    return model


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_it_comes_back_in_every_way(make, background, path):
    torch.manual_seed(0)
    saved = make()
    expected = bits(saved)
    pending = sk.save({"t": saved, "model": holder(saved)}, path, background=background)
    assert not background or pending.result() is None
    with torch.serialization.safe_globals([Scaled, Recipe, Rounding]):
        assert_same(bits(sk.load(path)["t"]), expected)

    loose, model = make(), holder(held := make())
    target, before = {"t": loose, "model": model}, bits(loose)
    copied = sk.load(path, like=target)
    assert_same([bits(copied["t"]), bits(copied["model"].held), bits(loose)], [expected, expected, before])
    sk.restore(target, path)
    assert target["t"] is loose and model.held is held
    assert_same([bits(loose), bits(held)], [expected, expected])

    sk.save(saved, path)
    sk.restore(alone := make(), path)
    assert_same(bits(alone), expected)


def test_a_run_resumes_tensors_that_change_as_it_trains(tmp_path):
    def program(folder, tick):
        state = {"grows": torch.zeros(1, 3).to_sparse(), "model": holder(scaled())}
        state |= {name: KINDS[name]() for name in ("csr", "qint8")}
        with sk.Run(folder, state, every=1) as run:
            for step in run.steps(6):
                tick()
                state["grows"] = torch.cat([state["grows"], thin(1, 3).to_sparse()])
                state["model"].held.scale.mul_(torch.rand(4))
                if step < 2:
                    state["csr"], state["qint8"], state["late"] = KINDS["csr"](), KINDS["qint8"](), KINDS["bsr"]()
        return [bits(state["model"].held), *(bits(state[name]) for name in ("grows", "csr", "qint8", "late"))]

    assert_resumes_exactly(program, tmp_path, 3, 1)


def test_a_sparse_parameter_keeps_its_optimizer(path):
    def make():
        model = nn.ParameterList([thin(4, 4).to_sparse()])
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    def step(state, gradient):
        state["model"][0].grad = gradient.clone()
        state["optimizer"].step()
        return state["model"][0].detach().to_dense()

    saved, target, gradient = make(), make(), thin(4, 4).to_sparse()
    step(saved, gradient)
    sk.save(saved, path)
    sk.restore(target, path)
    assert_same(step(target, gradient), step(saved, gradient))


@pytest.mark.parametrize("through", ["state.safetensors", "state.pt"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_dynamically_quantized_model_comes_back(through, tmp_path):
    def make():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)))

    saved, target, batch = make(), make(), torch.randn(3, 8)
    (torch.save if through.endswith(".pt") else sk.save)(saved.state_dict(), tmp_path / through)
    sk.restore(target, tmp_path / through)
    assert_same(target(batch), saved(batch))


@pytest.mark.parametrize("kind", ["coo", "csr", "batched csr", "csc", "bsr", "bsc", "qint8", "per channel", "subclass"])
def test_it_restores_from_what_torch_saved(kind, tmp_path):
    saved, target = holder(KINDS[kind]()), holder(KINDS[kind]())
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    sk.restore(target, tmp_path / "model.pt")
    assert_same(bits(target.held), bits(saved.held))


def test_a_subclass_that_torch_saved_loads_converts_and_must_fit(path, tmp_path):
    torch.save({"t": (saved := scaled())}, theirs := tmp_path / "t.pt")
    sk.convert(theirs, path)
    for file in (theirs, path):
        with torch.serialization.safe_globals([Scaled, Recipe, Rounding]):
            assert_same(bits(sk.load(file)["t"]), bits(saved))
        with pytest.warns(sk.CheckpointWarning, match="Scaled.*add_safe_globals"):
            parts = sk.load(file)["t"]
        assert_same([parts["codes"], parts["scale"]], bits(saved)[:2])
        before = bits(other := scaled(2))
        with pytest.raises(sk.MismatchError, match="its part scale"):
            sk.restore({"t": other}, file)
        assert_same(bits(other), before)


def test_a_subclass_must_have_the_files_inner_tensors(tmp_path):
    (saved := scaled()).offset = torch.ones(1)
    torch.save({"t": saved}, tmp_path / "t.pt")
    with pytest.raises(sk.MismatchError, match="only one of the file and the target has its part offset"):
        sk.restore({"t": scaled()}, tmp_path / "t.pt")


def test_a_pickled_parameter_does_not_make_its_target_one(tmp_path):
    torch.save({"t": (saved := nn.Parameter(scaled(), requires_grad=False))}, tmp_path / "t.pt")
    sk.restore({"t": (target := scaled())}, tmp_path / "t.pt")
    assert_same(bits(target), bits(saved))
    assert not isinstance(target, nn.Parameter)


def test_a_pickled_subclass_that_cannot_be_made_gives_all_its_arrays(tmp_path, monkeypatch):
    torch.save({"t": (saved := scaled())}, tmp_path / "t.pt")
    monkeypatch.setattr(Scaled, "__setstate__", lambda _, state: state.missing, raising=False)
    allowed = torch.serialization.safe_globals([Scaled, Recipe, Rounding])
    with allowed, pytest.warns(sk.CheckpointWarning, match="dict of its parts.*missing"):
        assert_same(sk.load(tmp_path / "t.pt")["t"]["codes"], saved.codes)

    saved.history = [torch.ones(2)]
    torch.save({"t": saved}, tmp_path / "t.pt")
    with pytest.warns(sk.CheckpointWarning, match="(?s)plain fields.*Scaled"):
        fields = sk.load(tmp_path / "t.pt")["t"]
    assert_same([fields["codes"], fields["scale"], fields["history"]], [saved.codes, saved.scale, saved.history])


@pytest.mark.parametrize("wrap", [torch.clone, nn.Parameter])
def test_tensors_in_an_ordinary_tensors_attributes_are_not_left_out_silently(wrap, tmp_path):
    (saved := wrap(torch.ones(2))).masks = [torch.zeros(2)]
    torch.save({"t": saved}, tmp_path / "t.pt")
    with pytest.warns(sk.CheckpointWarning, match=r"tensors in its attributes \(masks\)"):
        assert_same(sk.load(tmp_path / "t.pt"), {"t": torch.ones(2)})


@pytest.mark.parametrize(
    ("saved", "target", "reason"),
    [
        (lambda: scaled(2), scaled, "its part scale"),
        (lambda: torch.ones(4, 6), scaled, r"Scaled \[4, 6\] of float32 in the target"),
        (KINDS["csr"], KINDS["csc"], "sparse_csr .* in the file, sparse_csc"),
        (KINDS["qint32"], KINDS["qint8"], "qint32 in the file"),
    ],
)
def test_a_misfit_changes_no_part(saved, target, reason, path):
    sk.save({"t": saved()}, path)
    before = bits(tensor := target())
    with pytest.raises(sk.MismatchError, match=reason):
        sk.restore({"t": tensor}, path)
    assert_same(bits(tensor), before)


def test_a_file_cannot_have_a_class_run_that_the_program_does_not_vouch_for(path, monkeypatch):
    sk.save({"t": (saved := scaled())}, path)
    monkeypatch.setattr(Scaled, "__tensor_unflatten__", None)
    with pytest.warns(sk.CheckpointWarning, match="Scaled.*add_safe_globals"):
        assert_same(sk.load(path)["t"]["codes"], saved.codes)


def test_bad_indices_are_damage(path):
    sk.save(torch.sparse_coo_tensor([[7]], [1.0], (2,), check_invariants=False), path)
    with pytest.raises(sk.CorruptCheckpointError, match="sparse_coo"):
        sk.load(path)


def test_a_subclass_on_meta_is_filled(path):
    sk.save(holder(saved := scaled()), path)
    with torch.device("meta"):
        target = holder(Scaled(torch.empty(4, 6, dtype=torch.int8), torch.empty(4), saved.recipe))
    sk.restore(target, path)
    assert_same(bits(target.held), bits(saved))


def test_parts_are_not_exported_averaged_or_cast(path, tmp_path):
    sk.save({"t": (saved := KINDS["per channel"]())}, path)
    with pytest.raises(sk.UnsupportedValueError, match="t +quantized"):
        sk.save({"t": saved}, io.BytesIO(), format="npz")
    with pytest.raises(sk.UnsupportedValueError, match="cannot be averaged"):
        sk.average([path, path], tmp_path / "mean")
    sk.convert(path, tmp_path / "half", dtype="float16")
    assert_same(bits(sk.load(tmp_path / "half")["t"]), bits(saved))
