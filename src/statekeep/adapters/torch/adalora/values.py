"""Read an allocator's scores and its rank pattern, and put them back. If they do not fit, there is a warning."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from statekeep.adapters.base import MatchContext
from statekeep.adapters.torch.adalora import private
from statekeep.errors import printable
from statekeep.snapshot import running
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node

_PATTERN = "rank_pattern"


def tuners(modules: Mapping[str, torch.nn.Module]) -> dict[str, torch.nn.Module]:
    """By path, the modules that have an allocator."""
    if "peft" not in sys.modules:
        return {}
    return {path: module for path, module in modules.items() if private.has_allocator(module)}


def read(tuner: torch.nn.Module) -> dict[str, Any]:
    """No tensor is copied."""
    return {**private.scores(tuner), _PATTERN: private.config(tuner).rank_pattern}


def plan(tuner: torch.nn.Module, name: str, context: MatchContext, *, is_expected: bool) -> Callable[[], None]:
    """`name` is that of its running values. Call the result once the arrays have been read."""
    stored = running.with_arrays(context.stored.branches.get(name))
    if _fits(tuner, stored):
        make = context.plan_build(name, stored, None)
        return lambda: _write(tuner, make())
    context.mark_used(name)
    if (is_expected or stored is not None) and not context.stored.is_excluded(name):
        place = printable(running.metric_name(name) or "the target")
        context.note_warning(
            f"holds no scores that fit AdaLoRA's rank allocator in {place}. "
            "It keeps its own and its rank_pattern, so update_and_allocate will not go on as in the saved model."
        )
    return lambda: None


def _fits(tuner: torch.nn.Module, stored: Node) -> bool:
    if type(stored) is not Branch or stored.items.keys() != {*private.SCORES, _PATTERN}:
        return False
    shapes = {name: tuple(parameter.shape) for name, parameter in private.parameters(tuner).items()}
    return all(
        type(scores := stored.items[kind]) is Branch
        and all(type(node) is Array and node.shape == shapes.get(name) for name, node in scores.items.items())
        for kind in private.SCORES
    )


def _write(tuner: torch.nn.Module, stored: dict[str, Any]) -> None:
    parameters = private.parameters(tuner)

    def placed(scores: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {name: torch.as_tensor(score, device=parameters[name].device) for name, score in scores.items()}

    private.set_scores(tuner, {kind: placed(stored[kind]) for kind in private.SCORES})
    private.config(tuner).rank_pattern = stored[_PATTERN]
