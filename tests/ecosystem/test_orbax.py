"""What Orbax writes, judged by the state that it was given."""

import json
import random
import re
import shutil

import numpy as np
import pytest

import statekeep as sk
from support import ROOT, assert_same, flip, module, python
from support.command import run

jax, ocp, ts = module("jax"), module("orbax.checkpoint"), module("tensorstore")
optax, nnx = module("optax"), module("flax.nnx")
jnp = jax.numpy

each_layout = pytest.mark.parametrize("layout", [(a, b) for a in (True, False) for b in (True, False)], ids=str)
DTYPES = ["bool", "int8", "uint16", "int32", "float16", "bfloat16", "float32", "complex64", "float8_e4m3fn", "int4"]


def save(folder, state, layout=(True, False), chunk_bytes=None, **options):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=layout[0], use_zarr3=layout[1], **options)
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), state)
    ocp.Checkpointer(handler).save(folder, args=ocp.args.PyTreeSave(state, save_args=chunks))
    return folder


def on_host(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def generated(chance, depth=0):
    kind = chance.choice(["dict", "list"] * (depth < 3) + ["array", "array", "value"] * (depth > 0))
    if kind == "dict":
        keys = sorted(chance.sample(["a", "b.c", "é", "0", "layer 1", "w"], chance.randint(1, 4)))
        return {key: generated(chance, depth + 1) for key in keys}
    if kind == "list":
        return [generated(chance, depth + 1) for _ in range(chance.choice([1, 2, 12] if depth > 1 else [2]))]
    if kind == "value":
        return chance.choice([None, 3, 0.25, True, "text é", {}, []])
    shape = [chance.choice([1, 4, 6, 30]) for _ in range(chance.randint(0, 3))]
    values = np.random.default_rng(chance.randrange(99)).integers(0, chance.choice([1, 7]), shape)
    return jnp.asarray(values, "float32").astype(chance.choice(DTYPES))


@each_layout
@pytest.mark.parametrize("seed", range(3))
def test_a_generated_tree_comes_back(layout, seed, tmp_path):
    state = {"tree": generated(random.Random(f"{layout}{seed}")), "weight": np.arange(600.0).reshape(20, 30)}
    save(tmp_path / "a", state, layout, chunk_bytes=[None, 256, 2000][seed], use_compression=seed != 1)
    assert_same(sk.load(tmp_path / "a", into="numpy"), on_host(state))


@each_layout
def test_large_chunks_are_converted_in_flat_memory(layout, tmp_path):
    state = {
        "table": np.resize(np.arange(1001, dtype="f4"), (8192, 8192)),
        "noise": np.random.default_rng(0).random(10**6),
    }
    code = """
import sys, statekeep as sk
sk.convert(*sys.argv[1:])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    assert (
        int(python(code, save(tmp_path / "a", state, layout), tmp_path / "b").stdout) << 10
        < state["table"].nbytes * 0.7
    )
    assert all(np.array_equal(array, state[name]) for name, array in sk.load(tmp_path / "b").items())


def rewritten(folder, change=lambda items: items, **config):
    """Its keys in a new database."""
    old = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/"}).result()
    items = change({key: old[key] for key in old.list().result()})
    for name in ("d", "ocdbt.process_0"):
        shutil.rmtree(folder / name)
    (folder / "manifest.ocdbt").unlink()
    new = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/", "config": config}).result()
    with ts.Transaction() as transaction:
        for key, value in items.items():
            new.with_transaction(transaction)[key] = value


def test_a_database_of_several_levels(tmp_path):
    state = {f"layers_{number:03}": {"kernel": np.full(3, number)} for number in range(100)}
    rewritten(folder := save(tmp_path / "a", state), max_decoded_node_bytes=300, max_inline_value_bytes=30)
    assert ts.ocdbt.dump(ts.KvStore.open(f"file://{folder}/").result()).result()["versions"][-1]["root_height"] > 1
    assert_same(sk.load(folder), state)


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_chunks_that_reach_past_the_edge(driver, tmp_path):
    state = {"w": np.arange(35.0).reshape(5, 7)}
    folder = save(tmp_path / "a", state, (False, driver == "zarr3"))
    layout = ts.ChunkLayout(read_chunk_shape=[2, 3], write_chunk_shape=[4, 6] if driver == "zarr3" else [2, 3])
    spec = {"driver": driver, "kvstore": f"file://{folder}/w/", "store_data_equal_to_fill_value": True}
    spec |= {"metadata": {"compressor": {"id": "zstd"}}} if driver == "zarr" else {}
    ts.open(spec, create=True, delete_existing=True, shape=[5, 7], dtype="float64", chunk_layout=layout).result()[
        ...
    ] = state["w"]
    assert_same(sk.load(folder), state)


@each_layout
def test_a_missing_chunk_is_damage(layout, tmp_path):
    folder = save(tmp_path / "a", {"w": np.zeros(8), "b": np.ones(2)}, layout)
    key = "w/c/0" if layout[1] else "w/0"
    if layout[0]:
        rewritten(folder, lambda items: {name: value for name, value in items.items() if name != key.encode()})
    else:
        (folder / key).unlink()
    with pytest.raises(sk.CorruptCheckpointError, match=r"(?s)chunk is missing.*entries are:\n  w$"):
        sk.verify(folder)


def test_zeros_that_an_early_version_left_out_are_named(tmp_path):
    state = {"b": np.ones(2), "w": np.zeros(8)}
    folder = save(tmp_path / "a", state, (False, True))
    (folder / "w/c/0").unlink()
    metadata = json.loads((folder / "_METADATA").read_text())
    del metadata["store_array_data_equal_to_fill_value"]
    (folder / "_METADATA").write_text(json.dumps(metadata))
    with pytest.warns(sk.CheckpointWarning, match=r"read with zeros.*\n  w$"):
        assert_same(sk.load(folder), on_host(ocp.PyTreeCheckpointer().restore(folder)))


@pytest.mark.parametrize(
    ("victim", "layout"), [("d/*", (True, False)), ("manifest.ocdbt", (True, False)), ("w/c/0", (False, True))]
)
def test_the_checksums_that_it_has_are_checked(victim, layout, tmp_path):
    flip(next((folder := save(tmp_path / "a", {"w": np.ones(8)}, layout)).glob(victim)), -6)
    with pytest.raises(sk.CorruptCheckpointError, match="does not decode|its CRC"):
        sk.verify(folder)


@pytest.mark.parametrize("how", ["key", "database"])
def test_no_path_leads_outside_the_folder(how, tmp_path):
    google_crc32c = module("google_crc32c")
    folder = save(tmp_path / "a", {"abcd": np.ones(8)}, (how == "database", False))
    if how == "key":
        (folder / "abcd").rename(tmp_path / "x")
        (folder / "_METADATA").write_text((folder / "_METADATA").read_text().replace("abcd", "../x"))
    else:
        rewritten(folder, compression=None)
        (node,) = (folder / "d").iterdir()
        node.rename(tmp_path / node.name[1:])
        body = (folder / "manifest.ocdbt").read_bytes()[:-4].replace(b"d/" + node.name[:1].encode(), b"../")
        (folder / "manifest.ocdbt").write_bytes(body + google_crc32c.value(body).to_bytes(4, "little"))
    with pytest.raises(sk.CorruptCheckpointError, match="'..' is not the name of a file"):
        sk.verify(folder)


@pytest.fixture
def manager(tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in (2, 10):
            items = {"state": ocp.args.StandardSave({"w": np.full(2, step)}), "data": ocp.args.JsonSave({"at": step})}
            manager.save(step, args=ocp.args.Composite(**items), custom_metadata={"name": "a"})
    return tmp_path / "run"


def test_a_managers_folder_is_its_latest_finished_step(manager):
    shutil.copytree(manager / "2", manager / "11.orbax-checkpoint-tmp-0")
    record = shutil.copytree(manager / "2", manager / "12") / "_CHECKPOINT_METADATA"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"commit_timestamp_nsecs": None}))
    (manager / "12" / "commit_success.txt").unlink()
    assert_same(sk.load(manager), {"data": {"at": 10}, "state": {"w": np.full(2, 10)}})
    assert (sk.verify(manager).step, sk.open(manager).metadata) == (10, {"name": "a"})
    assert run("inspect", manager, "--step", 2, "--json")["values"] == {"data/at": 2}
    assert run("inspect", manager, "--json")["other_steps"] == [2]
    assert [row["step"] for row in run("verify", manager, "--json")["steps"]] == [2, 10]
    with pytest.raises(sk.CorruptCheckpointError, match="did not finish"):
        sk.load(manager / "12")


@pytest.mark.parametrize("lost", ["state", "state/_METADATA", "state/manifest.ocdbt", "data/metadata"])
def test_a_latest_step_that_lacks_a_part_is_damaged(lost, manager):
    (manager / "10" / lost).rename(manager.parent / "gone")
    with pytest.raises(sk.CorruptCheckpointError, match="which is missing"):
        sk.load(manager)


def test_what_is_not_in_the_tree_is_named(manager):
    (manager / "10" / "iterator").mkdir()
    (manager / "10" / "iterator" / "process_0.bin").write_bytes(b"x")
    rewritten(manager / "10" / "state", lambda items: items | {b"ema/.zarray": items[b"w/.zarray"]})
    with pytest.warns(sk.CheckpointWarning) as caught:
        sk.verify(manager)
    assert [str(each.message).split("\n")[1].split()[0] for each in caught] == ["ema", "iterator"]


def test_nnx_objects_restore_from_their_states(tmp_path):
    def make(seed):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)}

    def train(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: (model(jnp.ones((8, 2))) ** 2).sum())(model)
        optimizer.update(model, grads)
        return loss.item()

    train(**(first := make(0)))
    save(tmp_path / "a", {name: nnx.state(each) for name, each in first.items()})
    sk.restore(second := make(1), tmp_path / "a")
    assert [train(**second) for _ in range(3)] == [train(**first) for _ in range(3)]


def test_a_live_run_moves_over_as_the_docs_say(tmp_path, monkeypatch):
    def start():
        params = {"w": jnp.ones(3)}
        return {"params": params, "optimizer": tx.init(params), "key": jax.random.key(0), "step": 0}

    def train_step(state):
        key, use = jax.random.split(state["key"])
        updates, optimizer = tx.update({"w": jax.random.normal(use, (3,))}, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "optimizer": optimizer, "key": key, "step": state["step"] + 1}

    monkeypatch.chdir(tmp_path)
    tx, page = optax.adamw(0.1), (ROOT / "docs" / "moving-over.md").read_text()
    unbroken = start()
    with ocp.CheckpointManager(tmp_path / "runs/orbax") as manager:
        for step in range(1, 101):
            unbroken = train_step(unbroken)
            if step in (9, 40):
                manager.save(step, args=ocp.args.StandardSave(unbroken))
    (block,) = re.findall(r"^```python\n(# From Orbax.*?)^```", page, re.DOTALL | re.MULTILINE)
    for _ in range(2):
        exec(block, names := {"sk": sk, "state": start(), "train_step": train_step})
        assert_same(on_host(names["state"]["params"]), on_host(unbroken["params"]))


def test_an_item_that_is_one_array(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(extra=ocp.args.ArraySave(np.arange(3))))
    assert_same(sk.load(tmp_path), {"extra": {"checkpoint": np.arange(3)}})


@pytest.mark.parametrize("later", ["10.5", "11"])
def test_a_later_step_in_another_form_is_not_passed_over(later, manager):
    shutil.copytree(manager / "2", manager / "best_70")
    assert sk.verify(manager).step == 10
    (manager / later).write_bytes(b"x")
    with pytest.raises(sk.FormatError, match=f"its latest step, {later},"):
        sk.load(manager)
