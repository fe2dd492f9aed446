"""Match a live target with a snapshot, changing nothing, and return the steps that would fill it."""

import collections
import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from statekeep.errors import UnsupportedValueError
from statekeep.frameworks import adapters, coercion, containers
from statekeep.frameworks.adapters import NOT_PLAIN
from statekeep.frameworks.base import ArrayType, Opened, Refused, Target
from statekeep.frameworks.building import Builder
from statekeep.frameworks.stored import Stored
from statekeep.state import dtypes, transfer
from statekeep.state.arrays import Array, LivePiece
from statekeep.state.selection import Filter
from statekeep.state.tree import SEQUENCES, Branch, Limits, Node, Snapshot, key_name, place_in_tree, prefix_of
from statekeep.state.values import SCALARS, class_name


class Change(NamedTuple):
    """What to do at one place of the target once the arrays have been read."""

    make: Callable[[], Any]
    replaces: bool
    """Whether `make` returns another object, which the place's container must then take."""


class _Mode(NamedTuple):
    fresh: bool = False
    """Leave the target alone, and make another like it."""
    reported: bool = False
    """These containers came from an object's report of its state, and may be its own: copy them."""
    lenient: bool = False
    """What the file has beyond the target is handed over too."""


class Plan(Stored):
    def __init__(self, target: object, snapshot: Snapshot, keep: Filter, *, fresh: bool) -> None:
        super().__init__(snapshot, keep)
        self.restored: list[str] = []
        self.missing: list[str] = []
        self.mismatched: dict[str, str] = {}
        self.cast: list[str] = []
        self.models: list[tuple[str, object]] = []
        self.wanted: set[str] = set()
        self.sharded: str | None = None
        self._native = snapshot.format == "statekeep"
        self._builder = Builder(snapshot.source)
        self._jobs: list[tuple[Array, LivePiece]] = []
        self._limits = Limits()
        self._copies: dict[int, Any] = {}
        self._first: dict[Hashable, tuple[str, object]] = {}
        self._filled: dict[Hashable, tuple[str, Array, Change | None]] = {}
        self._absent: list[tuple[Hashable, str]] = []
        self._later: list[Callable[[], None]] = []
        self.change = self._visit(target, None, _Mode(fresh))
        for tie, name in self._absent:
            if tie not in self._filled:  # A tied array needs only one of its names.
                self.miss(name)
        for step in self._later:
            step()

    def read(self) -> None:
        transfer.fill([*self._jobs, *self._builder.jobs])

    def miss(self, name: str) -> bool:
        """Note that the file lacks a name. True if that is on purpose."""
        gap = self.is_gap(name)
        if not gap:
            self.missing.append(name)
        return gap

    def mismatch(self, name: str, reason: str) -> None:
        self.mismatched[name] = reason
        self.consume(name)

    def consume(self, name: str | None) -> list[str]:
        names = self.names_under(name, self.node(name)) if name in self.leaves or name in self.branches else []
        for found in names:
            self.unused.pop(found, None)
        return names

    def name_of(self, value: object) -> str | None:
        """The first name of a live array in the target."""
        kind = adapters.array_type(value)
        return known[0] if kind and (known := self._first.get(kind.tie(value))) else None

    def fill(self, name: str, array: Array, target: Target) -> None:
        if array.dtype != target.array.dtype:
            self.cast.append(name)
        if target.piece.box is not None:
            self.sharded = name
        self._jobs.append((array, target.piece))
        self.restored.append(name)
        self.unused.pop(name, None)

    def take(self, name: str | None, node: Node, current: object) -> Callable[[], Any]:
        """Use all that the file has at a place, in place of a value that holds no array."""
        self.restored += self.consume(name or "" if type(node) is not Branch else name)
        value = coercion.coerce(current, node, native=self._native)
        if value is not coercion.AS_STORED:
            return lambda: value
        self._builder.reserve(node)
        return lambda: self._builder.value(node)

    def _visit(self, value: Any, name: str | None, mode: _Mode) -> Change | None:
        try:
            if (kind := adapters.array_type(value)) is not None:
                if mode.lenient and 0 in getattr(value, "shape", ()):
                    return self._replace(value, name, mode)
                return self._array(kind, value, name or "", mode)
            if adapters.plain(value) is not NOT_PLAIN:
                return self._plain(value, name, mode)
            if (opened := adapters.open_branch(value)) is None:
                raise Refused(f"is a {class_name(type(value))}, which statekeep cannot fill. Register its type")
        except Refused as refusal:
            if name is not None and self.is_gap(name):
                return None
            raise UnsupportedValueError(f"{place_in_tree(name)} {refusal}, or leave it out with exclude.") from None
        if mode.fresh and opened.role in ("model", "stateful", "opaque") and opened.load:
            twin = copy.deepcopy(value, self._copies)
            change = self._visit(twin, name, _Mode())
            return Change(change.make if change else lambda: twin, True)
        self._limits.enter(value, len(opened.items), name)
        change = self._branch(value, opened, name, mode)
        self._limits.leave(value)
        return change

    def _array(self, kind: ArrayType, value: Any, name: str, mode: _Mode) -> Change | None:
        tie = kind.tie(value)
        self._first.setdefault(tie, (name, value))
        self.wanted.add(name)
        stored = self.leaves.get(name, self)
        if stored is self:
            self._absent.append((tie, name))
            # If another name of this array replaces it, so must this one.
            late = mode.fresh or (not isinstance(value, np.ndarray) and kind.tie is id)
            return Change(lambda: self._outcome(tie, value), False) if late else None
        if (earlier := self._filled.get(tie)) is not None and earlier[1] is not stored:
            if type(stored) is Array and transfer.same_bytes(earlier[1], stored):
                stored = earlier[1]
            elif not mode.fresh and (kind.tie is not id or not (earlier[2] and earlier[2].replaces)):
                self.mismatch(name, f"tied to {earlier[0]} in the target, and different from it in the file")
                return None
        if earlier is not None and earlier[1] is stored:
            self.restored.append(name)
            self.unused.pop(name, None)
            return earlier[2]
        target = kind.target(value, mode.fresh)
        wanted = target.array
        if type(stored) is not Array or stored.shape != wanted.shape or stored.dtype != wanted.dtype:
            stored = self._fitted(stored, wanted, name)
            if stored is None:
                return None
        self.fill(name, stored, target)
        change = target.finish and Change(_once(target.finish), target.replaces)
        self._filled.setdefault(tie, (name, stored, change))
        return change

    def _outcome(self, tie: Hashable, value: object) -> Any:
        change = self._filled[tie][2] if tie in self._filled else None
        return change.make() if change else value

    def _fitted(self, stored: Node, wanted: Array, name: str) -> Array | None:
        """The stored entry as an array that can fill `wanted`, or None with the mismatch noted."""
        single = wanted.nbytes == wanted.dtype.itemsize
        if type(stored) is not Array:
            if single and type(stored) in (bool, int, float):
                with np.errstate(all="ignore"):
                    values = np.full(wanted.shape, stored).astype(wanted.dtype)
                if dtypes.is_float(wanted.dtype) or values.item() == stored:
                    return Array.of(values)
            reason = f"a plain value in the file, an array of shape {wanted.shape} in the target"
        elif stored.shape != wanted.shape and not (single and not self._native and stored.shape == (1,)):
            reason = f"shape {stored.shape} in the file, {wanted.shape} in the target"
        elif stored.dtype == wanted.dtype or (dtypes.is_float(stored.dtype) and dtypes.is_float(wanted.dtype)):
            return Array(stored.dtype, wanted.shape, stored.pieces) if stored.shape != wanted.shape else stored
        else:
            reason = f"dtype {dtypes.name_of(stored.dtype)} in the file, {dtypes.name_of(wanted.dtype)} in the target"
        self.mismatch(name, reason)
        return None

    def _plain(self, value: Any, name: str | None, mode: _Mode) -> Change | None:
        stored = self.leaves.get(name)
        many = type(stored) is Array and stored.kind != "bytes" and stored.nbytes != stored.dtype.itemsize
        if stored is not None and many and type(value) in SCALARS and value is not None and not mode.lenient:
            reason = f"shape {stored.shape} in the file, a plain value in the target (None takes anything)"
            self.mismatch(name or "", reason)
            return None
        return self._replace(value, name, mode)

    def _replace(self, value: Any, name: str | None, mode: _Mode) -> Change | None:
        self.wanted.add(name or "")
        try:
            make = self.take(name, self.node(name), value)
        except KeyError:
            if self._native or not (isinstance(value, list | tuple | dict) and not value):
                self.miss(name or "")
            return None
        except ValueError as error:
            self.mismatch(name or "", str(error))
            return None
        if mode.fresh or mode.reported or not isinstance(value, list | dict | set | collections.deque):
            return Change(make, True)
        return Change(lambda: _refilled(value, make()), False)  # The program may hold it under another name.

    def _branch(self, value: Any, opened: Opened, name: str | None, mode: _Mode) -> Change | None:
        prefix = prefix_of(name)
        stored = self.branches.get(name)
        opened.stored_attrs = stored.attrs if stored else {}
        if opened.role == "opaque":
            return self._opaque(value, opened, name)
        if opened.parameters is not None:
            from statekeep.frameworks.torch_optimizer import OptimizerPlan

            optimizer = OptimizerPlan(self, opened, name, prefix)
            self._later.append(optimizer.match)
            return Change(optimizer.commit, False)
        if opened.role == "container" and name is not None and _takes_anything(opened, mode):
            return self._replace(value, name, mode)

        inner = mode
        if opened.role in ("model", "stateful"):
            inner = _Mode(reported=True, lenient=opened.role == "stateful")
            if opened.role == "model":
                self.models.append((prefix, value))
        changes = self._children(opened, name, inner)
        if stored is not None and not stored.items:
            self.consume(name)
        elif stored is not None and inner.lenient and opened.kind != "object":
            for key, node in stored.items.items():
                child = prefix + key_name(key)
                if key not in opened.items and all(n in self.unused for n in self.names_under(child, node)):
                    changes[key] = Change(self.take(child, node, None), True)
        return _assembled(value, opened, changes, mode)

    def _children(self, opened: Opened, name: str | None, mode: _Mode) -> dict[Any, Change]:
        prefix, changes = prefix_of(name), {}
        for key, item in opened.items.items():
            child = prefix + (key if type(key) is str else key_name(adapters.key(key)))
            if key in opened.fixed and self.leaves.get(child, item) != item:
                self.mismatch(child, f"{self.leaves[child]} in the file, {item} in the target")
                self.consume(name)
                return {}
            if key in opened.loose:
                change = self._replace(item, child, mode)
            else:
                change = self._visit(item, name if opened.role == "per-rank" else child, mode)
            if change is not None:
                changes[key] = change
        return changes

    def _opaque(self, value: Any, opened: Opened, name: str | None) -> Change | None:
        stored = self.branches.get(name)
        if stored is None:
            self.miss(name or "")
            return None
        if stored.attrs.get("type", opened.attrs.get("type")) != opened.attrs.get("type"):
            self.mismatch(
                name or "",
                f"type {stored.attrs['type']} in the file, {opened.attrs.get('type')} in the target",
            )
            return None
        make = self.take(name, Branch(stored.kind, stored.items, opened.attrs), None)
        if (load := opened.load) is None:
            return Change(make, True)
        return Change(lambda: (load(make()), value)[1], False)


def _takes_anything(opened: Opened, mode: _Mode) -> bool:
    """Whether a container is only a record that grows, so that the file's is taken whole."""
    if opened.kind == "object" or (opened.kind == "tuple" and not mode.lenient):
        return False
    grows = mode.lenient or opened.kind in SEQUENCES or opened.kind in ("counter", "defaultdict")
    return not opened.items or (grows and _only_values(opened.items, 0))


def _only_values(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list | collections.deque) or type(value) is tuple:
        if isinstance(value, dict) and any(adapters.key(key) != key for key in value):
            return False
        items = value.values() if isinstance(value, dict) else value
        return depth < 20 and all(_only_values(item, depth + 1) for item in items)
    return type(value) in SCALARS or isinstance(value, np.generic | bytes | set)


def _refilled(container: Any, new: Any) -> Any:
    if isinstance(container, set) and isinstance(new, set | frozenset):
        container.clear()
        container.update(new)
    elif isinstance(container, dict) and isinstance(new, dict):
        containers.refill(container, new)
    elif isinstance(container, list | collections.deque) and isinstance(new, list | tuple | collections.deque):
        containers.refill(container, dict(enumerate(new)))
    else:
        return new
    return container


def _assembled(value: Any, opened: Opened, changes: dict[Any, Change], mode: _Mode) -> Change | None:
    reports = opened.role in ("model", "stateful")
    if not changes and not reports and not mode.fresh:
        return None
    in_place = opened.load is not None and (reports or not (mode.fresh or mode.reported))

    def make() -> Any:
        made = {key: change.make() for key, change in changes.items()}
        same = all(key in opened.items and opened.items[key] is item for key, item in made.items())
        if same and not reports and not mode.fresh:
            return value
        if in_place and opened.load:
            opened.load({**opened.items, **made})
            return value
        return opened.rebuild and opened.rebuild({**opened.items, **made})

    return Change(make, not in_place and (mode.fresh or any(change.replaces for change in changes.values())))


def _once(make: Callable[[], Any]) -> Callable[[], Any]:
    made: list[Any] = []

    def first_result() -> Any:
        if not made:
            made.append(make())
        return made[0]

    return first_result
