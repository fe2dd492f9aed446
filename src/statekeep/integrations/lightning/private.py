"""Everything of Lightning's that statekeep uses and Lightning does not document.

tests/integrations/lightning/test_private.py fails when a release takes one away.
"""

from typing import Any

from statekeep.adapters.versions import LIGHTNING

_PURPOSE = "load_from_checkpoint"


def migrate(checkpoint: dict[str, Any], path: str) -> dict[str, Any]:
    """Bring a checkpoint from an earlier Lightning up to date."""
    with LIGHTNING.needed_for(_PURPOSE):
        from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint

    return _pl_migrate_checkpoint(checkpoint, checkpoint_path=path)


def instantiate(cls: Any, checkpoint: dict[str, Any], strict: bool | None, hyperparameters: dict[str, Any]) -> Any:
    """Make a module or a data module from a checkpoint's hyperparameters, and load its state."""
    with LIGHTNING.needed_for(_PURPOSE):
        from lightning.pytorch.core.saving import _load_state

    try:
        return _load_state(cls, checkpoint, strict=strict, **hyperparameters)
    except AssertionError:  # Early versions take no None for `strict`.
        LIGHTNING.require(_PURPOSE)
        raise
