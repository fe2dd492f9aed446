"""`Step`."""

import dataclasses
import pathlib

from statekeep.native.steps import StoredStep


@dataclasses.dataclass(frozen=True)
class Step:
    """One complete checkpoint of a run, as `run.checkpoints`, `run.latest` and `run.best` give it.

    Attributes:
        step: How many loop items were finished when it was saved.
        path: Its folder, which `load`, `restore` and the rest take. In a bucket, it is a URL.
        metrics: What was reported for it.

    Example:
        ```python
        for step in sk.Run("runs/a").checkpoints:
            print(step.step, step.path, step.metrics)
        ```
    """

    step: int
    path: pathlib.Path | str
    metrics: dict[str, float]


def public_step(stored: StoredStep) -> Step:
    return Step(stored.number, stored.place.for_users(), dict(stored.metrics))
