"""Launch a program unbroken and then with stops, and say what differs."""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import statekeep as sk
from support.programs import ending, parts
from support.programs.stops import STATUSES, Stop


class Failure(NamedTuple):
    kind: str
    detail: str
    stops: list[Stop]


def judge(source, choose_stops, launch):
    """The first `Failure`, or None. `choose_stops` is given the labels of the ticks that the unbroken run passed."""
    with scratch_folder() as root:
        unbroken = launch(source, root / "unbroken", None)
        for kind, detail in _faults(source, unbroken, None, unbroken, root / "unbroken", set()):
            return Failure(f"unbroken, {kind}", detail, [])
        stops, checked = choose_stops(unbroken.labels), set()
        for number, stop in enumerate([*stops, None], 1):
            found = launch(source, root / "broken", stop)
            has_stopped = any(earlier.how == "stop" for earlier in stops[: number - 1])
            for kind, detail in _faults(source, found, stop, unbroken, root / "broken", checked, has_stopped):
                return Failure(kind, f"Launch {number}: {detail}", stops[:number])
    return None


@contextlib.contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)


def _faults(source, found, stop, unbroken, folder, checked, has_stopped_before=False):
    if found.error:
        yield f"raises {_gist(found.error)[:70]}", found.error
    is_stopped = stop is not None and found.labels.count(stop.label) >= stop.visit
    statuses = {STATUSES[stop.how]} if is_stopped else {0}
    if is_stopped and stop.how == "stop" and ("run.finish()" in source or has_stopped_before):
        statuses.add(0)  # A finished run has nothing to go on with, and code that is run again does not stop again.
    if found.status not in statuses:
        yield "wrong exit status", f"The status is {found.status}, and not in {statuses}."
    if found.ending and (differences := list(ending.differences(unbroken.ending, found.ending))):
        yield "ends differently", "\n".join(line[:240] for line in differences[:8])
    expected = set(map(_gist, unbroken.warnings))
    for warning in found.warnings:
        if (
            _gist(warning) not in expected and "was never reported" not in warning
        ):  # A launch may end before any report.
            yield f"warns {_gist(warning)[:70]}", warning
    is_warned_of = any(re.search("was not measured on that|metric weights was", each) for each in unbroken.warnings)
    if "weights=" in source and not is_warned_of:
        yield from _misplaced_metrics(folder, checked)


def _misplaced_metrics(folder, checked):
    for step in sk.Run(folder).checkpoints if folder.exists() else []:
        identity = step.step, step.time, step.metrics.get("weights")
        if "weights" in step.metrics and identity not in checked:
            checked.add(identity)
            if parts.fingerprint(sk.load(step, into="numpy")) != step.metrics["weights"]:
                yield "metric of other weights", f"Step {step.step} has a metric that was measured on other weights."


def _gist(message):
    """Without numbers and brackets, whose content may depend on where a launch began."""
    return re.sub(r"\d+|\(.*?\)", "_", message.partition("\n")[0])
