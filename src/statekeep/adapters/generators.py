"""Global random generators, and seeding them for one batch."""

import abc
import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

SEED_COUNT = 3
"""How many seeds a step stores for a loader: one for each global generator that there is an adapter for."""


class GlobalGenerator(abc.ABC):
    seed_index: int
    """Which of a loader's seeds is this generator's. Stored steps depend on it."""

    @abc.abstractmethod
    def state(self) -> dict[str, Any]:
        """NumPy arrays and plain values, under keys that no other generator uses."""

    @abc.abstractmethod
    def set_state(self, states: dict[str, Any]) -> None:
        """`states` may have other generators' keys too, and may lack this one's."""

    @abc.abstractmethod
    def draw_seed(self) -> int: ...

    @abc.abstractmethod
    def seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        """Seed it for the `with` block, and then put its state back."""


def same_states(a: Any, b: Any) -> bool:
    """Whether two states of a global generator are equal."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_states(a[key], b[key]) for key in a)
    return np.array_equal(a, b)


class Use(enum.IntEnum):
    """What a loader draws numbers for. Each use gets a stream of its own."""

    SAMPLING = 0
    STARTING = 1
    FETCHING = 2


def derive_seed(*numbers: int) -> int:
    """A seed that depends on all these numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0]) >> 1


class Seeds(NamedTuple):
    """A loader's seeds, and the generators that they are for. It is sent to loader workers."""

    numbers: Sequence[int]
    generators: Sequence[GlobalGenerator]

    @contextlib.contextmanager
    def applied(self, use: Use, *position: int) -> Iterator[None]:
        """Seed the global generators for this use and position, and then put their states back."""
        with contextlib.ExitStack() as stack:
            for generator in self.generators:
                index = generator.seed_index
                stack.enter_context(generator.seeded(derive_seed(self.numbers[index], index, use, *position)))
            yield
