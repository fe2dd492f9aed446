"""Random generators: those in a state, and the global ones."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from statekeep.frameworks.base import Opened

SAMPLING, STARTING, FETCHING = range(3)
"""The uses of a loader's seed. Each gets a stream of its own."""


def open_generator(value: Any) -> Opened | None:
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        opened = Opened("dict", _python_state(value), load=lambda state: _set_python_state(value, state))
    elif numpy and isinstance(value, numpy.RandomState):
        opened = Opened("dict", value.get_state(legacy=False), load=value.set_state)
    elif numpy and isinstance(value, numpy.Generator | numpy.BitGenerator):
        bits = getattr(value, "bit_generator", value)
        opened = Opened("dict", bits.state, load=lambda state: setattr(bits, "state", state))
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        opened = Opened("dict", {"state": value.get_state()}, load=lambda new: value.set_state(new["state"]))
    else:
        return None
    opened.role, opened.per_rank, opened.fixed = "stateful", True, frozenset({"bit_generator"})
    return opened


def _python_state(generator: Any) -> dict[str, Any]:
    version, words, gauss_next = generator.getstate()
    return {"version": version, "state": np.array(words, np.uint32), "gauss_next": gauss_next}


def _set_python_state(generator: Any, state: dict[str, Any]) -> None:
    generator.setstate((state["version"], tuple(state["state"].tolist()), state["gauss_next"]))


def global_states() -> dict[str, Any]:
    """The state of Python's, NumPy's and PyTorch's global generators, in NumPy arrays and plain values."""
    states: dict[str, Any] = {"python": _python_state(random), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        states["torch"] = np.array(torch.get_rng_state().numpy())
        if torch.cuda.is_initialized():
            states["cuda"] = [np.array(state.numpy()) for state in torch.cuda.get_rng_state_all()]
    return states


def set_global_states(states: dict[str, Any]) -> None:
    _set_python_state(random, states["python"])
    np.random.set_state(states["numpy"])
    if (torch := sys.modules.get("torch")) and "torch" in states:
        torch.set_rng_state(torch.tensor(states["torch"], device="cpu"))
        for device, state in enumerate(states["cuda"][: torch.cuda.device_count()] if "cuda" in states else ()):
            torch.cuda.set_rng_state(torch.tensor(state, device="cpu"), device)


def derive(*numbers: int) -> int:
    """A seed that depends on all these numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0]) >> 1


@contextlib.contextmanager
def seeded(seeds: Sequence[int], *position: int) -> Iterator[None]:
    """Run with the Python, NumPy and PyTorch CPU generators seeded for this position, then put them back."""
    torch = sys.modules.get("torch")
    before = random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state()
    python_seed, numpy_seed, torch_seed = (derive(seed, i, *position) for i, seed in enumerate(seeds))
    random.seed(python_seed)
    np.random.seed(divmod(numpy_seed, 1 << 32))
    if torch:
        torch.default_generator.manual_seed(torch_seed)  # `torch.manual_seed` would reseed CUDA too.
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        if torch:
            torch.set_rng_state(before[2])
