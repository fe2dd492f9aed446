"""A restore's second step: read the arrays, and then hand each object its state.

The two halves are separate so that ranks can make sure, in between, that all of them could read.
"""

from typing import Any

from statekeep.errors import CorruptCheckpointError, MismatchError, UnsupportedValueError
from statekeep.objects import hints
from statekeep.objects.match import Match
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import transfer


def check(match: Match, *, strict: bool) -> None:
    """Raise if the match must not be applied. Nothing has changed yet."""
    if strict and not match.findings.all_fit:
        raise MismatchError(hints.explain(match))
    if strict and match.findings.left_out and not match.findings.restored:
        raise MismatchError(hints.explain_nothing_restored(match))
    if match.update and match.update.replaces and not match.copy:
        raise UnsupportedValueError(
            f"This {type(match.target).__name__} cannot be changed in place. "
            "Use statekeep.load(source, like=target), or restore a dict that holds it."
        )


def read_arrays(match: Match) -> None:
    try:
        match.snapshot.check()
        with gc_paused():
            match.undo.back_up()
            try:
                transfer.fill(match.reads)
            except CorruptCheckpointError:
                if match.second_try is None:
                    raise
                transfer.fill(match.second_try)
    except CorruptCheckpointError as error:
        if match.copy:
            raise
        raise CorruptCheckpointError(f"{error}\nThe target may be partly filled: restore it again.") from error


def update_objects(match: Match) -> Any:
    """Returns the target, or its filled copy."""
    match.undo.load_models()
    result = match.update.apply() if match.update else match.target
    match.findings.overflows.warn(match.snapshot.source, "Give the target's arrays a dtype of a wider range.")
    return result
