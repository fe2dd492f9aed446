"""Watch a run's folder from outside the job."""

import math
import time
from collections.abc import Iterator

from statekeep.errors import warn
from statekeep.native import folder as folders
from statekeep.native import steps
from statekeep.run.step import Step, public_step
from statekeep.storage.base import Path

_PAUSE, _REMOTE_PAUSE = 0.2, 2.0


def stored_steps(folder: Path, key: bytes | None, template: str) -> list[steps.StoredStep]:
    found = steps.scan(folder, key, template).steps
    if key is not None and (plain := [step for step in found if not step.is_encrypted]):
        warn(f"{plain[0].place} is not encrypted, so the key does not show who wrote it.")
    return found


def follow(folder: Path, key: bytes | None, template: str, timeout: float | None) -> Iterator[Step]:
    seen: set[int] = set()
    quiet_since = time.monotonic()
    while True:
        started = time.monotonic()
        new = [step for step in stored_steps(folder, key, template) if step.number not in seen]
        scan_time = time.monotonic() - started
        for step in new:
            if (step.place / folders.MANIFEST).kind():  # It may have been pruned while the caller was busy.
                seen.add(step.number)
                yield public_step(step)
                quiet_since = time.monotonic()
        if new:
            continue
        left = math.inf if timeout is None else quiet_since + timeout - started
        if left <= 0:
            return
        # A large folder is looked at less often, to spare a shared file system.
        time.sleep(min(left, max(_PAUSE if folder.has_cheap_listing else _REMOTE_PAUSE, 10 * scan_time)))
