"""Everything of `multiprocessing`'s that statekeep uses and Python does not document. It has no hook for a new child.

tests/run/test_signals.py starts real children in every way, so it fails when a release changes any of this.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple


class Launch(NamedTuple):
    """What to send to a child of `spawn` or `forkserver`."""

    name: object
    """Unpickles as the process's name. That happens before the child imports the program."""
    process: object
    """Unpickles as the process."""
    signals: tuple[int, ...]


class _StandIn:
    def __init__(self, launch: Launch) -> None:
        self._name, self._process = launch.name, launch.process

    def __reduce__(self) -> Any:
        return self._process.__reduce__()


_launching = threading.local()


@functools.cache
def intercept_multiprocessing(
    launching: Callable[[Any], contextlib.AbstractContextManager[Launch | None]],
    before_signalling: Callable[[int], None],
) -> None:
    """This stays for the life of the process. A launch for which `launching` gives None goes on as ever."""
    from multiprocessing import forkserver, popen_fork, popen_forkserver, popen_spawn_posix

    def intercept_launch(cls: Any) -> None:
        original = cls._launch

        def launch_process(popen: Any, process: Any) -> None:
            with launching(process) as launch:
                _launching.signals = launch and launch.signals
                try:
                    original(popen, process if launch is None else _StandIn(launch))
                finally:
                    _launching.signals = None

        cls._launch = launch_process

    def connect(fds: Any) -> Any:
        signals = getattr(_launching, "signals", None)
        return _own_fork_server(signals, os.getpid()).connect_to_new_process(fds) if signals else usual_connect(fds)

    def send_signal(popen: Any, number: int) -> None:
        before_signalling(popen.pid)
        usual_send_signal(popen, number)

    base: Any = popen_fork.Popen
    usual_connect, usual_send_signal = forkserver.connect_to_new_process, base._send_signal
    forkserver.connect_to_new_process, base._send_signal = connect, send_signal
    intercept_launch(popen_spawn_posix.Popen)
    intercept_launch(popen_forkserver.Popen)


@functools.cache
def _own_fork_server(_signals: tuple[int, ...], _pid: int) -> Any:
    """The usual server dies of a stop signal, and a loader's workers end with it. It may be running already."""
    from multiprocessing import forkserver

    usual: Any = forkserver._forkserver
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*usual._preload_modules, "statekeep.run.signals.fork_server"])
    return server
