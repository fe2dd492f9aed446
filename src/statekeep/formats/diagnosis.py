"""Say why a file or a folder that no format recognises cannot be read."""

import errno
import re

from statekeep.errors import CheckpointError, CorruptCheckpointError, FormatError, name_listing
from statekeep.formats.base import FolderSource, Source
from statekeep.formats.common.zips import Archive
from statekeep.native.folder import DATA_FILE

_MXNET = (0x112).to_bytes(8, "little")
_TORCH7 = re.compile(rb"\x03\0\0\0\x01\0\0\0|\x04\0\0\0\x01\0\0\0\x03\0\0\0V 1|[34]\n1\n\d+\n")
"""The first object is a table or an instance of a class, in the binary form or as text."""

_OTHER_COMPRESSION = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
"""The last two are zstd and LZ4. The others get here only inside another compressed file."""


def explain_file(source: Source) -> CheckpointError:
    name, head, size = source.name, source.head, source.reader.size
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not size:
        return CorruptCheckpointError(f"{name} is empty. The save or the copy that made it did not finish.")
    if text.startswith(b"version https://git-lfs"):
        return FormatError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return FormatError(f"{name} is an HTML or XML page, as a failed download leaves. Download it again.")
    if (other := _other_format(source)) is not None:
        return FormatError(f"{name} is {other[0]}, which statekeep recognises and does not read. Use {other[1]}.")
    if head.startswith(_OTHER_COMPRESSION) or head[257:262] == b"ustar":
        return FormatError(f"{name} is a compressed file or a tar archive. Unpack it first.")
    if source.archive is not None:
        members = ", ".join(list(source.archive.members)[:5])
        return FormatError(f"{name} is a zip of something else ({members}). Unpack it, and name the checkpoint.")
    if not any(head):
        return CorruptCheckpointError(f"{name} starts with zeros only, as a write that was cut short leaves it.")
    if size < 16:
        return CorruptCheckpointError(f"{name} has only {size} bytes: it is cut short, or is no checkpoint.")
    return FormatError(f"{name} is in no format that statekeep reads. It starts with {head[:16]!r}.")


def explain_folder(source: FolderSource) -> Exception:
    folder, names = source.folder, source.names
    if any(map(DATA_FILE.fullmatch, names)) or all(name.startswith(".") for name in names):
        return FileNotFoundError(errno.ENOENT, "No checkpoint has been completed in this folder", str(folder))
    if "saved_model.pb" in names:
        return FormatError(f"{folder} is a TensorFlow SavedModel with no variables. Its weights are in its graph.")
    if "trainer_state.json" in names:
        return FormatError(f"{folder} is a Trainer's checkpoint with no model.safetensors. Name one of its files.")
    if "manifest.ocdbt" in names:
        return FormatError(f"{folder} is an OCDBT database without Orbax's _METADATA. Name the folder that has both.")
    return FormatError(
        f"{folder} is a folder with no manifest, index or steps. Name a checkpoint in it:\n" + name_listing(names, 8)
    )


def is_exported_program(archive: Archive) -> bool:
    return any(name.endswith(("/archive_format", "serialized_exported_program.json")) for name in archive.members)


def _other_format(source: Source) -> tuple[str, str] | None:
    """What it is, and what reads it."""
    head, name = source.head, source.place.name.lower()
    if head.startswith(b"GGUF"):
        return "a GGUF file", "llama.cpp's gguf package"
    if head.startswith(_MXNET):
        return "an MXNet file", "mxnet.nd.load"
    if _TORCH7.match(head):
        return "a Torch7 file", "the torchfile package"
    if source.archive is not None and is_exported_program(source.archive):
        return "a torch.export program", "torch.export.load, and save its state_dict"
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite model", "its interpreter"
    if name.endswith(".pb"):
        return "a TensorFlow graph", "TensorFlow; for a SavedModel, name its folder"
    if ".data-0" in name:
        return "a TensorFlow data file without its index", "the folder that also has the .index file"
    # A model starts with its IR version, and then its producer, its graph or the like.
    if head[:1] == b"\x08" and len(head) > 2 and head[1] < 32 and head[2] in b"\x12\x1a\x22\x28\x32\x3a\x42":
        return "an ONNX model", "onnx.load and onnx.numpy_helper"
    return None
