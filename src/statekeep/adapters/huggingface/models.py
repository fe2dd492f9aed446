"""Find the models of Transformers and PEFT in a target, and translate a file's entries for one."""

import sys
from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from statekeep.adapters import containers
from statekeep.adapters.huggingface import weights
from statekeep.adapters.huggingface.base import Saved, Translation
from statekeep.adapters.torch import modules
from statekeep.adapters.torch.module_names import PARALLEL
from statekeep.adapters.torch.private import WRAPPER_CHILDREN
from statekeep.snapshot.tree import MAX_DEPTH, key_name
from statekeep.snapshot.values import SCALARS


def find(target: object, prefix: str = "", inside: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The outermost ones, each with what its entries' names start with."""
    if isinstance(target, torch.nn.Module):
        yield from _in_module(target, prefix)
    elif isinstance(target, Mapping) and not isinstance(target, dict | UserDict):
        return  # A config, say, which may compute a value or raise as it is read.
    elif len(inside) < MAX_DEPTH and id(target) not in inside and (live := containers.as_branch(target)):
        for key, item in live.items.items():
            if type(item) not in SCALARS and not isinstance(item, torch.Tensor):
                yield from find(item, f"{prefix}{key_name(key)}/", (*inside, id(target)))


def _in_module(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    children = dict(module.named_children())
    wrapped = ["module"] if isinstance(module, PARALLEL) else [name for name in WRAPPER_CHILDREN if name in children]
    if wrapped:  # It forwards attributes, and adds nothing to the names.
        yield from _in_module(children[wrapped[0]], prefix)
    elif has_adapters(module) or _is_of_transformers(module):
        yield prefix, module
    else:
        for name, child in children.items():
            yield from _in_module(child, f"{prefix}{name}.")


def has_adapters(model: object) -> bool:
    configs = getattr(model, "peft_config", None)
    return "peft" in sys.modules and isinstance(configs, dict) and bool(configs)


def _is_of_transformers(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def translate(model: Any, saved: Saved) -> Translation:
    wanted = modules.ModelState(model).items.keys()
    if has_adapters(model):
        from statekeep.adapters.huggingface import peft_adapters

        if (translation := peft_adapters.translate(model, wanted, saved)) is not None:
            return translation
    return weights.translate(model, wanted, saved) if _is_of_transformers(model) else Translation()
