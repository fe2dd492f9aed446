"""Which of the names in a file may stand for one of the program's classes or functions. Nothing is imported."""

import collections.abc
import dataclasses
import functools
import importlib.util
import inspect
import os
import re
import sys
import typing
from collections.abc import Iterator
from typing import Any

import torch

from statekeep.adapters import functions
from statekeep.integrations.lightning import private
from statekeep.integrations.lightning.hyperparameters import function_name

# A file must not be able to choose just any class for `__init__` to call.
_ALLOWED_CLASSES = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)

_DOTTED = re.compile(r"[^\W\d]\w*(\.\w+)+")


def imported(dotted_name: object) -> Any:
    """Looks only in modules that are imported already, and runs no code."""
    parts = str(dotted_name).split(".")
    for cut in range(1, len(parts)):
        module: Any = sys.modules.get(".".join(parts[:cut]))
        found = functools.reduce(lambda owner, name: getattr(owner, "__dict__", {}).get(name), parts[cut:], module)
        if found is not None:
            return found
    return None


def is_imported_subclass(dotted_name: object, bases: type | tuple[type, ...]) -> bool:
    return isinstance(found := imported(dotted_name), type) and any(
        base in found.__mro__ for base in (bases if isinstance(bases, tuple) else (bases,))
    )


def allowed_class(dotted_name: str) -> type | None:
    return imported(dotted_name) if is_imported_subclass(dotted_name, _ALLOWED_CLASSES) else None


def defaults_of(cls: type) -> dict[str, Any]:
    """The classes and functions among a constructor's defaults, by name. A lambda's name does not tell which it is."""
    defaults = [each.default for init in _constructors(cls) for each in inspect.signature(init).parameters.values()]
    found = [default.func if functions.is_partial(default) else default for default in defaults]
    named = {function_name(each): each for each in found if isinstance(each, type) or functions.is_function(each)}
    return {name: each for name, each in named.items() if "<" not in name}


def _constructors(cls: type) -> list[Any]:
    return [vars(base)["__init__"] for base in cls.__mro__ if inspect.isfunction(vars(base).get("__init__"))]


# `LightningCLI` stores classes and functions as text, which jsonargparse imports and calls.


def unknown_to_cli(cls: type, arguments: dict[str, Any], *, trusted: str = "") -> dict[Any, str]:
    """For each stored argument that names code which the program does not vouch for, the reason.

    It vouches for the allowed classes, the constructor's defaults, the imported subclasses of an argument's
    annotation, and the names in the text `trusted`.
    """
    own = set(re.findall(r"[\w.]+", trusted))
    if is_imported_subclass(subclass := arguments.get(private.CLASS_KEY), cls):
        cls = imported(subclass)
    return {
        key: f"names {name}"
        for key, value in arguments.items()
        if key not in (private.INSTANTIATOR_KEY, private.CLASS_KEY)
        for name in _unknown(value, _annotations(cls).get(key), cls, own)
    }


def _unknown(value: Any, annotation: Any, owner: type, own: set[str]) -> Iterator[str]:
    leaves = list(_leaves(annotation))
    bases = (*_ALLOWED_CLASSES, *(leaf for leaf in leaves if isinstance(leaf, type) and leaf not in (object, Any)))

    def is_known(name: object) -> bool:
        is_default = any(imported(name) is default for default in defaults_of(owner).values())
        return str(name) in own or is_default or is_imported_subclass(name, bases)

    if isinstance(value, dict) and "class_path" in value:
        if not is_known(name := value["class_path"]):
            yield str(name)
            return
        cls = found if isinstance(found := imported(name), type) else object
        for arguments in (item for key, item in value.items() if key != "class_path"):
            for key, item in arguments.items() if isinstance(arguments, dict) else [("", arguments)]:
                yield from _unknown(item, _annotations(cls).get(key), cls, own)
    elif isinstance(value, dict):
        fields = next((leaf for leaf in leaves if isinstance(leaf, type) and dataclasses.is_dataclass(leaf)), None)
        for key, item in value.items():
            yield from _unknown(item, _annotations(fields).get(key) if fields else annotation, fields or owner, own)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _unknown(item, annotation, owner, own)
    elif isinstance(value, str):
        is_name = any(map(_takes_a_name, leaves)) and _is_importable(value.strip())
        if "class_path" in value or (is_name and not is_known(value)):  # Text may be parsed as YAML.
            yield value


def _annotations(cls: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for init in reversed(_constructors(cls)):
        try:
            found |= typing.get_type_hints(init)
        except (NameError, TypeError):  # It may be anything.
            found |= dict.fromkeys(init.__annotations__, collections.abc.Callable)
    return found


def _leaves(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin in (type, collections.abc.Callable):
        yield origin
    if isinstance(annotation, list) or (origin is not None and origin is not typing.Literal):
        for part in annotation if isinstance(annotation, list) else typing.get_args(annotation):
            yield from _leaves(part)
    elif origin is None:
        yield annotation


def _takes_a_name(leaf: Any) -> bool:
    if not isinstance(leaf, type) or leaf in (Any, torch.dtype) or issubclass(leaf, os.PathLike):
        return False
    return leaf is type or leaf.__module__ != "builtins"


def _is_importable(text: str) -> bool:
    package = text.partition(".")[0]
    return bool(_DOTTED.fullmatch(text)) and (package in sys.modules or importlib.util.find_spec(package) is not None)
