"""A restore's last step: say what it did."""

import dataclasses

from statekeep.errors import listing, name_listing, warn
from statekeep.objects.match import Match


@dataclasses.dataclass(frozen=True)
class RestoreReport:
    """What `restore` did, as lists of names. A strict restore leaves `missing`, `unexpected` and `mismatched` empty.

    Attributes:
        restored: The entries that were read from the file.
        missing: In the target, and not in the file. These were left as they were.
        unexpected: In the file, and not in the target.
        mismatched: In both, with another shape or dtype. These were left as they were.
        cast: Restored into another dtype.
        on_meta: Still on PyTorch's `meta` device, with no values.

    Example:
        ```python
        report = sk.restore(model, "state.safetensors", root="model", strict=False)
        print(report.missing, report.unexpected)
        ```
    """

    restored: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]
    cast: list[str]
    on_meta: list[str]

    def __repr__(self) -> str:
        rest = (f", {key}={names}" for key, names in vars(self).items() if names and key != "restored")
        return f"RestoreReport({len(self.restored)} restored{''.join(rest)})"


def report(match: Match) -> RestoreReport:
    """Call this once the match has been applied."""
    source, found = match.snapshot.source, match.findings
    for text in found.warnings:
        warn(f"{source} {text}")
    if found.overwriting:
        rows = listing([(name, f"overwrote {first}") for name, first in found.overwriting])
        warn(
            f"{source} has different values for weights that are tied in the target. As in load_state_dict, the last "
            f"one counts:\n{rows}\nUntie them in the target, or exclude the one that you do not want."
        )
    if found.kept:
        warn(
            f"{source} was saved from other classes or static fields than the target's, which keeps its own:\n"
            f"{listing(found.kept)}\nIf that is not what you meant, build the target as the saved one was built."
        )
    on_meta = [prefix + name for prefix, names in match.meta_checks for name in names()]
    if on_meta:
        rows = name_listing(on_meta)
        warn(f"{source} does not hold these, so they are still on the meta device:\n{rows}")
    return RestoreReport(found.restored, found.missing, found.unexpected, list(found.mismatched), found.cast, on_meta)
