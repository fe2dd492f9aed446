"""Turn a parsed pickle into a tree. What is not on the allow-list below stays a record of its fields."""

import datetime
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from statekeep.errors import name_listing, warn
from statekeep.formats.common.pickle import ndarrays
from statekeep.formats.common.pickle.unpickler import Global, Record
from statekeep.formats.common.unread import warn_of_unread
from statekeep.snapshot import instances
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node
from statekeep.snapshot.values import Tagged, is_key

Rule = Callable[["Interpreter", Record], Any]

_UNFINISHED = object()
_ARRAY_RECORDS = ("torch storage", "torch.storage._load_from_bytes", "numpy.core.multiarray._reconstruct")
_PYTHON_2_NAMES = {"long": "int", "unicode": "str"}
"""Protocol 2 writes these, and `torch.save` uses it."""


class WithSiblings(NamedTuple):
    """An entry that brings others, named under it: a quantized tensor and its scale."""

    value: Any
    siblings: dict[str, Any]


class Interpreter:
    def __init__(self, where: str, rules: Mapping[str, Rule], part: str = "") -> None:
        """`part` tells this pickle's objects from those of others that go into the same tree."""
        self.where, self._part = where, part
        self._rules = {**STANDARD, **rules}
        self._done: dict[int, tuple[object, Any]] = {}
        self._cycles = 0
        self.unknown: dict[str, None] = {}
        self._modules = 0
        self._optimizers = 0
        """How many optimizers' states the walk is in. A restore makes their objects again, from the whole call."""
        self.left_out: list[tuple[str, Any]] = []
        """By name, the attributes of modules that are no part of their `state_dict`."""

    def tree(self, raw: Any) -> Node:
        value = self.value(raw)
        tree = trees.from_containers(_spread({"": value}) if type(value) is WithSiblings else value)
        if self.unknown:
            rows = name_listing(self.unknown, 30)
            warn(f"{self.where} names classes that statekeep does not know; each is read as its plain fields:\n{rows}")
        seen = set(self._done)
        lost = [name for name, item in self.left_out if _holds_an_array(item, seen)]
        warn_of_unread(self.where, [(name, "holds an array, and is no parameter or saved buffer") for name in lost])
        return tree

    def value(self, raw: Any) -> Any:
        if type(raw) in (type(None), bool, int, float, str, bytes, bytearray, Array):
            return raw
        key = -id(raw) if self._optimizers and _has_only_arguments(raw) and raw.name not in self._rules else id(raw)
        if key not in self._done:
            self._done[key] = raw, _UNFINISHED
            self._done[key] = raw, self._convert(raw)
        if self._done[key][1] is _UNFINISHED:  # What refers back to its own container is read as None.
            self._cycles += 1
            return None
        return self._done[key][1]

    def _convert(self, raw: Any) -> Any:
        if type(raw) is dict:
            return self.mapping(raw)
        if type(raw) in (list, tuple):
            items = [self.value(item) for item in raw]
            return _spread(dict(enumerate(items))) if WithSiblings in map(type, items) else type(raw)(items)
        if type(raw) in (set, frozenset):
            return type(raw)(map(self.key, raw))
        if type(raw) is Global:
            rule = self._rules.get("global")
            return (rule and rule(self, Record(raw.name, ()))) or Tagged("class", raw.name)
        if type(raw) is not Record:
            raise ValueError("its pickle holds something that is not a value")
        return self._rules.get(raw.name, Interpreter.fields)(self, raw)

    def key(self, raw: Any) -> Any:
        value = self.value(raw)
        if type(value) is Array and not value.shape and type(raw) is Record and raw.name.endswith("scalar"):
            return value.numpy().item()
        if is_key(value) and (type(raw) is not Record or raw.name in self._rules):
            return value
        plain = ", ".join(repr(arg) for arg in getattr(raw, "args", ()) if type(arg) in (int, float, str))
        return f"{getattr(raw, 'name', 'key')}({plain or len(self._done)})"

    def mapping(self, raw: Mapping[Any, Any]) -> dict[Any, Any]:
        self._optimizers += (is_optimizer := "param_groups" in raw)
        items = _spread({self.key(key): self.value(item) for key, item in raw.items()})
        self._optimizers -= is_optimizer
        return items

    def fields(self, record: Record) -> Any:
        """An object of a class that has no rule."""
        state = attributes(record)
        if {"_parameters", "_buffers", "_modules"} <= state.keys():
            return Branch("ordered", self.mapping(self._module_state(record, "")))
        self.unknown[record.name] = None
        if record.appended and not (state or record.items):
            return self.value(record.appended)
        if _has_only_arguments(record) and not self._optimizers:  # An enum's member, a wrapper or a named tuple.
            return self.value(record.args[0] if len(record.args) == 1 else record.args)
        fields = {**record.items, **state}
        for name, extra in (("args", list(record.args)), ("items", record.appended)):
            if extra:
                fields.setdefault(name, extra)
        if record.state is not None and not state:
            fields.setdefault("state", record.state)
        attrs = {instances.CLASS: record.name, instances.IDENTITY: f"{self._part}{len(self._done)}"}
        cycles, items = self._cycles, self.mapping(fields)
        return Branch("object", items, attrs if self._cycles == cycles else None)  # With a link cut, it cannot be made.

    def _module_state(self, module: Record, prefix: str) -> dict[str, Any]:
        """What a whole `nn.Module` would give as its `state_dict`."""
        self._modules += 1
        if self._modules > trees.MAX_ENTRIES // 10:
            raise ValueError("its pickle holds too many modules")
        if not module.name.startswith("torch."):
            self.unknown[module.name] = None
        state = attributes(module)
        passing = self.value(state.get("_non_persistent_buffers_set")) or ()
        own = {**pairs(state.get("_parameters", {})), **pairs(state.get("_buffers", {}))}
        found = {prefix + name: item for name, item in own.items() if item is not None and name not in passing}
        others = {name: item for name, item in state.items() if name not in ("_parameters", "_buffers", "_modules")}
        self.left_out += [(f"{prefix}{name}", item) for name, item in (own | others).items()]
        for name, child in pairs(state.get("_modules", {})).items():
            if type(child) is Record:
                found.update(self._module_state(child, f"{prefix}{name}."))
        return found


def _holds_an_array(raw: Any, seen: set[int]) -> bool:
    """Other than in the objects that have been `seen`, by `id`. Those that it looks at are added."""
    waiting, found = [raw], False
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        if type(item) is Record:
            found |= item.name in _ARRAY_RECORDS
            waiting += (*item.args, item.state, item.items, item.appended)
        elif type(item) in (dict, list, tuple):
            waiting += item.values() if type(item) is dict else item
        seen.add(id(item))
    return found


def _has_only_arguments(raw: Any) -> bool:
    return type(raw) is Record and bool(raw.args) and raw.state is None and not raw.items and not raw.appended


def _jax_array(interpreter: Interpreter, record: Record) -> Any:
    """JAX pickles the three parts of a NumPy array's pickle, and then facts that only it needs."""
    function, args, state = record.args[:3]
    inner = Record(function.name, tuple(args))
    inner.state = state
    return interpreter.value(inner)


def _spread(items: dict[Any, Any]) -> dict[Any, Any]:
    if WithSiblings not in map(type, items.values()):
        return items
    spread = {}
    for key, item in items.items():
        spread[key] = item.value if type(item) is WithSiblings else item
        if type(item) is WithSiblings:
            spread.update({f"{trees.key_name(key)}/{name}": other for name, other in item.siblings.items()})
    return spread


def attributes(record: Record) -> dict[Any, Any]:
    """An object's `__dict__` and slots."""
    parts = record.state if type(record.state) is tuple and len(record.state) == 2 else (record.state,)
    if not all(part is None or type(part) is dict for part in parts):
        return {}
    return {key: value for part in parts for key, value in (part or {}).items()}


def pairs(raw: Any) -> dict[Any, Any]:
    """The items of a dict, or of a record of one."""
    if type(raw) is not Record:
        return dict(raw)
    given = [arg for arg in raw.args if type(arg) in (dict, list, tuple)]
    return {**dict(given[0] if given else ()), **raw.items}


def _ordered(interpreter: Interpreter, record: Record) -> Branch:
    attrs = {}
    if (versions := attributes(record).get("_metadata")) is not None:
        attrs["_metadata"] = {
            name: {key: item for key, item in pairs(row).items() if type(key) is str and type(item) in (bool, int)}
            for name, row in pairs(versions).items()
            if type(name) is str
        }
    return Branch("ordered", interpreter.mapping(pairs(record)), attrs)


def _defaultdict(interpreter: Interpreter, record: Record) -> Branch:
    factory = record.args[0].name if record.args and type(record.args[0]) is Global else ""
    module, _, name = factory.partition(".")
    attrs = {"factory": _PYTHON_2_NAMES.get(name, name)} if module == "builtins" else None
    return Branch("defaultdict", interpreter.mapping(pairs(record)), attrs)


def _members(record: Record) -> list[Any]:
    first = record.args[0] if record.args else ()
    if type(first) not in (list, tuple, set, frozenset):
        raise ValueError(f"its pickle makes a {record.name} from something that is not a list")
    return [*first, *record.appended]


def _numbers(record: Record) -> list[Any]:
    if not all(type(arg) in (int, float) for arg in record.args):
        raise ValueError(f"its pickle makes a {record.name} from something that is not a number")
    return list(record.args)


def _deque(interpreter: Interpreter, record: Record) -> Branch:
    maxlen = record.args[1] if len(record.args) > 1 else None
    items = dict(enumerate(map(interpreter.value, _members(record))))
    return Branch("deque", items, {"maxlen": maxlen} if type(maxlen) is int else None)


def _moment(interpreter: Interpreter, record: Record) -> Any:
    cls = getattr(datetime, record.name.rpartition(".")[2])
    zone = record.args[1] if len(record.args) > 1 else None
    if zone is not None and zone.name != "datetime.timezone":
        return interpreter.fields(record)
    zones = [datetime.timezone(interpreter.value(zone.args[0]))] if zone else []
    moment = cls(bytes(ndarrays.raw_bytes(record.args[0])), *zones)
    return cls.fromisoformat(moment.isoformat())  # The pickled form is taken unchecked.


STANDARD: dict[str, Rule] = {
    "collections.OrderedDict": _ordered,
    "collections.Counter": lambda interpreter, record: Branch("counter", interpreter.mapping(pairs(record))),
    "collections.defaultdict": _defaultdict,
    "collections.deque": _deque,
    "argparse.Namespace": lambda interpreter, record: Branch("namespace", interpreter.mapping(attributes(record))),
    "types.SimpleNamespace": lambda interpreter, record: Branch(
        "simple-namespace", interpreter.mapping(attributes(record))
    ),
    "builtins.dict": lambda interpreter, record: interpreter.mapping(pairs(record)),
    "builtins.list": lambda interpreter, record: interpreter.value(_members(record)),
    "builtins.set": lambda interpreter, record: set(map(interpreter.key, _members(record))),
    "builtins.frozenset": lambda interpreter, record: frozenset(map(interpreter.key, _members(record))),
    "builtins.bytearray": lambda _, record: bytearray(ndarrays.raw_bytes(record)),
    "builtins.complex": lambda _, record: complex(*_numbers(record)),
    "datetime.timedelta": lambda _, record: datetime.timedelta(*_numbers(record)),
    "jax._src.array._reconstruct_array": _jax_array,
    "jax._src.device_array.reconstruct_device_array": _jax_array,
    "numpy.dtype": lambda _, record: ndarrays.dtype(record),
    **dict.fromkeys(("builtins.range", "builtins.xrange"), lambda _, record: range(*_numbers(record))),
    **dict.fromkeys(("builtins.bytes", "_codecs.encode"), lambda _, record: bytes(ndarrays.raw_bytes(record))),
    **dict.fromkeys(("datetime.datetime", "datetime.date", "datetime.time"), _moment),
    **dict.fromkeys(("pathlib.Path", "pathlib.PosixPath"), lambda _, record: pathlib.Path(*record.args)),
    "pathlib.PurePosixPath": lambda _, record: pathlib.PurePosixPath(*record.args),
    **dict.fromkeys(
        ("pathlib.WindowsPath", "pathlib.PureWindowsPath"),
        lambda _, record: pathlib.PureWindowsPath(*record.args),
    ),
    **dict.fromkeys(
        (
            "numpy.core.multiarray._reconstruct",
            "numpy.core.multiarray.scalar",
            "numpy.core.numeric._frombuffer",
        ),
        lambda interpreter, record: interpreter.value(ndarrays.array(record)),
    ),
}
