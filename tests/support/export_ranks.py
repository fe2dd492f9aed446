"""Checkpoints that gloo ranks take from JAX or export: `python export_ranks.py NAME FOLDER`."""

import errno
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import statekeep as sk
from statekeep.distributed import shared_folder
from statekeep.formats.safetensors import file, sharded

INDEX = "model.safetensors.index.json"
OPTIONS = {"root": "model", "dtype": "bfloat16", "shard_size": 2500}


def doubles_jaxs(folder):
    mesh = init_device_mesh("cpu", (2,))
    state = {"matrix": distribute_tensor(torch.zeros(8, 12), mesh, [Shard(1)])}
    sk.restore(state, folder / "layouts", root="interleaved", include="matrix", group=dist.group.WORLD)
    assert torch.equal(state["matrix"].full_tensor(), torch.arange(96.0).reshape(8, 12))
    sk.save({"matrix": state["matrix"] * 2}, folder / "torch", group=dist.group.WORLD)


def exports(folder):
    rank, source, written = dist.get_rank(), folder / "source", []
    write_arrays, write_index = file.write_arrays, sharded.Export.write_index
    fails_after = None

    def convert(name, source=source, **options):
        written.clear()
        sk.convert(source, folder / name, group=dist.group.WORLD, **(OPTIONS | options))
        every = [None] * 3
        dist.all_gather_object(every, written)
        return every

    def noting_files(arrays, metadata, writer, path):
        if len(written) == fails_after:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_arrays(arrays, metadata, writer, path)
        written.append(path.name)

    def noting_index(export):
        assert set(os.listdir(str(export.folder))) == set(export.files)
        write_index(export)
        written.append("index")

    def left_in(name):
        dist.barrier()
        return os.listdir(folder / name) if (folder / name).exists() else []

    file.write_arrays, sharded.Export.write_index = noting_files, noting_index

    every = convert("joint")
    assert (folder / "joint" / INDEX).exists()
    assert every[0].pop() == "index"
    assert sorted(name for names in every for name in names) == sorted(set(left_in("alone")) - {INDEX})
    assert min(map(len, every)) >= 2
    with pytest.raises(FileExistsError, match="cannot be replaced atomically"):
        convert("joint", dtype="float16", overwrite=True)

    assert convert("one_shard", shard_size="1GB") == [["model-00001-of-00001.safetensors", "index"], [], []]
    assert convert("one.safetensors", shard_size=None, format="safetensors") == [["one.safetensors"], [], []]
    with pytest.raises(FileExistsError):
        convert("one.safetensors", shard_size=None)

    for failing in (0, 2):
        fails_after = 1 if rank == failing else None
        with pytest.raises(OSError if rank == failing else sk.CheckpointError, match="No space left"):
            convert("failed")
        assert left_in("failed") == []
        dist.barrier()
    fails_after = None
    with pytest.raises(sk.CorruptCheckpointError):
        convert("failed", folder / "damaged")
    with pytest.raises(ValueError, match="Ranks 0 and 1 would write different files"):
        convert("failed", dtype="float16" if rank == 1 else "bfloat16")
    with pytest.raises(ValueError, match="does not fill in {rank}"):
        convert("failed{rank}")
    shared_folder._LONGEST_DELAY = 0.1
    with pytest.raises(sk.CheckpointError, match="Rank 0 does not see a file that rank 2 made"):
        convert("elsewhere" if rank == 2 else "failed")
    assert left_in("failed") == left_in("elsewhere") == []
    convert("failed")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](Path(sys.argv[2]))
    dist.barrier()
    dist.destroy_process_group()
