"""The object that `run.epochs`, `run.batches` and `run.steps` return."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from statekeep.run.journal import Event, Kind

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Visit:
    """What is known of one loop while the program is in it."""

    event: Event | None = None
    """None until the loop has begun."""
    is_paused: bool = False
    """Whether a `for` statement over it was left. If the program holds the loop under a name, it may still go on."""
    is_wrapped: bool = False
    """Whether a generator drives it, as a progress bar's does. Then a `break` may go unseen."""
    displaced_by: Kind | None = None
    """The loop at whose start this one was taken to have been left."""
    items_left: int | None = None


class Loop(Iterator[T]):
    """An iterator with a length. Each `for` statement gets a handle of its own, whose end shows a `break`."""

    def __init__(
        self,
        items: Generator[T, None, None],
        visit: Visit,
        length: Callable[[], int | None],
        pause: Callable[[Visit], None],
    ) -> None:
        self._items, self._visit, self._length, self._pause = items, visit, length, pause

    def __next__(self) -> T:
        self._visit.is_paused = False
        return next(self._items)

    def __iter__(self) -> Iterator[T]:
        self._visit.is_paused = False
        self._visit.is_wrapped = bool(sys._getframe(1).f_code.co_flags & inspect.CO_GENERATOR)
        try:
            for item in self._items:  # noqa: UP028 - `yield from` would close the loop along with the handle.
                yield item
        except GeneratorExit:
            self._pause(self._visit)
            raise

    def __len__(self) -> int:
        if (length := self._visit.items_left if self._visit.event else self._length()) is None:
            raise TypeError("The loop's loader has no length.")
        return max(0, length)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._items.close()
