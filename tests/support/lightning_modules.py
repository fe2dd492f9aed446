"""A Lightning module with any hyperparameter, and its checkpoint without any training."""

import lightning
import torch

from statekeep.integrations.lightning import CheckpointIO


class Takes(lightning.LightningModule):
    def __init__(self, value, activation=torch.tanh):
        super().__init__()
        self.save_hyperparameters()
        self.value, self.layer = value, torch.nn.Linear(1, 1)


def saved(model, folder, data=None):
    trainer = lightning.Trainer(plugins=[CheckpointIO()], logger=False, enable_checkpointing=False)
    trainer.strategy.connect(model)
    trainer.datamodule = data
    trainer.save_checkpoint(folder / "saved.ckpt")
    return folder / "saved.ckpt"
