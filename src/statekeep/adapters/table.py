"""Every adapter, and the questions that the rest of statekeep asks of them."""

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from statekeep.adapters import containers, converted, grain, loaders, numpy, protocols, python, registered, shard, views
from statekeep.adapters.base import Adapter, ArrayType, LiveBranch
from statekeep.adapters.generators import GlobalGenerator
from statekeep.adapters.gradients import Gradients
from statekeep.adapters.torch import wrappers
from statekeep.adapters.training import TrainingObject
from statekeep.snapshot.tree import KINDS
from statekeep.snapshot.values import IMMUTABLE, is_key, is_plain


class Row(NamedTuple):
    make: Callable[[], Adapter]
    framework: str | None = None
    """The package whose arrays it makes, which is also their kind and the start of its tags. The adapter is asked only
    once the program has imported that package."""
    has_devices: bool = False
    unwrap_names: Callable[[Collection[str], Collection[str]], dict[str, str]] | None = None
    """New names for the stored entries that the framework's wrappers renamed. It needs no framework."""
    module: str | None = None
    """For a library that makes no arrays: the adapter is asked only once the program has imported this."""


def _torch() -> Adapter:
    from statekeep.adapters.torch.adapter import TorchAdapter

    return TorchAdapter()


def _accelerate() -> Adapter:
    try:
        from statekeep.adapters.accelerate.adapter import AccelerateAdapter
    except ImportError:  # Transformers imports any version, and a program that never uses it must not fail for that.
        return Adapter()
    return AccelerateAdapter(as_branch)


def _jax() -> Adapter:
    from statekeep.adapters.jax.adapter import JaxAdapter

    return JaxAdapter()


# The first adapter that knows a value gets it, so the general ones come last.
ADAPTERS = (
    Row(registered.RegisteredAdapter),
    Row(views.ViewAdapter),
    Row(lambda: shard.ShardAdapter(array_type)),
    Row(numpy.NumpyAdapter, "numpy"),
    Row(_accelerate, module="accelerate.accelerator"),
    Row(_torch, "torch", has_devices=True, unwrap_names=wrappers.unwrap_names),
    Row(python.PythonAdapter),
    Row(grain.GrainAdapter),
    Row(lambda: protocols.ProtocolAdapter(is_array=lambda value: array_type(value) is not None)),
    Row(_jax, "jax", has_devices=True),
    Row(containers.ContainerAdapter),
    Row(lambda: converted.ConvertedAdapter(is_branch=lambda value: as_branch(value) is not None)),
)

NOT_PLAIN: Any = object()

_BUILT_IN = IMMUTABLE.union(KINDS)
_array_types: dict[type, ArrayType] = {}


@functools.cache
def adapter_of(row: Row) -> Adapter:
    """This imports the row's framework."""
    return row.make()


def rows_in_use() -> list[Row]:
    return [row for row in ADAPTERS if (needed := row.framework or row.module) is None or sys.modules.get(needed)]


def frameworks() -> dict[str, Row]:
    return {row.framework: row for row in ADAPTERS if row.framework}


def _first_answer(ask: Callable[[Adapter], Any]) -> Any:
    for row in rows_in_use():
        if (answer := ask(adapter_of(row))) is not None:
            return answer
    return None


def array_type(value: object) -> ArrayType | None:
    cls = type(value)
    if cls in _BUILT_IN or cls in registered.by_class:
        return None
    if (found := _array_types.get(cls)) is None and not isinstance(value, str | bytes):
        found = _first_answer(lambda adapter: adapter.array_type(value))
        if found is not None and found.is_decided_by_class:
            _array_types[cls] = found
    return found


def identity(value: object) -> Hashable:
    """Equal for two arrays that are one in memory; None for a value that is no array."""
    return found.identity(value) if (found := array_type(value)) else None


def as_plain(value: Any) -> Any:
    """A value as a snapshot's leaf, which later changes to it do not reach; or NOT_PLAIN."""
    cls = type(value)
    if cls in IMMUTABLE:
        return value
    if cls in registered.by_class:
        return NOT_PLAIN
    if isinstance(value, set | frozenset):
        members = [as_key(member) for member in value]
        if any(member is NOT_PLAIN for member in members):
            return NOT_PLAIN
        return set(members) if isinstance(value, set) else frozenset(members)
    if is_plain(value):
        return value.copy() if isinstance(value, list | bytearray) else value
    found = None if cls in KINDS else _first_answer(lambda adapter: adapter.as_plain(value))
    return NOT_PLAIN if found is None else found


def as_key(value: Any) -> Any:
    """A mapping's key or a set's member as a snapshot holds it; or NOT_PLAIN."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is tuple:
        parts = tuple(map(as_key, value))
        return NOT_PLAIN if any(part is NOT_PLAIN for part in parts) else parts
    found = as_plain(value)
    return found if found is not NOT_PLAIN and is_key(found) else NOT_PLAIN


def as_branch(value: Any) -> LiveBranch | None:
    if type(value) in KINDS:  # Most branches are Python's own containers, which no other adapter can want.
        return containers.as_branch(value)
    return _first_answer(lambda adapter: adapter.as_branch(value))  # type: ignore[no-any-return]


def giving_traits(traits: str) -> Callable[[Any], Any]:
    return lambda array: found.with_traits(array, traits) if (found := array_type(array)) else array


def as_training_object(value: Any) -> TrainingObject | None:
    if type(value) in _array_types or type(value) in _BUILT_IN:
        return None
    return _first_answer(lambda adapter: adapter.as_training_object(value))  # type: ignore[no-any-return]


def as_loader(source: Any) -> loaders.Loader:
    return _first_answer(lambda adapter: adapter.as_loader(source)) or loaders.ordinary_loader(source)


def watch_gradients(find_objects: Callable[[], Sequence[Any]]) -> Gradients:
    return _first_answer(lambda adapter: adapter.watch_gradients(find_objects)) or Gradients()


def framework_for_device(device: object) -> str:
    """The framework that a device object comes from. A name, such as "cuda", goes to the first that has devices."""
    names = [name for name, row in frameworks().items() if row.has_devices]
    return next((name for name in names if type(device).__module__.startswith(name)), names[0])


def unwrap_names(stored: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    return {old: new for row in ADAPTERS if row.unwrap_names for old, new in row.unwrap_names(stored, wanted).items()}


def global_generators() -> list[GlobalGenerator]:
    found = (adapter_of(row).global_generator for row in rows_in_use())
    return sorted(filter(None, found), key=lambda generator: generator.seed_index)


def generator_states() -> dict[str, Any]:
    """The state of every global generator, in NumPy arrays and plain values."""
    return {key: state for generator in global_generators() for key, state in generator.state().items()}


def set_generator_states(states: dict[str, Any]) -> None:
    for generator in global_generators():
        generator.set_state(states)
