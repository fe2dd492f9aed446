"""Hyperparameters as inert data, with a recipe for each that says what it was.

A recipe is None for a value that comes back by itself. Otherwise it is a dict with the value's `kind`, and for a value
that holds others the recipes of its `items`. docs/format.md lists the kinds, and `rebuilding.py` follows them.
"""

import argparse
import enum
import sys
import types
from typing import Any, TypeAlias

from statekeep.adapters import classes, containers, functions, registered
from statekeep.adapters import table as adapters
from statekeep.adapters.configs import omegaconf, pydantic
from statekeep.snapshot.tree import KINDS, Branch
from statekeep.snapshot.values import IMMUTABLE, class_name

Recipe: TypeAlias = dict[str, Any] | None

RECIPES_KEY = "hyper_parameter_recipes"
MODULE_KEY = "hyper_parameters"
KEYS = (MODULE_KEY, "datamodule_hyper_parameters")

_STANDARD = (*KINDS, argparse.Namespace, types.SimpleNamespace)
_DEEPEST = 40


def to_stored(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint whose hyperparameters can all be saved."""
    stored, recipes = dict(checkpoint), {}
    for key in KEYS:
        if key in checkpoint:
            stored[key], recipes[key] = _describe(checkpoint[key], ())
    return stored | {RECIPES_KEY: recipes} if any(recipes.values()) else stored


def _describe(value: Any, parents: tuple[int, ...]) -> tuple[Any, Recipe]:
    def holding(kind: str, items: Any, **facts: Any) -> tuple[Any, Recipe]:
        live = containers.as_branch(items)
        assert live is not None and live.rebuild is not None
        parts = {key: _describe(item, (*parents, id(value))) for key, item in live.items.items()}
        recipes = {key: recipe for key, (_, recipe) in parts.items() if recipe}
        data = live.rebuild({key: part for key, (part, _) in parts.items()})
        return data, ({"kind": kind, **facts, "items": recipes} if recipes or kind != "container" else None)

    cls = type(value)
    if cls in registered.by_class or adapters.array_type(value) is not None:
        return value, None
    if isinstance(value, type):
        return value, {"kind": "class"}
    if isinstance(value, enum.Enum):
        return value, {"kind": "instance", "class": classes.description(value)}
    if adapters.as_plain(value) is not adapters.NOT_PLAIN:
        return value, None
    if id(value) not in parents and len(parents) < _DEEPEST:
        if omegaconf.is_config(value):
            return holding("omegaconf", omegaconf.to_data(value), **_facts_of_config(value))
        if pydantic.declared_fields(cls) is not None:
            facts = {"class": classes.description(value), "set": sorted(value.model_fields_set)}
            return holding("pydantic", pydantic.fields_of(value), **facts)
        if functions.is_partial(value):
            return holding("partial", {"function": value.func, "args": value.args, "keywords": value.keywords})
        live = None if hasattr(value, "state_dict") else containers.as_branch(value)
        if live and all(type(key) in IMMUTABLE or type(key) is tuple for key in live.items):
            if cls in _STANDARD:
                return holding("container", value)
            if not classes.needs_its_class(value):
                standard = containers.build(Branch(live.kind, {}, live.attrs), live.items)
                return holding("subclass", standard, **{"class": class_name(cls)})
            if getattr(value, "__dict__", {}).keys() <= live.items.keys():
                return holding("instance", live.items, **{"class": classes.description(value)})
    if functions.is_function(value):
        return function_name(value), {"kind": "function"}
    return class_name(cls), {"kind": "object"}


def _facts_of_config(config: Any) -> dict[str, Any]:
    library = sys.modules["omegaconf"].OmegaConf
    return {
        "references": omegaconf.references(config),
        "failing_calls": omegaconf.failing_calls(config),
        "struct": library.is_struct(config),
        "readonly": library.is_readonly(config),
    }


def function_name(function: Any) -> str:
    return f"{getattr(function, '__module__', None)}.{getattr(function, '__qualname__', function.__name__)}"
