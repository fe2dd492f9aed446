"""Where to write a checkpoint, and the options that say how. The foreign formats' writers take this too."""

import dataclasses

from statekeep.storage.base import Place
from statekeep.storage.files import Writer


@dataclasses.dataclass(frozen=True)
class Destination:
    place: Place
    overwrite: bool = True
    read_only: bool = False
    compression: bool = False
    shard_size: int | None = None

    def __post_init__(self) -> None:
        self.place.check_writable()

    def create(self, place: Place | None = None) -> Writer:
        """Begin the checkpoint's file, or another that goes with it."""
        return (place or self.place).create(overwrite=self.overwrite, read_only=self.read_only)
