"""In a child process: put a stop signal off while the run, which had it too, is saving.

A scheduler signals every process of a job, and a loader's workers must live until the save. A signal to the child alone
is obeyed. This is done with a handler and not by blocking the signal, since a block would pass on to any program that
the child starts.
"""

import _thread
import collections
import contextlib
import ctypes
import math
import os
import select
import signal
import threading
import time
from typing import Any

from statekeep.adapters import table as adapters
from statekeep.run.signals.notice import Notice

_GRACE = 0.25
"""A signal that reaches both the child and the run within this many seconds counts as one."""

_WINDING_DOWN = 3.0
"""How long after the save the program gets to stop its children in its own way. It may be waiting for them to die."""

_TICK = 0.02


class Shield:
    def __init__(self, notice: Notice, earlier: dict[int, Any], started: float) -> None:
        """Make it with the signals blocked. `earlier` has the handlers to obey them by; `started` is the launch."""
        self._notice, self.earlier, self._started = notice, earlier, started
        self._armed = time.time()
        self._main_thread = threading.get_ident()
        self._to_obey: collections.Counter[int] = collections.Counter()
        self._echoes: collections.Counter[int] = collections.Counter()
        self._read_end, self._write_end = os.pipe()
        self._pipe = os.fstat(self._write_end)
        os.set_blocking(self._write_end, False)
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        for number in earlier:
            signal.signal(number, self.handle)
        _thread.start_new_thread(self._watch, ())  # It acts even while the main thread is in a long C call.

    def survive_frameworks(self) -> None:
        """A framework's workers may put a handler of their own in the place of ours as they start."""
        for row in adapters.rows_in_use():
            adapters.adapter_of(row).keep_signal_handlers(list(self.earlier))

    def handle(self, number: int, frame: Any) -> None:
        if self._to_obey[number]:
            self._to_obey[number] -= 1
            self.earlier[number](number, frame)
        elif not self._has_its_pipe():  # The child has closed all its files, as a daemon does.
            signal.signal(number, self.earlier[number])
            signal.raise_signal(number)
        elif (wakeup_fd := signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)) != self._write_end:
            signal.set_wakeup_fd(wakeup_fd)  # An event loop has taken it, so the watcher has not heard yet.
            os.write(self._write_end, bytes([number]))

    def _has_its_pipe(self) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(self._write_end), self._pipe)
        return False

    def _watch(self) -> None:
        pipe = select.poll()
        pipe.register(self._read_end, select.POLLIN)
        put_off: set[int] = set()
        deadline = math.inf
        while True:
            has_news = pipe.poll(1000 * _TICK if put_off else None)
            if not self._has_its_pipe():
                return
            for number in os.read(self._read_end, 256) if has_news else b"":
                if self._echoes[number]:
                    self._echoes[number] -= 1
                elif signal.getsignal(number) == self.handle and self._is_put_off(number):
                    put_off.add(number)
            if put_off and self._notice.has_saved():
                deadline = min(deadline, time.monotonic() + _WINDING_DOWN)
            while put_off and (time.monotonic() > deadline or not self._notice.is_current()):
                self._obey(put_off.pop(), is_expected=True)

    def _is_put_off(self, number: int) -> bool:
        """If not, the signal has been obeyed."""
        notice, arrived = self._notice, time.time()
        # One that comes at once was sent while the process was starting, and has been waiting.
        earliest = (self._started if arrived < self._armed + _GRACE else arrived) - _GRACE
        while notice.is_current() and not notice.was_terminated(os.getpid()):
            if notice.run_had_signal_since(earliest):
                return True
            if time.time() > arrived + _GRACE:
                self._obey(number, is_expected=False)
                return False
            time.sleep(_TICK)
        self._obey(number, is_expected=True)
        return False

    def _obey(self, number: int, *, is_expected: bool) -> None:
        if is_expected and any(adapters.adapter_of(row).is_loader_worker() for row in adapters.rows_in_use()):
            os._exit(0)  # As a worker does when its parent stops it. Dying of the signal would raise in the parent.
        if callable(self.earlier[number]):
            self._to_obey[number] += 1
            self._echoes[number] += 1
            signal.pthread_kill(self._main_thread, number)
        elif self.earlier[number] == signal.SIG_DFL:
            ctypes.pythonapi.PyOS_setsig(number, None)  # `signal.signal` is only for the main thread.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.raise_signal(number)
