"""Check that the ranks have come equally far, since a step that they saved from different places would be a mix."""

from collections.abc import Sequence

import msgspec

from statekeep.distributed.agreement import KEEP_IN_STEP
from statekeep.distributed.exchange import GaveUp
from statekeep.errors import warn


class Count(msgspec.Struct, array_like=True):
    step: int
    epoch: int
    is_given: bool
    """Whether the program numbers the steps. Its ranks may count something of their own, such as tokens."""
    refused_saves: int
    """Calls of `run.save` that raised an error over an argument, before the other ranks could hear of them."""


class CountCheck:
    """For rank 0."""

    def __init__(self) -> None:
        self._has_warned_of_refusal = self._has_warned_of_numbers = False

    def check(self, counts: Sequence[Count]) -> None:
        first, are_given = counts[0], any(count.is_given for count in counts)
        for rank, count in enumerate(counts):
            if count.epoch != first.epoch or (count.step != first.step and not are_given):
                raise GaveUp(
                    f"Rank 0 has done {first.step} steps and {first.epoch} epochs, and rank {rank} {count.step} and "
                    f"{count.epoch}, so nothing was saved. {KEEP_IN_STEP}"
                )
            if count.refused_saves != first.refused_saves and not self._has_warned_of_refusal:
                self._has_warned_of_refusal = True
                at_fault = rank if count.refused_saves > first.refused_saves else 0
                warn(
                    f"run.save raised an error over an argument on rank {at_fault}, and not on all ranks. Unless that "
                    "rank made the call again, every save from now on mixes two steps. Let that error end the job."
                )
            if count.step != first.step and not self._has_warned_of_numbers:
                self._has_warned_of_numbers = True
                warn(
                    f"Rank 0 saves step {first.step} and rank {rank} step {count.step}, and all is stored as rank 0's "
                    "step. If a rank has skipped a save, that mixes two steps. Give every rank the same step."
                )
