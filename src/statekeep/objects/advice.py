"""Find the arguments under which a checkpoint would fit. Each is tried on the names before it is offered."""

import collections
import glob
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from statekeep.objects.ledger import Findings
from statekeep.snapshot.origin import Origin, cuts

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
"""Of arrays, by name."""

_LAYER = re.compile(r"\.[^./]*$|(^|/)(weight|bias|kernel)$")


class Swap(NamedTuple):
    """Another prefix for some of the stored names."""

    old: str
    new: str
    fixes_all: bool

    @property
    def as_rename(self) -> str:
        pattern, replacement = re.escape(self.old).replace('"', r"\""), self.new.replace("\\", "\\\\")
        return f'rename={{r"^{pattern}": {quoted(replacement)}}}'


def find_swap(found: Findings, stored: Shapes, *, as_root: bool = False) -> Swap | None:
    """One under which most of the missing names are found, some with their shapes, and none that fits is lost.

    With `as_root`, the entries outside the old prefix's branch are dropped, as `root` drops them.
    """
    missing, fitting = set(found.missing), [*found.restored, *found.mismatched]
    for old, new in _likely_swaps(_with_branches(found.unused), found.missing):
        root = old[: old.rfind("/") + 1] if as_root else ""
        if as_root and (not root or "/" in new or fitting):
            continue
        if any(name.startswith(old) for name in fitting):
            continue
        moved = ((stored.get(old + name[len(new) :]), _shape(found.arrays.get(name))) for name in missing)
        if (agree := [theirs == ours for theirs, ours in moved if None not in (theirs, ours)]) and not any(agree):
            continue
        kept = (name for name in found.unexpected if name.startswith(root))
        names = [new + name[len(old) :] if name.startswith(old) else name[len(root) :] for name in kept]
        has_all = missing <= _with_branches(names).keys()
        return Swap(old, new, has_all and all(_has_a_place(name, missing, found.wanted) for name in names))
    return None


def _has_a_place(name: str, missing: Collection[str], wanted: Collection[str]) -> bool:
    """An optimizer's entries are not among the wanted ones, and only its groups are missed."""
    parents = ("", *(name[: at + 1] for at, char in enumerate(name) if char == "/"))
    return name in wanted or any(parent[:-1] in missing or f"{parent}param_groups" in missing for parent in parents)


def _with_branches(names: Iterable[str]) -> dict[str, None]:
    return {name[:at]: None for name in names for at, char in enumerate(name + "/") if char == "/"}


def _likely_swaps(stored: Collection[str], missing: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each missing name votes for every swap of one prefix for another that turns a stored name into it."""
    by_ending = collections.defaultdict(list)
    for name in stored:
        for cut in cuts(name):
            by_ending[name[cut:]].append(name[:cut])
    sample = list(missing)[:: len(missing) // 200 + 1]
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for name in sample:
        votes.update((old, name[:cut]) for cut in cuts(name) for old in by_ending.get(name[cut:], ())[:50])
    most = (pair for pair, count in votes.items() if count * 2 > len(sample) and pair[0] != pair[1])
    yield from sorted(most, key=lambda pair: (-votes[pair], len(pair[0]) + len(pair[1])))[:20]


def may_be_renamed(found: Findings, stored: Shapes) -> bool:
    """Whether the file's spare arrays could be the weights that the target gets none of, renamed, fused or packed."""
    unfilled = {name: shape for name in _unfilled(found) if (shape := _shape(found.arrays.get(name))) is not None}
    tops = set(map(_top, unfilled))
    spare = {name: stored[name] for name in found.unexpected if name in stored and _top(name) in tops}
    # A packed weight comes with scales that are named after it.
    if any(name[: cut - 1] in found.mismatched for name in (*spare, *unfilled) for cut in cuts(name)[1:]):
        return True
    wanted, offered = _sizes(unfilled), _sizes(spare)
    return bool(offered) and (sum(wanted) == sum(offered) or any(a % b == 0 for a in set(wanted) for b in set(offered)))


def _top(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def _sizes(shapes: Shapes) -> list[int]:
    """Of the matrices, if there are any."""
    matrices = [shape for shape in shapes.values() if len(shape) > 1]
    return [size for shape in matrices or shapes.values() if (size := math.prod(shape))]


def _shape(array: Any) -> tuple[int, ...] | None:
    try:
        return tuple(array.shape)
    except (AttributeError, RuntimeError):  # It is no array, or a lazy one.
        return None


def fills_most(found: Findings) -> bool:
    """Whether what fits is worth having: no more of the target's layers are left with a gap than are filled whole."""
    unfilled, restored = _unfilled(found), set(found.restored)
    with_gaps = {_LAYER.sub("", name) for name in found.arrays if name in unfilled}
    whole = {_LAYER.sub("", name) for name in found.arrays if name in restored} - with_gaps
    return bool(restored) and len(with_gaps) <= len(whole)


def _unfilled(found: Findings) -> set[str]:
    return {*found.missing, *found.mismatched}


def exclusions(found: Findings, origin: Origin) -> list[str]:
    """Globs for all that does not fit and nothing that does, in the names that a filter sees."""
    taken = {stem for name in found.restored for known in (name, origin.earlier_name(name)) for stem in _stems(known)}
    globs: dict[str, None] = {}
    for name in map(origin.earlier_name, (*found.mismatched, *found.missing, *found.unexpected)):
        stem = next((stem for stem in _stems(name) if stem not in taken), None)
        globs[glob.escape(name) if stem is None else glob.escape(stem) + "*"] = None
    return list(globs)


def _stems(name: str) -> list[str]:
    return [name[:cut] for cut in cuts(name)[1:]]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
