"""The file in a run's folder that says which local steps are this run's, and of no future that it has given up."""

import contextlib
import os
import re
from typing import Annotated

import msgspec
import xxhash

from statekeep.native.encryption import Cipher, Encrypted
from statekeep.native.manifest import StepRecord
from statekeep.run.retention import Keep
from statekeep.storage.base import Path

FILE = "local-tier.json"
"""It is not hidden, so that `rm folder/*` removes it with the steps."""

STEP_FOLDER = re.compile(r"step_(?P<step>\d+)-(?P<launch>[0-9a-f]{8})-\d+")


class Claim(msgspec.Struct):
    run: str
    """Random, and the same in every launch."""
    launch: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{8}$")]
    """Random, of the last launch. Its steps have it in their names."""
    inherited: list[str] = []
    """The steps of earlier launches that the last one went on from."""
    keeps: list[Keep] = []
    """The rules under which those steps were saved. What they wanted is drained, whatever a later launch's are."""

    def next_launch(self, inherited: list[str], keeps: list[Keep]) -> "Claim":
        return Claim(self.run, os.urandom(4).hex(), inherited, list(dict.fromkeys(keeps)))

    def covers(self, name: str) -> bool:
        match = STEP_FOLDER.fullmatch(name)
        return match is not None and (match["launch"] == self.launch or name in self.inherited)

    def step_folder(self, record: StepRecord) -> str:
        """Each save has its own, since an earlier save of the step may be being drained."""
        return f"step_{record.step:08d}-{self.launch}-{record.serial}"

    def local_folder(self, folder: Path) -> str:
        """The name of the run's folder in `local`. A copy of `folder` has the claim too, and gets another."""
        key = xxhash.xxh64_hexdigest(os.fsencode(f"{self.run} {folder.canonical()}"))
        return f"statekeep-{key}"


class _Hidden(msgspec.Struct):
    """A claim names the run's metric."""

    encrypted: Encrypted | None = None


def read(folder: Path, key: bytes | None) -> Claim:
    """A new one, which covers nothing, if the folder has none that can be read."""
    with contextlib.suppress(FileNotFoundError, ValueError, msgspec.DecodeError):
        data: bytes | bytearray = (folder / FILE).read_bytes()
        if (encrypted := msgspec.json.decode(data, type=_Hidden).encrypted) is not None:
            data = Cipher.to_read(encrypted, key, "tier", str(folder / FILE)).decrypt_manifest(encrypted)
        return msgspec.json.decode(data, type=Claim)
    return Claim(os.urandom(8).hex(), os.urandom(4).hex())


def write(folder: Path, claim: Claim, key: bytes | None) -> None:
    data = msgspec.json.encode(claim)
    if key is not None:
        data = msgspec.json.encode(_Hidden(Cipher(key, "tier").encrypt_manifest(data)))
    (folder / FILE).write_bytes(data)
