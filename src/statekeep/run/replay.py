"""Find the way back to where a step was saved.

A resumed program runs again from its top. The loops before the saved address get an empty pass, but the code around
them runs a second time. That is the replay. On arriving at the saved address, what the replay changed is undone.
"""

import enum

from statekeep.adapters import table as adapters
from statekeep.adapters.gradients import Gradients
from statekeep.errors import warn
from statekeep.run.record import START, Resumed
from statekeep.run.schedule import Schedule
from statekeep.run.step_checkpointer import StepCheckpointer


class Phase(enum.Enum):
    RESTORED = enum.auto()
    """The state has been restored, and no code has run a second time. What the program changes now, it means to."""
    REPLAYING = enum.auto()
    """Code that ran before the save is running again. What it changes or reports will be undone."""
    LIVE = enum.auto()
    """The program is back where the step was saved, or never left."""


class Replay:
    def __init__(
        self, checkpointer: StepCheckpointer, schedule: Schedule, gradients: Gradients, resumed: Resumed | None
    ) -> None:
        self._checkpointer, self._schedule, self._gradients, self._resumed = checkpointer, schedule, gradients, resumed
        self._phase = Phase.RESTORED if resumed else Phase.LIVE
        self.goal = resumed.progress.address if resumed else START
        self._fingerprints: dict[str, int] = {}
        """Of the state, when the replay began."""
        self._fingerprints_on_entering: dict[str, int] | None = None
        self._has_skipped_a_pass = False
        if resumed:
            # In an epoch loop of the program's own, code that is replayed may come before the run's first loop.
            if resumed.rank_record.loader and self.goal.loop and not self.goal.in_epoch:
                self._fingerprints_on_entering = checkpointer.fingerprints()
            self._restore_generators_and_gradients(resumed)

    @property
    def phase(self) -> Phase:
        return self._phase

    def begin(self) -> None:
        """Code that ran before the save is about to run again."""
        if self._phase is Phase.RESTORED:
            self._phase, self._fingerprints = Phase.REPLAYING, self._checkpointer.fingerprints()

    def begin_from_the_top(self) -> None:
        """Count all the code since the run was entered as replayed: it may be the top of an epoch of the program's."""
        if self._phase is Phase.RESTORED and self._fingerprints_on_entering is not None:
            self._phase, self._fingerprints = Phase.REPLAYING, self._fingerprints_on_entering

    def begin_epoch_again(self) -> None:
        """The step was saved inside this epoch, whose top must draw the numbers that it drew before."""
        resumed = self._resumed
        if resumed and resumed.rank_record.epoch_generators and self._was_saved_by_this_rank(resumed):
            adapters.set_generator_states(resumed.rank_record.epoch_generators)
        self.begin()

    def skip_loop(self, *, is_one_pass: bool) -> None:
        """A loop that had ended before the save gets an empty pass."""
        self._has_skipped_a_pass |= is_one_pass
        self.begin()

    def arrive(self) -> None:
        resumed, phase = self._resumed, self._phase
        self.go_live()
        if resumed is None:
            return
        if phase is Phase.REPLAYING:  # It may have stepped a scheduler or zeroed a running sum a second time.
            self._schedule.drop_request()
            self._checkpointer.restore_changed(resumed, self._fingerprints)
        self._restore_generators_and_gradients(resumed)
        self._gradients.begin_item()

    def go_live(self) -> None:
        """End the replay, and keep what the program holds now."""
        self._phase, self._resumed = Phase.LIVE, None

    def warn_if_never_arrived(self) -> None:
        if self._phase is not Phase.LIVE and self._has_skipped_a_pass:
            warn(
                "The run skipped its loops and never reached the one that it was saved in. "
                "A resumed program must run the same loops from the start; run.epochs does the skipping."
            )

    def _was_saved_by_this_rank(self, resumed: Resumed) -> bool:
        return self._checkpointer.group.rank < resumed.saved_ranks

    def _restore_generators_and_gradients(self, resumed: Resumed) -> None:
        if self._was_saved_by_this_rank(resumed):
            adapters.set_generator_states(resumed.rank_record.generators)
        is_same_world = resumed.saved_ranks == self._checkpointer.group.size
        self._gradients.load(resumed.rank_record.gradients, with_values=is_same_world)
