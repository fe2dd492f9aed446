"""Tensors that are pickled with attributes. A subclass that keeps its values in those is read as a composite."""

import json
from typing import Any

from statekeep.errors import printable, warn
from statekeep.formats.common.pickle.interpreter import Interpreter, attributes
from statekeep.formats.common.pickle.unpickler import Global, Record
from statekeep.snapshot import composites
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch
from statekeep.snapshot.values import SCALARS

_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
_ROLE = "_is_param"
"""Says that it was a parameter, which is for the target to say."""

_MOST_VALUES = 100_000


class _NotMetadata(Exception):
    pass


def from_type(interpreter: Interpreter, record: Record) -> Any:
    function, cls, args, state = record.args
    if type(function) is not Global:
        raise ValueError("a tensor is made by something that is not a function")
    holder = Record(cls.name, ())
    holder.state = state
    if cls.name.endswith(".DTensor") and (whole := _whole_dtensor(interpreter, holder, args[2])) is not None:
        return whole
    if function.name == _WRAPPER:
        return _composite(interpreter, holder, *args[1:4]) or interpreter.value(holder)
    _warn_of_arrays(interpreter, holder)
    return interpreter.value(Record(function.name, tuple(args)))


def parameter_with_state(interpreter: Interpreter, record: Record) -> Any:
    holder = Record("torch.nn.Parameter", ())
    holder.state = record.args[3]
    _warn_of_arrays(interpreter, holder)
    return interpreter.value(record.args[0])


def _whole_dtensor(interpreter: Interpreter, holder: Record, size: Any) -> Array | None:
    """`torch.save` stores one rank's part of a DTensor. If that is not all of it, this warns and gives None."""
    fields = attributes(holder)
    local, placements = interpreter.value(fields["_local_tensor"]), attributes(fields["_spec"])["placements"]
    if type(local) is Array and local.shape == tuple(size) and not any("Partial" in each.name for each in placements):
        return local
    warn(
        f"{interpreter.where} has only one rank's part of its DTensors, each read as `_local_tensor` beside its "
        "placement. For whole tensors, save with statekeep or DCP from all the ranks."
    )
    return None


def _composite(interpreter: Interpreter, holder: Record, dtype: Global, size: Any, stride: Any) -> Branch | None:
    """None if an attribute is neither a tensor nor metadata."""
    if not (found := attributes(holder)):
        return None
    inner = {key: interpreter.value(item) for key, item in found.items() if _is_tensor(item)}
    try:
        metadata = _Metadata().of({key: item for key, item in found.items() if key not in inner and key != _ROLE})
    except _NotMetadata:
        return None
    shape = tuple(map(int, size))
    items = {"class": holder.name, "dtype": dtype.name, "shape": shape, "stride": tuple(map(int, stride))}
    if items.keys() & inner.keys() or not all(type(n) is Array or composites.description(n) for n in inner.values()):
        return None
    description = composites.describe(holder.name.rpartition(".")[2], shape, dtype.name)
    items |= {composites.ATTRIBUTES: json.dumps(metadata), **inner}
    return Branch("object", items, {composites.DESCRIPTION: description})


def _is_tensor(raw: Any) -> bool:
    return type(raw) is Record and raw.name.startswith(("torch._utils._rebuild_", "torch._tensor._rebuild_"))


class _Metadata:
    """Records as the JSON data that docs/objects.md describes."""

    def __init__(self) -> None:
        self._count = 0

    def of(self, raw: Any, depth: int = 0) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES or depth > trees.MAX_DEPTH or _is_tensor(raw):
            raise _NotMetadata
        if type(raw) in SCALARS:
            return raw
        if type(raw) in (list, tuple):
            return [type(raw).__name__, [self.of(item, depth + 1) for item in raw]]
        if type(raw) is dict:
            return ["dict", [[self.of(key, depth + 1), self.of(item, depth + 1)] for key, item in raw.items()]]
        if type(raw) is Global:
            is_constant = raw.name.startswith("torch.") and raw.name.count(".") == 1 and raw.name.islower()
            return ["torch", raw.name.removeprefix("torch.")] if is_constant else ["name", raw.name]
        if type(raw) is not Record or raw.items or raw.appended:
            raise _NotMetadata
        return self._of_record(raw, depth + 1)

    def _of_record(self, record: Record, depth: int) -> Any:
        args, fields = self.of(record.args, depth)[1], attributes(record)
        if record.name == "torch.Size":
            return ["Size", args[0][1]]
        if record.name == "torch.device":
            return ["device", ":".join(map(str, args))]
        if record.name == "torch.serialization._get_layout":
            return ["torch", args[0].removeprefix("torch.")]
        if record.state is not None and (args or not fields):
            raise _NotMetadata
        return ["call", record.name, args] if args else ["object", record.name, self.of(fields, depth)[1]]


def _warn_of_arrays(interpreter: Interpreter, holder: Record) -> None:
    """`load_state_dict` would take the tensor's own values alone, so these are no entries."""
    if names := [str(key) for key, item in attributes(holder).items() if _holds_a_tensor(item, set())]:
        warn(
            f"{interpreter.where} has a {printable(holder.name)} with tensors in its attributes "
            f"({printable(', '.join(names))}). Only its own values are read; torch.load gives the rest."
        )


def _holds_a_tensor(raw: Any, seen: set[int]) -> bool:
    if id(raw) in seen or _is_tensor(raw):
        return _is_tensor(raw)
    seen.add(id(raw))
    if type(raw) is Record:
        inner = [*raw.args, raw.state, raw.items, raw.appended]
    else:
        inner = list(raw.values() if type(raw) is dict else raw if type(raw) in (list, tuple) else ())
    return any(_holds_a_tensor(item, seen) for item in inner)
