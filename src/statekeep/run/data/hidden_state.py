"""Warn, while the run still goes well, of a loader that carries something from loop to loop which no step can hold."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from statekeep.adapters.samples import spread_hash
from statekeep.errors import warn
from statekeep.run.data.known import Known
from statekeep.run.state.parts import Parts


class HiddenState:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._has_warned = False

    def check_new_pass(self, known: Known) -> None:
        assert known.loader is not None
        assert known.wrapper is not None
        source = known.loader.source
        if isinstance(source, Iterator) and known.wrapper.position and not known.has_own_state:
            self._warn(
                "This iterator goes on from where an earlier loop left it, and a resume would start it afresh. Give it "
                "state_dict and load_state_dict, or end each loop over it with until= in place of break."
            )
        if known.is_temporary or (contents := _hash_in_any_order(source)) is None:
            return
        before, known.last_order = known.last_order, (contents, spread_hash(source))
        is_shuffled = before is not None and before[0] == contents and before != known.last_order
        if is_shuffled and not any(part is source for part in self._parts.all().values()):
            self._warn(
                "This data has been shuffled in place, so its order depends on epochs that a resume skips. "
                "Put it in the state, or shuffle a fresh copy in each epoch."
            )

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)


def _hash_in_any_order(source: Any) -> int | None:
    """For the kinds of sequence that programs shuffle in place, where that is cheap."""
    if type(source) is list:
        return sum(map(id, source))
    if type(source) is np.ndarray and source.ndim == 1 and source.dtype.kind in "iu":
        return int(source.sum())
    return None
