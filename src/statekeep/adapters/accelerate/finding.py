"""Find the program's `Accelerator`s. Nothing that one prepares refers to it, and Accelerate keeps no list."""

import gc
import weakref
from typing import Any

from accelerate import Accelerator

from statekeep.adapters.accelerate import private

_found: "weakref.WeakSet[Any]" = weakref.WeakSet()


def all_accelerators() -> list[Any]:
    """This looks at every object in the process."""
    if private.has_made_an_accelerator():
        _found.update(
            each for each in gc.get_objects() if issubclass(type(each), Accelerator) and private.is_set_up(each)
        )
    return list(_found)


def accelerators_of(loader: Any) -> list[Any]:
    def among(accelerators: list[Any]) -> list[Any]:
        return [each for each in accelerators if loader in private.prepared_loaders(each)]

    return among(list(_found)) or among(all_accelerators())
