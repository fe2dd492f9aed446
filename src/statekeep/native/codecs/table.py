"""Which codec an array is written with, and which one a manifest names."""

from statekeep.native.codecs import planes
from statekeep.native.codecs.base import Codec
from statekeep.native.codecs.delta import Delta
from statekeep.snapshot.arrays import Array

CODECS: dict[str, type[Codec]] = {planes.Planes.name: planes.Planes, Delta.name: Delta}

_COMPRESS_FROM = 1024


def for_writing(array: Array, *, compress: bool) -> Codec | None:
    """None if the array is stored as it is."""
    if not compress or array.nbytes < _COMPRESS_FROM:
        return None
    return planes.Planes(planes.width_for(array.dtype))


def for_patching(array: Array) -> Codec:
    return Delta(planes.width_for(array.dtype))


def for_reading(name: str, width: int) -> Codec | None:
    """None if this statekeep does not have the codec."""
    return CODECS[name](width) if name in CODECS and width in planes.WIDTHS else None
