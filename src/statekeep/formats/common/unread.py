"""The one warning for whatever a checkpoint has that a reader leaves out."""

from collections.abc import Sequence

from statekeep.errors import listing, warn


def warn_of_unread(where: str, parts: Sequence[tuple[str, str]]) -> None:
    """Each part has a name and a remark."""
    if parts:
        warn(f"{where} has parts that statekeep neither reads nor checks, so a copy will lack them:\n{listing(parts)}")
