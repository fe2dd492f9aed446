"""A folder checkpoint's `manifest.json`, and the names of its files."""

import re
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from statekeep.errors import parsing
from statekeep.native import manifest
from statekeep.native.checksum import BLANK_CHECKSUM, CHECKSUM_KEY, MANIFEST_CHECKSUM, MANIFEST_KEY
from statekeep.native.container import to_json
from statekeep.native.manifest import FolderManifest
from statekeep.storage.base import Path

MANIFEST = "manifest.json"
DATA_FILE = re.compile(r".+-(?P<save>[0-9a-f]{16})\.safetensors")

_MAX_MANIFEST = 1 << 30
_M = TypeVar("_M")


class _Envelope(msgspec.Struct):
    contents: msgspec.Raw = msgspec.field(name=MANIFEST_KEY)


def encode(contents: FolderManifest, where: object) -> bytes:
    data = bytearray(to_json({CHECKSUM_KEY: BLANK_CHECKSUM, MANIFEST_KEY: contents}, where))
    MANIFEST_CHECKSUM.insert(data)
    return bytes(data)


def decode(data: bytes, kind: type[_M], where: str) -> _M:
    MANIFEST_CHECKSUM.check(bytearray(data), where)
    with parsing(where):
        return manifest.decode(msgspec.json.decode(data, type=_Envelope).contents, kind, where)


def read_manifest(folder: Path, kind: type[_M]) -> _M:
    """`kind` is `FolderManifest`, or a struct with just the fields that are wanted."""
    path = folder / MANIFEST
    return decode(path.read_bytes(_MAX_MANIFEST), kind, str(path))


def is_checkpoint(folder: Path, names: Sequence[str]) -> bool:
    """Whether a folder with this listing has a manifest of ours, sound or damaged."""
    if MANIFEST not in names:
        return False
    if any(map(DATA_FILE.fullmatch, names)):
        return True
    try:
        return MANIFEST_CHECKSUM.is_in((folder / MANIFEST).read_bytes(128))
    except (FileNotFoundError, IsADirectoryError):
        return False


class SaveId(msgspec.Struct):
    save: str


def current_save(folder: Path) -> str | None:
    """The id of the save that the folder holds."""
    try:
        return read_manifest(folder, SaveId).save
    except FileNotFoundError:
        return None
