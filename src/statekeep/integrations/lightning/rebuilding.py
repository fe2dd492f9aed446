"""Make hyperparameters again from their data and their recipes. Nothing that a file names is imported or run."""

import functools
from collections.abc import Mapping
from typing import Any

from statekeep.adapters import classes, containers
from statekeep.adapters.configs import omegaconf, pydantic
from statekeep.integrations.lightning import names, packages
from statekeep.integrations.lightning.hyperparameters import KEYS, RECIPES_KEY, Recipe


def from_stored(checkpoint: Any) -> Any:
    """The checkpoint, with those of its hyperparameters that can be made. A resume needs none of them."""
    if isinstance(checkpoint, dict):
        for key, recipe in checkpoint.pop(RECIPES_KEY, {}).items():
            if key in KEYS and key in checkpoint:
                checkpoint[key] = Rebuilder({}).make_all(checkpoint[key], recipe)
    return checkpoint


class Rebuilder:
    """`known` has the classes and functions that the program offers, by name. What cannot be made stays data."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known = known
        self.lost: dict[Any, str] = {}
        """The hyperparameters that are of no use as data, each with the reason."""
        self.changed: dict[Any, str] = {}
        """Those that may be, such as a dict for an instance of a subclass of dict."""

    def make_all(self, data: Any, recipe: Recipe) -> Any:
        return self._make(data, recipe, None)

    def _make(self, data: Any, recipe: Recipe, owner: Any) -> Any:
        """`owner` is the hyperparameter that the value is, or is in."""
        if recipe is None:
            return data
        inner = recipe.get("items", {})
        if inner and (live := containers.as_branch(data)) and live.rebuild:
            data = live.rebuild(
                {key: self._make(item, inner.get(key), _owner(owner, key)) for key, item in live.items.items()}
            )
        match recipe["kind"]:
            case "container":
                return data
            case "class":
                return self._class(data, owner)
            case "function":
                return self._known.get(data) or self._lose(data, owner, f"the function {data}")
            case "partial":
                return self._partial(data, owner)
            case "instance":
                make = classes.maker(recipe["class"])
                return make(data) if make else self._change(data, owner, _dotted(recipe["class"]))
            case "subclass":
                return self._subclass(data, recipe["class"], owner)
            case "omegaconf":
                return self._config(data, recipe, owner)
            case "pydantic":
                return self._model(data, recipe, owner)
        return self._lose(data, owner, f"a {data}")

    def _lose(self, data: Any, owner: Any, what: str) -> Any:
        self.lost.setdefault(owner, f"is or holds {what}")
        return data

    def _change(self, data: Any, owner: Any, cls: str) -> Any:
        self.changed.setdefault(owner, f"is or holds a {cls}")
        return data

    def _class(self, data: Any, owner: Any) -> Any:
        found = data if isinstance(data, type) else self._known.get(data) or names.allowed_class(data)
        return found or self._change(data, owner, f"class, {data}")

    def _partial(self, data: Any, owner: Any) -> Any:
        if not callable(data["function"]):
            self.changed.pop(owner, None)
            return self._lose(data, owner, f"a partial of {data['function']}")
        return functools.partial(data["function"], *data["args"], **data["keywords"])

    def _subclass(self, data: Any, cls: str, owner: Any) -> Any:
        if packages.is_lightnings(cls) and cls.endswith(".AttributeDict") and (found := names.imported(cls)):
            return found(data)
        return self._change(data, owner, cls)

    def _config(self, data: Any, recipe: dict[str, Any], owner: Any) -> Any:
        try:
            from omegaconf import OmegaConf
        except ImportError:
            return self._change(data, owner, "config, and omegaconf is not installed")
        for key, text in recipe.get("failing_calls", {}).items():
            self._lose(data, _owner(owner, key), f"{text}, which had no value when it was saved")
        config = omegaconf.make(data, recipe.get("references"))
        OmegaConf.set_struct(config, bool(recipe.get("struct")) or None)
        OmegaConf.set_readonly(config, bool(recipe.get("readonly")) or None)
        return config

    def _model(self, data: Any, recipe: dict[str, Any], owner: Any) -> Any:
        made = make(data) if (make := classes.maker(recipe["class"])) else None
        if not pydantic.is_model(made):
            return self._lose(data, owner, f"a {_dotted(recipe['class'])}")
        return pydantic.make(type(made), data, recipe["set"])


def _dotted(description: str) -> str:
    return ".".join(description.split()[:2])


def _owner(owner: Any, key: Any) -> Any:
    return key if owner is None else owner
