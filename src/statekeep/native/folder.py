"""A folder checkpoint's `manifest.json`, and the names of its files."""

import re
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from statekeep.errors import parsing
from statekeep.native import manifest
from statekeep.native.checksum import BLANK_CHECKSUM, CHECKSUM_KEY, MANIFEST_CHECKSUM, MANIFEST_KEY
from statekeep.native.container import to_json
from statekeep.native.encryption import Cipher, Encrypted
from statekeep.native.manifest import FileRecord, FolderManifest, StepRecord
from statekeep.storage.base import Path

MANIFEST = "manifest.json"
DATA_FILE = re.compile(r".+-(?P<save>[0-9a-f]{16})\.safetensors")

_MAX_MANIFEST = 1 << 30
_COMPRESSED_FROM = 32 << 20
_M = TypeVar("_M", bound=msgspec.Struct)


class _Envelope(msgspec.Struct):
    contents: msgspec.Raw = msgspec.field(name=MANIFEST_KEY)


class _Compressed(msgspec.Struct, omit_defaults=True):
    """Stands for a large manifest, which every rank must read. What a listing of steps needs is outside."""

    version: int
    save: str
    features: list[str] = []
    run: StepRecord | None = None
    compressed: bytes = b""


class Shown(msgspec.Struct, omit_defaults=True):
    """What can be read of any manifest without a key. It is all that an encrypted one shows."""

    version: int
    save: str
    files: list[FileRecord]
    features: list[str] = []
    run: StepRecord | None = None
    encrypted: Encrypted | None = None


def encode(contents: FolderManifest, where: object, key: bytes | None) -> bytes:
    if key is not None and manifest.ENCRYPTED not in contents.features:
        contents = msgspec.structs.replace(contents, **manifest.version_for([*contents.features, manifest.ENCRYPTED]))
    text = to_json(contents, where)
    if len(text) > _COMPRESSED_FROM:
        features = [*contents.features, manifest.COMPRESSED_MANIFEST]
        outer = _Compressed(manifest.WITH_FEATURES, contents.save, features, contents.run, zlib.compress(text, 1))
        text = to_json(outer, where)
    if key is not None:
        hidden: dict[str, Any] = {"metrics": {}, "metric": None, "mode": "min", "has_nan": None, "nan_at_start": None}
        step = contents.run and msgspec.structs.replace(contents.run, **hidden)
        encrypted = Cipher(key, "folder").encrypt_manifest(text)
        shown = Shown(manifest.WITH_FEATURES, contents.save, contents.files, [manifest.ENCRYPTED], step, encrypted)
        text = to_json(shown, where)
    data = bytearray(to_json({CHECKSUM_KEY: BLANK_CHECKSUM, MANIFEST_KEY: msgspec.Raw(text)}, where))
    MANIFEST_CHECKSUM.insert(data)
    return bytes(data)


def decode(data: bytes, kind: type[_M], where: str, key: bytes | None, *, needs_key: bool = True) -> _M:
    """Without `needs_key`, an encrypted manifest gives only what it shows."""
    MANIFEST_CHECKSUM.check(bytearray(data), where)
    with parsing(where):
        text: Any = msgspec.json.decode(data, type=_Envelope).contents
        features = manifest.features_of(text, where)
        if needs_key and manifest.ENCRYPTED in features:
            if (encrypted := msgspec.json.decode(text, type=Shown).encrypted) is None:
                raise ValueError("it lacks its encrypted part")
            text = Cipher.to_read(encrypted, key, "folder", where).decrypt_manifest(encrypted)
            features = manifest.features_of(text, where)
        elif manifest.ENCRYPTED in features:
            return msgspec.json.decode(text, type=kind)
        needs_more = not set(kind.__struct_fields__) <= set(_Compressed.__struct_fields__)
        if needs_more and manifest.COMPRESSED_MANIFEST in features:
            compressed = msgspec.json.decode(text, type=_Compressed).compressed
            text = zlib.decompressobj().decompress(compressed, _MAX_MANIFEST)
            is_encrypted = manifest.ENCRYPTED in manifest.features_of(text, where)
            if is_encrypted != (manifest.ENCRYPTED in features):
                raise ValueError("it is encrypted only in part")
        return msgspec.json.decode(text, type=kind)


def read_manifest(folder: Path, kind: type[_M], key: bytes | None, *, needs_key: bool = True) -> _M:
    """`kind` is `FolderManifest`, or a struct with just the fields that are wanted."""
    path = folder / MANIFEST
    return decode(path.read_bytes(_MAX_MANIFEST), kind, str(path), key, needs_key=needs_key)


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
        return read_manifest(folder, SaveId, None, needs_key=False).save
    except FileNotFoundError:
        return None
