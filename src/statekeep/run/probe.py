"""The drill's part inside the program that is drilled. It reports hashes, and stops where it is told to."""

import contextlib
import dataclasses
import os
import pathlib
import signal
import sys
import threading
import time
import traceback
from typing import ClassVar, NoReturn

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from statekeep.adapters import table as adapters
from statekeep.errors import CheckpointError
from statekeep.run import probe_messages as messages
from statekeep.run.observer import Moment, Observer, RunView
from statekeep.run.probe_messages import Entered, Event, Failed, Finished, Halt, Hashes, Kind, Orders, Point, Stopped
from statekeep.run.record import Progress
from statekeep.run.retention import Keep, has_rule
from statekeep.run.save_points import STOPPED
from statekeep.run.settings import Settings
from statekeep.storage.base import Path
from statekeep.storage.local.path import LocalPath

_KINDS: dict[Moment, Kind] = {
    Moment.ITEM_END: "step",
    Moment.PASS_END: "pass",
    Moment.EPOCH_END: "epoch",
    Moment.HAND_SAVE: "save",
}
"""A loop's start is left out: a resumed run passes one where an unbroken run does not."""

_STEPS_KEPT = 3
_ORDERLY_EXITS = (None, 0, STOPPED)


def observer_for_this_process(*, has_state: bool = True) -> Observer:
    """A run without state may be meant only for looking at another run's steps."""
    if not (path := os.environ.get(messages.VARIABLE)):
        return Observer()
    try:
        orders = msgspec.json.decode(pathlib.Path(path).read_bytes(), type=Orders)
    except (OSError, msgspec.DecodeError) as error:
        raise CheckpointError(
            f"{messages.VARIABLE} is set, but no drill is under way: {error}. Unset it to train."
        ) from None
    return Probe(orders, path, has_state=has_state)


class Probe(Observer):
    """Every run of a process is sent to the scratch folder. The first to reach a save point is the one drilled."""

    _drilled: ClassVar[dict[int, "Probe"]] = {}
    _last_entered: ClassVar[dict[int, "Probe"]] = {}
    """Both are by process ID, since a forked child inherits them."""

    def __init__(self, orders: Orders, orders_path: str, *, has_state: bool) -> None:
        self._orders, self._orders_path, self._has_state = orders, orders_path, has_state
        self._names: list[str] | None = None
        self._last_step = 0
        self._step, self._points_at_step = 0, 0
        self._wants_save = False
        self._signal_sent: signal.Signals | None = None
        self._saved: tuple[int, Kind | None] | None = None
        """Where the save for a stop was taken."""
        self._kind: Kind | None = None

    # The folder.

    def adjust(self, settings: Settings) -> Settings:
        self._given, text = settings, str(settings.folder)
        self._real_folder = os.path.realpath(text) if isinstance(settings.folder, LocalPath) else text.rstrip("/")
        self._key = xxh3_64_hexdigest(os.fsencode(self._real_folder))
        if self._has_state:
            self._mark(messages.TRAINED).touch()
        return dataclasses.replace(
            settings,
            folder=LocalPath(os.path.join(self._orders.runs, self._key)),
            every=settings.every if isinstance(settings.every, int) else None,
            local=None,
            keep=_bounded(settings.keep),
            resume="latest",
            on_save=None,
            time_limit=None,
        )

    def folder_to_read(self, folder: Path) -> Path:
        if self._mark(messages.TRAINED).exists():
            return folder
        self._mark(messages.READ).touch()
        return self._given.folder

    def _mark(self, ending: str) -> pathlib.Path:
        return pathlib.Path(self._orders.marks, f"{self._key}.{ending}")

    # The run.

    def note_entered(self, run: RunView) -> None:
        self._run, self._pid, self._thread = run, os.getpid(), threading.current_thread()
        self._error_outside = sys.exc_info()[1]
        self._mark(messages.TRAINED).touch()
        if self._pid in self._drilled:
            return
        first_step = self._orders.first_step
        self._last_step = self._orders.steps + ((run.resumed_step or 0) if first_step is None else first_step)
        folder = os.fsencode(self._real_folder).decode(errors="replace")
        group, self._names = run.group, None
        self._entered = Entered(folder, group.rank, group.size, run.resumed_step, self._given.resume, self._hashes())
        self._last_entered[self._pid] = self
        self._send(self._entered)

    def _is_drilled(self) -> bool:
        if os.getpid() != self._pid or self._drilled.setdefault(self._pid, self) is not self:
            return False
        if self._last_entered[self._pid] is not self:
            self._last_entered[self._pid] = self
            self._send(self._entered)
        return True

    def before_save_point(self, progress: Progress, moment: Moment) -> bool:
        if not self._is_drilled() or (kind := _KINDS.get(moment)) is None:
            return False
        self._kind, step = kind, progress.step
        self._send_point(progress, kind)
        self._points_at_step = self._points_at_step + 1 if step == self._step else 1
        self._step = step
        if self._saved is not None and step > self._saved[0]:
            self._halt(Stopped("SIGKILL", step, *self._saved))
        never_rises = self._points_at_step > max(self._orders.steps, 10)  # As under `run.save()` with no step.
        if step >= self._last_step or never_rises:
            self._halt(Finished())
        stop = self._orders.stop
        has_begun = self._wants_save or self._signal_sent or self._saved
        if stop is not None and not has_begun and (step > stop.step or (step, kind) == (stop.step, stop.kind)):
            self._signal_sent = self._caught_signal() if stop.by_signal else None
            if self._signal_sent is None:
                self._wants_save = True
            else:
                signal.raise_signal(self._signal_sent)
        return self._wants_save

    def _caught_signal(self) -> signal.Signals | None:
        """None if no signal would make the run save and the program exit."""
        signals = self._given.signals
        is_main_thread = threading.current_thread() is self._thread is threading.main_thread()
        if not signals or not is_main_thread:
            return None
        return signal.Signals(signal.SIGTERM if signal.SIGTERM in signals else signals[0])

    def after_save_point(self, progress: Progress, *, has_saved: bool) -> None:
        if self._wants_save and has_saved:
            self._run.wait()
            self._wants_save, self._saved = False, (progress.step, self._kind)

    def note_leaving(self, progress: Progress, error: BaseException | None) -> None:
        if not self._is_drilled():
            return
        if error is None and (raised := sys.exc_info()[1]) is not self._error_outside:
            error = raised  # Leaving has failed, as when the last write does.
        is_exit, status = isinstance(error, SystemExit), getattr(error, "code", None)
        if (sent := self._signal_sent) and is_exit and status == 128 + sent:
            self._halt(Stopped(sent.name, progress.step, progress.step, self._kind))
        if error is not None and not (is_exit and (sent or status in _ORDERLY_EXITS)):
            traceback.print_exception(error)
            self._halt(Failed(ascii(f"{type(error).__name__}: {error}".partition("\n")[0][:300])[1:-1]))
        if sent:
            self._halt(Stopped(sent.name, progress.step, None, None))
        self._send_point(progress, "end")
        self._halt(Finished() if self._saved is None else Stopped("SIGKILL", progress.step, *self._saved))

    # Reporting.

    def _send_point(self, progress: Progress, kind: Kind) -> None:
        is_in_other_thread = threading.current_thread() is not self._thread
        self._send(Point(progress.step, progress.epoch, progress.passes, kind, is_in_other_thread, self._hashes()))

    def _hashes(self) -> Hashes:
        entries = self._run.fingerprints()
        before, self._names = self._names, list(entries)
        generators = {
            name: xxh3_64_intdigest(msgspec.json.encode(state, enc_hook=lambda array: array.tobytes()))
            for name, state in adapters.generator_states().items()
        }
        return Hashes(None if self._names == before else self._names, list(entries.values()), generators)

    def _send(self, event: Event) -> None:
        with open(os.path.join(self._orders.events, str(self._pid)), "ab") as file:
            file.write(msgspec.json.encode(event) + b"\n")

    def _halt(self, event: Halt) -> NoReturn:
        """Wait to be killed. Exiting would let a shell go on to its next command, or a launcher start this again."""
        try:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            self._send(event)
            while os.path.exists(self._orders_path):
                time.sleep(0.2)
        finally:
            os._exit(1)


def _bounded(keep: Keep) -> Keep:
    """The program's own rules if it has any, since it may read the steps that they keep."""
    if has_rule(keep):
        return keep
    return dataclasses.replace(keep, last=_STEPS_KEPT, best=1 if keep.metric else None)
