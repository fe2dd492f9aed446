"""Each private call of Lightning's still exists and means what we take it to mean."""

import pytest

from support import module

torch, lightning = module("torch"), module("lightning")
private = module("statekeep.integrations.lightning.private")


class Net(lightning.LightningModule):
    def __init__(self, width, name):
        super().__init__()
        self.label, self.weight = name, torch.nn.Parameter(torch.zeros(width))


def test_an_old_checkpoint_is_migrated():
    old = {"pytorch-lightning_version": "1.5.0", "global_step": 3, "epoch": 1}
    assert "fit_loop" in private.migrate(Net, old, "old.ckpt")["loops"]


def test_a_module_is_made_from_its_hyperparameters_and_filled():
    checkpoint = {"hyper_parameters": {"width": 2, "name": "old"}, "state_dict": {"weight": torch.ones(2)}}
    made = private.instantiate(Net, checkpoint, None, {"name": "new"})
    assert (made.label, made.weight.tolist()) == ("new", [1, 1])
    with pytest.raises(RuntimeError, match="Missing key"):
        private.instantiate(Net, {**checkpoint, "state_dict": {}}, True, {})
