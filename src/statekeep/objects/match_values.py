"""Match the places of the target that take the file's value whole: plain values, and records that grow."""

import collections
from typing import Any

import numpy as np

from statekeep.adapters import table as adapters
from statekeep.adapters.base import LiveBranch
from statekeep.objects import updates
from statekeep.objects.ledger import Ledger
from statekeep.objects.mode import Mode
from statekeep.objects.updates import Update
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import SEQUENCES
from statekeep.snapshot.values import SCALARS


def take_plain(ledger: Ledger, value: Any, name: str | None, mode: Mode) -> Update | None:
    stored = ledger.stored.leaves.get(name)
    takes_one_value = type(value) in SCALARS and value is not None and not mode.takes_extra_entries
    if takes_one_value and type(stored) is Array and stored.kind != "bytes" and stored.nbytes != stored.dtype.itemsize:
        reason = f"shape {stored.shape} in the file, a plain value in the target (None takes anything)"
        ledger.note_mismatch(name or "", reason)
        return None
    return take_whole(ledger, value, name, mode)


def take_whole(ledger: Ledger, value: Any, name: str | None, mode: Mode) -> Update | None:
    """Put whatever the file has at this name in the value's place."""
    ledger.findings.wanted.add(name or "")
    if name not in ledger.stored:
        is_empty = isinstance(value, list | tuple | dict) and not value  # Other formats cannot store one.
        if ledger.exact_types or not is_empty:
            ledger.note_missing(name or "")
        return None
    try:
        new_value = ledger.plan_build(name, ledger.stored[name], value)
    except ValueError as error:
        ledger.note_mismatch(name or "", str(error))
        return None
    if mode.may_change_containers and isinstance(value, list | dict | set | collections.deque):
        return updates.refill(value, new_value)
    return Update(new_value, True)


def is_growing_record(live: LiveBranch, mode: Mode) -> bool:
    """Whether a container is empty, or a record of plain values such as a list of losses. It takes the file's whole."""
    if live.kind == "object" or (live.kind == "tuple" and not mode.takes_extra_entries):
        return False
    may_grow = mode.takes_extra_entries or live.kind in SEQUENCES or live.kind in ("counter", "defaultdict")
    return not live.items or (may_grow and _holds_only_values(live.items, 0))


def _holds_only_values(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list | collections.deque) or type(value) is tuple:
        if isinstance(value, dict) and any(adapters.as_key(key) != key for key in value):
            return False
        items = value.values() if isinstance(value, dict) else value
        return depth < 20 and all(_holds_only_values(item, depth + 1) for item in items)
    return type(value) in SCALARS or isinstance(value, np.generic | bytes | set)
