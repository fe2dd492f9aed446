"""Where to write a checkpoint, and the options that say how. The foreign formats' writers take this too."""

import contextlib
import dataclasses

from statekeep.native.patches.base import Base
from statekeep.storage.base import Place
from statekeep.storage.files import Writer


@dataclasses.dataclass(frozen=True)
class Destination:
    place: Place
    overwrite: bool = True
    read_only: bool = False
    compression: bool = False
    shard_size: int | None = None
    base: Base | None = None
    key: bytes | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.place.check_writable()

    def closing(self) -> contextlib.AbstractContextManager[object]:
        """Around the write. It lets go of the base."""
        return contextlib.closing(self.base) if self.base else contextlib.nullcontext()

    def create(self, place: Place | None = None) -> Writer:
        """Begin the checkpoint's file, or another that goes with it."""
        return (place or self.place).create(overwrite=self.overwrite, read_only=self.read_only)
