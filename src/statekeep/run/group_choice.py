"""The group that a run uses."""

from collections.abc import Iterator
from typing import Any

from statekeep.adapters import table as adapters
from statekeep.distributed.group import Group
from statekeep.distributed.transports import jax
from statekeep.distributed.transports.torch import default_group
from statekeep.objects.capture import walk
from statekeep.run.settings import Settings
from statekeep.snapshot import tree as trees
from statekeep.snapshot.selection import NameFilter


def choose_group(state: object, settings: Settings) -> Group:
    """JAX's processes share a run only if they must: with whole arrays, each may have a run of its own, or none."""
    given = settings.group
    if given is None:
        is_sharded = jax.is_initialized() and any(map(_is_sharded, _values_in(state, settings.name_filter)))
        given = jax.GROUP if is_sharded else default_group()
    return Group.of(None if given is False else given, settings.timeout)


def _values_in(state: object, name_filter: NameFilter) -> Iterator[Any]:
    """The live ones, since a template that a resume will fill has no place in a snapshot."""
    walked = walk(state, name_filter)
    for name, branch in trees.branches(walked.tree):
        if (live := walked.live.get(branch)) is not None:
            for key, value in zip(branch.items, live.items.values(), strict=True):
                if not name_filter.excludes(trees.prefix_of(name) + trees.key_name(key)):
                    yield value


def _is_sharded(value: object) -> bool:
    return (array_type := adapters.array_type(value)) is not None and array_type.is_sharded_across_processes(value)
