"""Signs of life between the ranks: whether any is getting on with its work, and whether all are still there.

The ranks form a tree. Each has a thread that talks only to its neighbours and passes their news on, so a rank's traffic
does not grow with the job. Nothing is sent while there is no news.
"""

import collections
import contextlib
import enum
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from statekeep.distributed.transports.base import PULSE_CHANNEL, Transport, poll
from statekeep.runtime import progress, threads

T = TypeVar("T")

_CHILDREN = 16


class Doubt(enum.IntEnum):
    """How much reason a rank has to ask whether the others are still there."""

    NONE = 0
    SOME = 1
    """The job must stop. But a rank may be in a call of the program's that keeps its other threads from running."""
    MUCH = 2
    """A connection has failed, or the job must stop and is only waiting for its ranks."""


SECONDS_TO_ANSWER = {Doubt.SOME: 15.0, Doubt.MUCH: 4.0}


class _Note(msgspec.Struct, array_like=True):
    """Any note shows that its sender is there. The fields speak for all the ranks on the sender's side of the tree."""

    has_worked: bool = False
    doubt: Doubt = Doubt.NONE
    lost: str | None = None


class Listener:
    """A reason for the thread to run."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout

    def doubt(self) -> Doubt:
        return Doubt.NONE

    def note_loss(self, lost: str) -> None:
        """Called again and again from the thread, once a rank is lost."""


class Pulse:
    def __init__(self, transport: Transport) -> None:
        self._transport, rank = transport, transport.rank
        children = range(rank * _CHILDREN + 1, min((rank + 1) * _CHILDREN + 1, transport.size))
        self._neighbours = [*children, (rank - 1) // _CHILDREN] if rank else [*children]
        self.lost: str | None = None
        """Says which rank is gone, once one is. That is for good."""
        self.listeners: list[Listener] = []
        self._changing, self._beating = threading.RLock(), threading.Lock()
        self._stop_thread: Callable[[], None] | None = None
        self._last_work, self._own_work = -math.inf, progress.work_done()
        self._not_told_of_work: set[int] = set()
        self._told_of_work = dict.fromkeys(self._neighbours, -math.inf)
        self._doubts: dict[int, tuple[Doubt, float]] = {}
        """What each neighbour last asked, and when."""
        self._silence: collections.defaultdict[int, float] = collections.defaultdict(float)
        """For how long each has been asked in vain. Time in which this process could not listen does not count."""
        self._has_told_of_loss = False
        self._next_try = -math.inf

    def wait(self, attempt: Callable[[], T], timeout: float, since: float) -> T:
        """Poll until `attempt` gives something, a rank is lost, or no rank has done any work for `timeout`."""
        return poll(attempt, lambda: self.is_in_vain(timeout, since), self._transport.size)

    def is_in_vain(self, timeout: float, since: float) -> bool:
        return self.lost is not None or time.monotonic() > max(since, self._last_work) + timeout

    @contextlib.contextmanager
    def beating_for(self, listener: Listener) -> Iterator[None]:
        try:
            with self._changing:
                self.listeners = [*self.listeners, listener]
                if self._stop_thread is None and self._transport.allows_threads:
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
                with self._beating:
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
        return min(max(0.25, self._transport.size / 1000), 2, max(0.01, self._pause_between_news_of_work()))

    def beat(self) -> None:
        doubt = max((listener.doubt() for listener in self.listeners), default=Doubt.NONE)
        try:
            is_time = doubt or time.monotonic() >= self._next_try
            if is_time and self._transport.is_isolated and not self._has_told_of_loss:
                self._tell(doubt, self._listen())
        except RuntimeError:
            self._next_try = time.monotonic() + 10  # PyTorch logs each failure at length.
            if doubt:
                self.lost = self.lost or "rank 0, or the store that the ranks share, is gone."
                self._has_told_of_loss = True
        if self.lost is not None:
            for listener in self.listeners:
                listener.note_loss(self.lost)

    def _listen(self) -> set[int]:
        """Returns the neighbours that want an answer."""
        if (work := progress.work_done()) != self._own_work:
            self._own_work = work
            self._note_work(self._transport.rank)
        asking = set()
        for rank in self._neighbours:
            while data := self._transport.receive(PULSE_CHANNEL, rank):
                note = msgspec.msgpack.decode(data, type=_Note)
                self._silence[rank], self.lost = 0, self.lost or note.lost
                if note.has_worked:
                    self._note_work(rank)
                if note.doubt:
                    self._doubts[rank] = note.doubt, time.monotonic()
                    asking.add(rank)
        return asking

    def _note_work(self, source: int) -> None:
        self._last_work = time.monotonic()
        self._not_told_of_work.update(rank for rank in self._neighbours if rank != source)

    def _tell(self, own_doubt: Doubt, asking: set[int]) -> None:
        now, pause = time.monotonic(), self._pause()
        recent = {rank: doubt for rank, (doubt, when) in self._doubts.items() if now - when < 4 * pause}
        doubts = {to: max([own_doubt, *(recent[rank] for rank in recent if rank != to)]) for to in self._neighbours}
        for rank, doubt in doubts.items():
            self._silence[rank] = self._silence[rank] + pause if doubt else 0
            if doubt and self._silence[rank] > SECONDS_TO_ANSWER[doubt] + 2 * pause:
                self.lost = self.lost or f"rank {rank} has died or left the run: it gives no sign of life."
        for rank, doubt in doubts.items():
            is_time = now - self._told_of_work[rank] >= self._pause_between_news_of_work()
            if has_worked := is_time and rank in self._not_told_of_work:
                self._not_told_of_work.remove(rank)
                self._told_of_work[rank] = now
            if has_worked or doubt or self.lost or rank in asking:
                self._transport.send(PULSE_CHANNEL, rank, msgspec.msgpack.encode(_Note(has_worked, doubt, self.lost)))
        self._has_told_of_loss = self.lost is not None


@functools.cache
def pulse_of(transport: Transport) -> Pulse:
    return Pulse(transport)
