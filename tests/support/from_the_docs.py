"""A reader written from docs/format.md alone. It shares no code with statekeep."""

import base64
import io
import json
import struct

import numpy as np
import xxhash
import zstandard

codings_seen = set()


def read(path, key=None):
    """Each array by its tensor's name, with elements of opaque bytes; and the tree."""
    if path.is_dir():
        data = (path / "manifest.json").read_bytes()
        assert xxhash.xxh3_128_hexdigest(data[:23] + b"0" * 32 + data[55:]).encode() == data[23:55]
        manifest = json.loads(data)["statekeep.manifest"]
        if "encrypted" in manifest.get("features", ()):
            manifest = json.loads(decrypted(manifest["encrypted"], key, "folder")[0])
        files = [File(path / name, key, identity) for name, identity in manifest["files"]]
        layouts = [manifest["layouts"][number] for number in manifest["layout_of"]]
    else:
        files = [File(path, key)]
        manifest = files[0].manifest
        layouts = [[[0, None, None]]] * len(manifest["arrays"])
    base = read(path.parent / manifest["base"]["names"][0], key)[0] if "base" in manifest else {}
    found = {}
    for (name, dtype, shape, _), layout in zip(manifest["arrays"], layouts, strict=True):
        found[name] = np.zeros(shape, f"V{2 if dtype == 'bfloat16' else np.dtype(dtype).itemsize}")
        for number, start, extent in layout:
            box = (*(slice(at, at + count) for at, count in zip(start or (), extent or (), strict=True)), ...)
            data = files[number].tensor(name, lambda: base[name][box].tobytes())  # noqa: B023
            found[name][box] = np.frombuffer(data, found[name].dtype).reshape(found[name][box].shape)
    return found, manifest["tree"]


def decrypted(record, key, purpose):
    """The manifest, and a function that decrypts a block."""
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    derived = HKDF(hashes.SHA256(), 64, bytes.fromhex(record["salt"]), f"statekeep {purpose}".encode()).derive(key)
    assert derived[32:].hex() == record["key_check"]

    def segment(number, data, last=b"\0"):
        return AESGCM(derived[:32]).decrypt(number.to_bytes(11, "big") + last, data, None)

    return segment(record["blocks"], base64.b64decode(record["data"]), b"\1"), segment


class File:
    def __init__(self, path, key, identity=None):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        assert xxhash.xxh3_128_hexdigest(data[:47] + b"0" * 32 + data[79:start]).encode() == data[47:79]
        table, own_identity, decrypt = json.loads(data[8:start]), data[47:79].decode(), None
        manifest = json.loads(table.pop("__metadata__")["statekeep.manifest"])
        if "encrypted" in manifest.get("features", ()):
            spans = io.BytesIO(data[start:])
            assert "".join(xxhash.xxh3_128_hexdigest(spans.read(n)) for n in manifest["lengths"]) == manifest["hashes"]
            own_identity, (header, decrypt) = (
                manifest["encrypted"]["salt"],
                decrypted(manifest["encrypted"], key, "file"),
            )
            manifest = json.loads((table := json.loads(header)).pop("__metadata__")["statekeep.manifest"])
        assert identity in (None, own_identity)
        self.manifest, self.blocks, number = manifest, {}, 0
        for name, entry in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
            stored = io.BytesIO(data[start:][slice(*entry["data_offsets"])])
            packed = manifest.get("packed", {}).get(name)
            size, self.blocks[name] = packed["size"] if packed else len(stored.getvalue()), []
            for index, at in enumerate(range(0, size, manifest["block_size"])):
                raw = min(manifest["block_size"], size - at)
                block = stored.read(packed["lengths"][index] if packed else raw)
                if decrypt:
                    block = decrypt(number, block + bytes.fromhex(manifest["tags"][32 * number :][:32]))
                assert xxhash.xxh3_128_hexdigest(block) == manifest["hashes"][32 * number :][:32]
                self.blocks[name].append((at, raw, block))
                number += 1

    def tensor(self, name, base):
        if (packed := self.manifest.get("packed", {}).get(name)) is None:
            return b"".join(block for _, _, block in self.blocks[name])
        width, blocks = packed["width"], self.blocks[name]
        if packed["codec"] == "planes":
            found = [planes(block, raw // width, width).tobytes() for _, raw, block in blocks]
        else:
            old = [base()[at : at + raw] for at, raw, _ in blocks]
            assert "".join(map(xxhash.xxh3_128_hexdigest, old)) == packed["base"]
            found = [delta(block, each, width) for each, (_, _, block) in zip(old, blocks, strict=True)]
        assert "".join(map(xxhash.xxh3_128_hexdigest, found)) == packed["plain"]
        return b"".join(found)


def planes(block, count, width):
    if len(block) != count * width:
        rest = io.BytesIO(block[4 * width :])
        parts = [rest.read(length) for length in struct.unpack_from(f"<{width}I", block)]
        parts = [part if len(part) == count else zstandard.decompress(part, count) for part in parts]
        block = np.stack([np.frombuffer(part, "u1") for part in parts], axis=1).tobytes()
    return np.frombuffer(block, f"<u{width}")


def delta(block, old, width):
    values, changes = np.frombuffer(old, f"<u{width}").tolist(), []
    codings_seen.add(block[0])
    if block[0] == 3:
        return planes(block[1:], len(values), width).tobytes()
    if block[0] == 2:
        changes = zip([1] * len(values), planes(block[1:], len(values), width).tolist(), strict=True)
    elif block[0] == 1:
        count, gap_width, length = struct.unpack_from("<IBI", block, 1)
        gaps = planes(block[10 : 10 + length], count, gap_width)
        changes = zip(gaps.tolist(), planes(block[10 + length :], count, width).tolist(), strict=True)
    position = -1
    for gap, change in changes:
        position += gap
        values[position] = (values[position] + (-(change + 1) // 2 if change % 2 else change // 2)) % 256**width
    return np.array(values, f"<u{width}").tobytes()
