"""Each peer's save and restore, at the fastest settings found for it. They take a flat dict of tensors."""

import importlib.util
import logging
import warnings

import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

warnings.filterwarnings("ignore", module="torch|torchsnapshot|tensorizer")
logging.disable(logging.WARNING)


@torch.no_grad()
def copy_into(tensors, get):
    for name, tensor in tensors.items():
        tensor.copy_(get(name))


def torch_save(tensors, path):
    torch.serialization.set_crc32_options(False)
    torch.save(tensors, path)
    torch.serialization.set_crc32_options(True)


def torch_restore(tensors, path):
    copy_into(tensors, torch.load(path, mmap=True).__getitem__)


def safetensors_restore(tensors, path):
    with safetensors.safe_open(path, "pt") as file:
        copy_into(tensors, file.get_tensor)


def dcp_save(tensors, path):
    dcp.save(tensors, storage_writer=dcp.FileSystemWriter(path, thread_count=4))


def reused_stager(*, has_gpu=False, is_shared=False):
    """With a GPU it pins its memory and does not block. It has copied everything when `async_save` returns."""
    return DefaultStager(StagingOptions(has_gpu, is_shared, False, has_gpu))


def finish_dcp(response):
    getattr(response, "upload_completion", response).result()


def dcp_restore(tensors, path):
    dcp.load(tensors, checkpoint_id=path)


def orbax_handler():
    import orbax.checkpoint as ocp

    return ocp, ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_compression=False)


def orbax_save(tensors, path):
    ocp, handler = orbax_handler()
    ocp.Checkpointer(handler).save(path, {name: tensor.numpy() for name, tensor in tensors.items()})


def orbax_restore(tensors, path):
    ocp, handler = orbax_handler()
    arrays = ocp.Checkpointer(handler).restore(path)
    copy_into(tensors, lambda name: torch.as_tensor(arrays[name]))


def snapshot_save(tensors, path):
    import torchsnapshot

    torchsnapshot.Snapshot.take(str(path), {"state": torchsnapshot.StateDict(tensors)})


def snapshot_restore(tensors, path):
    import torchsnapshot

    torchsnapshot.Snapshot(str(path)).restore({"state": torchsnapshot.StateDict(tensors)})


def tensorizer_save(tensors, path, **options):
    import tensorizer

    serializer = tensorizer.TensorSerializer(str(path), **options)
    serializer.write_state_dict(tensors)
    serializer.close()


def tensorizer_restore(tensors, path, **options):
    import tensorizer

    with tensorizer.TensorDeserializer(str(path), device="cpu", num_readers=2, **options) as file:
        copy_into(tensors, file.__getitem__)


PEERS = {
    "safetensors": (safetensors.torch.save_file, safetensors_restore),
    "torch.save": (torch_save, torch_restore),
    "DCP": (dcp_save, dcp_restore),
}
for _name, _module, _calls in [
    ("Orbax", "orbax", (orbax_save, orbax_restore)),
    ("TorchSnapshot", "torchsnapshot", (snapshot_save, snapshot_restore)),
    ("tensorizer", "tensorizer", (tensorizer_save, tensorizer_restore)),
]:
    if importlib.util.find_spec(_module):
        PEERS[_name] = _calls
