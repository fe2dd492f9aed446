"""Say why a file or a folder that no format recognises cannot be read."""

import errno

from statekeep.errors import CheckpointError, CorruptCheckpointError, FormatError, listing
from statekeep.formats.base import FolderSource, Source
from statekeep.native.folder import DATA_FILE

_TENSORFLOW_FOOTER = bytes.fromhex("57fb808b247547db")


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
        return FormatError(f"{name} is {other}, which statekeep recognises and does not read.")
    if head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")) or head[257:262] == b"ustar":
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
    if "saved_model.pb" in names or any(name.endswith(".data-00000-of-00001") for name in names):
        return FormatError(f"{folder} is a TensorFlow checkpoint, which statekeep does not read.")
    return FormatError(
        f"{folder} is a folder with no manifest, index or steps. Name a checkpoint in it:\n"
        + listing([(name, "") for name in names], 8)
    )


def _other_format(source: Source) -> str | None:
    head, size, name = source.head, source.reader.size, source.place.name.lower()
    if head.startswith(b"GGUF"):
        return "a GGUF file"
    # A model starts with its IR version, and then its producer, its graph or the like.
    if head[:1] == b"\x08" and len(head) > 2 and head[1] < 32 and head[2] in b"\x12\x1a\x22\x28\x32\x3a\x42":
        return "a TensorFlow file" if name.endswith(".pb") else "an ONNX model"
    keras = source.archive is not None and "model.weights.h5" in source.archive.members
    index = size >= 48 and source.reader.read(size - 8, 8) == _TENSORFLOW_FOOTER
    if keras or index or head[4:8] == b"TFL3" or name.endswith(".pb") or ".data-0" in name:
        return "a TensorFlow file"
    return None
