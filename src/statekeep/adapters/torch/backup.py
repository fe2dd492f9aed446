"""Copy a module's attributes and tensors, so that what its load hooks did to them can be undone."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from statekeep.adapters import containers
from statekeep.adapters.torch import rehearsal
from statekeep.adapters.torch.composite_parts import is_composite

_is_lazy = torch.nn.parameter.is_lazy


class ModuleBackup:
    """It reaches tensors, NumPy arrays and standard containers, and leaves the insides of other objects alone."""

    def __init__(self, module: torch.nn.Module, *, is_quantized: bool) -> None:
        self._module, self._is_quantized = module, is_quantized

    @functools.cached_property
    def _parts(self) -> list[Any]:
        found: dict[int, Any] = {}
        for each in self._module.modules():
            found[id(each)] = each
            _add_parts(vars(each), found, 0)
        return list(found.values())

    @property
    def is_possible(self) -> bool:
        if self._is_quantized or not rehearsal.is_possible(self._module):
            return False
        return not any(torch.is_tensor(part) and not _is_lazy(part) and is_composite(part) for part in self._parts)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts if _has_values(part))

    def take(self) -> Callable[[], None]:
        steps = [_back_up(part) for part in self._parts]

        def put_back() -> None:
            for step in steps:
                step()

        return put_back


def _add_parts(value: Any, found: dict[int, Any], depth: int) -> None:
    if id(value) in found or depth > rehearsal.DEEPEST + 1:
        return
    if torch.is_tensor(value) or (type(value) is np.ndarray and value.flags.writeable):
        found[id(value)] = value
    elif type(value) in rehearsal.CONTAINERS or type(value) is tuple:
        if type(value) is not tuple:
            found[id(value)] = value
        for item in value.values() if isinstance(value, dict) else value:
            _add_parts(item, found, depth + 1)


def _has_values(part: Any) -> bool:
    return isinstance(part, np.ndarray) or (torch.is_tensor(part) and not _is_lazy(part) and not part.is_meta)


def _back_up(part: Any) -> Callable[[], object]:
    if isinstance(part, torch.nn.Module):
        return functools.partial(object.__setattr__, part, "__class__", type(part))
    if torch.is_tensor(part):
        return _back_up_tensor(part)
    if isinstance(part, np.ndarray):
        return functools.partial(np.copyto, part, part.copy())
    if isinstance(part, set):
        return functools.partial(_refill_set, part, set(part))
    is_sequence = isinstance(part, list | collections.deque)
    return functools.partial(containers.refill, part, dict(enumerate(part) if is_sequence else part))


def _refill_set(container: set[Any], members: set[Any]) -> None:
    container.clear()
    container.update(members)


def _back_up_tensor(tensor: torch.Tensor) -> Callable[[], None]:
    """A load may write to its memory, give it other memory, or give a lazy one another class."""
    cls, memory, gradient = type(tensor), tensor.data, tensor.grad if tensor.is_leaf else None
    values = memory.clone() if _has_values(tensor) else None

    def put_back() -> None:
        if memory.is_meta and not tensor.is_meta:
            on_meta = memory.as_subclass(cls).requires_grad_(tensor.requires_grad)
            vars(on_meta).update(vars(tensor))
            torch.utils.swap_tensors(tensor, on_meta)  # type: ignore[no-untyped-call]
            return
        tensor.data = memory
        tensor.__class__ = cls
        if gradient is not None:
            tensor.grad = gradient
        is_expanded = 0 in memory.stride() and not memory.is_contiguous()  # PyTorch writes to no such tensor.
        if values is not None and not is_expanded:
            with torch.inference_mode(memory.is_inference()):
                memory.copy_(values)

    return put_back
