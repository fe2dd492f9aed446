"""Parse a pickle as data. Nothing that a pickle names is imported or called: each call becomes a `Record`."""

import pickle
import struct
from collections.abc import Callable
from typing import IO, Any, ClassVar, NamedTuple

_MAX_TUPLE_DEPTH = 200
_MAX_TUPLE_WEIGHT = 10_000_000
_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}


class Global:
    """A class or a function, by its dotted name."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *args: Any) -> "Record":
        if self.name in ("copyreg._reconstructor", "copyreg.__newobj__") and args and type(args[0]) is Global:
            made = Record(args[0].name, args[1:] if self.name.endswith("__") else ())
            if self.name.endswith("_reconstructor") and len(args) > 2 and args[2] is not None:
                made.args = (args[2],)
            return made
        return Record(self.name, args)


class Record:
    """A call that was never made, and what the pickle then did to its result."""

    __slots__ = ("appended", "args", "items", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.items: dict[Any, Any] = {}
        self.appended: list[Any] = []

    def __call__(self, *args: Any) -> "Record":
        return Record(self.name, (*self.args, *args))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, item: Any) -> None:
        self.appended.append(item)

    add = append


class _Bounded(NamedTuple):
    """A stream that refuses a declared length before taking memory for it."""

    stream: IO[bytes]
    size: int

    def read(self, count: int) -> bytes:
        data = self.stream.read(count) if count <= self.size else b""
        if len(data) != count:
            raise EOFError("its pickle is cut short")
        return data

    def readline(self) -> bytes:
        return self.stream.readline()


def _weighing(make: Callable[[Any], None]) -> Callable[[Any], None]:
    """Hashing a deep tuple overflows the C stack, and hashing one that repeats its parts never ends."""

    def load_tuple(self: "_Unpickler") -> None:
        make(self)
        made = self.stack[-1]
        inner = [self.weights.get(id(item), (1, len(item), item)) for item in made if type(item) is tuple]
        if inner:
            depth, weight = 1 + max(item[0] for item in inner), len(made) + sum(item[1] for item in inner)
            if depth > _MAX_TUPLE_DEPTH or weight > _MAX_TUPLE_WEIGHT:
                raise ValueError("its pickle nests tuples too deeply")
            self.weights[id(made)] = depth, weight, made

    return load_tuple


class _Unpickler(pickle._Unpickler):
    """The Python implementation, whose opcodes can be replaced. The C one allocates whatever a file declares."""

    stack: list[Any]
    read: Callable[[int], bytes]
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, stream: Any, persistent: Callable[[Any], Any], on_built: Callable[[Record], None]) -> None:
        super().__init__(stream, encoding="latin1")  # Python 2 kept both text and array data in `str`.
        self.persistent_load = persistent  # type: ignore[method-assign, assignment]
        self._on_built = on_built
        self.weights: dict[int, tuple[int, int, object]] = {}

    def find_class(self, module: str, name: str) -> Global:
        return Global(f"{_RENAMED.get(module, module).replace('numpy._core', 'numpy.core')}.{name}")

    def _instantiate(self, cls: Any, args: Any) -> None:
        if type(cls) not in (Global, Record):
            raise ValueError("its pickle calls something that is not a class")
        self.stack.append(cls(*args))

    def _new(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args)

    def _new_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self._new()
        self.stack[-1].items.update(keywords)

    def _build(self) -> None:
        state = self.stack.pop()
        if type(self.stack[-1]) is not Record:
            raise ValueError("its pickle sets the state of a plain value")
        self.stack[-1].state = state
        self._on_built(self.stack[-1])

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.read(struct.unpack("<Q", self.read(8))[0])))

    dispatch[pickle.REDUCE[0]] = dispatch[pickle.NEWOBJ[0]] = _new
    dispatch[pickle.NEWOBJ_EX[0]] = _new_with_keywords
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray
    for _code in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
        dispatch[_code[0]] = _weighing(dispatch[_code[0]])
    for _code in (pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.NEXT_BUFFER, pickle.READONLY_BUFFER):
        del dispatch[_code[0]]


def _no_persistent_ids(_: object) -> None:
    raise ValueError("its pickle refers to data outside itself")


def load(
    stream: IO[bytes],
    size: int,
    persistent: Callable[[Any], Any] = _no_persistent_ids,
    on_built: Callable[[Record], None] = lambda _: None,
) -> Any:
    """Read one pickle from a stream of at most `size` bytes. `on_built` is given each object that gets a state."""
    try:
        return _Unpickler(_Bounded(stream, size), persistent, on_built).load()
    except (pickle.UnpicklingError, KeyError, AssertionError, Warning) as error:
        raise ValueError(f"its pickle is broken ({error!r})") from None
