"""Load a module whose state dict has `Shard`s, which PyTorch's own code does not take for tensors."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from statekeep.adapters.shard import Shard, unmarked
from statekeep.adapters.torch import private


@contextlib.contextmanager
def taking_shards(module: torch.nn.Module, state: Mapping[str, Any]) -> Iterator[None]:
    """The module's own hooks get what its `state_dict` gave. The marks that they leave come off after them."""
    with contextlib.ExitStack() as hooks:
        if any(isinstance(entry, Shard) for entry in state.values()):
            for each in module.modules():
                hooks.enter_context(each.register_load_state_dict_pre_hook(_take_marks_off))  # type: ignore[no-untyped-call]
        yield


def _take_marks_off(_module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key, entry in state.items():
        if key.startswith(prefix) and "." not in key[len(prefix) :] and not key.endswith(private.EXTRA_STATE_SUFFIX):
            state[key] = unmarked(entry)
