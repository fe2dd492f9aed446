"""`Run`: the public face of a checkpointer and the loops above it."""

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeVar

from statekeep.adapters import table as adapters
from statekeep.distributed.group import Group
from statekeep.distributed.transports.table import default_group
from statekeep.errors import printable, warn
from statekeep.native import steps as stored_steps
from statekeep.native.steps import StoredStep
from statekeep.objects.capture import stateful_objects
from statekeep.run import following
from statekeep.run.history import History, check_template
from statekeep.run.loops import Loops
from statekeep.run.nan_alarm import OnNan, check_on_nan
from statekeep.run.observer import RunView
from statekeep.run.probe import observer_for_this_process
from statekeep.run.record import Resumed
from statekeep.run.retention import Keep
from statekeep.run.schedule import Schedule, check_interval
from statekeep.run.settings import Settings
from statekeep.run.signals.catching import StopSignals
from statekeep.run.step import Step, public_step
from statekeep.run.step_checkpointer import StepCheckpointer
from statekeep.snapshot.selection import NameFilter, Patterns
from statekeep.storage.base import as_path
from statekeep.storage.locating import Location, locate

T = TypeVar("T")


class _Parts(NamedTuple):
    """What entering a run sets up."""

    history: History
    checkpointer: StepCheckpointer
    loops: Loops


class Run:
    """A training run whose checkpoints are steps in a folder. Started again after a kill, it goes on exactly.

    Constructing one touches nothing. Entering it locks the folder and resumes, if there is a step to resume from.
    Leaving it waits for the last write, and raises that write's error.

    Args:
        folder: A path or a URL, which holds this run's steps and no other's.
        state: A dict of all that training changes, or a model. It is filled in place on resuming.
        every: How often to save, as a number of steps or a `timedelta`. By default only when asked, and at the end.
        keep: Which steps survive. By default all do.
        resume: The step to resume from: `"latest"`, `"best"` or a number. False refuses a folder that has steps.
        name: The name of a step's folder. It may use `{step}`, and `{epoch}` for the epochs finished.
        background: Write each step from a copy, while training goes on.
        signals: On one of these, save at the next save point and exit with 128 plus its number.
        exclude: Leave out the entries whose names match this shell glob, or one of these.
        compression: Compress the steps, losslessly.
        link_unchanged: Link arrays that have not changed since the last step, and do not write them again.
        group: A torch process group or an mpi4py communicator, whose every rank must enter the run. By default it is
            PyTorch's default group, if there is one. False keeps the run to this process.
        writers: The ranks that may write the arrays which several ranks hold.
        timeout: How long to wait for the other ranks. The default is 600 seconds.
        on_nan: What to do when a saved array holds a NaN and began with none: `"warn"` once, `"raise"` a
            `CheckpointError`, or `"ignore"`. The first two also mark the step, and keep the newest step without NaN.
        on_save: Called with each `Step` once it is durable, on rank 0 and in the training thread.

    Raises:
        ValueError: An argument is not valid.
        CheckpointError: On entering, if another job is using the folder, or `resume` names no step.
        CorruptCheckpointError: On entering, if the folder has steps and none of them loads.
        MismatchError: On entering, if the step does not fit `state`.
        UnsupportedValueError: On entering, if `state` holds something that cannot be saved.

    Example:
        ```python
        state = {"model": model, "optimizer": optimizer}
        with sk.Run("runs/a", state, every=500, keep=sk.Keep(last=3)) as run:
            for epoch in run.epochs(10):
                for batch in run.batches(loader):
                    train(batch)
                run.report(val_loss=validate())
        ```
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
        on_nan: OnNan = "warn",
        on_save: Callable[[Step], object] | None = None,
    ) -> None:
        check_interval(every)
        check_on_nan(on_nan)
        if on_save is not None and not callable(on_save):
            raise TypeError(f"on_save must be a function that takes a Step, not a {type(on_save).__name__}.")
        check_template(name)
        if not isinstance(resume, int) and resume not in ("latest", "best"):
            raise ValueError(f'resume must be "latest", "best", a step or False, not {resume!r}.')
        self._state = {} if state is None else state
        settings = Settings(
            folder=as_path(locate(folder), "A run"),
            every=every,
            keep=keep or Keep(),
            resume="latest" if resume is True else resume,
            name=name,
            background=background,
            signals=tuple(signals),
            name_filter=NameFilter(exclude=exclude),
            compression=compression,
            link_unchanged=link_unchanged,
            group=group,
            writers=writers,
            timeout=timeout,
            on_nan=on_nan,
            on_save=on_save,
        )
        self._observer = observer_for_this_process(has_state=state is not None)
        self._settings = self._observer.adjust(settings)
        self._signals = StopSignals(self._settings.signals)
        self._parts: _Parts | None = None
        """They stay after leaving, so that `step` does."""
        self._resources: contextlib.ExitStack | None = None
        """Set while the run is entered."""

    def __enter__(self) -> "Run":
        if self._resources is not None:
            raise RuntimeError("This run has been entered already.")
        settings = self._settings
        given = default_group() if settings.group is None else settings.group
        group = Group.of(None if given is False else given, settings.timeout)
        history = History(settings.folder, settings.name, settings.keep)
        checkpointer = StepCheckpointer(history, self._state, group, settings)
        with contextlib.ExitStack() as resources:
            resources.enter_context(self._signals.catching())
            resumed = checkpointer.open(settings.resume, resources)
            if resumed is not None and group.rank == 0:
                _warn_if_inexact(resumed, group)
            gradients = adapters.watch_gradients(lambda: stateful_objects(self._state))
            resources.callback(gradients.close)
            loops = Loops(checkpointer, Schedule(settings.every), gradients, self._signals, resumed, self._observer)
            step = resumed.progress.step if resumed else None
            self._observer.note_entered(RunView(group, step, checkpointer.entry_fingerprints, checkpointer.wait))
            self._parts, self._resources = _Parts(history, checkpointer, loops), resources.pop_all()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        parts, resources = self._entered(), self._resources
        assert resources is not None
        try:
            with resources:
                if error is not None:
                    return
                stop_signal = parts.loops.leave()
        finally:
            self._resources = None
            self._observer.note_leaving(parts.loops.progress, error)
        parts.loops.warn_if_never_resumed()
        parts.history.warn_if_metric_is_unreported()
        if received := stop_signal or self._signals.received:
            raise SystemExit(128 + received)

    def _entered(self) -> _Parts:
        if self._resources is None or self._parts is None:
            raise RuntimeError("Enter the run first: `with Run(...) as run:`.")
        return self._parts

    @property
    def step(self) -> int:
        """How many loop items are finished, which is 0 on a fresh start. It does not count optimizer updates."""
        return self._parts.loops.step if self._parts else 0

    def epochs(self, n: int) -> Iterator[int]:
        """Loop over the epochs that are not finished yet. An epoch with none of the run's loops inside is one step.

        Args:
            n: How many epochs the whole run has.

        Raises:
            RuntimeError: The run has not been entered, or this is inside another of its loops.

        Example:
            ```python
            with sk.Run("runs/epochs", {"model": model}, every=1) as run:
                for epoch in run.epochs(3):
                    validate()
            ```
        """
        return self._entered().loops.epochs(n)

    def batches(self, loader: Iterable[T], until: int | None = None) -> Iterator[T]:
        """Loop over one pass of a loader, or over the rest of the pass that was under way. Each batch is one step.

        Args:
            loader: A `DataLoader`, a sequence or any iterable. The run seeds its order and its augmentation.
            until: Make as many passes as it takes to reach this step, and stop there.

        Raises:
            MismatchError: The step was saved in mid-epoch, and the loader's length or batch size has changed.
            ValueError: With `until`, the loader gives no batch.
            RuntimeError: The run has not been entered, or this is inside `batches` or `steps`.

        Example:
            ```python
            with sk.Run("runs/batches", {"model": model, "optimizer": optimizer}) as run:
                for batch in run.batches(loader, until=5):
                    train(batch)
            ```
        """
        return self._entered().loops.batches(loader, until)

    def steps(self, n: int) -> Iterator[int]:
        """Loop over `range(run.step, n)`, for training that has no loader.

        Args:
            n: The step to stop at.

        Raises:
            RuntimeError: The run has not been entered, or this is inside `batches` or `steps`.

        Example:
            ```python
            with sk.Run("runs/steps", {"model": model, "optimizer": optimizer}) as run:
                for step in run.steps(5):
                    train(torch.randn(2, 4))
            ```
        """
        return self._entered().loops.steps(n)

    def report(self, **metrics: Any) -> None:
        """Ask for a checkpoint with these metrics, at the next save point.

        Args:
            **metrics: Numbers, or arrays of one number. `Keep` and `run.best` rank the steps by one of them.

        Raises:
            TypeError: A metric is not one number.
            RuntimeError: The run has not been entered.

        Example:
            ```python
            with sk.Run("runs/report", {"model": model}, keep=sk.Keep(best=1, metric="loss")) as run:
                for epoch in run.epochs(3):
                    run.report(loss=validate())
            ```
        """
        self._entered().loops.report(metrics)

    def save(self, step: int | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Save now, for a loop of your own. Inside one of the run's loops, it saves at the next save point.

        Args:
            step: How many items are finished. It becomes `run.step`. Leave it out inside the run's loops.
            metrics: As for `report`.

        Raises:
            ValueError: `step` is not a whole number from 0 up, or differs from the count of the run's own loop.
            TypeError: A metric is not one number.
            OSError: This write, or the last one, failed.
            RuntimeError: The run has not been entered.

        Example:
            ```python
            with sk.Run("runs/own", {"model": model, "optimizer": optimizer}) as run:
                for step in range(run.step, 3):
                    train(torch.randn(2, 4))
                    run.save(step + 1)
            ```
        """
        loops = self._entered().loops
        if step is not None and (isinstance(step, bool) or int(step) != step or step < 0):
            raise ValueError(f"step must be a whole number from 0 up, not {step!r}.")
        loops.save(None if step is None else int(step), dict(metrics or {}))

    def wait(self) -> None:
        """Wait until the last save is durable.

        Raises:
            OSError: The write failed.
            CheckpointError: It failed on another rank.

        Example:
            ```python
            with sk.Run("runs/wait", {"model": model}) as run:
                run.save(1)
                run.wait()  # Now another process can read the step.
            ```
        """
        if self._parts is not None:
            self._parts.checkpointer.wait()

    def follow(self, timeout: float | timedelta | None = None) -> Iterator[Step]:
        """Yield the folder's steps, and then each new one as it is saved. Each number comes once.

        This is for an evaluator in another process: it needs no entering, takes no lock and writes nothing. The job may
        prune a step at any time, so reading one can raise `FileNotFoundError`.

        Args:
            timeout: End after this many seconds with no new step. By default it never ends.

        Raises:
            ValueError: `timeout` is negative.

        Example:
            ```python
            for step in sk.Run("runs/a").follow(timeout=0.5):
                sk.restore(model, step, root="model")
                print(step.step, validate())
            ```
        """
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"timeout must be a number of seconds from 0 up, not {timeout!r}.")
        return following.follow(self._observer.folder_to_read(self._settings.folder), self._settings.name, seconds)

    def _stored_steps(self) -> list[StoredStep]:
        if self._parts is not None:
            self._parts.checkpointer.wait_without_raising()
        return stored_steps.scan(self._observer.folder_to_read(self._settings.folder), self._settings.name).steps

    @property
    def checkpoints(self) -> list[Step]:
        """The complete steps in the folder, oldest first. This and the next two work without entering the run."""
        return [public_step(step) for step in self._stored_steps()]

    @property
    def latest(self) -> Step | None:
        """The step with the highest number, or None if there is no step."""
        return next(reversed(self.checkpoints), None)

    @property
    def best(self) -> Step | None:
        """The best step by `keep`'s metric, or else by the one that the steps record. None if no step has it."""
        ranked = stored_steps.ranked(self._stored_steps(), self._settings.keep.metric, self._settings.keep.mode)
        return public_step(ranked[0]) if ranked else None


def _warn_if_inexact(resumed: Resumed, group: Group) -> None:
    if resumed.saved_ranks != group.size:
        warn(
            f"The step was saved by {resumed.saved_ranks} ranks and is resumed by {group.size}. The run goes on "
            "from the same place in the epoch, but is no longer bit-identical."
        )
    if resumed.cast:
        warn(f"{printable(resumed.cast[0])} was saved in another float type, so the run is no longer bit-identical.")
