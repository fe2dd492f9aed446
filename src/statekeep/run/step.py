"""`Step`."""

import dataclasses
import datetime
import os
import pathlib

from statekeep.native.steps import StoredStep
from statekeep.storage.locating import StepLocation


@dataclasses.dataclass(frozen=True)
class Step(StepLocation):
    """One complete checkpoint of a run. It goes wherever a source does, as in `sk.load(run.best)`.

    Attributes:
        step: How many loop items were finished when it was saved.
        path: Its folder. In a bucket, it is a URL.
        metrics: What was reported for it.
        epoch: How many epochs were finished.
        time: When it was committed, in UTC.
        nbytes: The size of its arrays in memory.
        has_nan: Whether an array holds a NaN that held none when the run first started. False if the run did not look.

    Example:
        ```python
        for step in sk.Run("runs/a").checkpoints:
            print(step.step, step.time, step.metrics, list(sk.load(step)))
        ```
    """

    step: int
    path: pathlib.Path | str
    metrics: dict[str, float] = dataclasses.field(hash=False)
    epoch: int
    time: datetime.datetime
    nbytes: int
    has_nan: bool

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def public_step(stored: StoredStep) -> Step:
    record = stored.record
    time = datetime.datetime.fromtimestamp(record.time or 0, datetime.timezone.utc)
    return Step(
        stored.number,
        stored.place.for_users(),
        dict(stored.metrics),
        record.epoch,
        time,
        record.nbytes or 0,
        bool(record.has_nan),
    )
