"""Everything of torchmetrics' that statekeep uses and torchmetrics does not document.

tests/ecosystem/test_metrics.py fails when a release takes one away.
"""

from typing import Any

_COUNTERS = {
    "Metric": ("_update_count",),
    "Running": ("_num_vals_seen",),
    "MinMaxMetric": ("min_val", "max_val"),
    "MetricTracker": ("_increment_called",),
    "MetricCollection": ("_groups", "_groups_checked", "_state_is_copy"),
}


def defaults(metric: Any) -> dict[str, Any]:
    """What each of its states starts as: a tensor or an empty list."""
    return vars(metric).get("_defaults", {})  # type: ignore[no-any-return]


def counters(metric: Any) -> list[str]:
    """The attributes that change as it runs, and that it does not declare as states."""
    bases = (cls for cls in type(metric).__mro__ if cls.__module__.startswith("torchmetrics."))
    return [name for cls in bases for name in _COUNTERS.get(cls.__name__, ()) if name in vars(metric)]


def own_states(metric: Any) -> dict[str, Any]:
    """This process's, even while the metric shows those of all."""
    if vars(metric).get("_is_synced"):
        return dict(metric._cache)
    return {name: getattr(metric, name) for name in defaults(metric)}


def is_in_state_dict(metric: Any) -> bool:
    return all(vars(metric).get("_persistent", {}).values())


def grouping(collection: Any) -> Any:
    """A collection's argument `compute_groups`."""
    return collection._enable_compute_groups


def forget_results(metric: Any) -> None:
    metric._computed = metric._forward_cache = metric._cache = None
    metric._is_synced = False
