"""The run's folder on one machine. Of the ranks that see it, the lowest is its keeper, and the only one to tidy it."""

import contextlib
import os
import re
from collections.abc import Iterable

import msgspec

from statekeep.distributed.group import Group
from statekeep.native.folder import MANIFEST
from statekeep.run.tier.claim import STEP_FOLDER
from statekeep.storage.base import Path

_PROBE = re.compile(r"\.statekeep-rank-(?P<key>[0-9a-f]+)-(?P<rank>\d+)")


class Found(msgspec.Struct):
    """What a step's folder holds on one machine."""

    files: list[str]
    manifest: bytes | None


class MachineFolder:
    def __init__(self, path: Path, group: Group) -> None:
        """Every rank makes one together. Each leaves a file, and sees which others have."""
        self.path = path
        key = group.on_leader("open the local tier", lambda: os.urandom(4).hex(), str)
        with group.together("open the local tier"):
            (path / f".statekeep-rank-{key}-{group.rank}").write_bytes(b"")
        with group.together("open the local tier"):
            probes = [match for match in map(_PROBE.fullmatch, path.names()) if match]
        self.is_keeper = not any(probe["key"] == key and int(probe["rank"]) < group.rank for probe in probes)
        for probe in probes if self.is_keeper else ():
            (path / probe[0]).remove()

    def step_folders(self) -> list[Path]:
        return [self.path / name for name in self.path.names() if STEP_FOLDER.fullmatch(name)]

    def survey(self) -> dict[str, Found] | None:
        """By each step's folder. None on all but the keeper."""
        if not self.is_keeper:
            return None
        found = {}
        for folder in self.step_folders():
            with contextlib.suppress(OSError):
                files = folder.names()
                found[folder.name] = Found(files, (folder / MANIFEST).read_bytes() if MANIFEST in files else None)
        return found

    def remove(self, names: Iterable[str]) -> None:
        """The manifest goes first. What a kill leaves is removed by the next launch."""
        for name in names if self.is_keeper else ():
            folder = self.path / name
            with contextlib.suppress(OSError):
                for file in (MANIFEST, *folder.names()):
                    (folder / file).remove()
                folder.remove_if_empty()
