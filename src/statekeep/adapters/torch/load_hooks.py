"""Find out what a model's load hooks make of a file, before anything is changed.

A *host* is a module that has such a hook, or overrides a method that loads. Where its entries differ from the file's, a
rehearsal decides whether it takes them. Where they do not, it must still see its old values beside the new ones, so
only those that it merely copies are read in place.
"""

import bisect
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from statekeep.adapters.base import MatchContext
from statekeep.adapters.torch import composite_parts, private, rehearsal, tensors, wrappers
from statekeep.adapters.torch.module_names import Names
from statekeep.snapshot import composites
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, key_name

_WRAPPERS = ("torch.distributed.", "torch._dynamo.")
"""Their hooks only undo their own names and sharding, and may talk to other ranks."""

_LEAVE_VALUES_ALONE = ("torch.", "bitsandbytes.")

_MOST_TO_COPY = 32 << 20
"""A host that fits is rehearsed only to save more memory than this, so that most hooks run just once."""


@dataclasses.dataclass
class Plan:
    """How to give a model the file's entries. Any name that is not here is read in place."""

    copied: set[str] = dataclasses.field(default_factory=set)
    """To be matched as usual, and read into copies."""
    handed: dict[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)
    """To be handed over as the file has them, whatever the model has."""
    settled: set[str] = dataclasses.field(default_factory=set)
    """The model's entries that are not to be matched."""
    withheld: set[str] = dataclasses.field(default_factory=set)
    """The model's entries that `load_state_dict` must not find."""
    to_allocate: set[str] = dataclasses.field(default_factory=set)
    """Those on the `meta` device that a hook will fill."""
    of_stored_version: set[str] = dataclasses.field(default_factory=set)
    """The modules whose entries are not what they would save, so that their own version must not stand in."""
    is_strict: bool = True


class Planner:
    def __init__(
        self, names: Names, items: Mapping[str, Any], stored: Branch, prefix: str, context: MatchContext
    ) -> None:
        """`items` are the model's entries, less those that are matched in any shape."""
        self._names, self._items, self._prefix, self._context = names, items, prefix, context
        keys = (key_name(key).partition("/")[0] for key in stored.items)  # A flat file has nested entries' whole names.
        self._stored = {key: context.stored[prefix + key] for key in keys}
        self._versions = stored.attrs.get("_metadata", {})
        self._plan = Plan()

    def plan(self, any_shape: frozenset[str], left_out: set[str]) -> Plan:
        """`left_out` has the names that `load_state_dict` will not be given."""
        hosts = {path: code for path, module in self._names.modules.items() if (code := _load_code(module, path))}
        if not hosts or wrappers.unwrap_names(self._stored, self._items):  # It will be asked again, with new names.
            return self._plan
        every = sorted((self._stored.keys() | self._items.keys()) - left_out)
        self._tied = {
            tensors.TENSOR.identity(item) for name in self._stored if torch.is_tensor(item := self._items.get(name))
        }
        done: tuple[str, ...] = ()
        for path, code in hosts.items():
            if path.startswith(done):
                continue
            start = f"{path}.".lstrip(".")
            names = every[bisect.bisect_left(every, start) : bisect.bisect_left(every, f"{path}/") if path else None]
            fits = all(name in any_shape or self._fits(name) for name in names)
            if not fits and self._take_what_it_takes(path, names, any_shape):
                done = (start,)
            elif not all(origin.startswith(_LEAVE_VALUES_ALONE) for origin in code.before_loading):
                self._keep_old_values(path, names, may_rehearse=fits)
                done = (start,) if fits else done
        return self._plan

    def _fits(self, name: str) -> bool:
        context, full_name = self._context, self._prefix + name
        if name not in self._items:
            return False
        item = self._items[name]
        if name not in self._stored:
            is_tied = torch.is_tensor(item) and tensors.TENSOR.identity(item) in self._tied
            return is_tied or context.stored.is_excluded(full_name)
        node = self._stored[name]
        if context.may_reshape(full_name):
            return True
        if not torch.is_tensor(item):
            return type(item) is not list or type(node) is not Branch or len(item) in (0, len(node.items))
        if found := composites.description(node):
            return found == composite_parts.describe(item)
        return type(node) is Array and node.shape == item.shape

    def _keep_old_values(self, path: str, names: list[str], *, may_rehearse: bool) -> None:
        filled = {name: item for name in names if torch.is_tensor(item := self._items.get(name)) and not item.is_meta}
        filled = {name: item for name, item in filled.items() if name in self._stored}
        direct: set[str] = set()
        if sum(getattr(self._stored[name], "nbytes", rehearsal.LARGE) for name in filled) > _MOST_TO_COPY:
            if not may_rehearse or not self._can_rehearse(path):
                return
            try:
                direct = set(map(self._names.name, self._rehearse(path, names, names, is_migration=False).direct))
            except rehearsal.Failed:
                direct = set()
        self._plan.copied.update(filled.keys() - direct)

    def _take_what_it_takes(self, path: str, names: list[str], any_shape: frozenset[str]) -> bool:
        """False if it raises an error, or ignores the whole file. Its entries are then matched by name."""
        if not self._can_rehearse(path):
            return False
        given = [name for name in names if name in self._stored or (name not in any_shape and self._fits(name))]
        try:
            outcome = self._rehearse(path, names, given, is_migration=True)
        except rehearsal.Failed as failure:
            for key, reason in failure.sizes.items():
                if (name := self._names.name(key)) not in self._stored:  # A hook gave it this name.
                    self._context.note_mismatch(self._prefix + name, reason)
            return False
        if not path and not outcome.used_any and self._items and self._items.keys().isdisjoint(self._stored):
            return False
        self._follow(outcome, names, given, any_shape)
        inside = f"{path}.".lstrip(".")
        self._plan.of_stored_version.update(name for name in self._names.modules if f"{name}.".startswith(inside))
        return True

    def _follow(
        self, outcome: rehearsal.Outcome, names: list[str], given: list[str], any_shape: frozenset[str]
    ) -> None:
        plan, context = self._plan, self._context
        missing, unexpected, direct, written = (set(map(self._names.name, keys)) for keys in outcome[:4])
        plan.is_strict &= not missing and not unexpected
        for name in set(names).difference(given):
            plan.withheld.add(name)
            if name not in missing:
                plan.settled.add(name)
        for name in given:
            if name not in self._stored or name in direct or name in any_shape:
                continue
            if self._fits(name):
                if not getattr(self._items[name], "is_meta", False):
                    plan.copied.add(name)
            elif name not in unexpected:
                node = tensors.as_torch(self._stored[name])
                plan.handed[name] = context.plan_build(self._prefix + name, node, None)
                plan.settled.add(name)
        plan.to_allocate.update(name for name in plan.settled & written if self._items[name].is_meta)
        for name in sorted(missing.difference(plan.withheld)):
            context.note_missing(self._prefix + name)
        for name in sorted(unexpected.difference(self._stored)):
            context.note_mismatch(
                self._prefix + name, "a load hook makes this entry, and the target has no place for it"
            )

    def _can_rehearse(self, path: str) -> bool:
        """Sharded and scripted modules keep their tensors in places where no stand-in can be put."""
        host = self._names.modules[path]
        if any(isinstance(each, torch.jit.ScriptModule) or private.is_fsdp(each) for each in host.modules()):
            return False
        return not any(map(tensors.is_distributed, host.parameters()))

    def _rehearse(self, path: str, names: list[str], given: list[str], *, is_migration: bool) -> rehearsal.Outcome:
        host, key_of = self._names.modules[path], self._names.key
        own_versions = (
            {} if is_migration else private.module_versions(host.state_dict(prefix=f"{key_of(path)}.".lstrip(".")))
        )
        versions = {
            inner: self._versions.get(self._names.name(inner), own_versions.get(inner, {}))
            for inner, _ in host.named_modules(prefix=key_of(path), remove_duplicate=False)
        }
        own = {key_of(name): self._items[name] for name in names if name in self._items}
        return rehearsal.rehearse(
            host, key_of(path), own, {key_of(name): self._trial_entry(name) for name in given}, versions
        )

    def _trial_entry(self, name: str) -> Any:
        """Only the small entries are read."""
        node: Node = self._stored.get(name)
        if name not in self._stored or (composites.description(node) and self._fits(name)):
            return self._items[name]
        if type(node) is Array and node.nbytes >= rehearsal.LARGE and (dtype := tensors.torch_dtype(node.dtype)):
            node.check()
            return rehearsal.zeros(node.shape, dtype, node.nbytes)
        return self._context.read_now(tensors.as_torch(node))


@dataclasses.dataclass
class _LoadCode:
    """The Python modules that a host's own code for loading comes from."""

    before_loading: list[str]
    after_loading: list[str]


def _load_code(module: torch.nn.Module, path: str) -> _LoadCode | None:
    """PyTorch calls `load_state_dict` only on the outermost module."""
    before, after = private.load_hooks(module)
    before += [] if path else [module.load_state_dict]
    origins = [
        [origin for hook in hooks if not (origin := _origin(hook)).startswith(_WRAPPERS) and origin != _BASE]
        for hooks in (before, after)
    ]
    return _LoadCode(*origins) if any(origins) else None


_BASE = torch.nn.Module.__module__


def _origin(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))
