"""Fill live objects from a snapshot: match, read, then hand each object its state."""

import dataclasses
import sys
from typing import Any

from statekeep.errors import CorruptCheckpointError, MismatchError, UnsupportedValueError, listing, warn
from statekeep.frameworks.planning import Plan
from statekeep.state import matching, memory, selection
from statekeep.state.selection import Filter
from statekeep.state.tree import Snapshot


@dataclasses.dataclass(frozen=True)
class RestoreReport:
    """What a restore did, as lists of names."""

    restored: list[str]
    missing: list[str]
    """In the target, and not in the file."""
    unexpected: list[str]
    """In the file, and not in the target."""
    mismatched: list[str]
    """In both, with another shape or dtype."""
    cast: list[str]
    """Restored into another float type."""
    on_meta: list[str]
    """Still on PyTorch's `meta` device, with no values."""

    def __repr__(self) -> str:
        rest = (f", {key}={names}" for key, names in vars(self).items() if names and key != "restored")
        return f"RestoreReport({len(self.restored)} restored{''.join(rest)})"


class Restore:
    """Making one checks everything and changes nothing. Then call `read`, and then `commit`."""

    def __init__(self, target: object, snapshot: Snapshot, keep: Filter, *, strict: bool, fresh: bool = False) -> None:
        self._target, self._snapshot, self._fresh = target, snapshot, fresh
        with memory.gc_paused():
            plan = Plan(target, snapshot, keep, fresh=fresh)
            if plan.unused and (renames := matching.unwrap(plan.leaves, plan.wanted)):
                plan = Plan(target, selection.renamed(snapshot, lambda n: renames.get(n, n)), keep, fresh=fresh)
        self._plan = plan
        self._unexpected = [name for name in plan.unused if not plan.is_gap(name)]
        self.names, self.sharded = plan.restored, plan.sharded
        if strict and (plan.missing or self._unexpected or plan.mismatched):
            raise MismatchError(self._explain())
        if plan.change and plan.change.replaces and not fresh:
            raise UnsupportedValueError(
                f"This {type(target).__name__} cannot be changed in place. "
                "Use statekeep.load(source, like=target), or restore a dict that holds it."
            )

    def _explain(self) -> str:
        plan = self._plan
        tables = (
            list(plan.mismatched.items()),
            [(name, "missing from the file") for name in plan.missing],
            [(name, "in the file, not in the target") for name in self._unexpected],
        )
        names = [name for table in tables for name, _ in table]
        if plan.missing and (fit := matching.suggest(plan.unused, plan.missing)):
            way_out = f"The names would fit with {fit}."
        else:
            way_out = f"To restore the rest, pass exclude={_pattern(names, plan.restored)}" + (
                "." if self._fresh else " or strict=False."
            )
        rows = "\n".join(listing(table, 8) for table in tables if table)
        return f"{self._snapshot.source} does not fit the target; nothing was changed.\n{rows}\n{way_out}"

    def read(self) -> None:
        try:
            self._snapshot.check()
            with memory.gc_paused():
                self._plan.read()
        except CorruptCheckpointError as error:
            if self._fresh:
                raise
            raise CorruptCheckpointError(f"{error}\nThe target may be partly filled: restore it again.") from error

    def commit(self) -> tuple[Any, RestoreReport]:
        plan = self._plan
        result = plan.change.make() if plan.change else self._target
        on_meta = []
        if "torch" in sys.modules:
            from statekeep.frameworks.torch_objects import left_on_meta

            on_meta = [prefix + name for prefix, model in plan.models for name in left_on_meta(model)]
        if on_meta:
            rows = listing([(name, "") for name in on_meta])
            warn(f"{self._snapshot.source} does not hold these, so they are still on the meta device:\n{rows}")
        return result, RestoreReport(
            plan.restored, plan.missing, self._unexpected, list(plan.mismatched), plan.cast, on_meta
        )


def _pattern(names: list[str], others: list[str]) -> str:
    """Globs that match the names and none of the others, written as an argument."""
    globs: list[str] = []
    for name in names:
        if any(glob.endswith("*") and name.startswith(glob[:-1]) for glob in globs):
            continue
        if len(globs) == 4:
            return f"[{', '.join(map(_quoted, globs))}, ...]"
        stems = (name[: at + 1] for at, char in enumerate(name) if char in "./")
        free = [stem for stem in stems if not any(other.startswith(stem) for other in others)]
        globs.append((free[0] if others else free[-1]) + "*" if free else name)
    return _quoted(globs[0]) if len(globs) == 1 else f"[{', '.join(map(_quoted, globs))}]"


def _quoted(text: str) -> str:
    return '"' + text.replace("\n", "\\n") + '"'
