"""All that must be the same at a program's end, read with statekeep taking no part."""

import collections
import dataclasses
import hashlib
import random

import numpy as np

from support import raw_bytes


def of(namespace):
    """By name: the state's types, key order and bytes, the step, and what the global generators draw next."""
    facts = dict(_facts(namespace["state"], "state"))
    facts["run.step"] = namespace["run"].step
    facts["next from random"] = random.random()
    facts["next from np.random"] = (np.random.normal(), np.random.rand())
    if "torch" in namespace:
        facts["next from torch"] = namespace["torch"].rand(1).item()
    return facts


def differences(expected, found):
    for name in expected | found:
        if expected.get(name) != found.get(name):
            yield f"{name}: {expected.get(name, 'nothing')} unbroken, and {found.get(name, 'nothing')} resumed"


def _facts(value, name):
    yield f"type of {name}", type(value).__qualname__
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, collections.deque):
        yield f"maxlen of {name}", value.maxlen
    if isinstance(value, dict):
        yield f"keys of {name}", list(value)
        for key, item in value.items():
            yield from _facts(item, f"{name}/{key}")
    elif isinstance(value, list | tuple | collections.deque):
        yield f"length of {name}", len(value)
        for index, item in enumerate(value):
            yield from _facts(item, f"{name}/{index}")
    elif isinstance(value, random.Random):
        yield name, _digest(value.getstate())
    elif hasattr(value, "get_state"):
        yield name, _digest(raw_bytes.of(value.get_state()))
    elif isinstance(value, float):
        yield name, repr(value)
    else:
        yield from raw_bytes.of(value, name).items()
    if hasattr(value, "modules"):
        yield f"training modes of {name}", [module.training for module in value.modules()]
        yield f"requires_grad of {name}", [parameter.requires_grad for parameter in value.parameters()]


def _digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
