"""Have a restore from a patch use the values that its target holds."""

import contextlib
import dataclasses

from statekeep.adapters.base import Refused
from statekeep.errors import CorruptCheckpointError, FormatError, name_listing
from statekeep.native.patches.in_place import Plan
from statekeep.objects.match import Match
from statekeep.snapshot import transfer


def against_the_target(match: Match) -> Match:
    """Raises if the base is needed and cannot be had. Nothing has changed yet."""
    if not match.snapshot.bases:
        return match
    for capture, pieces in match.findings.replaced:  # These are read into new memory.
        with contextlib.suppress(Refused):
            if (held := capture()).nbytes:
                transfer.fill([(held, piece) for piece in pieces])
    plan = Plan(match.reads)
    if plan.needing_base:
        try:
            match.snapshot.check()
        except (CorruptCheckpointError, FormatError) as error:
            names = {getattr(array.pieces[0], "name", "an array that is converted") for array in plan.needing_base}
            raise type(error)(
                f"{error}\nThe target does not hold the base's values either, cut as they were saved, so nothing was "
                f"changed. These differ:\n{name_listing(sorted(names), 5)}"
            ) from None
    # The second try is for arrays that share memory, where patching one changes what another held.
    unchained = dataclasses.replace(match.snapshot, check=lambda: None)
    return dataclasses.replace(match, snapshot=unchained, reads=plan.reads, second_try=match.reads)
