"""`Generators`."""

from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from statekeep.adapters import table as adapters
from statekeep.distributed.transports.torch import default_group
from statekeep.errors import warn
from statekeep.integrations.lightning import packages


class Generators(packages.Callback):
    """A callback that saves the global random generators with each checkpoint, so that a resume is exact.

    A resumed Lightning run may skip or repeat a validation. So the numbers that are drawn between two training
    batches are kept out of the stream that training sees.

    Example:
        ```python
        import lightning
        from statekeep.integrations.lightning import CheckpointIO, Generators

        trainer = lightning.Trainer(plugins=[CheckpointIO()], callbacks=[Generators()])
        ```
    """

    def __init__(self) -> None:
        self._after_last_batch: dict[str, Any] | None = None

    def _put_back(self) -> None:
        if self._after_last_batch is not None:
            adapters.set_generator_states(self._after_last_batch)
        self._after_last_batch = None

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._after_last_batch = adapters.generator_states()

    def on_train_epoch_start(self, *_: Any, **__: Any) -> None:
        self._put_back()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._put_back()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._after_last_batch = None

    def state_dict(self) -> dict[str, Any]:
        states = [self._after_last_batch or adapters.generator_states()]
        group = default_group()
        if group is not None:  # Every rank is asked, and only rank 0's answer is written.
            states *= group.size()
            torch.distributed.all_gather_object(states, states[0])
        return {"ranks": apply_to_collection(states, np.ndarray, torch.from_numpy)}  # `torch.load` takes no arrays.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (framework := packages.framework_of(packages.INSTALLED[0])).is_too_old:
            warn(framework.advice("An exact resume in mid-epoch"))
        group = default_group()
        rank = 0 if group is None else group.rank()
        states = apply_to_collection(state_dict["ranks"], torch.Tensor, lambda tensor: tensor.cpu().numpy())
        self._after_last_batch = states[rank] if rank < len(states) else None
