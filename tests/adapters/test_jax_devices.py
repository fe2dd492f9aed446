"""The code for accelerators, run on CPU arrays that are taken for a device's."""

import contextlib

import numpy as np
import pytest

import statekeep as sk
from support import module

jax = module("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec
JAX_ARRAY, pieces = module("statekeep.adapters.jax.arrays").JAX_ARRAY, module("statekeep.adapters.jax.pieces")


@pytest.fixture(autouse=True)
def fetched(monkeypatch):
    """The sizes of the arrays that are fetched whole."""
    sizes, fetch = [], jax.device_get
    monkeypatch.setattr(pieces, "is_on_host", lambda _: False)
    monkeypatch.setattr(jax, "device_get", lambda arrays: (sizes.extend(a.nbytes for a in arrays), fetch(arrays))[1])
    return sizes


def on_mesh(*spec):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y")), P(*spec))


def fingerprint(values, sharding=None):
    (piece,) = JAX_ARRAY.capture(jax.device_put(values, sharding)).pieces
    assert piece.is_on_device
    return piece.start_fingerprint()()


def with_64_bits():
    return jax.enable_x64() if hasattr(jax, "enable_x64") else module("jax.experimental").enable_x64()


@pytest.mark.parametrize("name", ["int8", "float8_e4m3fn", "bfloat16", "float32", "float64", "complex64"])
def test_a_fingerprint_shows_every_bit(name):
    dtype = np.dtype(getattr(jnp, name))
    with with_64_bits():
        found = {fingerprint(np.zeros((2, 3), dtype))}
        for bit in range(8 * dtype.itemsize):  # Among them are the negative zero and the subnormal numbers.
            data = np.zeros(6 * dtype.itemsize, "u1")
            data[4 * dtype.itemsize + bit // 8] = 1 << bit % 8
            found.add(fingerprint(data.view(dtype).reshape(2, 3)))
    assert len(found) == 1 + 8 * dtype.itemsize


@pytest.mark.parametrize("dtype", [bool, jnp.int4])
def test_a_fingerprint_shows_where_each_value_is(dtype):
    assert len({fingerprint(row.reshape(4, 6).astype(dtype)) for row in np.eye(24, dtype="i1")}) == 24


def test_a_fingerprint_does_not_depend_on_the_mesh_and_fetches_nothing_else(fetched):
    values = np.arange(96, dtype="f4").reshape(8, 12)
    assert len({fingerprint(values, sharding) for sharding in (None, on_mesh("y", "x"), on_mesh(None, "x"))}) == 1
    assert fingerprint(np.roll(values, 4, 0), on_mesh("y", "x")) != fingerprint(values)
    assert fingerprint(np.float32(1)) != fingerprint(np.float32(2))
    assert set(fetched) == {8}


def test_a_sample_is_cut_on_the_device_and_a_save_fetches_each_shard_once(fetched, path):
    values = np.arange(1 << 21, dtype="f4").reshape(-1, 256)
    array, sample = jax.device_put(values, on_mesh(None, "x")), bytearray(1000)
    with jax.set_mesh(array.sharding.mesh) if hasattr(jax, "set_mesh") else contextlib.nullcontext():
        captured = JAX_ARRAY.capture(array)
        captured.read_into(5003, memoryview(sample))
        assert sample == values.tobytes()[5003:6003]
        assert fetched == []
        sk.save({"w": array}, path)
        assert fetched == [values.nbytes // 2] * 2
        assert len(captured.pieces[0].start_fingerprint()()) == 8
    assert np.array_equal(module("safetensors.numpy").load_file(path)["w"], values)


def test_a_run_saves_before_the_buffers_are_donated(tmp_path):
    step = jax.jit(lambda w: w + 1, donate_argnums=0)
    state = {"w": jax.device_put(np.zeros((4, 4), "f4"), on_mesh("x"))}
    with sk.Run(tmp_path, state) as run:
        for _ in run.steps(4):
            state["w"] = step(state["w"])
            run.report(loss=1.0)
    assert [(each.step, sk.load(each, into="numpy")["w"].mean()) for each in run.checkpoints] == [
        (number, number) for number in range(1, 5)
    ]
