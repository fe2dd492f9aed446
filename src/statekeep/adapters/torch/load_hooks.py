"""Find out what a model's load hooks make of a file, before anything is changed.

A *host* is a module that has such a hook, or overrides a method that loads. Where its entries differ from the file's, a
rehearsal decides whether it takes them. Where they do not, it must still see its old values beside the new ones, so
only those that it merely copies are read in place.
"""

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from statekeep.adapters.base import MatchContext
from statekeep.adapters.shard import Shard
from statekeep.adapters.torch import composite_parts, private, rehearsal, tensors, wrappers
from statekeep.adapters.torch.module_names import Names, dotted
from statekeep.snapshot import composites
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, key_name

_WRAPPERS = ("torch.distributed.", "torch._dynamo.")
"""Their hooks only undo their own names and sharding, and may talk to other ranks."""

_LEAVE_VALUES_ALONE = ("torch.", "bitsandbytes.", "torchmetrics.")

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
    hooked: set[str] = dataclasses.field(default_factory=set)
    """Those that a host's own code is given, and may edit in place."""
    to_allocate: set[str] = dataclasses.field(default_factory=set)
    """Those on the `meta` device that a hook will fill."""
    of_stored_version: set[str] = dataclasses.field(default_factory=set)
    """The modules whose entries are not what they would save, so that their own version must not stand in."""
    is_strict: bool = True
    may_raise: bool = False
    """Whether the load runs code of which nothing is known."""


class Planner:
    def __init__(
        self,
        names: Names,
        items: Mapping[str, Any],
        own_versions: Mapping[str, Any],
        stored: Branch,
        prefix: str,
        context: MatchContext,
    ) -> None:
        """`items` are the model's entries by name, and `prefix` is what their names in the file start with."""
        self._names, self._items, self._prefix, self._context = names, items, prefix, context
        self._stored = {key_name(key): node for key, node in stored.items.items()}
        for key in [key for key in self._stored if "/" in key]:  # A flat file has nested entries' whole names.
            del self._stored[key]
            name = key.partition("/")[0]
            self._stored[name] = context.stored[prefix + name]
        self._versions, self._own_versions = stored.attrs.get("_metadata", {}), own_versions
        self._plan = Plan()

    def plan(self, any_shape: frozenset[str], left_out: set[str]) -> Plan:
        """`left_out` has the names that `load_state_dict` will not be given."""
        found = ((path, _LoadCode.of(module, path)) for path, module in self._names.modules.items())
        hosts = {path: code for path, code in found if code.before or code.after}
        has_extra_state = any(name.endswith(private.EXTRA_STATE_SUFFIX) for name in any_shape)
        self._plan.may_raise = has_extra_state or any(_has_unknown(code.before + code.after) for code in hosts.values())
        every = sorted((self._stored.keys() | self._items.keys()) - left_out) if hosts else []
        planned: tuple[str, ...] = ()  # The prefix of the latest host that was planned with all the hosts inside it.
        for path, code in hosts.items():
            names, may_edit = _names_in(path, every), _has_unknown(code.before)
            if may_edit:
                self._plan.hooked.update(names)
            if not path.startswith(planned) and self._plan_host(path, names, any_shape, may_edit=may_edit):
                planned = (dotted(path),)
        return self._plan

    def _plan_host(self, path: str, names: list[str], any_shape: frozenset[str], *, may_edit: bool) -> bool:
        """False if the hosts inside this one still need plans of their own."""
        fits = all(name in any_shape or self._fits(name) for name in names)
        if not fits and self._plan_migration(path, names, any_shape):
            return True
        if may_edit and not (fits and self._refuses(path, names)):
            self._keep_old_values(path, names, may_rehearse=fits)
        return may_edit and fits

    @functools.cached_property
    def _arrays_in_file(self) -> set[Hashable]:
        """The identities of the model's tensors that the file has under any of their names."""
        items = (self._items.get(name) for name in self._stored)
        return {tensors.TENSOR.identity(item) for item in items if torch.is_tensor(item)}

    @functools.cached_property
    def _has_wrapped_names(self) -> bool:
        """If so, the restore will start again without them."""
        return bool(wrappers.unwrap_names(self._stored, self._items))

    def _fits(self, name: str) -> bool:
        context, full_name = self._context, self._prefix + name
        if name not in self._items:
            return False
        item = self._items[name]
        if name not in self._stored:
            is_tied = torch.is_tensor(item) and tensors.TENSOR.identity(item) in self._arrays_in_file
            return is_tied or context.stored.is_excluded(full_name)
        node = self._stored[name]
        if context.may_reshape(full_name):
            return True
        if not torch.is_tensor(item):
            return type(item) is not list or type(node) is not Branch or len(item) in (0, len(node.items))
        if found := composites.description(node):
            return found == composite_parts.describe(item)
        return type(node) is Array and node.shape == item.shape

    def _refuses(self, path: str, names: list[str]) -> bool:
        """Whether a host's own method refuses entries that fit it. If so, that has been noted.

        A hook is not asked, since its effects may lie outside the module. Nor is a host that would see zeros.
        """
        (method, *_), _ = private.load_hooks(self._names.modules[path])
        stored = [name for name in names if name in self._stored]
        is_small = all(getattr(self._stored[name], "nbytes", 0) < rehearsal.LARGE for name in stored)
        if not (stored and is_small and self._can_rehearse(path)) or method.__module__.startswith(_LEAVE_VALUES_ALONE):
            return False
        try:
            self._rehearse(path, names, names, is_migration=False)
        except rehearsal.Failed as failure:
            if failure.sizes:  # A run resizes what has grown, before the real load.
                return False
            self._context.note_mismatch(self._prefix + stored[0], f"its module refuses the file's entries: {failure}")
            for name in stored:
                self._context.mark_used(self._prefix + name)
            self._plan.settled.update(names)
            return True
        return False

    def _keep_old_values(self, path: str, names: list[str], *, may_rehearse: bool) -> None:
        items = ((name, self._items.get(name)) for name in names if name in self._stored)
        filled = {name for name, item in items if torch.is_tensor(item) and not item.is_meta}
        if sum(getattr(self._stored[name], "nbytes", rehearsal.LARGE) for name in filled) > _MOST_TO_COPY:
            if not may_rehearse or not self._can_rehearse(path):
                return
            with contextlib.suppress(rehearsal.Failed):
                filled -= set(map(self._names.name, self._rehearse(path, names, names, is_migration=False).direct))
        self._plan.copied |= filled

    def _plan_migration(self, path: str, names: list[str], any_shape: frozenset[str]) -> bool:
        """For entries that do not fit. False if the host raises or ignores them all: they are then matched by name."""
        if self._has_wrapped_names or not self._can_rehearse(path):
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
        inside = dotted(path)
        self._plan.of_stored_version.update(name for name in self._names.modules if f"{name}.".startswith(inside))
        return True

    def _follow(
        self, outcome: rehearsal.Outcome, names: list[str], given: list[str], any_shape: frozenset[str]
    ) -> None:
        plan, context = self._plan, self._context
        missing, unexpected, direct, written = (
            set(map(self._names.name, keys))
            for keys in (outcome.missing, outcome.unexpected, outcome.direct, outcome.written)
        )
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
        has_shards = any(name.startswith(dotted(path)) for name in self._shards)
        return not has_shards and rehearsal.is_possible(self._names.modules[path])

    @functools.cached_property
    def _shards(self) -> list[str]:
        return [name for name, item in self._items.items() if isinstance(item, Shard)]

    def _rehearse(self, path: str, names: list[str], given: list[str], *, is_migration: bool) -> rehearsal.Outcome:
        host, key_of = self._names.modules[path], self._names.key
        own_versions = {} if is_migration else self._own_versions
        versions = {
            inner: self._versions.get(name := self._names.name(inner), own_versions.get(name, {}))
            for inner, _ in host.named_modules(prefix=key_of(path), remove_duplicate=False)
        }
        own = {key_of(name): self._items[name] for name in names if name in self._items}
        entries = {key_of(name): self._trial_entry(name) for name in given}
        return rehearsal.rehearse(host, key_of(path), own, entries, versions)

    def _trial_entry(self, name: str) -> Any:
        """Only the small entries are read."""
        node: Node = self._stored.get(name)
        if name not in self._stored or (composites.description(node) and self._fits(name)):
            return detached(self._items[name])
        if type(node) is Array and node.nbytes >= rehearsal.LARGE and (dtype := tensors.torch_dtype(node.dtype)):
            node.check()
            return rehearsal.zeros(node.shape, dtype, node.nbytes)
        return self._context.read_now(tensors.as_torch(node))


def _names_in(path: str, every: list[str]) -> list[str]:
    """`every` is sorted, and a slash is the character after a dot."""
    return every[bisect.bisect_left(every, f"{path}.") : bisect.bisect_left(every, f"{path}/")] if path else every


def detached(entry: Any) -> Any:
    """An entry as a loaded state dict has it, where no tensor is a parameter or needs gradients."""
    if not torch.is_tensor(entry) or torch.nn.parameter.is_lazy(entry):
        return entry
    return entry.detach() if entry.requires_grad or type(entry) is torch.nn.Parameter else entry


class _LoadCode(NamedTuple):
    """The Python modules whose code runs when a PyTorch module is loaded. A host has some."""

    before: list[str]
    """Before it is given its entries, or as it takes them."""
    after: list[str]

    @classmethod
    def of(cls, module: torch.nn.Module, path: str) -> "_LoadCode":
        before, after = private.load_hooks(module)
        if not path:  # PyTorch calls this only on the outermost module.
            before.append(module.load_state_dict)
        return cls(_origins(before), after and _origins(after))


def _has_unknown(origins: list[str]) -> bool:
    return not all(origin.startswith(_LEAVE_VALUES_ALONE) for origin in origins)


def _origins(hooks: list[Any]) -> list[str]:
    found = [str(getattr(hook.func if type(hook) is functools.partial else hook, "__module__", "")) for hook in hooks]
    return [origin for origin in found if origin != torch.nn.Module.__module__ and not origin.startswith(_WRAPPERS)]
