"""Everything of Fabric's loaders that statekeep uses and Lightning does not document.

tests/distributed/test_lightning_ranks.py needs each.
"""

import sys
from typing import Any

_PACKAGES = ("lightning.fabric", "lightning_fabric")


def _wrappers_module(value: object) -> Any:
    modules = (sys.modules.get(f"{package}.wrappers") for package in _PACKAGES)
    return next((each for each in modules if type(value) is getattr(each, "_FabricDataLoader", None)), None)


def is_prepared_loader(value: object) -> bool:
    return _wrappers_module(value) is not None


def inner_loader(prepared: Any) -> Any:
    return prepared._dataloader


def set_epoch(prepared: Any, epoch: int) -> None:
    """Each pass tells the sampler how many came before it."""
    prepared._num_iter_calls = epoch


def to_its_device(prepared: Any, batch: Any) -> Any:
    return batch if prepared.device is None else _wrappers_module(prepared).move_data_to_device(batch, prepared.device)
