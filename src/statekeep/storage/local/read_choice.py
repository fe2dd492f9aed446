"""Choose, by the time that each has just taken, between a read straight into an array and one through a buffer.

A buffer is a few huge pages, and an array may be thousands of scattered ones. A virtual disk can take so long over
each page that a copy is the cheaper. That differs from one array to the next.
"""

import collections
import statistics
import threading

_SAMPLE = 5
_PAUSE = 64
"""How many reads go through a buffer before reading straight is tried again."""

_MARGIN = 1.5
"""Reading straight takes less CPU time, and timings are noisy, so it may seem this much slower."""


class ReadChoice:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._straight = collections.deque[float](maxlen=_SAMPLE)
        self._buffered = collections.deque[float](maxlen=_PAUSE)
        self._buffered_to_go = 0
        self._lock = threading.Lock()

    @property
    def reads_straight(self) -> bool:
        return self._buffered_to_go <= 0

    def note(self, seconds_per_byte: float, *, was_straight: bool) -> None:
        """Note a read that could have gone either way."""
        with self._lock:
            if not was_straight:
                self._buffered.append(seconds_per_byte)
                self._buffered_to_go -= 1
            elif self.reads_straight:
                self._straight.append(seconds_per_byte)
                if len(self._straight) == _SAMPLE:
                    self._judge()

    def _judge(self) -> None:
        if not self._buffered:
            self._buffered_to_go = 2 * _SAMPLE
        elif statistics.median(self._straight) > _MARGIN * statistics.median(self._buffered):
            self._buffered_to_go = _PAUSE
        self._straight.clear()
