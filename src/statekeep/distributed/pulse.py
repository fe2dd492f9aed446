"""Signs of life between the ranks: whether any is getting on with its work, and whether all are still there.

The ranks form a tree. Each has a thread that talks only to its neighbours and passes their news on, so a rank's traffic
does not grow with the job. Nothing is sent while there is no news.

A rank is lost if its process has ended, which the ranks of its machine see. Once some rank has a reason to doubt, it is
also lost if it gives a neighbour no answer. That is the weaker sign, since a call that holds the GIL silences a rank.
"""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import msgspec

from statekeep.distributed.processes import Process
from statekeep.distributed.transports.base import PULSE_CHANNEL, Transport, poll
from statekeep.runtime import progress, threads

T = TypeVar("T")

_CHILDREN = 16

SECONDS_TO_ANSWER = 15.0

_SECONDS_AFTER_AN_END = 1.0
"""A rank may exit as soon as it has had its last answer, while the others' are still on their way."""


class _Note(msgspec.Struct, array_like=True):
    """Any note shows that its sender is there. The first fields speak for all the ranks on its side of the tree."""

    has_worked: bool = False
    has_doubt: bool = False
    lost: str | None = None
    has_left: bool = False
    """Whether an error has taken the sender out of the run, though its process may go on."""


class Listener:
    """A reason for the thread to run."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout

    def has_doubt(self) -> bool:
        """Whether to ask if the other ranks are still there."""
        return False

    def look(self) -> None:
        """Called from the thread after each beat."""


class JointWork(Listener):
    """Something that no rank can finish unless all are there."""


class Pulse:
    def __init__(self, transport: Transport) -> None:
        self.transport, rank = transport, transport.rank
        children = range(rank * _CHILDREN + 1, min((rank + 1) * _CHILDREN + 1, transport.size))
        self._neighbours = [*children, (rank - 1) // _CHILDREN] if rank else [*children]
        self.has_met = False
        """Until the ranks have met, nothing is sent."""
        self.lost: str | None = None
        """Says which rank is gone, once one is. That is for good."""
        self.listeners: list[Listener] = []
        self._changing, self._talking = threading.RLock(), threading.Lock()
        self._stop_thread: Callable[[], None] | None = None
        self._processes: dict[int, Process] = {}
        self._last_work, self._own_work = -math.inf, progress.last_work()
        self._not_told_of_work: set[int] = set()
        self._told_of_work = dict.fromkeys(self._neighbours, -math.inf)
        self._asked_at: dict[int, float] = {}
        self._left: set[int] = set()
        # These two count beats and not the clock, so time in which this process could not look is held against no one.
        self._seconds_silent: dict[int, float] = collections.defaultdict(float)
        self._seconds_ended: dict[int, float] = collections.defaultdict(float)
        self._has_told_of_loss = False
        self._next_try = -math.inf

    def note_meeting(self, on_this_machine: Mapping[int, Process]) -> None:
        self._processes = {rank: process for rank, process in on_this_machine.items() if process.is_visible()}
        self.has_met = True

    def tell_whether_left(self, has_left: bool) -> None:
        if self.has_met and self.lost is None and has_left != (self.transport.rank in self._left):
            with self._talking, contextlib.suppress(RuntimeError):
                self._left ^= {self.transport.rank}
                for rank in self._neighbours:
                    self._send(rank)

    def wait(self, attempt: Callable[[], T], timeout: float, since: float) -> T:
        """Poll until `attempt` gives something, a rank is lost, or no rank has done any work for `timeout`."""
        return poll(attempt, lambda: self.is_in_vain(timeout, since), self.transport.size)

    def is_in_vain(self, timeout: float, since: float) -> bool:
        return self.lost is not None or time.monotonic() > max(since, self._last_work) + timeout

    @contextlib.contextmanager
    def beating_for(self, listener: Listener) -> Iterator[None]:
        try:
            with self._changing:
                self.listeners = [*self.listeners, listener]
                if self._stop_thread is None and self.transport.allows_threads:
                    self._start_thread()
            yield
        finally:
            with self._changing:
                self.listeners = [other for other in self.listeners if other is not listener]
                if not self.listeners and (stop := self._stop_thread) is not None:
                    self._stop_thread = None
                    stop()

    def _start_thread(self) -> None:
        stopped = threading.Lock()
        stopped.acquire()

        def run() -> None:
            while not stopped.acquire(timeout=self._pause()) and self.listeners:
                self.beat()

        def stop() -> None:
            stopped.release()
            thread.wait(2)  # A thread that is inside PyTorch when the interpreter ends aborts the process.

        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread once the program is exiting.
            thread = threads.Detached(run, needs_thread=True)
            self._stop_thread = stop

    def _pause_between_news_of_work(self) -> float:
        return min((listener.timeout for listener in self.listeners), default=math.inf) / 20

    def _pause(self) -> float:
        return min(max(0.25, self.transport.size / 1000), 2, max(0.01, self._pause_between_news_of_work()))

    def beat(self) -> None:
        has_doubt = any(listener.has_doubt() for listener in self.listeners)
        with self._talking:
            self._look_at_processes(grace=_SECONDS_AFTER_AN_END + self._pause())
            try:
                if self.has_met and not self._has_told_of_loss and (has_doubt or time.monotonic() >= self._next_try):
                    self._tell(has_doubt, self._listen())
            except RuntimeError:
                self._next_try = time.monotonic() + 10  # PyTorch logs each failure at length.
                if has_doubt:
                    self.lost = self.lost or "rank 0, or the store that the ranks share, is gone."
                    self._has_told_of_loss = True
        for listener in self.listeners:
            listener.look()

    def note_store_is_gone(self) -> None:
        """No answer can be on its way now, so the first process that has ended is lost at once."""
        with self._talking:
            self._look_at_processes(grace=0)

    def _look_at_processes(self, grace: float) -> None:
        for rank, process in self._processes.items():
            if process.has_ended():
                self._seconds_ended[rank] += self._pause()
        if self.lost is None and self._seconds_ended:
            first = max(self._seconds_ended, key=self._seconds_ended.__getitem__)
            if self._seconds_ended[first] > grace:
                self.lost = f"rank {first} has died: its process is gone."

    def _listen(self) -> set[int]:
        """Returns the neighbours that want an answer."""
        if (work := progress.last_work()) != self._own_work:
            self._own_work = work
            self._note_work(self.transport.rank)
        asking = set()
        for rank in self._neighbours:
            while data := self.transport.receive(PULSE_CHANNEL, rank):
                note = msgspec.msgpack.decode(data, type=_Note)
                self._seconds_silent[rank], self.lost = 0, self.lost or note.lost
                (self._left.add if note.has_left else self._left.discard)(rank)
                if note.has_worked:
                    self._note_work(rank)
                if note.has_doubt:
                    self._asked_at[rank] = time.monotonic()
                    asking.add(rank)
        return asking

    def _note_work(self, source: int) -> None:
        self._last_work = time.monotonic()
        self._not_told_of_work.update(rank for rank in self._neighbours if rank != source)

    def _tell(self, has_doubt: bool, asking: set[int]) -> None:
        now, pause = time.monotonic(), self._pause()
        doubting = {rank for rank, when in self._asked_at.items() if now - when < 4 * pause}
        to_ask = {rank for rank in self._neighbours if has_doubt or doubting - {rank}}
        for rank in self._neighbours:
            must_answer = rank in to_ask and (rank not in self._processes or rank in self._left)
            self._seconds_silent[rank] = self._seconds_silent[rank] + pause if must_answer else 0
            if self._seconds_silent[rank] > SECONDS_TO_ANSWER + 2 * pause:
                self.lost = self.lost or f"rank {rank} has died or left the run: it gives no sign of life."
        lost = self.lost
        for rank in self._neighbours:
            is_time = now - self._told_of_work[rank] >= self._pause_between_news_of_work()
            if has_worked := is_time and rank in self._not_told_of_work:
                self._not_told_of_work.remove(rank)
                self._told_of_work[rank] = now
            if has_worked or lost or rank in to_ask or rank in asking:
                self._send(rank, has_worked=has_worked, has_doubt=rank in to_ask)
        self._has_told_of_loss = lost is not None

    def _send(self, to: int, *, has_worked: bool = False, has_doubt: bool = False) -> None:
        note = _Note(has_worked, has_doubt, self.lost, self.transport.rank in self._left)
        self.transport.send(PULSE_CHANNEL, to, msgspec.msgpack.encode(note))
