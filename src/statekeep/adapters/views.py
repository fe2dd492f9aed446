"""statekeep's own stateful objects, which stand for a part of another and take themselves apart."""

import abc
from typing import Any

from statekeep.adapters.base import Adapter, LiveBranch
from statekeep.adapters.training import TrainingObject


class View(abc.ABC):
    @abc.abstractmethod
    def as_branch(self) -> LiveBranch: ...

    @abc.abstractmethod
    def as_training_object(self) -> TrainingObject | None:
        """That of the whole object, so that a run sees the model behind the view."""


class ViewAdapter(Adapter):
    def as_branch(self, value: Any) -> LiveBranch | None:
        return value.as_branch() if isinstance(value, View) else None

    def as_training_object(self, value: Any) -> TrainingObject | None:
        return value.as_training_object() if isinstance(value, View) else None
