"""A model fits a file with or without its metrics' running values."""

from collections.abc import Set

from statekeep.errors import listing
from statekeep.objects.ledger import Findings
from statekeep.snapshot import running
from statekeep.snapshot.tree import Snapshot


def excuse_running_values(findings: Findings, snapshot: Snapshot, in_target: Set[str]) -> None:
    """Only a file of our own, which has an identity, is expected to have any. Another may be an export."""
    if any(running.KEY in name for name in findings.unexpected):
        in_file = tuple(f"{name}/" for name in running.names(snapshot.tree))
        findings.unexpected = [name for name in findings.unexpected if not name.startswith(in_file)]
    if absent := [name for name in findings.missing if name in in_target]:
        findings.missing = [name for name in findings.missing if name not in in_target]
        if snapshot.identity or not findings.restored:
            rows = listing([(running.metric_name(name) or "the target", "") for name in absent])
            findings.warnings.append(f"holds no running values for these metrics, which keep their own:\n{rows}")
