"""`fabric.save` and `fabric.load` on several ranks under the plug-in. `stock` is the strategy's own method."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning_utilities import apply_to_collection

from statekeep.adapters.protocols import PerRankStateful
from statekeep.adapters.registered import PerRank
from statekeep.adapters.torch.ddp.finding import Wrappers
from statekeep.adapters.torch.module_names import PARALLEL
from statekeep.errors import warn
from statekeep.integrations import ranks
from statekeep.integrations.lightning import plugin, private, rebuilding, sharded
from statekeep.integrations.lightning.plugin import CheckpointIO

_KEY = "statekeep_ranks"


def save_under_ddp(
    io: CheckpointIO, stock: Callable[..., Any], strategy: Any, path: Any, state: Any, *args: Any, **kwargs: Any
) -> None:
    stock(path, _with_each_ranks_own(state), *args, **kwargs)


def load_under_ddp(
    io: CheckpointIO, stock: Callable[..., Any], strategy: Any, path: Any, state: Any = None, *args: Any, **kwargs: Any
) -> Any:
    with _marks_kept(state):
        rest = stock(path, state, *args, **kwargs)
    if isinstance(rest, dict):
        _put_back(rest.pop(_KEY, []), state, path)
    return rest


def save_sharded(
    io: CheckpointIO,
    stock: Callable[..., Any],
    strategy: Any,
    path: Any,
    state: dict[str, Any],
    storage_options: Any = None,
    filter: Any = None,
) -> None:
    plugin.refuse_storage_options(storage_options)
    converted = private.state_dicts_of(strategy, _with_each_ranks_own(state), filter or {})
    if not private.saves_shards(strategy):
        converted = sharded.gathered(converted, is_kept=strategy.is_global_zero)
    sharded.save(io, strategy, converted, {key: state[key] for key in _models(state) if key in converted}, path)


def load_sharded(
    io: CheckpointIO,
    stock: Callable[..., Any],
    strategy: Any,
    path: Any,
    state: Any = None,
    strict: bool = True,
    **kwargs: Any,
) -> Any:
    checkpointer, path = plugin.checkpointer_of(io), strategy.broadcast(os.fspath(path))
    if (keys := checkpointer.stored_keys(path)) is None:
        return stock(path, state, strict, **kwargs)
    if isinstance(state, torch.nn.Module | torch.optim.Optimizer):
        checkpointer.restore_shards(state, path, None, strict=strict)
        return {}
    if strict and (missing := [key for key in state or () if key not in keys]):
        raise KeyError(f"{path} lacks {missing}. Pass strict=False to load the rest.")
    wanted = {key: item for key, item in (state or {}).items() if key in keys}
    in_place = {key: item for key, item in wanted.items() if _is_filled_in_place(item)}
    for key, item in in_place.items():
        checkpointer.restore_shards(item, path, str(key), strict=strict or not isinstance(item, torch.nn.Module))
    rest = rebuilding.from_stored(checkpointer.load(path, keys=set(keys).difference(in_place)))
    with _marks_kept(state):
        for key in [key for key in wanted if key not in in_place]:
            if hasattr(state[key], "load_state_dict"):
                state[key].load_state_dict(rest.pop(key))
            else:
                state[key] = rest.pop(key)
    _put_back(rest.pop(_KEY, []), state, path)
    return rest


def _is_filled_in_place(item: Any) -> bool:
    if isinstance(item, torch.nn.Module | torch.optim.Optimizer):
        return True
    is_opaque = isinstance(item, PerRankStateful) or not hasattr(item, "state_dict")
    return sharded.holds_shards(item if is_opaque else item.state_dict())


def _with_each_ranks_own(state: dict[Any, Any]) -> dict[Any, Any]:
    if ranks.count() == 1:
        return state
    for key, item in state.items():
        if not isinstance(item, PerRank):
            apply_to_collection(item, PerRank, _warn_of_inner_mark, key)
    if not _is_for_a_resume(state):
        return state
    own = ranks.own_state(_replica(state))
    if torch.distributed.get_rank() and (loaders := _loaders(state)):
        own["loaders"] = {key: loader.state_dict() for key, loader in loaders.items()}
    if torch.distributed.get_rank() and (marks := _marks(state)):
        own["values"] = {key: mark.value for key, mark in marks.items()}
    return {**state, _KEY: every} if (every := ranks.gathered(own)) else state


def _warn_of_inner_mark(_: object, key: Any) -> None:
    warn(f"fabric.save keeps only rank 0's value of the PerRank inside {key!r}. Give it a key of its own in the state.")


@contextlib.contextmanager
def _marks_kept(state: Any) -> Iterator[None]:
    """Fabric puts what the file has in the place of a `PerRank`. One that was saved is a dict with rank 0's value."""
    marks = _marks(state) if isinstance(state, dict) else {}
    yield
    for key, mark in marks.items():
        if (loaded := state[key]) is not mark and torch.distributed.get_rank() == 0:
            mark.value = loaded[0] if isinstance(loaded, dict) and list(loaded) == [0] else loaded
        state[key] = mark


def _put_back(stored: list[ranks.Own], state: Any, path: Any) -> None:
    if not (isinstance(state, dict) and _is_for_a_resume(state)):
        return
    ranks.check_count(stored, path)
    if (own := ranks.of_this_rank(stored)) is not None:
        ranks.put_back(own, _replica(state))
        for key, loader in _loaders(state).items():
            if key in own.get("loaders", ()):
                loader.load_state_dict(own["loaders"][key])
        for key, mark in _marks(state).items():
            mark.value = own.get("values", {}).get(key, mark.value)


def _marks(state: Mapping[Any, Any]) -> dict[Any, PerRank[Any]]:
    return {key: item for key, item in state.items() if isinstance(item, PerRank)}


def _is_for_a_resume(state: Mapping[Any, Any]) -> bool:
    """Weights alone are for an export, an evaluation or a warm start."""
    has_optimizer = any(isinstance(item, torch.optim.Optimizer) for item in state.values())
    return has_optimizer or bool(_loaders(state) or _marks(state))


def _loaders(state: Mapping[Any, Any]) -> dict[Any, Any]:
    kinds = PerRankStateful, torch.utils.data.DataLoader
    return {key: item for key, item in state.items() if isinstance(item, kinds) and hasattr(item, "state_dict")}


def _models(state: Mapping[Any, Any]) -> dict[Any, torch.nn.Module]:
    modules = {key: item for key, item in state.items() if isinstance(item, torch.nn.Module)}
    return {key: module.module if isinstance(module, PARALLEL) else module for key, module in modules.items()}


def _replica(state: Mapping[Any, Any]) -> ranks.Replica:
    optimizers = {key: item for key, item in state.items() if isinstance(item, torch.optim.Optimizer)}
    modules = [item for item in state.values() if isinstance(item, torch.nn.Module)]
    with contextlib.closing(Wrappers()) as wrappers:
        found = wrappers.around([list(module.parameters()) for module in modules], modules, ranks.count())
    return ranks.Replica(_models(state), optimizers, found)
