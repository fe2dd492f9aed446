"""What an adapter is, and what it makes of a live object."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from statekeep.adapters.generators import GlobalGenerator
from statekeep.adapters.gradients import Gradients
from statekeep.adapters.loaders import Loader
from statekeep.adapters.training import TrainingObject
from statekeep.snapshot.arrays import Array, LivePiece
from statekeep.snapshot.index import NameIndex
from statekeep.snapshot.tree import Branch, Node
from statekeep.snapshot.values import Tagged

Items: TypeAlias = dict[Any, Any]
Attrs: TypeAlias = Mapping[str, Any]


class Refused(Exception):
    """This value cannot be saved or filled. The text completes "The entry ... "."""


class DoesNotFit(Exception):
    """A stored entry cannot fill this value. The text says why."""


class ReadTarget(NamedTuple):
    """Memory to read an array into."""

    array: Array
    piece: LivePiece
    finish: Callable[[], Any] | None = None
    """Called once the piece is full. Returns the object that belongs at the target's place."""
    replaces: bool = False
    """Whether that is another object than the one that was there."""

    @property
    def pieces(self) -> Sequence[LivePiece]:
        """A shard may be several boxes, which are then the pieces of `array`."""
        return [*self.array.pieces] if len(self.array.pieces) > 1 else [self.piece]  # type: ignore[list-item]


class ArrayType(abc.ABC):
    """How to save and fill one framework's arrays."""

    is_decided_by_class = False
    """Whether every instance of the value's class is such an array, so that the table may remember the class."""
    needs_group_to_restore = True
    """If not, a process may read its shards of such an array without the others."""

    def identity(self, value: Any) -> Hashable:
        """Equal for two arrays that are tied: one memory, seen in one way."""
        return id(value)

    @abc.abstractmethod
    def capture(self, value: Any) -> Array:
        """The array as lazy pieces, with no copy where that is possible."""

    @abc.abstractmethod
    def fills_in_place(self, value: Any) -> bool:
        """If not, a restore puts a new array in its place."""

    @abc.abstractmethod
    def target(self, value: Any, *, copy: bool) -> ReadTarget:
        """With `copy`, the array is left alone and another like it is made."""

    def has_parts(self, value: Any) -> bool:
        """Whether it is a composite, as a sparse tensor is. `capture` and `target` take none of those."""
        return False

    def capture_node(self, value: Any) -> Array | Branch:
        return self.capture(value)

    def plan_parts(self, value: Any, name: str, context: "MatchContext", *, copy: bool) -> Callable[[], Any]:
        """Call the result for the filled array or its copy. Raises `DoesNotFit` before anything is planned."""
        raise NotImplementedError

    def copy_parts(self, value: Any) -> Any:
        """A deep copy of a composite, which `copy.deepcopy` may not be able to make."""
        raise NotImplementedError

    def is_on_host(self, value: Any) -> bool:
        """Whether its values can be read without waiting for a device."""
        return True

    def is_sharded_across_processes(self, value: Any) -> bool:
        """Only for a framework whose processes a run does not join by default. Every process gets the same answer."""
        return False

    def traits(self, value: Any) -> str:
        """What the array has that a new one with its values would lack, such as a device. Empty if nothing."""
        return ""

    def with_traits(self, value: Any, traits: str) -> Any:
        """The array, or one that shares its memory where it can, with just these traits."""
        return value


class Role(enum.Enum):
    """How a restore treats a live branch."""

    CONTAINER = enum.auto()
    """Its items are its real contents, as a dict's are."""
    MODEL = enum.auto()
    """Its items are a report of its state, and must be handed back. They must match the file name for name."""
    STATEFUL = enum.auto()
    """As a model, but it is also handed any entries that only the file has."""
    OPAQUE = enum.auto()
    """Its items say nothing of what fits, so it is given whatever the file has."""
    PER_RANK = enum.auto()
    """A `PerRank` marker, which adds no level to the names."""

    @property
    def reports_its_state(self) -> bool:
        return self in (Role.MODEL, Role.STATEFUL)


class MatchContext(Protocol):
    """What a restore offers to an object that matches itself with the file, as an optimizer does."""

    @property
    def stored(self) -> NameIndex: ...

    @property
    def keeps_what_fits(self) -> bool:
        """Whether an object that does not fit as a whole is to get the parts that do."""

    def may_reshape(self, name: str | None) -> bool:
        """Whether what stands at this name is to take the file's structure, whatever its own is."""

    def rearrange(self, name: str | None, items: dict[str, Node]) -> None:
        """Give a stored branch these items, which are its own under other names."""

    def name_of(self, array: object) -> str | None:
        """The first name that a live array has in the target."""

    def array_named(self, name: str | None) -> Any:
        """The target's array of this name, or None."""

    def note_missing(self, name: str) -> None:
        """The file lacks this name. That is no fault if the name is excluded."""

    def note_mismatch(self, name: str, reason: str) -> None: ...

    def mark_used(self, name: str | None) -> object:
        """Do not report the file's entries at and below this name as unexpected."""

    def note_warning(self, text: str) -> None:
        """Have this said, after the file's name, if the match is applied."""

    def is_restored(self, name: str) -> bool:
        """Whether the file's entry of this name has found a place in the target."""

    def read_now(self, node: Node) -> Any:
        """A stored node as new objects, for a trial. They are no part of the restore."""

    def plan_item(self, name: str, item: object) -> Callable[[], Any]:
        """Match one item of a reported state in the ordinary way. Call the result for the filled item."""

    def plan_read(self, name: str, array: Array, target: ReadTarget) -> None:
        """Have a stored array read into the target."""

    def plan_build(self, name: str | None, node: Node, current: object) -> Callable[[], Any]:
        """Have a stored node made into new objects. Call the result for them, once the arrays have been read."""


class CustomMatch(Protocol):
    def match(self) -> None:
        """Called once the rest of the target has been matched, so that every array's name is known."""

    def apply(self) -> Any:
        """Called once the arrays have been read. Gives the object its state, and returns the object."""


class Backup(Protocol):
    """A way to put an object back as it was."""

    @property
    def is_possible(self) -> bool: ...

    @property
    def nbytes(self) -> int: ...

    def take(self) -> Callable[[], None]:
        """Copy the object's state. The result puts it back."""


@dataclasses.dataclass
class LiveBranch:
    """A live object that holds other values, taken apart. Saving and restoring both work from this."""

    kind: str
    """As a `Branch`'s."""
    items: Items
    role: Role = Role.CONTAINER
    _: dataclasses.KW_ONLY
    attrs: Attrs = dataclasses.field(default_factory=dict)
    load: Callable[[Items, Attrs], object] | None = None
    """Puts a whole set of items into the object. It is also given the stored branch's attrs."""
    rebuild: Callable[[Items], Any] | None = None
    """Makes another such object from a whole set of items."""
    any_shape: frozenset[str] = frozenset()
    """The items that take whatever the file has, in any shape."""
    must_be_equal: frozenset[str] = frozenset()
    """The items whose values the file must agree with."""
    may_be_absent: frozenset[str] = frozenset()
    """The names, within it, that a file may lack. Those entries keep their values."""
    is_one_array_elsewhere: bool = False
    """Whether other tools store its only item under its own name, as Orbax does with a random key."""
    read_into_copies: frozenset[str] = frozenset()
    """The items that must keep their values until `load`, which is handed filled copies of them."""
    has_fixed_keys: bool = False
    """Whether it takes no other names than it has, as a module does."""
    differs_by_rank: bool = False
    owner: Any = None
    """The model, optimizer or other stateful object itself."""
    parameters: Sequence[Any] | None = None
    """An optimizer's, in the order of its slots. Their names are saved with it."""
    marks: Sequence[Any] = ()
    """For each of those, the `Shard` that it is, where the optimizer can tell without the model."""
    custom_match: Callable[[MatchContext, str | None], CustomMatch] | None = None
    """In place of matching the items by name. It is given the branch's name."""
    for_restore: Callable[[MatchContext, str | None], "LiveBranch"] | None = None
    """Gives the branch to match in this one's place, where the items depend on the file. It is given the name too."""
    for_save: Callable[[Sequence[Any]], "LiveBranch"] | None = None
    """Gives the branch to save in this one's place, where the items depend on the state's stateful objects."""
    alone: Callable[[], "LiveBranch"] | None = None
    """For an object that is spread over ranks: gives the branch to save where no other rank adds its part."""
    names_on_meta: Callable[[], list[str]] | None = None
    """The names, within a model, of the arrays that have no memory behind them."""
    backup: Backup | None = None
    """For a model whose `load` runs code that may raise an error when it is half done."""


def generator_branch(state: Items, load: Callable[[Any], object]) -> LiveBranch:
    """A random generator. Its state fits only a generator of the same algorithm, and is each rank's own."""
    return LiveBranch(
        "dict",
        state,
        Role.STATEFUL,
        load=lambda items, _: load(items),
        must_be_equal=frozenset({"bit_generator"}),
        differs_by_rank=True,
    )


CLASS_ATTR, STATIC_ATTR = "dataclass", "static"
"""A dataclass's name, and a pytree's static fields as text. A restore compares them, and cannot change them."""

WRAPPED_KEY = "value"
"""A branch's items are a dict, so a state that is no dict is stored under this key."""

WRAPPED_ATTRS: Attrs = {"boxed": True}


def as_items(state: object) -> tuple[Items, Attrs]:
    """Items and attrs for a state that need not be a dict."""
    return (dict(state), {}) if isinstance(state, dict) else ({WRAPPED_KEY: state}, WRAPPED_ATTRS)


class Adapter:
    """What statekeep knows of one framework or one kind of object. Override the methods that apply.

    The table asks each adapter in turn, and None means "not mine".
    """

    global_generator: GlobalGenerator | None = None

    # Live objects, for a save or a restore.

    def array_type(self, value: Any) -> ArrayType | None:
        return None

    def as_plain(self, value: Any) -> Any:
        """A plain value, or a `Tagged` one, that stands for this value."""
        return None

    def as_branch(self, value: Any) -> LiveBranch | None:
        return None

    # New objects, for a load.

    def new_array(self, array: Array, device: Any) -> ReadTarget | None:
        """None if the framework lacks the dtype."""
        return None

    def from_tagged(self, value: Tagged) -> Any:
        return None

    def from_branch(self, state: Any, attrs: Attrs) -> Callable[[], Any] | None:
        """What makes the object that a stored branch with these attrs stands for. `state` is its standard container."""
        return None

    # Runs.

    def as_loader(self, value: Any) -> Loader | None:
        return None

    def as_training_object(self, value: Any) -> TrainingObject | None:
        return None

    def watch_gradients(self, find_objects: Callable[[], Sequence[Any]]) -> Gradients | None:
        """`find_objects` lists the models, optimizers and other stateful objects that a run's state holds now."""
        return None

    def keep_signal_handlers(self, signals: Sequence[int]) -> None:
        """In a new child process: see that its handlers for these stay, if it turns out to be a loader's worker."""

    def is_loader_worker(self) -> bool:
        return False
