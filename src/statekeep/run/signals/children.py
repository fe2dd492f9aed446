"""Give a shield to each child process that starts inside a run, by `fork`, `spawn` or `forkserver`.

The signals are blocked from just before a child starts until its shield is up, and no longer.
"""

import contextlib
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from statekeep.run.signals import private
from statekeep.run.signals.notice import Notice
from statekeep.run.signals.shield import Shield


class _Protection(NamedTuple):
    """What this process passes on to its children."""

    notice: Notice | None
    handler: Callable[[int, Any], None]
    earlier: dict[int, Any]
    """The handlers that there would be outside the run."""


_protections: list[_Protection] = []
_shields: list[Shield] = []
_forking = threading.local()


@contextlib.contextmanager
def shielding(notice: Notice | None, handler: Callable[[int, Any], None], earlier: dict[int, Any]) -> Iterator[None]:
    """With no notice, forked children only get the earlier handlers back."""
    if notice is not None:
        private.intercept_multiprocessing(_launching, _before_signalling)
    _protections.append(protection := _Protection(notice, handler, earlier))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # A forked child has dropped it.
            _protections.remove(protection)


def _current_notice() -> Notice | None:
    notice = _protections[-1].notice if _protections else None
    return notice if notice is not None and notice.is_current() else None


def _put_up_shield(notice: Notice, earlier: dict[int, Any], started: float) -> Shield:
    shield = Shield(notice, earlier, started)
    _shields[:], _protections[:] = [shield], [_Protection(notice, shield.handle, earlier)]
    return shield


def _before_signalling(pid: int) -> None:
    if (notice := _current_notice()) is not None:
        notice.note_terminated(pid)


# fork


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _protections[-1].earlier) if _protections else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_forked_child() -> None:
    try:
        if _forking.mask is not None and _protections:
            notice, handler, earlier = _protections[-1]
            _protections.clear()
            earlier = {number: old for number, old in earlier.items() if signal.getsignal(number) == handler}
            for number, old in earlier.items():
                signal.signal(number, old)
            if notice is not None:
                _put_up_shield(notice, earlier, time.time()).survive_frameworks()
    finally:
        _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)


# spawn and forkserver


class _Call:
    """Pickles as a call, which the child makes as it unpickles. The arguments are unpickled first, in order."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


@contextlib.contextmanager
def _launching(process: Any) -> Iterator[private.Launch | None]:
    if (notice := _current_notice()) is None:
        yield None
        return
    from multiprocessing import resource_tracker, spawn

    resource_tracker.ensure_running()  # Or it would start inside, and inherit the block.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, notice.signals)
    try:
        to_unblock = [number for number in notice.signals if number not in mask]
        first = [_Call(spawn.prepare, {"sys_path": sys.path}), _Call(_in_new_child, notice, to_unblock, time.time())]
        name = _Call(operator.getitem, [*first, process.name], -1)
        yield private.Launch(name, _Call(_before_running, process), notice.signals)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_new_child(notice: Notice, to_unblock: list[int], started: float) -> None:
    """Runs before the program's main module is imported again."""
    try:
        _put_up_shield(notice, {number: signal.getsignal(number) for number in notice.signals}, started)
        private.intercept_multiprocessing(_launching, _before_signalling)
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, to_unblock)


def _before_running(process: Any) -> Any:
    """By now the child has imported what its target needs."""
    _shields[-1].survive_frameworks()
    return process
