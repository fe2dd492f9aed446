"""Explain a mismatch, and suggest the arguments under which the checkpoint would fit."""

import collections
import re
from collections.abc import Collection

from statekeep.errors import listing
from statekeep.objects.ledger import Findings
from statekeep.objects.match import Match


def misfits(found: Findings) -> list[list[tuple[str, str]]]:
    """A table of names and reasons for each way in which an entry may not fit."""
    return [
        list(found.mismatched.items()),
        [(name, "missing from the file") for name in found.missing],
        [(name, "in the file, not in the target") for name in found.unexpected],
    ]


def explain_for_run(match: Match) -> str:
    """A run has no `root`, and its `exclude` would leave the entries out of every later step too."""
    found = match.findings
    way_out = "To resume with what fits, pass strict=False to Run; the rest then starts afresh."
    if found.missing and (swap := _prefix_swap(found.unused, found.missing)):
        way_out = f"If entries were renamed, pass {_rename(*swap)} to Run. {way_out}"
    rows = "\n".join(listing(table, 8) for table in misfits(found) if table)
    return f"{match.snapshot.source} does not fit the run's state; no step was changed.\n{rows}\n{way_out}"


def explain(match: Match) -> str:
    found = match.findings
    tables = misfits(found)
    if found.missing and (swap := _prefix_swap(found.unused, found.missing)):
        way_out = f"The names would fit with {_root_or_rename(*swap)}."
    else:
        exclude = _exclude([name for table in tables for name, _ in table], found.restored)
        way_out = f"To restore the rest, pass exclude={exclude}{'' if match.copy else ' or strict=False'}."
    rows = "\n".join(listing(table, 8) for table in tables if table)
    return f"{match.snapshot.source} does not fit the target; nothing was changed.\n{rows}\n{way_out}"


def _prefix_swap(stored: Collection[str], missing: Collection[str]) -> tuple[str, str] | None:
    """The old and the new prefix under which most of the missing names would be found.

    Each missing name votes for every swap of one prefix for another that turns a stored name into it.
    """
    by_ending = collections.defaultdict(list)
    for name in stored:
        for cut in _cuts(name):
            by_ending[name[cut:]].append(name[:cut])
    sample = list(missing)[:: len(missing) // 200 + 1]
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for name in sample:
        votes.update((old, name[:cut]) for cut in _cuts(name) for old in by_ending.get(name[cut:], ())[:50])
    best = max(votes, key=lambda pair: (votes[pair], -len(pair[0]) - len(pair[1])), default=None)
    if best is None or votes[best] * 2 <= len(sample) or best[0] == best[1]:
        return None
    return best


def _root_or_rename(old: str, new: str) -> str:
    root, slash, rest = old.rpartition("/")
    if not slash or "/" in new:
        return _rename(old, new)
    return f'root="{root}"' + (f", {_rename(rest, new)}" if rest != new else "")


def _cuts(name: str) -> list[int]:
    return [0, *(match.end() for match in re.finditer(r"[./]", name))]


def _rename(old: str, new: str) -> str:
    return f'rename={{r"^{re.escape(old)}": "{new}"}}'


def _exclude(names: list[str], others: list[str]) -> str:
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
