"""A restore's last step: say what it did."""

import dataclasses

from statekeep.errors import listing, warn
from statekeep.objects.match import Match


@dataclasses.dataclass(frozen=True)
class RestoreReport:
    """What `restore` did, as lists of names. A strict restore leaves `missing`, `unexpected` and `mismatched` empty.

    Attributes:
        restored: The entries that were read from the file.
        missing: In the target, and not in the file. These were left as they were.
        unexpected: In the file, and not in the target.
        mismatched: In both, with another shape or dtype. These were left as they were.
        cast: Restored into another float type.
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
    for text in match.findings.warnings:
        warn(f"{match.snapshot.source} {text}")
    on_meta = [prefix + name for prefix, names in match.meta_checks for name in names()]
    if on_meta:
        rows = listing([(name, "") for name in on_meta])
        warn(f"{match.snapshot.source} does not hold these, so they are still on the meta device:\n{rows}")
    found = match.findings
    return RestoreReport(found.restored, found.missing, found.unexpected, list(found.mismatched), found.cast, on_meta)
