"""What PyTorch does not document of its optimizers. tests/distributed/test_sharding.py guards ZeRO's part."""

from collections.abc import Callable
from typing import Any


def load_pre_hooks(optimizer: object) -> list[Callable[[Any, Any], Any]]:
    """A wrapper that never called `Optimizer.__init__` has none."""
    return list(vars(optimizer).get("_optimizer_load_state_dict_pre_hooks", {}).values())


def state_hooks(optimizer: object) -> dict[str, Any]:
    """The attributes that hold the hooks of its `state_dict` and `load_state_dict`."""
    kinds = ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post")
    return {name: vars(optimizer)[name] for name in (f"_optimizer_{kind}_hooks" for kind in kinds)}


def add_state_hooks(optimizer: object, other: object) -> None:
    """Those of the other come after its own, in tables that it shares with no optimizer."""
    vars(optimizer).update({name: vars(optimizer)[name] | hooks for name, hooks in state_hooks(other).items()})


def is_consolidated(zero: Any) -> bool:
    """Whether a `ZeroRedundancyOptimizer` has been sent every rank's slots."""
    return bool(zero._all_state_dicts)


def own_groups(zero: Any, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What this rank's inner optimizer would have, if a `ZeroRedundancyOptimizer` had these groups."""
    stand_in = object.__new__(type(zero))
    vars(stand_in).update(vars(zero), param_groups=groups, _partition_parameters_cache=[])
    return stand_in._partition_parameters()[zero.rank]  # type: ignore[no-any-return]


def partition_again(zero: Any) -> None:
    """After its groups were changed, as its `add_param_group` does."""
    zero._clear_cache()
    zero.optim.param_groups[:] = own_groups(zero, zero.param_groups)
    zero._build_param_buckets()
