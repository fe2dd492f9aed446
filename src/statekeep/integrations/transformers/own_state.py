"""State that no file of the Trainer's has: what a subclass or a callback changes in its own attributes.

Each is compared with what it was when training began. The rest are the program's settings, which are its to change.
"""

import datetime
import time
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import TypeAlias

import torch
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from statekeep.adapters.base import Role
from statekeep.adapters.samples import sample_hash
from statekeep.errors import log, printable, warn
from statekeep.integrations.transformers import attributes
from statekeep.integrations.transformers.attributes import Attribute, Kind, Path
from statekeep.objects.capture import walk
from statekeep.run.state.fingerprints import fingerprints_of
from statekeep.run.state.frozen import freeze, thaw
from statekeep.snapshot import tree as trees
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.values import SCALARS

Stored: TypeAlias = list[tuple[Path, bytes]]
"""The attributes of one object."""

_MOST_BYTES = 1 << 30
"""Of one attribute. Each rank sends its own to rank 0 while training waits."""
_SMALL = 1 << 20
_CLOCKS = {"time": time.time, "monotonic": time.monotonic, "perf_counter": time.perf_counter}


class OwnState:
    """Make it before the callbacks are told that training begins, and call `note_start` once they have been."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._owners = {type(trainer).__name__: _Owner(trainer, _held_by(trainer))} if _is_subclass(trainer) else {}
        for callback in filter(_may_have_own_state, trainer.callback_handler.callbacks):
            name = type(callback).__name__
            while name in self._owners:
                name += "'"
            self._owners[name] = _Owner(callback, _held_by(trainer))

    def note_start(self) -> None:
        for owner in self._owners.values():
            owner.note_start(_held_by(self._trainer))

    def note_flags(self) -> None:
        """After each step that training goes on from."""
        for owner in self._owners.values():
            owner.note_flags()

    def store(self) -> dict[str, Stored]:
        state, control = self._trainer.state, self._trainer.control
        is_stopped = control.should_training_stop and state.global_step < state.max_steps
        held = _held_by(self._trainer) if self._owners else set()
        return {name: owner.store(name, held, is_stopped=is_stopped) for name, owner in self._owners.items()}

    def put_back(self, stored: Mapping[str, Stored]) -> None:
        for name, owner in self._owners.items():
            if name in stored:
                owner.put_back(name, dict(stored[name]), _held_by(self._trainer))


def _is_subclass(trainer: Trainer) -> bool:
    ours = ("transformers.", "statekeep.")
    return any(not cls.__module__.startswith(ours) for cls in type(trainer).__mro__ if issubclass(cls, Trainer))


def _may_have_own_state(callback: object) -> bool:
    """One that is `ExportableState` says itself what its state is."""
    cls = type(callback)
    is_ours = cls.__module__.startswith("statekeep.")
    return not (is_ours or attributes.is_of_transformers(cls) or isinstance(callback, ExportableState))


def _held_by(trainer: Trainer) -> set[int]:
    """The `id` of each object that the Trainer looks after. A callback may well refer to one."""
    inherited = attributes.set_by_transformers(type(trainer))
    held = [trainer, *trainer.callback_handler.callbacks]
    held += [value for name, value in vars(trainer).items() if name in inherited or name == "_training"]
    held += [getattr(trainer.optimizer, "optimizer", None), getattr(trainer.model, "config", None)]
    if trainer.model is not None:
        held += [*trainer.model.modules(), *trainer.model.parameters(), *trainer.model.buffers()]
    return {id(each) for each in held if type(each) not in SCALARS}


class _Owner:
    """The attributes of the trainer, or of one callback."""

    def __init__(self, owner: object, held: Collection[int]) -> None:
        self._owner = owner
        used = {name for cls in type(owner).__mro__[:-1] for code in attributes.code_of(cls) for name in code.co_names}
        self._clocks = {clock: clock() for name, clock in _CLOCKS.items() if name in used}
        """Those that its code reads, and what each showed at the start."""
        self._before_start = _marks(attributes.attributes_of(owner, held))
        self._always_stored: set[Path] = set()
        self._has_warned = False

    def note_start(self, held: Collection[int]) -> None:
        """A launch does `on_train_begin` for itself. But an array made there may be a copy of the first weights."""
        self._at_start = found = attributes.attributes_of(self._owner, held)
        self._marks = _marks(found)
        values = {path: each.value for path, each in found.items() if each.kind is Kind.VALUE}
        made = (path for path in values if self._marks[path] != self._before_start.get(path))
        self._always_stored = {path for path in made if _bytes_of_arrays(values[path])}
        self._objects = {path: _stateful_parts(value) for path, value in values.items()}
        self._first_values = {path: frozen for path, value in values.items() if (frozen := freeze(value, _SMALL))}
        self.note_flags()

    def note_flags(self) -> None:
        found = attributes.own_attributes(self._owner).items()
        self._flags: dict[Path, bool] = {(name,): value for name, value in found if type(value) is bool}

    def store(self, name: str, held: Collection[int], *, is_stopped: bool) -> Stored:
        """All or none, since one attribute may say that another has been set up."""
        found = attributes.attributes_of(self._owner, held)
        changed = self._changed(found)
        if is_stopped:  # A flag that has just made training stop would stop each resume too.
            changed = {path: each for path, each in changed.items() if not self._is_new_flag(path, each)}
        stored = {path: self._freeze(path, each) for path, each in changed.items() if each.kind is not Kind.HANDLE}
        lost = [path for path, frozen in stored.items() if frozen is None]
        lost += self._removed(found)
        if any(type(each.value) is bool for each in changed.values()):  # It may say that the handle is open.
            lost += [path for path, each in changed.items() if each.kind is Kind.HANDLE]
        if not lost:
            return [(path, frozen) for path, frozen in stored.items() if frozen is not None]
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{_spelled(name, lost[0])} has changed during training, and a checkpoint cannot hold it. A resume "
                f"starts {name}'s attributes afresh, so it is not exact if training depends on them. Make the object "
                "before training begins, from plain values, tensors and objects with state_dict and load_state_dict, "
                f"and keep it under {_MOST_BYTES >> 30} GiB. Or let a callback name its state, as ExportableState."
            )
        return []

    def _changed(self, found: Mapping[Path, Attribute]) -> dict[Path, Attribute]:
        return {
            path: each
            for path, each in found.items()
            if (path in self._always_stored or _mark(each) != self._marks.get(path)) and not self._is_time(each.value)
        }

    def _removed(self, found: Mapping[Path, Attribute]) -> Iterator[Path]:
        for path, each in self._at_start.items():
            is_in_a_parent = len(path) == 1 or (path[:-1] in found and found[path[:-1]].kind is Kind.PARENT)
            if path not in found and is_in_a_parent and each.kind is not Kind.HANDLE and each.value is not None:
                yield path

    def _is_time(self, value: object) -> bool:
        """A time limit that got its start back would end each resume at once."""
        if isinstance(value, float):
            return any(start <= value <= clock() for clock, start in self._clocks.items())
        return isinstance(value, datetime.datetime)

    def _is_new_flag(self, path: Path, attribute: Attribute) -> bool:
        return len(path) == 1 and type(attribute.value) is bool and attribute.value != self._flags.get(path)

    def _freeze(self, path: Path, attribute: Attribute) -> bytes | None:
        """None also if it has a module or the like that a resumed program would not have made yet."""
        if attribute.kind is not Kind.VALUE:
            return None
        if _stateful_parts(attribute.value) not in ([], self._objects.get(path)):
            return None
        return freeze(attribute.value, _MOST_BYTES)

    def put_back(self, name: str, stored: Mapping[Path, bytes], held: Collection[int]) -> None:
        """What is not stored was as at the start, and a second `on_epoch_begin` may have changed it."""
        found = attributes.attributes_of(self._owner, held)
        changed = (path for path, each in self._changed(found).items() if each.kind is Kind.VALUE)
        values = {path: self._first_values[path] for path in changed if path in self._first_values} | dict(stored)
        for path, frozen in values.items():
            if len(path) > 1 and (path[:-1] not in found or found[path[:-1]].kind is not Kind.PARENT):
                warn(f"The checkpoint has {_spelled(name, path)} and the program has not, so the resume is not exact.")
                continue
            live = _to_fill(path, found, values)
            if (value := thaw(frozen, live)) is not live or path not in found:
                attributes.set_item(found[path[:-1]].value if len(path) > 1 else self._owner, path[-1], value)
        if not self._always_stored.issuperset(stored):
            log.info("statekeep: restored %s", ", ".join(_spelled(name, path) for path in stored))
        self._always_stored.update(stored)


def _to_fill(path: Path, found: Mapping[Path, Attribute], values: Mapping[Path, bytes]) -> object:
    """The attribute's value, unless it began as another attribute's too, and the two had parted by the save."""
    if path not in found or found[path].kind is not Kind.VALUE:
        return None
    live = found[path].value
    has_parted = any(each.value is live and values.get(other) != values[path] for other, each in found.items())
    return None if has_parted and not _stateful_parts(live) else live


def _marks(found: Mapping[Path, Attribute]) -> dict[Path, Hashable]:
    return {path: _mark(each) for path, each in found.items()}


def _mark(attribute: Attribute) -> Hashable:
    """It is another once the attribute has changed. Of a library's object, only the plain public attributes count."""
    kind, value = attribute
    if kind is Kind.VALUE:
        return _fingerprint(value)
    if kind is Kind.HANDLE:
        return kind
    if kind is Kind.PARENT:  # A tuple's items cannot be set, and a list's cannot be added by their index.
        extent = id(value) if isinstance(value, tuple) else len(value) if isinstance(value, list) else None
        return id(type(value)), extent
    if isinstance(value, Iterator):  # There is no telling how far it has come.
        return object()
    if isinstance(value, dict | set):
        return id(value), len(value), sample_hash(value, waits_for_devices=True)
    public = ((name, item) for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_"))
    return id(value), repr([(name, item) for name, item in public if type(item) in SCALARS])


def _fingerprint(value: object) -> Hashable:
    if isinstance(value, torch.nn.Module) and _bytes_of_arrays(value) > _MOST_BYTES:  # A teacher, say.
        return tuple(sample_hash(tensor, waits_for_devices=True) for tensor in value.state_dict().values())
    return tuple(fingerprints_of(walk({"value": value}, NameFilter()).tree).items())


def _bytes_of_arrays(value: object) -> int:
    return sum(array.nbytes for array in trees.arrays(walk([value], NameFilter()).tree))


def _stateful_parts(value: object) -> list[Role]:
    return [live.role for live in walk([value], NameFilter()).live.values() if live.role is not Role.CONTAINER]


def _spelled(name: str, path: Path) -> str:
    return printable(".".join(map(str, (name, *path))))
