"""Python's own random generators, the plain values that need a tag, and objects that need no framework."""

import contextlib
import enum
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from statekeep.adapters.base import Adapter, LiveBranch, generator_branch
from statekeep.adapters.configs import omegaconf, pydantic
from statekeep.adapters.generators import GlobalGenerator
from statekeep.adapters.stand_ins import StandIn
from statekeep.snapshot.values import Tagged, class_name, is_key


def _state(generator: Any) -> dict[str, Any]:
    version, words, gauss_next = generator.getstate()
    return {"version": version, "state": np.array(words, np.uint32), "gauss_next": gauss_next}


def _set_state(generator: Any, state: dict[str, Any]) -> None:
    generator.setstate((state["version"], tuple(state["state"].tolist()), state["gauss_next"]))


class _GlobalRandom(GlobalGenerator):
    seed_index = 0

    def state(self) -> dict[str, Any]:
        return {"python": _state(random)}

    def set_state(self, states: dict[str, Any]) -> None:
        if "python" in states:
            _set_state(random, states["python"])

    def draw_seed(self) -> int:
        return random.getrandbits(63)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        before = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(before)


class PythonAdapter(Adapter):
    global_generator = _GlobalRandom()

    def as_plain(self, value: Any) -> Any:
        """A class, an enum's member, or an instance of a subclass of a scalar type."""
        if isinstance(value, type):
            return Tagged("class", class_name(value))
        if isinstance(value, enum.Enum):
            return Tagged("enum", value.value if is_key(value.value) else value.name)
        if isinstance(value, np.generic) and not isinstance(value, str | bytes):
            return None
        if isinstance(value, str):
            return str.__str__(value)
        return next((base(value) for base in (int, float, bytes) if isinstance(value, base)), None)  # type: ignore[arg-type]

    def as_branch(self, value: Any) -> LiveBranch | None:
        if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            return generator_branch(_state(value), lambda state: _set_state(value, state))
        if isinstance(value, StandIn):
            return value.branch
        return omegaconf.as_branch(value) or pydantic.as_branch(value)
