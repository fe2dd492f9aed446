"""Turn a stop signal into a flag, and keep it from killing loader workers before the save."""

import contextlib
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from statekeep.errors import warn

_CAN_SHIELD = hasattr(signal, "sigwaitinfo")
_caught: list[int] = []
_masks = threading.local()
_stopping_since = memoryview(mmap.mmap(-1, 8)).cast("d")
"""When the run got its signal, or 0. Forked children see it change."""


class StopSignals:
    def __init__(self, signals: Iterable[int]) -> None:
        self._signals = list(dict.fromkeys(signal.Signals(number) for number in signals))
        self.received: int | None = None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        self.received = None
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                undo.callback(_stopping_since.__setitem__, 0, 0.0)
                for number in self._signals:
                    earlier = signal.signal(number, self._note)
                    undo.callback(signal.signal, number, signal.SIG_DFL if earlier is None else earlier)
                    _caught.append(number)
                    undo.callback(_caught.remove, number)
            elif self._signals:
                warn("Only the main thread can catch signals, so this run will not save on one. Pass signals=().")
            yield

    def _note(self, number: int, _frame: object) -> None:
        self.received = self.received or number
        _stopping_since[0] = time.monotonic()


class Shield:
    """Called in a child process, makes it obey the caught signals only when they come from its owner.

    Schedulers signal the whole process group. The workers must outlive that until the run has saved.
    """

    def __init__(self) -> None:
        self._owner, self._signals = os.getpid(), set(_caught)

    def __call__(self) -> None:
        if _CAN_SHIELD and self._signals and not getattr(_masks, "shielded", False):
            _masks.shielded = True
            signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
            threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def _watch(self, parent: int) -> None:
        while True:
            info = signal.sigwaitinfo(self._signals)
            if info.si_pid in (self._owner, os.getpid()) or os.getppid() != parent:
                arrived = time.monotonic()
                time.sleep(0.1)
                while _stopping_since[0] > arrived - 0.1 and os.getppid() == parent:
                    time.sleep(0.1)  # The owner signalled its whole group, itself included.
                data: Any = sys.modules.get("torch.utils.data")
                os._exit(0 if data and data.get_worker_info() else 128 + info.si_signo)  # As PyTorch's workers do.


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Processes started inside inherit the blocked signals, so none can die before its shield is up."""
    before = _block()
    try:
        yield
    finally:
        _unblock(before)


def _block() -> Any:
    return signal.pthread_sigmask(signal.SIG_BLOCK, _caught) if _CAN_SHIELD and _caught else None


def _unblock(before: Any) -> None:
    if before is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _before_fork() -> None:
    _masks.shield, _masks.before = Shield(), _block()


def _in_child() -> None:
    _masks.shielded = False
    _masks.shield()


# Every fork is covered, since a validation loader's workers do not pass through statekeep.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lambda: _unblock(_masks.before), after_in_child=_in_child)
