"""The names that DDP, `torch.compile` and their like add to a model's. This needs no PyTorch."""

import collections
import re
from collections.abc import Collection

from statekeep.adapters.torch.private import WRAPPER_CHILDREN

_IN_STORED_NAME = re.compile(rf"(?<![^./])(?:{'|'.join(WRAPPER_CHILDREN)})\.")
_IN_MODULE_PATH = re.compile(rf"(?<![^.])(?:{'|'.join(WRAPPER_CHILDREN)})(?:\.|$)")


def without_wrappers(path: str) -> str:
    """A dotted path in a live module, without the wrappers whose child has a name that no real module has."""
    return _IN_MODULE_PATH.sub("", path)


def unwrap_names(stored: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """New names for the stored entries that a wrapper, such as DDP or `torch.compile`, renamed.

    A `module.` prefix goes only if the entries of its branch then fit the target better, which is how a
    real child called `module` survives.
    """
    siblings = collections.defaultdict(list)
    for name in stored:
        parent, slash, key = name.rpartition("/")
        siblings[parent + slash].append(key)
    renames: dict[str, str] = {}
    for parent, keys in siblings.items():
        variants = [keys, [_IN_STORED_NAME.sub("", key) if "._" in key or key[:1] == "_" else key for key in keys]]
        while any(key.startswith("module.") for key in variants[-1]):
            variants.append([key.removeprefix("module.") for key in variants[-1]])
        best = max(
            (variant for variant in variants if len(set(variant)) == len(keys)),
            key=lambda variant: sum(parent + key in wanted for key in variant),
        )
        renames.update({parent + old: parent + new for old, new in zip(keys, best, strict=True) if old != new})
    return renames
