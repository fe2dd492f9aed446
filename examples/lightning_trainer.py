"""Lightning with background checkpoints and an exact mid-epoch resume.

python examples/lightning_trainer.py FOLDER
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import statekeep as sk
from statekeep.integrations.lightning import CheckpointIO, Generators, load_from_checkpoint


class AutoEncoder(lightning.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, width), torch.nn.Dropout(), torch.nn.Linear(width, 16))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch), batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
loader = sk.resumable(torch.utils.data.DataLoader(torch.randn(256, 16), batch_size=16, shuffle=True))
saver = ModelCheckpoint(sys.argv[1], every_n_train_steps=8, save_last=True)
trainer = lightning.Trainer(max_epochs=2, plugins=[CheckpointIO()], callbacks=[Generators(), saver], logger=False)
trainer.fit(AutoEncoder(width=8), loader, ckpt_path="last")

print("Loaded a model of width", load_from_checkpoint(AutoEncoder, saver.last_model_path).hparams.width)
