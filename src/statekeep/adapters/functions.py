"""Functions and partials, as names. A restore checks the name, and the function itself comes from the target."""

import functools
from typing import Any

from statekeep.adapters import registered
from statekeep.adapters.base import WRAPPED_ATTRS, WRAPPED_KEY, Items, LiveBranch
from statekeep.adapters.stand_ins import with_stand_ins
from statekeep.snapshot.values import is_same


def is_function(value: object) -> bool:
    """Also a wrapper that has taken a function's name, as those of `jax.jit` and `jax.custom_jvp` do."""
    if not callable(value) or isinstance(value, type) or hasattr(value, "state_dict"):
        return False
    return type(value) not in registered.by_class and isinstance(getattr(value, "__name__", None), str)


def is_partial(value: object) -> bool:
    """Of the subclasses only Hydra's, which adds nothing but a check of what it calls."""
    cls = type(value)
    is_plain = cls is functools.partial or (issubclass(cls, functools.partial) and cls.__module__.startswith("hydra."))
    return is_plain and cls not in registered.by_class


def as_branch(value: Any) -> LiveBranch | None:
    if is_partial(value):
        return _partial_branch(value)
    if not is_function(value):
        return None
    # The name has no module in it, since libraries move their functions and a script is not always `__main__`.
    return LiveBranch(
        "object",
        {WRAPPED_KEY: value.__name__},
        attrs=WRAPPED_ATTRS,
        load=lambda *_: None,
        rebuild=lambda _: value,
        must_be_equal=frozenset({WRAPPED_KEY}),
    )


def _partial_branch(partial: functools.partial[Any]) -> LiveBranch:
    """Its arguments are state like any other."""
    own: Items = {"function": partial.func, "args": partial.args}
    own |= {f"{key}=": item for key, item in partial.keywords.items()}

    def rebuild(items: Items) -> functools.partial[Any]:
        keywords = {key: items[f"{key}="] for key in partial.keywords}
        if is_same(items, own):  # Two partials are equal only if they are one object.
            return partial
        return functools.partial(items["function"], *items["args"], **keywords)

    return with_stand_ins(LiveBranch("object", own, rebuild=rebuild), as_branch)
