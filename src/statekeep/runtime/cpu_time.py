"""Add up the CPU time of work that is spread over threads, apart from the program's own."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Iterator

_meter: "contextvars.ContextVar[CpuMeter | None]" = contextvars.ContextVar("meter", default=None)


class CpuMeter:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._lock = threading.Lock()

    def add(self, seconds: float) -> None:
        with self._lock:
            self.seconds += seconds


@contextlib.contextmanager
def counted(meter: CpuMeter | None = None) -> Iterator[None]:
    """Count this thread's time, and that of the threads which `for_each` starts inside. Those give no meter."""
    meter, started = meter or _meter.get(), time.thread_time()
    token = _meter.set(meter)
    try:
        yield
    finally:
        _meter.reset(token)
        if meter is not None:
            meter.add(time.thread_time() - started)
