"""Give the target the file's structure, at the places where a `Leeway` allows that."""

from typing import Any

from statekeep.adapters import table as adapters
from statekeep.adapters.base import LiveBranch, Role
from statekeep.adapters.registered import PerRank
from statekeep.objects import updates
from statekeep.objects.ledger import Ledger
from statekeep.objects.mode import Mode
from statekeep.objects.updates import Update
from statekeep.snapshot.tree import Branch, key_name, prefix_of
from statekeep.snapshot.values import untagged


def can_be_replaced(ledger: Ledger, value: Any, name: str) -> bool:
    """An object with a state of its own stays, and is handed the file's, unless the file has no such state."""
    if name not in ledger.stored or isinstance(value, PerRank):
        return False
    if type(ledger.stored[name]) is not Branch or adapters.array_type(value) is not None:
        return True
    live = adapters.as_branch(value)
    return live is None or not live.role.reports_its_state


def replace(ledger: Ledger, value: Any, name: str, mode: Mode) -> Update:
    """A container of the file's kind is refilled, since the program may hold it under another name."""
    stored = ledger.stored[name]
    if (array_type := adapters.array_type(value)) is not None:
        ledger.note_array(name, value, array_type.identity(value))
    new_value = ledger.plan_build(name, stored, None)
    if mode.may_change_containers and updates.can_refill(value, stored):
        return updates.refill(value, new_value)
    return Update(new_value, True)


def new_keys(ledger: Ledger, live: LiveBranch, stored: Branch, name: str | None) -> dict[Any, None] | None:
    """In their order. None if the branch keeps the keys that it has."""
    if live.has_fixed_keys or live.role is Role.PER_RANK:
        return None
    own = {adapters.as_key(key): key for key in live.items}
    changing = {key for key in own.keys() ^ stored.items.keys() if _may_come_or_go(ledger, name, key)}
    if not changing and not ledger.may_reshape(f"{name or ''}/"):
        return None
    in_file = [own.get(key, untagged(key)) for key in stored.items if key in own or key in changing]
    return dict.fromkeys([*in_file, *(own[key] for key in own if key not in changing)])


def _may_come_or_go(ledger: Ledger, parent: str | None, key: Any) -> bool:
    name = prefix_of(parent) + key_name(key)
    return ledger.may_reshape(name) and (name in ledger.stored or not ledger.stored.is_excluded(name))
