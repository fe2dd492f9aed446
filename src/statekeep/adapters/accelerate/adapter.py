"""The adapter that ties Accelerate's parts together."""

from typing import Any

from statekeep.adapters.accelerate import loaders
from statekeep.adapters.base import Adapter
from statekeep.adapters.loaders import Loader


class AccelerateAdapter(Adapter):
    def as_loader(self, value: Any) -> Loader | None:
        return loaders.as_loader(value)
