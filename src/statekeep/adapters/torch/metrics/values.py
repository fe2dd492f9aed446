"""Read a metric's running values, and put them back. A metric that does not fit is left alone, with a warning."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from statekeep.adapters.base import MatchContext
from statekeep.adapters.torch.metrics import private
from statekeep.errors import printable
from statekeep.snapshot import running
from statekeep.snapshot.tree import Branch, Node


def are_in_use() -> bool:
    return hasattr(sys.modules.get("torchmetrics"), "MetricTracker")


def _is(module: object, *class_names: str) -> bool:
    return isinstance(module, tuple(getattr(sys.modules["torchmetrics"], name) for name in class_names))


def _is_metric(module: object) -> bool:
    return _is(module, "Metric", "MetricCollection", "MetricTracker")


def outermost(modules: Iterable[tuple[str, torch.nn.Module]]) -> dict[str, torch.nn.Module]:
    """By path, the metrics that are no part of another. `modules` has parents first."""
    found: dict[str, torch.nn.Module] = {}
    inside: tuple[str, ...] = ()
    for path, module in modules:
        if _is_metric(module) and not path.startswith(inside):
            found[path], inside = module, (f"{path}.".lstrip("."),)
    return found


def _kind(module: torch.nn.Module) -> str:
    """Equal for two metrics if one can go on from the other's values."""
    if _is(module, "MetricCollection"):
        return f"{type(module).__name__}({', '.join(_children(module))}, compute_groups={private.grouping(module)})"
    states = (f"{name}{list(getattr(first, 'shape', ()))}" for name, first in private.defaults(module).items())
    return f"{type(module).__name__}({', '.join(states)})"


def _children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: child for name, child in module.named_children() if any(map(_is_metric, child.modules()))}


def read(module: torch.nn.Module) -> dict[str, Any]:
    """No tensor is copied."""
    values = private.own_states(module) | {name: getattr(module, name) for name in private.counters(module)}
    children = {name: read(child) for name, child in _children(module).items()}
    return {"kind": _kind(module), "values": values} | ({"children": children} if children else {})


def plan(module: torch.nn.Module, name: str, context: MatchContext) -> Callable[[], None]:
    """`name` is that of its running values. Call the result once the arrays have been read."""
    if (stored := context.stored.branches.get(name)) is None:
        if not all(map(private.is_in_state_dict, module.modules())):
            context.note_missing(name)
        return lambda: None
    _warn_of_misfits(module, stored, running.metric_name(name), context)
    make = context.plan_build(name, running.with_arrays(stored), None)
    return lambda: _write(module, make())


def _warn_of_misfits(module: torch.nn.Module, stored: Node, name: str, context: MatchContext) -> None:
    items = stored.items if type(stored) is Branch else {}
    if (found := items.get("kind")) != _kind(module):
        context.note_warning(
            f"has {printable(found or 'nothing')} for the metric {printable(name)}, which is a {_kind(module)}. "
            "It keeps the running values that it has."
        )
    children = items["children"].items if type(items.get("children")) is Branch else {}
    for key, child in _children(module).items():
        if key in children:
            _warn_of_misfits(child, children[key], f"{name}.{key}".lstrip("."), context)


def _write(module: Any, stored: dict[str, Any]) -> None:
    children = stored.get("children", {})
    if stored.get("kind") == _kind(module):
        if _is(module, "MetricTracker") and children:
            _set_steps(module, len(children) - 1)
        for name in (*private.defaults(module), *private.counters(module)):
            if name in stored.get("values", ()):
                setattr(module, name, _own_copy(stored["values"][name], _device_for(module, name)))
        if _is(module, "Metric"):
            private.forget_results(module)
    for key, child in _children(module).items():
        if key in children:
            _write(child, children[key])


def _set_steps(tracker: Any, count: int) -> None:
    while tracker.n_steps < count:
        tracker.increment()
    while tracker.n_steps > count:
        delattr(tracker, list(_children(tracker))[-1])


def _device_for(metric: Any, name: str) -> Any:
    is_list = isinstance(getattr(metric, name), list)
    return "cpu" if not _is(metric, "Metric") or (is_list and metric.compute_on_cpu) else metric.device


def _own_copy(value: Any, device: Any) -> Any:
    """Metrics that shared a tensor when they were saved may now each add to it."""
    if type(value) is list:
        return [_own_copy(item, device) for item in value]
    return value.to(device, copy=True) if torch.is_tensor(value) else value
