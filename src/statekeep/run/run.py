"""`Run`: the public face of a checkpointer and the loops above it."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal, TypeVar

from statekeep.adapters import table as adapters
from statekeep.api import options
from statekeep.native import steps as stored_steps
from statekeep.native.steps import StoredStep
from statekeep.run import following
from statekeep.run.entered import EnteredRun
from statekeep.run.group_choice import choose_group
from statekeep.run.history import check_template
from statekeep.run.journal import Kind
from statekeep.run.nan_alarm import OnNan, check_on_nan
from statekeep.run.probe import observer_for_this_process
from statekeep.run.retention import Keep
from statekeep.run.schedule import check_interval, check_time_limit
from statekeep.run.settings import Settings
from statekeep.run.step import Step, public_step
from statekeep.snapshot.renaming import Rename, renamer
from statekeep.snapshot.selection import NameFilter, Patterns
from statekeep.storage.base import as_path
from statekeep.storage.local.path import LocalPath
from statekeep.storage.locating import Location, locate

T = TypeVar("T")


class Run:
    """A training run whose checkpoints are steps in a folder. Started again after a kill, it goes on exactly.

    Constructing one touches nothing. Entering it locks the folder and resumes, if there is a step to resume from.
    Leaving it waits until the last step is in the folder, and raises any error of that.

    Args:
        folder: A path or a URL, which holds this run's steps and no other's.
        state: A dict of all that training changes, or a model. It is filled in place on resuming.
        every: How often to save: a number of steps, a `timedelta`, or `"auto"` for as often as costs training under 1%.
            By default only when asked, and at the end.
        keep: Which steps survive. By default all do.
        resume: The step to resume from: `"latest"`, `"best"` or a number. False refuses a folder that has steps.
        name: The name of a step's folder. It may use `{step}`, and `{epoch}` for the epochs finished.
        background: Write each step from a copy, while training goes on.
        signals: On one of these, save at the next save point and exit with 128 plus its number.
        exclude: Leave out the entries whose names match this shell glob, or one of these.
        compression: Compress the steps, losslessly.
        link_unchanged: Link arrays that have not changed since the last step, and do not write them again.
        group: A torch process group, an mpi4py communicator or `"jax"`, whose every rank must enter the run. By default
            it is `"jax"` if a JAX array in `state` is sharded across processes, and else PyTorch's default group, if
            there is one. False keeps the run to this process.
        writers: The ranks that may write the arrays which several ranks hold.
        timeout: How long to wait for the other ranks. The default is 600 seconds.
        on_nan: What to do when a saved array holds a NaN and began with none: `"warn"` once, `"raise"` a
            `CheckpointError`, or `"ignore"`. The first two also mark the step, and keep the newest step without NaN.
        on_save: Called with each `Step` once it is durable in `folder`, on rank 0 and in the training thread.
        strict: Whether a step must fit `state` whole. If not, a resume restores what fits, and logs the rest.
        rename: As for `restore`. It applies only to a step that does not fit as it is.
        start_from: A step of another run, or that run's folder. If `folder` has no steps, the run is a fork of it.
        metadata: Plain values, such as a config, that each step records. A resume logs those that differ.
        time_limit: This long after entering, act as `stop` does.
        local: A folder on a fast disk of each machine. Steps are committed there, and copied to `folder` while training
            goes on. `{rank}` in it gives each rank its own.
        encryption_key: 32 random bytes, under which the steps are encrypted and read.

    Raises:
        ValueError: An argument is not valid.
        CheckpointError: On entering, if another job is using the folder, or `resume` names no step.
        CorruptCheckpointError: On entering, if the folder has steps and none of them loads.
        FormatError: On entering, if the steps have another key or none, or one when the run has none.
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
        every: int | timedelta | Literal["auto"] | None = None,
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
        strict: bool = True,
        rename: Rename = None,
        start_from: Location | None = None,
        metadata: Mapping[str, Any] | None = None,
        time_limit: timedelta | None = None,
        local: str | os.PathLike[str] | None = None,
        encryption_key: bytes | str | None = None,
    ) -> None:
        check_interval(every)
        check_time_limit(time_limit)
        check_on_nan(on_nan)
        renamer(rename)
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
            key=options.encryption_key(encryption_key),
            link_unchanged=link_unchanged,
            group=group,
            writers=writers,
            timeout=timeout,
            on_nan=on_nan,
            on_save=on_save,
            strict=strict,
            rename=rename,
            start_from=None if start_from is None else as_path(locate(start_from), "start_from"),
            metadata=options.copied_metadata(metadata),
            time_limit=time_limit,
            local=None if local is None else _local_folder(local),
        )
        self._observer = observer_for_this_process(has_state=state is not None)
        self._settings = self._observer.adjust(settings)
        self._last_entered: EnteredRun | None = None
        """It stays after leaving, so that `step` does."""
        self._resources: contextlib.ExitStack | None = None
        """Set while the run is entered."""

    def __enter__(self) -> "Run":
        if self._resources is not None:
            raise RuntimeError("This run has been entered already.")
        settings = self._settings
        group = choose_group(self._state, settings)
        with contextlib.ExitStack() as resources:
            entered = EnteredRun(self._state, group, settings, self._observer, resources, sys._getframe(1))
            self._last_entered, self._resources = entered, resources.pop_all()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        entered, resources = self._entered(), self._resources
        assert resources is not None
        try:
            with resources:
                if error is not None:
                    entered.leave_by_exception(error)
                    return
                status = entered.leave()
        finally:
            self._resources = None
            self._observer.note_leaving(entered.loops.progress, error)
        entered.history.warn_if_metric_is_unreported()
        if status or entered.signals.received:
            raise SystemExit(status or 128 + (entered.signals.received or 0))

    def _entered(self) -> EnteredRun:
        if self._resources is None or self._last_entered is None:
            raise RuntimeError("Enter the run first: `with Run(...) as run:`.")
        return self._last_entered

    @property
    def step(self) -> int:
        """How many loop items are finished, which is 0 on a fresh start. It does not count optimizer updates."""
        return self._last_entered.read_step(sys._getframe(1)) if self._last_entered else 0

    @property
    def resumed(self) -> Step | None:
        """The step that the run resumed from on entering, or that `start_from` named. None on a fresh start."""
        resumed = self._last_entered and self._last_entered.read_resumed()
        return public_step(resumed.step) if resumed else None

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
        entered = self._entered()
        return entered.loops.epochs(entered.call(Kind.EPOCHS, n, sys._getframe(1)))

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
        entered = self._entered()
        return entered.loops.batches(entered.call(Kind.BATCHES, until, sys._getframe(1)), adapters.as_loader(loader))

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
        entered = self._entered()
        return entered.loops.steps(entered.call(Kind.STEPS, n, sys._getframe(1)))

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
        self._entered().report(metrics, sys._getframe(1))

    def save(self, step: int | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Save now, for a loop of your own. Inside one of the run's loops, it saves at the next save point.

        Args:
            step: How many items are finished. It becomes `run.step`. Leave it out inside the run's loops.
            metrics: As for `report`.

        Raises:
            ValueError: `step` is not a whole number from 0 up, or differs from the count of the run's own loop.
            TypeError: A metric is not one number. With other ranks, the step is still saved, without these metrics.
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
        entered = self._entered()
        try:
            if step is not None and (isinstance(step, bool) or int(step) != step or step < 0):
                raise ValueError(f"step must be a whole number from 0 up, not {step!r}.")
            metrics = dict(metrics or {})
        except Exception:
            entered.note_refused_save()
            raise
        entered.save(None if step is None else int(step), metrics, sys._getframe(1))

    def stop(self) -> None:
        """Save at the next save point, wait for the write, and exit with status 75. The next launch goes on.

        A call on any rank acts on all.

        Raises:
            RuntimeError: The run has not been entered.

        Example:
            ```python
            with sk.Run("runs/stop", {"model": model}) as run:
                for step in run.steps(3):
                    if validate() < 0:
                        run.stop()
            ```
        """
        self._entered().schedule.request_stop()

    def finish(self) -> None:
        """End training for good: the loops end at the next save point, with a checkpoint.

        A later launch does no step, though a fork with `start_from` goes on. A call on any rank acts on all.

        Raises:
            RuntimeError: The run has not been entered.

        Example:
            ```python
            with sk.Run("runs/finish", {"model": model}) as run:
                for epoch in run.epochs(100):
                    if validate() < 10:
                        run.finish()
            ```
        """
        self._entered().schedule.request_finish()

    def wait(self) -> None:
        """Wait until the last save is durable in the run's own folder.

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
        if self._last_entered is not None:
            self._last_entered.checkpointer.wait_until_durable()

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
        folder = self._observer.folder_to_read(self._settings.folder)
        return following.follow(folder, self._settings.key, self._settings.name, seconds)

    def _stored_steps(self) -> list[StoredStep]:
        if self._last_entered is not None:
            self._last_entered.checkpointer.wait_for_all_without_raising()
        folder = self._observer.folder_to_read(self._settings.folder)
        return following.stored_steps(folder, self._settings.key, self._settings.name)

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


def _local_folder(local: str | os.PathLike[str]) -> str:
    if not isinstance(place := locate(local), LocalPath):
        raise ValueError(f"local must be the path of a folder on each machine's own disk, not {place}.")
    return place.real_path
