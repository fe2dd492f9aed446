"""Restore an optimizer, fresh or not, with each slot going to its own parameter."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from statekeep.frameworks import torch_tensors
from statekeep.frameworks.base import Opened
from statekeep.state.arrays import Array
from statekeep.state.tree import Branch, Node, key_name

if TYPE_CHECKING:
    from statekeep.frameworks.planning import Plan

# The slots of PyTorch's own optimizers that have their parameter's shape. Others, such as Adafactor's, do not.
_SHAPED = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "acc_delta"}
    | {"sum", "exp_inf", "ax", "prev", "step_size"}
)


class OptimizerPlan:
    def __init__(self, plan: "Plan", opened: Opened, name: str | None, prefix: str) -> None:
        self._plan, self._name, self._prefix = plan, name, prefix
        self._optimizer = opened.source
        self._groups = opened.items["param_groups"]
        self._parameters = list(opened.parameters or ())
        self._settings: list[dict[str, Callable[[], Any]]] = [{} for _ in self._groups]
        self._slots: dict[int, dict[Any, Callable[[], Any]]] = {}
        self._fits = False

    def match(self) -> None:
        """Called once the whole target has been walked, when the parameters' names are known."""
        plan, where = self._plan, f"{self._prefix}param_groups"
        stored = plan.branches.get(where)
        if stored is None and not plan.miss(where):
            return
        groups = [plan.branches.get(f"{where}/{i}") for i in range(len(stored.items))] if stored else []
        keys = [_as_list(group.items.get("params")) if group else None for group in groups]
        if stored is None or None in keys:  # They were left out on purpose, so go by the target's.
            keys = [group["params"] for group in self._groups]
        slots = [(number, key) for number, group in enumerate(keys) for key in group or ()]
        order = self._pair(len(slots), where)
        origins = order and self._origins(order, slots, len(keys), where)
        if order is None or origins is None:
            plan.consume(self._name)
            return
        self._fits = True
        for group, origin, settings in zip(self._groups, origins, self._settings, strict=True):
            for key, node in found.items.items() if (found := plan.branches.get(f"{where}/{origin}")) else ():
                take = plan.take(f"{where}/{origin}/{key}", node, group.get(key))
                if key not in ("params", "param_names"):
                    settings[key] = take
        for index, position in enumerate(order):
            self._match_slots(index, f"{self._prefix}state/{key_name(slots[position][1])}")
        if f"{self._prefix}state" in plan.leaves:
            plan.consume(f"{self._prefix}state")

    def _pair(self, count: int, where: str) -> list[int] | None:
        """For each parameter, its position in the stored optimizer: by name where both have one."""
        plan = self._plan
        if count != len(self._parameters):
            plan.mismatch(where, f"{count} parameters in the file, {len(self._parameters)} in the target")
            return None
        branch = plan.branches.get(self._name)
        names = branch.attrs.get("parameters") if branch else None
        names = names if isinstance(names, list) and len(names) == count else [None] * count
        stored = {array: i for i, name in enumerate(names) if type(array := plan.leaves.get(name)) is Array}
        by_name = {name: i for i, name in enumerate(names) if name}
        wanted = [plan.name_of(parameter) for parameter in self._parameters]
        order = [by_name.get(name, stored.get(plan.leaves.get(name))) if name else None for name in wanted]  # type: ignore[arg-type]
        spare = iter(sorted(set(range(count)) - set(order)))
        paired = [next(spare) if position is None else position for position in order]
        for name, position, known in zip(wanted, paired, order, strict=True):
            if known is None and name in plan.leaves and names[position] in plan.leaves:
                plan.mismatch(where, f"{name} is in the target's optimizer, and {names[position]} in the file's")
                return None
        return paired

    def _origins(self, order: list[int], slots: list[tuple[int, Any]], count: int, where: str) -> list[int] | None:
        """For each group, the stored group that held its parameters."""
        positions, origins = iter(order), []
        for number, group in enumerate(self._groups):
            held = {slots[next(positions)][0] for _ in group["params"]} or {number}
            origins.append(min(held) if len(held) == 1 else -1)
        if sorted(origins) != list(range(count)):
            self._plan.mismatch(where, "the parameters are grouped otherwise in the file than in the target")
            return None
        return origins

    def _match_slots(self, index: int, where: str) -> None:
        plan, parameter = self._plan, self._parameters[index]
        existing = self._optimizer.state.get(parameter, {})
        name = plan.name_of(parameter)
        saved = plan.leaves.get(name) if name else None
        same_dtype = type(saved) is Array and torch_tensors.torch_dtype(saved.dtype) == parameter.dtype
        stored = plan.branches.get(where, Branch("dict", {})).items
        if where in plan.leaves:
            plan.consume(where)
        kept = {key: _constant(value) for key, value in existing.items() if plan.is_gap(f"{where}/{key}")}
        for key, node in stored.items():
            wanted = existing[key].shape if torch.is_tensor(existing.get(key)) else parameter.shape
            if type(node) is Array and key in _SHAPED and node.shape and node.shape != tuple(wanted):
                if name is None or not plan.is_gap(name):
                    plan.mismatch(f"{where}/{key}", f"shape {node.shape} in the file, {tuple(wanted)} in the target")
                plan.consume(where)
                if existing:
                    self._slots[index] = {key: _constant(value) for key, value in existing.items()}
                return
        for key, node in stored.items():
            kept[key] = self._slot(f"{where}/{key}", key, node, parameter, existing.get(key), same_dtype)
        if kept:
            self._slots[index] = kept

    def _slot(self, name: str, key: str, node: Node, parameter: Any, old: Any, same_dtype: bool) -> Callable[[], Any]:
        dtype = torch_tensors.torch_dtype(node.dtype) if type(node) is Array else None
        if dtype is None or node.kind in ("scalar", "bytes"):
            return self._plan.take(name, node, None)
        as_stored = same_dtype or not node.shape or getattr(old, "dtype", None) == dtype
        if dtype.is_floating_point and parameter.is_floating_point() and not as_stored:
            dtype = parameter.dtype
        if torch.is_tensor(old) and not old.is_meta and (tuple(old.shape), old.dtype) == (node.shape, dtype):
            target = torch_tensors.TENSOR.target(old, False)._replace(finish=lambda: old)
        elif node.shape == tuple(parameter.shape) and key != "step":
            target = torch_tensors.slot_like(parameter, dtype)
        else:
            node.check()
            target = torch_tensors.new(node) or old
        self._plan.fill(name, node, target)
        return target.finish  # type: ignore[return-value]

    def commit(self) -> Any:
        if self._fits:
            keys = [key for group in self._groups for key in group["params"]]
            state = {index: {key: make() for key, make in slots.items()} for index, slots in self._slots.items()}
            groups = [
                {**group, **{key: make() for key, make in settings.items()}}
                for group, settings in zip(self._groups, self._settings, strict=True)
            ]
            self._optimizer.load_state_dict({"state": {keys[i]: state[i] for i in state}, "param_groups": groups})
            # `load_state_dict` casts every slot to its parameter's dtype, master weights and counters too.
            for index, slots in state.items():
                loaded = self._optimizer.state[self._parameters[index]]
                for key, value in slots.items():
                    if (
                        torch.is_tensor(value)
                        and key != "step"
                        and getattr(loaded.get(key), "dtype", None) not in (None, value.dtype)
                    ):
                        loaded[key] = value.to(loaded[key].device)
        return self._optimizer


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _as_list(node: Node) -> list[Any] | None:
    if type(node) is Array:
        return list(node.numpy().reshape(-1).tolist())
    return list(node) if isinstance(node, list | tuple) else None
