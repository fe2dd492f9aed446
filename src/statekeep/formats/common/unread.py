"""The one warning for whatever a checkpoint has that a reader leaves out."""

import re
from collections.abc import Iterable, Sequence

from statekeep.errors import listing, warn

_MAY_HOLD_ARRAYS = re.compile(r"[^.].*\.(safetensors|bin|pth?|pkl|np[yz]|h5|msgpack|ckpt|keras|eqx)")


def warn_of_unread(where: str, parts: Sequence[tuple[str, str]]) -> None:
    """Each part has a name and a remark."""
    if parts:
        warn(f"{where} has parts that statekeep neither reads nor checks, so a copy will lack them:\n{listing(parts)}")


def tail(size: int, end: int, after: str) -> list[tuple[str, str]]:
    """The part of a file of this size that lies past `end`, if any does."""
    return [(f"{size - end:,} bytes", f"after {after}")] if size > end else []


def other_checkpoints(names: Iterable[str]) -> list[tuple[str, str]]:
    """Of a folder's files that are not its format's, those whose extension is a checkpoint's."""
    return [(name, "is beside it; name it to read it") for name in names if _MAY_HOLD_ARRAYS.fullmatch(name)]
