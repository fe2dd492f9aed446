"""Everything of Accelerate's that statekeep uses and Accelerate does not document. Any release may take one away.

tests/ecosystem/test_accelerate_private.py fails when that happens.
"""

from typing import Any


def inner_loader(prepared: Any) -> Any:
    """The `DataLoader` that a prepared one reads. It is torchdata's under `use_stateful_dataloader`."""
    return prepared.base_dataloader


def make_active(prepared: Any) -> None:
    """Make it the loader whose `end_of_dataloader` and `remainder` the `Accelerator` goes by, and reset those."""
    prepared.end()
    prepared.begin()


def make_inactive(prepared: Any) -> None:
    prepared.end()


def drops_last(prepared: Any) -> bool:
    return bool(prepared._drop_last)


def is_non_blocking(prepared: Any) -> bool:
    return bool(prepared._non_blocking)


def repeats_batches(dispatcher: Any) -> bool:
    """Whether all ranks get the same batch, as under tensor parallelism."""
    return bool(getattr(dispatcher, "submesh_tp", None)) and not dispatcher.split_batches
