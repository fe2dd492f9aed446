"""statekeep for Lightning: `Trainer(plugins=[CheckpointIO()], callbacks=[Generators()])`."""

from statekeep.integrations.lightning import strategies
from statekeep.integrations.lightning.generators import Generators
from statekeep.integrations.lightning.loading import load_from_checkpoint
from statekeep.integrations.lightning.plugin import CheckpointIO

__all__ = ["CheckpointIO", "Generators", "load_from_checkpoint"]

strategies.extend()
