"""What PyTorch does not document of its optimizers."""

from collections.abc import Callable
from typing import Any


def load_pre_hooks(optimizer: object) -> list[Callable[[Any, Any], Any]]:
    """A wrapper that never called `Optimizer.__init__` has none."""
    return list(vars(optimizer).get("_optimizer_load_state_dict_pre_hooks", {}).values())
