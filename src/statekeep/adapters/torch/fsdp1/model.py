"""A model under FSDP1 as it was before it was wrapped, with this rank's ranges for parameters. Nothing is gathered."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from statekeep.adapters.torch import private as torch_private
from statekeep.adapters.torch.fsdp1 import private, ranges


def of(module: torch.nn.Module) -> "ShardedModel | None":
    """None if it has no flat parameter, or only FSDP's own `state_dict` gives its state rightly."""
    if not private.is_in_use() or not (flats := ranges.flats_in(module)):
        return None
    model = ShardedModel(module, flats)
    return None if model.has_code_of_its_own() else model


class ShardedModel:
    def __init__(self, module: torch.nn.Module, flats: dict[torch.nn.Module, torch.Tensor]) -> None:
        self._module, self._flats = module, flats
        self.is_whole = all(map(private.is_whole, flats.values()))
        """Whether every rank has all of it."""
        for wrapper in flats:
            private.point_at_shards(wrapper)
        found = (pair for flat in flats.values() for pair in ranges.shards_of(flat))
        self._shards = {place: shard for held, shard in found for place in held.places}

    def has_code_of_its_own(self) -> bool:
        """Whether a hook or a method that is not PyTorch's would be given a range, where it expects the parameter."""
        owners = {module for module, _ in self._shards}
        hosts = (each for each in self._module.modules() if not all(map(_is_pytorchs, private.state_code(each))))
        return any(not owners.isdisjoint(host.modules()) for host in hosts)

    @contextlib.contextmanager
    def unwrapped(self) -> Iterator[torch.nn.Module]:
        """The model with no wrapper in it, so that none of FSDP's hooks runs."""
        modules = list(self._module.modules())
        tables = [table for each in modules for table in (torch_private.children(each), private.own_parameters(each))]
        before = [dict(table) for table in tables]
        try:
            for table in tables:
                for name, item in list(table.items()):
                    if isinstance(item, torch.nn.Module):
                        table[name] = _without_wrapper(item)
                    elif item is not None and private.is_flat(item):
                        del table[name]
            for (module, name), shard in self._shards.items():
                private.own_parameters(module)[name] = shard.value
            yield _without_wrapper(self._module)
        finally:
            for table, items in zip(tables, before, strict=True):
                table.clear()
                table.update(items)

    def mark(self, state: dict[str, Any]) -> None:
        """`state` is the unwrapped model's, with the parameters themselves."""
        by_id = {id(shard.value): shard for shard in self._shards.values()}
        state.update({key: by_id[id(entry)] for key, entry in state.items() if id(entry) in by_id})

    def note_loaded(self) -> None:
        for flat in self._flats.values():
            private.drop_gathered_copies(flat)


def _without_wrapper(module: torch.nn.Module) -> torch.nn.Module:
    return module if (inner := private.wrapped_by(module)) is None else _without_wrapper(inner)


def _is_pytorchs(code: Any) -> bool:
    code = code.func if type(code) is functools.partial else code
    return str(getattr(code, "__module__", "")).startswith("torch.")
