"""Turn a stop signal into a flag."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterable, Iterator

from statekeep.errors import warn
from statekeep.run.signals import children, notice
from statekeep.run.signals.notice import Board


class StopSignals:
    def __init__(self, signals: Iterable[int]) -> None:
        self._signals = list(dict.fromkeys(signal.Signals(number) for number in signals))
        self._board: Board | None = None
        self.received: int | None = None
        self.ranks_may_leave = False
        """Whether the job is ending, so that a rank which has gone may simply have finished first."""
        self.is_exit_agreed = False

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        self.received, self.ranks_may_leave, self.is_exit_agreed = None, False, False
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread() and self._signals:
                self._catch(undo)
            elif self._signals:
                warn("Only the main thread can catch signals, so this run will not save on one. Pass signals=().")
            yield

    def _catch(self, undo: contextlib.ExitStack) -> None:
        self._board = undo.enter_context(notice.posting(self._signals))
        undo.callback(setattr, self, "_board", None)
        earlier = {}
        for number in self._signals:
            handler = signal.signal(number, self._note)
            earlier[int(number)] = signal.SIG_DFL if handler is None else handler
            undo.callback(signal.signal, number, earlier[number])
        undo.enter_context(children.shielding(self._board and self._board.notice, self._note, earlier))

    def pending(self) -> int | None:
        """For another thread. On Linux it knows of a signal even while the main thread is stuck in a C call."""
        if self.received or (board := self._board) is None:
            return self.received
        with contextlib.suppress(OSError):  # The run may just have ended.
            posted = os.pread(board.fd, os.fstat(board.fd).st_size, 0)
            return next((number for number in self._signals if number in posted), None)
        return None

    def note_saved(self) -> None:
        """The save that a signal asked for is durable, so the children need not hold out much longer."""
        self.is_exit_agreed = True
        if self._board is not None:
            self._board.notice.note_saved()

    def _note(self, number: int, _frame: object) -> None:
        self.received = self.received or number
        if self._board is not None:
            self._board.post(number)
