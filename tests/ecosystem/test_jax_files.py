"""What Flax, Equinox and `pickle` write of JAX's arrays, judged by their own readers."""

import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import statekeep as sk
from support import assert_same, module

jax, eqx, flax = module("jax"), module("equinox"), module("flax")
jnp = jax.numpy

DTYPES = st.sampled_from(["?", "i1", "u8", "f2", "f8", "c8"])
LEAVES = st.one_of(
    arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=7)),
    DTYPES.map(np.dtype).flatmap(arrays.from_dtype),
    st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text(max_size=300) | st.none() | st.booleans(),
    st.complex_numbers(allow_nan=False),
)
KEYS = st.text("ab_0é", min_size=1, max_size=40)


@given(st.dictionaries(KEYS, LEAVES | st.dictionaries(KEYS, LEAVES, max_size=20), min_size=1, max_size=20))
def test_a_msgpack_file_gives_what_flax_reads(state):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 100)
        data = flax.serialization.msgpack_serialize(state)
    assert_same(sk.load(io.BytesIO(data)), flax.serialization.msgpack_restore(data))


def test_equinoxs_file_is_the_list_of_its_leaves(tmp_path):
    model = eqx.nn.MLP(2, 3, 4, 1, dtype=jnp.bfloat16, key=jax.random.key(0))
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", model)
    leaves = jax.tree.leaves(eqx.filter(model, eqx.is_array))
    assert_same(sk.load(tmp_path / "model.eqx"), list(map(np.asarray, leaves)))
    assert eqx.tree_equal(sk.load(tmp_path / "model.eqx", like=leaves), leaves)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_arrays_keep_their_names_inside_a_frozen_dict(protocol):
    layer = {"kernel": jnp.arange(6.0).reshape(2, 3), "bias": jnp.ones(3, jnp.bfloat16), "count": jnp.array(2)}
    data = pickle.dumps({"params": flax.core.freeze({"Dense_0": layer})}, protocol)
    with pytest.warns(sk.CheckpointWarning, match="FrozenDict$"):
        loaded = sk.load(io.BytesIO(data))
    assert_same(loaded, {"params": {"Dense_0": {name: np.asarray(layer[name]) for name in sorted(layer)}}})


@pytest.mark.filterwarnings("ignore:.*names classes that statekeep does not know")
@pytest.mark.parametrize("name", ["adamw", "sgd", "adafactor"])
def test_a_pickled_optax_state_loads_like_a_new_one(name):
    optax = module("optax")
    tx = getattr(optax, name)(optax.linear_schedule(1, 0, 9), **({"momentum": 0.9} if name == "sgd" else {}))
    fresh = tx.init(params := {"b": jnp.ones(2), "w": jnp.arange(2.0)})
    _, used = tx.update(params, fresh, params)
    loaded = sk.load(io.BytesIO(pickle.dumps(used)), like=fresh)
    assert_same(jax.tree.map(np.asarray, loaded), jax.tree.map(np.asarray, used))
