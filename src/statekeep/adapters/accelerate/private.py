"""Everything of Accelerate's that statekeep uses and Accelerate does not document. Any release may take one away.

tests/ecosystem/test_accelerate_private.py fails when that happens.
"""

from typing import Any

from accelerate.state import GradientState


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


def active_loaders() -> list[Any]:
    """Those whose pass has begun and not ended."""
    loaders = GradientState().dataloader_references if has_made_an_accelerator() else []
    return [loader for loader in loaders if loader is not None]


def prepared_loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def members(accelerator: Any) -> dict[str, list[Any]]:
    """What it has prepared, besides loaders, and what was given to `register_for_checkpointing`."""
    return {
        "models": list(accelerator._models),
        "optimizers": list(accelerator._optimizers),
        "schedulers": list(accelerator._schedulers),
        "registered": list(accelerator._custom_objects),
    }


def set_step_was_skipped(optimizer: Any, was_skipped: bool) -> None:
    optimizer._is_overflow = was_skipped


def has_made_an_accelerator() -> bool:
    return bool(GradientState._shared_state)


def is_set_up(accelerator: Any) -> bool:
    """False for one whose constructor has raised."""
    return hasattr(accelerator, "_custom_objects")


def has_unused_iterator(prepared: Any) -> bool:
    """torchdata's loader makes its first iterator on being prepared, so its first pass draws fewer numbers."""
    return bool(getattr(inner_loader(prepared), "_initial_iter_for_state_dict", False))


def mark_iterator_as_used(prepared: Any) -> None:
    inner_loader(prepared)._initial_iter_for_state_dict = False


def open_loaded_state(prepared: Any, state: dict[str, Any]) -> None:
    """Have a stateful loader report the state that it was given, and make the iterator for it now."""
    prepared.dl_state_dict = state
    inner_loader(prepared).state_dict()
    if is_past_the_end(state):
        mark_iterator_as_used(prepared)


def is_past_the_end(state: dict[str, Any]) -> bool:
    """Of a stateful loader's state. Loading it leads to a new pass."""
    return bool(state.get("_iterator_finished"))
