"""Python's cycle collector."""

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Hold the cycle collector off while a tree is built: on large ones its passes cost more than the work.

    Only the main thread does so, so that a background write never changes the setting under its program.
    """
    pause = gc.isenabled() and threading.current_thread() is threading.main_thread()
    if pause:
        gc.disable()
    try:
        yield
    finally:
        if pause:
            gc.enable()
