"""PyTorch's less common files, judged by its own readers."""

import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest

import statekeep as sk
from support import assert_same, module
from support.servers import torchrun

torch = module("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def network():
    layers = [torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3, bias=False), torch.nn.LSTM(3, 2)]
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).eval()


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscripts_weights_are_its_state_dict(how, path):
    program = torch.jit.script(network()) if how == "script" else torch.jit.trace(network()[:3], torch.ones(2, 3))
    program.save(str(path))
    assert_same(sk.load(path), dict(torch.jit.load(path).state_dict()))


def test_a_frozen_programs_weights_are_named_as_unread(path):
    torch.jit.freeze(torch.jit.script(network()[:2].eval())).save(str(path))
    with pytest.warns(sk.CheckpointWarning, match="constants .*frozen model's weights"):
        assert not sk.load(path)


def test_a_whole_modules_other_tensors_are_named(path):
    model = network()
    model[0].mask, model[0].alias = [torch.ones(2)], model[0].bias
    model[1].register_buffer("cache", torch.ones(1), persistent=False)
    torch.save(model, path)
    with pytest.warns(sk.CheckpointWarning, match=r"lack them:\n  0.mask .*\n  1.cache .*$"):
        assert_same(dict(sk.load(path)), dict(model.state_dict()))


def test_a_storage_that_no_tensor_uses_is_named(tmp_path):
    torch.save(torch.ones(1), tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt", "a") as archive:
        archive.writestr("a/data/7", bytes(8))
    with pytest.warns(sk.CheckpointWarning, match="a/data/7  a storage that no tensor uses"):
        sk.verify(tmp_path / "a.pt")


def test_dcps_safetensors_form_is_read_and_has_no_checksums(tmp_path):
    dcp = module("torch.distributed.checkpoint")
    state = {"model": dict(network().state_dict()), "step": 3, "half": torch.ones(2, dtype=torch.bfloat16)}
    form = dcp.filesystem.SerializationFormat.SAFETENSORS
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=2, serialization_format=form))
    sk.save(state, expected := io.BytesIO())
    expected.seek(0)
    assert not sk.diff(tmp_path, expected)
    assert not sk.verify(tmp_path).checksummed


def test_the_first_format_gives_what_torch_reads(tmp_path):
    path = tmp_path / "old.pth"

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            return item.decode() if type(item) is bytes else None

    def dumps(*items):
        file = io.BytesIO()
        for item in items:
            Pickler(file, 2).dump(item)
        return file.getvalue()

    storage = dumps(1, (1, "cpu", torch.FloatStorage)) + struct.pack("<q8f", 8, *range(8))
    transposed = dumps((3, 1, torch.FloatTensor)) + struct.pack("<i4x5q", 2, 2, 3, 1, 2, 1)
    in_a_view = dumps((4, 2, torch.FloatTensor)) + struct.pack("<i4x3q", 1, 2, 1, 1)
    members = {
        "sys_info": dumps({"protocol_version": 1000, "little_endian": True}),
        "pickle": dumps({"weight": b"3", "bias": b"4", "epoch": 2}),
        "tensors": dumps(2) + transposed + in_a_view,
        "storages": storage + dumps([(2, 1, 4, 4)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    assert_same(sk.load(path), torch.load(path, weights_only=False))
    with pytest.raises(sk.CorruptCheckpointError):
        sk.load(io.BytesIO(path.read_bytes()[:2500]))


def test_accelerates_other_files_are_named_and_verified(tmp_path):
    sk.save(weights := {"w": torch.ones(2)}, tmp_path / "model.safetensors", format="safetensors")
    torch.save({"moment": torch.ones(900)}, tmp_path / "optimizer.bin")
    (tmp_path / "optimizer.bin").write_bytes((tmp_path / "optimizer.bin").read_bytes()[:2000])
    with pytest.warns(sk.CheckpointWarning, match="name it:\n  optimizer.bin"):
        assert_same(sk.load(tmp_path, into="torch"), weights)
    with pytest.warns(sk.CheckpointWarning), pytest.raises(sk.CorruptCheckpointError, match="optimizer.bin"):
        sk.verify(tmp_path)


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("rates", [(0.1, 0.2), (0.1, 0.1)])
def test_dcps_flattened_optimizer_restores_into_an_optimizer(rates, tmp_path):
    dcp, states = module("torch.distributed.checkpoint"), module("torch.distributed.checkpoint.state_dict")

    def make(rates):
        model = network()[:2]
        groups = [{"params": layer.parameters(), "lr": rate} for layer, rate in zip(model, rates, strict=True)]
        return {"model": model, "optimizer": torch.optim.AdamW(groups)}

    saved, target = make(rates), make((1, 1))
    saved["model"](torch.randn(2, 3)).square().sum().backward()
    saved["optimizer"].step()
    options = states.StateDictOptions(flatten_optimizer_state_dict=True)
    dcp.save(
        dict(zip(saved, states.get_state_dict(*saved.values(), options=options), strict=True)), checkpoint_id=tmp_path
    )
    assert "optimizer/state.0.weight.exp_avg" in sk.open(tmp_path)
    sk.restore(target, tmp_path)
    assert_same(target["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_what_two_ranks_leave_as_safetensors_is_joined_and_one_ranks_dtensor_is_not(tmp_path):
    (tmp_path / "job.py").write_text("""
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
mesh, whole, folder = init_device_mesh("cpu", (2,)), torch.arange(15.0).reshape(3, 5), sys.argv[1]
places = {"rows": Shard(0), "columns": Shard(1), "copy": Replicate()}
state = {name: distribute_tensor(whole, mesh, [place]) for name, place in places.items()}
dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(folder + "/shards", save_distributed=True))
torch.save(state, f"{folder}/{dist.get_rank()}.pt")
dist.destroy_process_group()
""")
    module("safetensors")
    torchrun(2, tmp_path / "job.py", tmp_path, check=True, capture_output=True)
    whole = np.arange(15.0, dtype="f4").reshape(3, 5)
    with pytest.warns(sk.CheckpointWarning, match="files of 2 ranks"):
        assert_same(
            dict(sorted(sk.load(tmp_path / "shards").items())), dict.fromkeys(("columns", "copy", "rows"), whole)
        )
    next((tmp_path / "shards").glob("shard-00001-*")).unlink()
    with pytest.raises(sk.CorruptCheckpointError, match="rank's file is missing"):
        sk.load(tmp_path / "shards")
    with pytest.warns(sk.CheckpointWarning) as caught:
        part = sk.load(tmp_path / "1.pt", into="numpy")
    assert "only one rank's part" in str(caught[0].message)
    assert_same([part["copy"], part["rows"]["_local_tensor"]], [whole, whole[2:]])


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("is_flat", [False, True])
def test_slots_that_are_stored_by_name_follow_it_in_another_order(is_flat, tmp_path):
    dcp, states = module("torch.distributed.checkpoint"), module("torch.distributed.checkpoint.state_dict")
    saved, target = (torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3))) for _ in range(2))
    first, second = torch.optim.Adam(saved.parameters()), torch.optim.Adam(list(target.parameters())[::-1])
    saved(torch.randn(2)).square().sum().backward()
    first.step()
    model, slots = states.get_state_dict(
        saved, first, options=states.StateDictOptions(flatten_optimizer_state_dict=is_flat)
    )
    dcp.save({"model": model, "optimizer": slots}, checkpoint_id=tmp_path)
    sk.restore({"model": target, "optimizer": second}, tmp_path)
    assert_same(
        [second.state[each] for each in target.parameters()], [first.state[each] for each in saved.parameters()]
    )
    with pytest.warns(sk.CheckpointWarning, match="taken in their order"):
        sk.restore(torch.optim.Adam(target.parameters()), tmp_path, root="optimizer")
