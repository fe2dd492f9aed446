"""A file that does not fit an optimizer as it is may fit once the load hooks have had it. Only trying them can tell."""

from collections.abc import Sequence
from typing import Any

import torch

from statekeep.adapters.torch.optimizer import live
from statekeep.adapters.torch.optimizer.fit import Fit, Parameter
from statekeep.adapters.torch.optimizer.pairing import Misfit
from statekeep.adapters.torch.optimizer.record import Record
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.index import NameIndex
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Branch, Node, Snapshot
from statekeep.snapshot.values import is_plain


def make_it_fit(optimizer: torch.optim.Optimizer, parameters: Sequence[Parameter], state: Any) -> bool:
    """The hooks may use `state` up."""
    try:
        hooked = NameIndex(Snapshot(_outline(live.after_load_hooks(optimizer, state))), NameFilter())
    except Exception:  # They do not take it either.
        return False
    own = {"state": {}, "param_groups": [{**g, "params": [0] * len(g["params"])} for g in live.groups_of(optimizer)]}
    by_position = [Parameter(each.tensor, None, each.shape) for each in parameters]
    try:
        return not Fit(optimizer, own, by_position, hooked, None, Record({})).other_shapes
    except Misfit:
        return False


def _outline(value: Any) -> Node:
    """A state dict as a tree whose arrays have only shapes."""
    if isinstance(value, torch.Tensor):
        return Array(dtypes.UINT8, tuple(value.shape), (), "torch")
    if isinstance(value, dict):
        return Branch("dict", {key: _outline(item) for key, item in value.items()})
    if isinstance(value, list | tuple) and not is_plain(value):
        return Branch("list", dict(enumerate(map(_outline, value))))
    return value
