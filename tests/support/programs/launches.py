"""Launch a program once, in this process or in a fork of it."""

import contextlib
import dataclasses
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
import warnings

import statekeep as sk
from support.programs import ending, stops

_SECONDS = 120


@dataclasses.dataclass
class Launch:
    status: int = 0
    labels: list[int] = dataclasses.field(default_factory=list)
    """Of the ticks that it passed, in order."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    error: str | None = None
    ending: dict | None = None

    def note(self, field, value):
        if isinstance(getattr(self, field), list):
            getattr(self, field).append(value)
        else:
            setattr(self, field, value)


def in_this_process(source, folder, stop):
    launch = Launch()
    launch.status = _execute(source, folder, stops.ticker(stop), launch.note)
    return launch


def in_a_fork(source, folder, stop):
    """Signals go to the fork and its loaders' workers together, as a scheduler sends them."""
    launch = Launch()
    with tempfile.TemporaryFile(buffering=0, dir=folder.parent) as notes:
        if (child := os.fork()) == 0:
            status = 2
            try:
                os.setpgid(0, 0)
                gc.freeze()  # A collection would copy all of the parent's pages.
                multiprocessing.set_start_method("fork", force=True)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_SECONDS)
                tick = stops.ticker(stop, functools.partial(os.killpg, 0))
                status = _execute(source, folder, tick, lambda *note: notes.write(pickle.dumps(note)))
            finally:
                os._exit(status)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # Until it is reaped, no other group can take its number.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        launch.status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        notes.seek(0)
        with contextlib.suppress(EOFError):
            while True:
                launch.note(*pickle.load(notes))
    return launch


def _execute(source, folder, tick, note):
    """Returns the exit status. All else is noted as it happens, since the process may be killed."""

    def noting_tick(run, label):
        note("labels", label)
        tick(run, label)

    namespace = {"__name__": "program", "folder": folder, "tick": noting_tick}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", sk.CheckpointWarning)
        warnings.filterwarnings("ignore", "The run has spent")
        warnings.showwarning = lambda message, *_: note("warnings", str(message).replace(str(folder), "FOLDER"))
        try:
            exec(_compiled(source), namespace)
            note("ending", ending.of(namespace))
        except stops.Crash:
            return stops.STATUSES["crash"]
        except SystemExit as error:
            return error.code
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__.tb_next))
            note("error", f"{type(error).__name__}: {error}\n{frames}".replace(str(folder), "FOLDER"))
            return 1
    return 0


@functools.lru_cache(1)
def _compiled(source):
    return compile(source, "<program>", "exec")
