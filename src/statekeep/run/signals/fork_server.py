"""Imported by a run's own fork server, and by nothing else, to make it outlive the run's signals.

It starts with those blocked. It ends, as any fork server does, when its parent and its children have.
"""

import os
import signal

_SERVER = os.getpid()
_SIGNALS = signal.pthread_sigmask(signal.SIG_BLOCK, [])
_FATAL = [number for number in _SIGNALS if signal.getsignal(number) == signal.SIG_DFL]


def _set_handlers(handler: signal.Handlers) -> None:
    for number in _FATAL:
        signal.signal(number, handler)


def _before_fork() -> None:
    """A child starts with the signals blocked, and unblocks them once its shield is up."""
    if os.getpid() == _SERVER:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        _set_handlers(signal.SIG_DFL)


def _ignore_signals() -> None:
    if os.getpid() == _SERVER:
        _set_handlers(signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


os.register_at_fork(before=_before_fork, after_in_parent=_ignore_signals)
_ignore_signals()
