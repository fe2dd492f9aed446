"""PyTorch's global random generators: the CPU's, and one for each CUDA device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from statekeep.adapters.generators import GlobalGenerator


def draw_seed(generator: torch.Generator | None = None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class GlobalTorchGenerator(GlobalGenerator):
    seed_index = 2

    def state(self) -> dict[str, Any]:
        states: dict[str, Any] = {"torch": np.array(torch.get_rng_state().numpy())}
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            states["cuda"] = [np.array(state.numpy()) for state in torch.cuda.get_rng_state_all()]
        return states

    def set_state(self, states: dict[str, Any]) -> None:
        if "torch" in states:
            torch.set_rng_state(torch.tensor(states["torch"], device="cpu"))
        if "cuda" in states:
            for device, state in enumerate(states["cuda"][: torch.cuda.device_count()]):
                torch.cuda.set_rng_state(torch.tensor(state, device="cpu"), device)

    def draw_seed(self) -> int:
        return draw_seed()

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        before = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would reseed CUDA too.
        try:
            yield
        finally:
            torch.set_rng_state(before)
