"""Programs for two JAX processes with two CPU devices each: `python jax_jobs.py RANK PORT FOLDER NAME...`."""

import inspect
import os
import pickle
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import statekeep as sk
from statekeep.adapters.jax import pieces
from statekeep.distributed.group import Group
from statekeep.distributed.transports.table import transport_for
from statekeep.native import data_file

P = jax.sharding.PartitionSpec
VALUES = {
    "matrix": np.arange(96, dtype="f4").reshape(8, 12),
    "cube": np.arange(128).reshape(4, 8, 4).astype(jnp.bfloat16),
    "mask": np.arange(48).reshape(4, 12) % 5 == 0,
    "empty": np.zeros((4, 0), "i4"),
}


def on(order, *spec):
    """Devices 0 and 1 are process 0's."""
    devices = np.array(jax.devices())[np.array(order)]
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("x", "y")), P(*spec))


SQUARE, CROSSED, LINE = [[0, 1], [2, 3]], [[0, 3], [2, 1]], [[0], [2], [1], [3]]


def layouts():
    found = {
        "grid": on(SQUARE, "x", "y"),
        "rows": on(SQUARE, "x"),
        "whole_in_two": on(SQUARE, "y"),
        "replicated": on(SQUARE),
        "crossed": on(CROSSED, "y", "x"),
        "interleaved": on(LINE, None, "x"),
    }
    if "dtype" in inspect.signature(jax.make_array_from_callback).parameters:  # Else no array can leave a process out.
        found["only_on_1"] = on([[2, 3]], "y")
    return found


def place(values, sharding):
    if not sharding.addressable_devices:
        return jax.make_array_from_single_device_arrays(values.shape, sharding, [], dtype=values.dtype)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def template(sharding):
    return {name: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding) for name, each in VALUES.items()}


def assert_holds(array, values, sharding):
    assert (array.shape, array.dtype) == (values.shape, values.dtype)
    assert array.sharding.is_equivalent_to(sharding, values.ndim)
    assert len(array.addressable_shards) == len(sharding.addressable_devices)
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == values[shard.index].tobytes()


def own_bytes(tree):
    """What this process holds, as JAX gives it."""
    found = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        array = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        shards = [(str(shard.index), np.asarray(shard.data).tobytes()) for shard in array.addressable_shards]
        found[jax.tree_util.keystr(path)] = str(leaf.dtype), array.weak_type, shards
    return found


def any_mesh_to_any_other(folder):
    state = {key: {name: place(each, sharding) for name, each in VALUES.items()} for key, sharding in layouts().items()}
    sk.save(state, folder / "layouts", group="jax")
    for sharding in layouts().values():
        filled = {key: template(sharding) for key in state}
        sk.restore(filled, folder / "layouts", group="jax")
        alone = sk.load(folder / "layouts", like={key: template(sharding) for key in state})
        for made in (filled, alone, sk.load(folder / "layouts", device=sharding, group="".join(["j", "ax"]))):
            for key in state:
                for name, values in VALUES.items():
                    assert_holds(made[key][name], values, sharding)
    if (sharding := layouts().get("only_on_1")) is not None:
        scalar = np.array(7, "i4"), jax.NamedSharding(sharding.mesh, P())
        sk.save({"count": place(*scalar)}, folder / "scalar", group="jax")
        assert_holds(sk.load(folder / "scalar", like={"count": place(*scalar)}, group="jax")["count"], *scalar)
    with pytest.raises(sk.UnsupportedValueError, match='matrix is sharded across processes.*group="jax"'):
        sk.save(state["grid"], folder / "refused")
    with pytest.raises(sk.UnsupportedValueError, match='group="jax"'), sk.Run(folder / f"r{RANK}", state, group=False):
        pass


def only_own_shards_are_touched(folder):
    """With arrays that are taken for a device's, since only those can be fetched."""
    values, fetched, files = np.arange(1 << 20, dtype="f4").reshape(-1, 256), [], set()
    fetch, read_block = jax.device_get, data_file.DataFile.read_block
    state = {"rows": place(values, on(LINE, "x"))}
    state |= {f"copy{n}": place(values + n, on(SQUARE, *spec)) for n, spec in enumerate([(), (), ("y",), ("y",)])}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "is_on_host", lambda _: False)
        patch.setattr(jax, "device_get", lambda arrays: (fetched.extend(arrays), fetch(arrays))[1])
        sk.save(state, folder / "large", group="jax", background=True).result()
        large = sum(array.nbytes for array in fetched if array.nbytes > 8)
        written = sum(path.stat().st_size for path in (folder / "large").glob(f"*-rank{RANK}-*"))
        assert large == 2.5 * values.nbytes <= written < 2.6 * values.nbytes, (large, written)

        own = [
            jax.device_put(values[:2] + (RANK * np.eye(2, 256, dtype="f4")), device) for device in jax.local_devices()
        ]
        drifted = {"w": jax.make_array_from_single_device_arrays((2, 256), on(SQUARE), own)}
        sk.save(drifted, folder / "drifted", group="jax")
        assert own_bytes(sk.load(folder / "drifted", like=drifted, group="jax")) == own_bytes(drifted)

        patch.setattr(
            data_file.DataFile, "read_block", lambda file, *args: (files.add(file.name), read_block(file, *args))[1]
        )
        made = sk.load(folder / "large", root="rows", like=state["rows"], group="jax")
    assert_holds(made, values, on(LINE, "x"))
    assert files and all(f"-rank{RANK}-" in name for name in files), files


def nnx_is_filled_in_place(folder):
    from flax import nnx

    def make(seed, sharding):
        model = nnx.Linear(4, 8, use_bias=False, rngs=nnx.Rngs(seed))
        (values,) = map(np.asarray, jax.tree.leaves(nnx.state(model)))
        nnx.update(model, jax.tree.map(lambda _: place(values, sharding), nnx.state(model)))
        return model, values

    (saved, values), (target, _) = make(0, on(SQUARE, "x", "y")), make(1, on(LINE, None, "x"))
    with sk.Run(folder / "nnx", {"model": saved}) as run:
        run.save(1)
    with sk.Run(folder / "nnx", {"model": target}):
        assert_holds(*jax.tree.leaves(nnx.state(target)), values, on(LINE, None, "x"))


def whole_arrays_leave_a_run_to_its_process(folder):
    state = {"same": place(VALUES["matrix"], on(SQUARE)), "own": jnp.full(3, RANK)}
    state["frozen"] = {"w": place(VALUES["matrix"], on(SQUARE, "x"))}
    for launch in range(2):
        with sk.Run(folder / f"own{RANK}", state, every=1, exclude="frozen") as run:
            assert list(run.steps(launch + 1 + RANK))[-1:] == [launch + RANK]
    assert_holds(state["same"], VALUES["matrix"], on(SQUARE))
    assert state["own"].tolist() == [RANK] * 3


def messages_arrive_in_order(_):
    transport, large = transport_for("jax"), bytes(range(256)) * 40_000
    for message in (large, b"second"):
        transport.send(999, 1 - RANK, message)
    assert Group.of("jax").maximum(RANK, -RANK, 5) == [1, 0, 5]
    assert [transport.receive(999, 1 - RANK) for _ in range(3)] == [large, b"second", None]
    transport.send(998, RANK, b"unread")
    assert not transport.delivered(998, RANK)
    Group.of("jax").maximum(0)
    assert transport.delivered(999, 1 - RANK)


def reads_pytorchs(folder):
    sharding = on(CROSSED, "y", "x")
    made = sk.load(folder / "torch", like={"matrix": template(sharding)["matrix"]}, group="jax")
    assert_holds(made["matrix"], 2 * VALUES["matrix"], sharding)


def train(folder, name, stop=None, rank=0, at=0):
    optimizer, rows, everywhere = optax.adamw(0.1), on(SQUARE, "x", "y"), on(SQUARE)

    def begin():
        weights = {"w": jax.random.normal(jax.random.key(0), (8, 4)), "b": jnp.zeros(4)}
        keys = jax.random.split(jax.random.key(1), 4)
        return {"weights": weights, "slots": optimizer.init(weights), "keys": keys, "rate": jnp.asarray(0.5)}

    def step(state):
        keys = jax.vmap(jax.random.split)(state["keys"])
        batch = jax.vmap(lambda key: jax.random.normal(key, (8,)))(keys[:, 1])
        gradients = jax.grad(lambda p: ((batch @ p["w"] + p["b"] - state["rate"]) ** 2).sum())(state["weights"])
        updates, slots = optimizer.update(gradients, state["slots"], state["weights"])
        weights = optax.apply_updates(state["weights"], updates)
        return {"weights": weights, "slots": slots, "keys": keys[:, 0], "rate": state["rate"] * 0.9}

    shapes = jax.eval_shape(begin)
    shardings = jax.tree.map(lambda leaf: rows if leaf.ndim == 2 else everywhere, shapes) | {"keys": on(SQUARE, "x")}
    step = jax.jit(step, donate_argnums=0, out_shardings=shardings)
    if stop is None and (folder / name).exists():
        state = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(
                leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type
            ),
            shapes,
            shardings,
        )
    else:
        state = jax.jit(begin, out_shardings=shardings)()
    with sk.Run(folder / name, state, every=3) as run:
        print(f"{name} starts at {run.step}", flush=True)
        for number in run.steps(10):
            state.update(step(state))
            if stop and number == at:
                jax.block_until_ready(state)
                run.wait()
                if rank in (RANK, None):
                    os.kill(os.getpid(), stop)
    (folder / f"{name}.rank{RANK}").write_bytes(pickle.dumps(own_bytes(state)))


def whole_run(folder):
    train(folder, "whole")


def killed_run(folder):
    train(folder, "broken", signal.SIGKILL, 1, 4)


def terminated_run(folder):
    train(folder, "broken", signal.SIGTERM, 1, 6)


def finished_run(folder):
    train(folder, "broken")


def main(rank, port, folder, *names):
    global RANK
    RANK, address = int(rank), f"127.0.0.1:{port}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, 2, RANK, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    for name in names:
        globals()[name](Path(folder))
        print(f"{name} is done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
