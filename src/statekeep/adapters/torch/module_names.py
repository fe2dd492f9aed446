"""The names that a module's entries would have with no wrapper around it or its parts."""

import functools

import torch

from statekeep.adapters.torch import private
from statekeep.adapters.torch.wrappers import without_wrappers

PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def dotted(path: str) -> str:
    """What the names in the submodule at this path start with."""
    return f"{path}." if path else ""


class Names:
    """A *key* is what the module's own state dict calls an entry. Its *name* is what statekeep calls it."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._children = list(module.named_modules(remove_duplicate=False))
        self._parallel = [dotted(path) for path, child in self._children if isinstance(child, PARALLEL)]

    def name(self, key: str) -> str:
        """It also takes a submodule's path."""
        for prefix in reversed(self._parallel):
            if f"{key}.".startswith(prefix + "module."):
                key = prefix + key[len(prefix + "module.") :]
        return without_wrappers(key).rstrip(".")

    def key(self, name: str) -> str:
        """For any name, also one that the module does not have."""
        path = name
        while path not in self._key_prefixes:
            path = path.rpartition(".")[0]
        return (self._key_prefixes[path] + name[len(path) :].lstrip(".")).rstrip(".")

    @functools.cached_property
    def modules(self) -> dict[str, torch.nn.Module]:
        """By name, parents first. A wrapper gives way to what it wraps."""
        return {self.name(path): child for path, child in self._children}

    @functools.cached_property
    def _key_prefixes(self) -> dict[str, str]:
        def prefix(path: str) -> str:
            return "".join(f"{part}." for part in path.split(".") if part and part not in private.CHILDREN_NOT_IN_KEYS)

        return {self.name(path): prefix(path) for path, _ in self._children}
