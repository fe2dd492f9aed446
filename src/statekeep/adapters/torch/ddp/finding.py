"""Find the wrappers around a state's parameters. A state often holds only `ddp.module`, which knows of no wrapper."""

import gc
import weakref
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from statekeep.adapters.torch.ddp.records import is_wrapper, wrappers_in


class Wrappers:
    """It looks at every object in the process when it is first asked, and hears of the wrappers made after that."""

    def __init__(self) -> None:
        self._seen: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._hook: Any = None

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def around(self, parameters: Iterable[list[torch.Tensor]], models: list[torch.nn.Module], ranks: int) -> list[Any]:
        """In the order of these parameters. A wrapper over more than `ranks` has ranks that the caller lacks."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return []
        if self._hook is None:
            self._hook = register_module_module_registration_hook(self._note)
            self._seen.update(dict.fromkeys(filter(is_wrapper, gc.get_objects())))
        places = {id(each): place for place, each in enumerate(dict.fromkeys(chain(*parameters)))}
        if any(len(rivals) > 1 for rivals in self._by_place(places, ranks).values()):
            gc.collect()  # A model was wrapped again, and the earlier wrapper may be garbage.
        found = self._by_place(places, ranks)
        for wrapper in wrappers_in(*models):
            if (place := _place(wrapper, places, ranks)) is not None:
                found[place] = [wrapper]
        return [wrapper for place in sorted(found) for wrapper in found[place]]

    def _note(self, parent: torch.nn.Module, *_: object) -> None:
        if is_wrapper(parent):
            self._seen[parent] = None

    def _by_place(self, places: dict[int, int], ranks: int) -> dict[int, list[Any]]:
        found: dict[int, list[Any]] = {}
        for wrapper in list(self._seen):
            if (place := _place(wrapper, places, ranks)) is not None:
                found.setdefault(place, []).append(wrapper)
        return found


def _place(wrapper: Any, places: dict[int, int], ranks: int) -> int | None:
    is_made = hasattr(wrapper, "reducer")  # Its constructor may have failed.
    if not (is_made and 1 < wrapper.process_group.size() <= ranks):
        return None
    return min((places[id(each)] for each in wrapper.parameters() if id(each) in places), default=None)
