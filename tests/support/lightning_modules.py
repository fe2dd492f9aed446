"""A Lightning module with any hyperparameter, its checkpoint without any training, and a slow disk."""

import os
import threading
import time

import lightning
import pytest
import torch

from statekeep.integrations.lightning import CheckpointIO

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}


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


@pytest.fixture
def slow_disk(monkeypatch):
    """Only a background write is slow, which is all that a test of a race needs."""
    fsync = os.fsync

    def slowly(descriptor):
        time.sleep(0.1 * (threading.current_thread() is not threading.main_thread()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", slowly)
