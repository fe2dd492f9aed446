"""The global generators of PyTorch's devices. A state goes back to the device that now does its device's work."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from statekeep.errors import warn


@functools.cache
def _kinds() -> tuple[str, ...]:
    """Each is the name of a module in `torch`."""
    kinds = ["cuda", "xpu", "mps"]
    with contextlib.suppress(AttributeError, RuntimeError):  # With no accelerator, PyTorch 2.6 raises.
        kinds += [found.type] if (found := torch.accelerator.current_accelerator()) else []
    return tuple(kind for kind in dict.fromkeys(kinds) if hasattr(getattr(torch, kind, None), "set_rng_state"))


def _has_started(module: Any) -> bool:
    return bool(module.is_initialized() if hasattr(module, "is_initialized") else module.device_count())


def _current(module: Any) -> int:
    return int(module.current_device()) if hasattr(module, "current_device") else 0


@functools.cache
def _in_use(kind: str, current: int) -> tuple[int, ...]:
    """The devices that hold memory, with the current one first.

    It is looked up once, so that every launch looks at the same point of the program, and a state that is put back
    within one launch never moves.
    """
    module = getattr(torch, kind)
    numbers = range(module.device_count()) if hasattr(module, "memory_reserved") else ()
    return tuple(sorted(filter(lambda at: module.memory_reserved(at), numbers), key=current.__ne__)) or (current,)


def states() -> dict[str, Any]:
    """By the kind of device."""
    found = {}
    for kind in _kinds():
        if _has_started(module := getattr(torch, kind)):
            found[kind] = {
                "current": (current := _current(module)),
                "in_use": list(_in_use(kind, current)),
                "states": [np.array(module.get_rng_state(at).numpy()) for at in range(module.device_count())],
            }
    return found


def set_states(saved: Mapping[str, Any]) -> None:
    for kind in _kinds():
        if kind not in saved:
            continue
        module, own = getattr(torch, kind), saved[kind]
        if isinstance(own, list):  # Early releases stored the states alone.
            own = {"current": 0, "in_use": [], "states": own}
        by_device = dict(enumerate(own["states"][: module.device_count()]))
        moves = _moves(kind, own["current"], own["in_use"])
        by_device |= {new: own["states"][old] for old, new in moves.items()}
        for number, state in by_device.items():
            module.set_rng_state(torch.tensor(state, device="cpu"), number)
        if lost := [f"{kind}:{old}" for old in own["in_use"] if old not in moves]:
            warn(
                f"The checkpoint was saved by a job that used {', '.join(lost)}, and no device has taken its place. "
                "Its random numbers do not go on from where they were, so the run is no longer bit-identical."
            )


def _moves(kind: str, saved_current: int, saved: list[int]) -> dict[int, int]:
    """For each device that was in use, the one that has its place now, if any has."""
    module = getattr(torch, kind)
    if _has_started(module):
        now = _in_use(kind, current := _current(module))
        is_nested = set(saved) <= set(now) or set(now) <= set(saved)  # As when one launch has a stray tensor.
        if set(saved) != set(now) and (current != saved_current or not is_nested):
            return dict(zip(saved, now, strict=False))
    return {number: number for number in saved if number < module.device_count()}
