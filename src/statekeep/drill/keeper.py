"""A program that runs a command, and afterwards kills every process that the command has started.

Usage: keeper.py SCRATCH COMMAND... It exits with the command's status. A byte on its standard input ends the command.
So does the end of that input, which means that the drill has died, and then the scratch folder is removed too.

On Linux it adopts the command's orphans, so it finds them whatever their session or environment. That is why it is a
process of its own: all its descendants are the command's. It runs without site packages, to start quickly.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_CLEANERS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
"""These remove the shared memory of processes that have died, and then exit."""
_TIME_TO_CLEAN, _TIME_TO_DIE = 2.0, 30.0


def main(scratch: str, command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # One that is sent to the whole job reaches the drill too.
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    message = None
    try:
        while (status := _reap().get(child.pid)) is None:
            if select.select([0], [], [], 0.02)[0]:
                message = os.read(0, 1)
                return 0
        return status if status >= 0 else 128 - status
    finally:
        _kill_all(child.pid)
        if message == b"":
            shutil.rmtree(scratch, ignore_errors=True)


def _reap() -> dict[int, int]:
    """The statuses of the children that have ended, by ID."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


def _kill_all(group: int) -> None:
    if not os.path.exists("/proc/self/stat"):
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
        return
    started = time.monotonic()
    while (found := _descendants()) and (waited := time.monotonic() - started) < _TIME_TO_DIE:
        for pid in found:
            with contextlib.suppress(OSError):
                if waited > _TIME_TO_CLEAN or not _is_cleaner(pid):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
        _reap()


def _descendants() -> list[int]:
    """Parents come first, so that killing in this order lets none act on its child's death."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def _is_cleaner(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        line = file.read()
        return any(name in line for name in _CLEANERS)
    return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
