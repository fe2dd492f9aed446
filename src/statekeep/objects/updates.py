"""The changes that a match plans for the target's objects. They are made once the arrays have been read."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from statekeep.adapters import containers
from statekeep.adapters.base import Attrs, LiveBranch, ReadTarget
from statekeep.snapshot.tree import Branch, Node


class Update(NamedTuple):
    """The change at one place of the target. A place where reading the arrays is all there is to do has none."""

    apply: Callable[[], Any]
    """Makes the change, and returns the object that then belongs at the place."""
    replaces: bool
    """Whether that is another object, which the place's container must take in."""


def finish_array(target: ReadTarget) -> Update | None:
    """Tied names share this update, so it makes its array only once."""
    return None if target.finish is None else Update(functools.cache(target.finish), target.replaces)


def can_refill(value: Any, stored: Node) -> bool:
    """Whether the value is a mutable container of the stored one's kind."""
    if type(stored) is not Branch:
        return type(value) is type(stored) and isinstance(value, list | set)
    live = containers.as_branch(value) if isinstance(value, list | dict | collections.deque) else None
    return live is not None and (live.kind, live.attrs.get("maxlen")) == (stored.kind, stored.attrs.get("maxlen"))


def refill(container: Any, new_value: Callable[[], Any]) -> Update:
    """Give a list, dict, set or deque new contents in place, since the program may hold it under another name."""

    def apply() -> Any:
        new = new_value()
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

    return Update(apply, False)


def load_whole(value: Any, load: Callable[[Any, Attrs], object], state: Callable[[], Any], attrs: Attrs) -> Update:
    def apply() -> Any:
        load(state(), attrs)
        return value

    return Update(apply, False)


def update_branch(
    value: Any,
    live: LiveBranch,
    children: dict[Any, Update],
    stored_attrs: Attrs,
    keys: Iterable[Any] | None,
    *,
    copy: bool,
    may_change: bool,
) -> Update | None:
    """Update a branch's children, and then hand the branch its items or make another from them.

    With `copy` the result is a new object even if no child changed. Without `may_change`, `value` is left alone.
    With `keys`, the branch gets these in this order, before any others.
    """
    is_always_updated = copy or live.role.reports_its_state or keys is not None
    if not children and not is_always_updated:
        return None
    load = live.load if may_change or live.role.reports_its_state else None

    def apply() -> Any:
        new = {key: child.apply() for key, child in children.items()}
        if not is_always_updated and all(key in live.items and live.items[key] is item for key, item in new.items()):
            return value
        items = {**live.items, **new}
        if keys is not None:
            items = {**{key: items[key] for key in keys if key in items}, **items}
        if load is not None:
            load(items, stored_attrs)
            return value
        return live.rebuild and live.rebuild(items)

    return Update(
        apply, load is None and (copy or keys is not None or any(child.replaces for child in children.values()))
    )
