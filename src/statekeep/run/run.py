"""`Run`."""

import contextlib
import dataclasses
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal, TypeVar

from statekeep.api import options
from statekeep.distributed.group import Group, default_group
from statekeep.errors import printable, warn
from statekeep.formats import steps as scanning
from statekeep.formats.steps import Step
from statekeep.run.history import History, check_template
from statekeep.run.loops import Counters, Loops
from statekeep.run.retention import Keep
from statekeep.run.saver import Resumed, Saver
from statekeep.run.schedule import Schedule, check_interval
from statekeep.run.signals import StopSignals
from statekeep.state.selection import Filter, Patterns
from statekeep.storage import Location, as_path, locate

T = TypeVar("T")


class Run:
    """A training run's checkpoints, in a folder of steps.

    Constructing touches nothing. Entering locks the folder and resumes. Leaving waits for the last write and
    raises its error. `group` defaults to PyTorch's default process group; False keeps the run to this process.
    """

    def __init__(
        self,
        folder: Location,
        state: object = None,
        *,
        every: int | timedelta | None = None,
        keep: Keep | None = None,
        resume: Literal["latest", "best"] | int | bool = "latest",
        name: str = "step_{step:08d}",
        background: bool = True,
        signals: Iterable[int] = (signal.SIGTERM,),
        exclude: Patterns = None,
        compression: bool = False,
        link_unchanged: bool = False,
        group: object = None,
        writers: Iterable[int] | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        check_interval(every)
        check_template(name)
        if not isinstance(resume, int) and resume not in ("latest", "best"):
            raise ValueError(f'resume must be "latest", "best", a step or False, not {resume!r}.')
        self._folder = as_path(locate(folder), "A run")
        self._state = {} if state is None else state
        self._every, self._keep, self._name = every, keep or Keep(), name
        self._resume = "latest" if resume is True else resume
        self._signals = StopSignals(signals)
        self._filter = Filter(exclude=exclude)
        self._writing = (background, compression, link_unchanged)
        self._group, self._writers, self._timeout = group, writers, timeout
        self._resources: contextlib.ExitStack | None = None
        self._loops: Loops | None = None

    def __enter__(self) -> "Run":
        if self._resources is not None:
            raise RuntimeError("This run has been entered already.")
        given = default_group() if self._group is None else None if self._group is False else self._group
        group = Group.of(given, self._timeout)
        if self._writing[0]:
            group.check_threads()
        history = History(self._folder, self._name, self._keep)
        writers = options.writer_ranks(self._writers, group)
        saver = self._saver = Saver(self._folder, self._state, group, history, self._filter, writers, *self._writing)
        with contextlib.ExitStack() as resources:
            resources.enter_context(self._signals.catching())
            group.by_leader("lock the run's folder", lambda: history.lock(resources))
            resumed = saver.resume(self._resume)
            if resumed is None:
                saver.check_state()
            elif group.rank == 0:
                _warn_if_inexact(resumed, group)
            self._schedule = Schedule(self._every, group, self._state)
            resources.callback(self._schedule.gradients.close)
            resources.callback(saver.close)
            self._loops = Loops(saver, self._schedule, resumed, self._save_point)
            self._saved_at = Counters(**resumed.counters) if resumed else None
            self._resources = resources.pop_all()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        loops, stop = self._entered(), None
        assert self._resources is not None
        try:
            with self._resources:
                if error is None:
                    stop = self._leave(loops)
        finally:
            self._resources = None
        if error is None:
            loops.warn_if_lost()
            self._saver.history.flag_unreported()
            if stop := stop or self._signals.received:
                raise SystemExit(128 + stop)

    def _leave(self, loops: Loops) -> int | None:
        reported = self._schedule.metrics is not None and not loops.is_replaying
        asked, stop = self._saver.group.maximum(reported, self._signals.received or 0)
        after_loops = not loops.in_item and loops.counters.address != (0, 0, 0)
        if asked and after_loops and self._saved_at == loops.counters:
            # A rerun repeats the code after the last loop, so the state must stay as that loop left it.
            self._saver.add_metrics(self.step, self._schedule.metrics or {})
        elif asked:  # The program reported and then left its loops, as early stopping does.
            if loops.in_item:
                loops.finish_item()
            if loops.counters.address[1]:
                loops.finish_epoch()
            self._schedule.allows(forced=True)
            self._save(loops)
        return stop

    def _entered(self) -> Loops:
        if self._resources is None or self._loops is None:
            raise RuntimeError("Enter the run first: `with Run(...) as run:`.")
        return self._loops

    @property
    def step(self) -> int:
        """The number of loop items finished (not optimizer updates): 0 on a fresh start."""
        return self._loops.counters.step if self._loops else 0

    def epochs(self, n: int) -> Iterator[int]:
        """The epochs below `n` that are not finished yet."""
        return self._entered().epochs(n)

    def batches(self, loader: Iterable[T], until: int | None = None) -> Iterator[T]:
        """The rest of one pass over `loader`; with `until`, as many passes as it takes to reach that step."""
        return self._entered().batches(loader, until)

    def steps(self, n: int) -> Iterator[int]:
        """`range(run.step, n)`, for a loop without a loader."""
        return self._entered().steps(n)

    def report(self, **metrics: Any) -> None:
        """Ask for a checkpoint with these metrics at the next save point."""
        self._entered()
        self._schedule.ask(metrics)

    def save(self, step: int | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Save now, for a loop of your own; `step` is how many items are finished, and becomes `run.step`.

        Inside one of the run's loops the item is not finished yet, so this saves at the next save point.
        """
        loops = self._entered()
        if step is not None and (isinstance(step, bool) or int(step) != step or step < 0):
            raise ValueError(f"step must be a whole number from 0 up, not {step!r}.")
        if loops.depth and loops.in_item:
            if step not in (None, self.step, self.step + 1):
                raise ValueError(f"The run's own loop counts the steps and is at {self.step}, so leave step out.")
        elif loops.in_item and sys.exc_info()[1] is not None:
            warn("An exception left the step half done, so it is not saved.")
            return
        elif step is not None:
            loops.counters.step, loops.numbered = int(step), True
        self._schedule.ask(dict(metrics or {}))
        if not loops.depth and not loops.is_replaying:
            loops.leave_replay()
            self._save_point(True)

    def wait(self) -> None:
        """Wait until the last save is durable, and raise its error."""
        if self._loops is not None:
            self._saver.wait()

    def _save_point(self, forced: bool) -> None:
        saver, schedule = self._saver, self._schedule
        schedule.gradients.end_item()
        due, stop, failed = saver.group.maximum(schedule.is_due(), self._signals.received or 0, saver.has_failed())
        if failed:
            saver.wait()
        if (due or stop or forced) and schedule.allows(forced=forced):
            self._save(self._entered())
            if stop:
                saver.wait()
                raise SystemExit(128 + stop)
        schedule.gradients.begin_item()

    def _save(self, loops: Loops) -> None:
        self._saver.save(dataclasses.asdict(loops.counters), loops.own_state, self._schedule.metrics or {})
        self._schedule.saved()
        self._saved_at = dataclasses.replace(loops.counters)

    @property
    def checkpoints(self) -> list[Step]:
        """The whole steps in the folder, oldest first, each with `.step`, `.path` and `.metrics`."""
        if self._loops is not None:
            self._saver.settle()
        return scanning.scan(self._folder).steps

    @property
    def latest(self) -> Step | None:
        return next(reversed(self.checkpoints), None)

    @property
    def best(self) -> Step | None:
        """By `keep`'s metric, or else by the one that the run recorded."""
        return next(iter(scanning.ranked(self.checkpoints, self._keep.metric, self._keep.mode)), None)


def _warn_if_inexact(resumed: Resumed, group: Group) -> None:
    if resumed.saved_ranks != group.size:
        warn(
            f"The step was saved by {resumed.saved_ranks} ranks and is resumed by {group.size}. The run goes on "
            "from the same place in the epoch, but is no longer bit-identical."
        )
    if resumed.cast:
        warn(f"{printable(resumed.cast[0])} was saved in another float type, so the run is no longer bit-identical.")
