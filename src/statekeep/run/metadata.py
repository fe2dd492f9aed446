"""Say how a run's metadata differs from that of the step that it resumes from."""

from collections.abc import Iterator, Mapping
from typing import Any

from statekeep.errors import listing, log


def log_differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    before, after = dict(_flat(stored, "")), dict(_flat(now, ""))
    rows = [
        (name, f"was {before.get(name, 'absent')}, and is {after.get(name, 'absent')}")
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]
    if rows:
        log.warning("statekeep: the metadata differs from the step's:\n%s", listing(rows, len(rows)))


def _flat(mapping: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
