"""PyTorch's global random generators: the CPU's, and those of its devices."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from statekeep.adapters.generators import GlobalGenerator
from statekeep.adapters.torch import device_generators


def draw_seed(generator: torch.Generator | None = None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class GlobalTorchGenerator(GlobalGenerator):
    seed_index = 2

    def state(self) -> dict[str, Any]:
        return {"torch": np.array(torch.get_rng_state().numpy()), **device_generators.states()}

    def set_state(self, states: dict[str, Any]) -> None:
        if "torch" in states:
            torch.set_rng_state(torch.tensor(states["torch"], device="cpu"))
        device_generators.set_states(states)

    def draw_seed(self) -> int:
        return draw_seed()

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        before = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would reseed the devices too.
        try:
            yield
        finally:
            torch.set_rng_state(before)
