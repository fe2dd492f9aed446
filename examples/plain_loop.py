"""An ordinary PyTorch loop that survives being killed. Run it again, and it goes on from its last step.

python examples/plain_loop.py FOLDER [STEP_TO_DIE_AT]
"""

import os
import pydoc_data.topics
import signal
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import statekeep as sk

CONTEXT = 32


class LanguageModel(nn.Module):
    """Predicts each next byte."""

    def __init__(self, width=64):
        super().__init__()
        self.embed, self.position = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.1, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.block(self.embed(text[:, :-1]) + self.position.weight, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).mT, text[:, 1:])


def main(folder, die_at=None):
    torch.manual_seed(0)
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode()  # Python's own reference pages.
    lines = torch.tensor(list(text[: 3400 * (CONTEXT + 1)])).view(-1, CONTEXT + 1)
    loader, held_out = DataLoader(lines[:3200], batch_size=64, shuffle=True), lines[3200:]

    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with sk.Run(folder, state, every=20, keep=sk.Keep(last=3, best=1, metric="val_loss")) as run:
        for epoch in run.epochs(3):
            model.train()
            for batch in run.batches(loader):
                if str(run.step) == die_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                model(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
            with torch.no_grad():
                loss = model.eval()(held_out)
            run.report(val_loss=loss)
            print(f"epoch {epoch}: validation loss {loss:.6f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
