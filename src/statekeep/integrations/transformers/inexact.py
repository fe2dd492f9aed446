"""Warnings of state that a Trainer's checkpoint cannot hold."""

import os
import random

import numpy as np
import torch
from transformers import DataCollatorForLanguageModeling, Trainer

from statekeep.adapters.torch.adalora import values as adalora
from statekeep.errors import warn
from statekeep.integrations.transformers.folders import TRAINED_PART

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def warn_of_own_generators(trainer: Trainer) -> None:
    for what, owner in ("collator", trainer.data_collator), ("dataset", trainer.train_dataset):
        names = [name for name, value in getattr(owner, "__dict__", {}).items() if isinstance(value, _GENERATORS)]
        if isinstance(owner, DataCollatorForLanguageModeling) and owner.seed:  # It makes one for its first batch.
            names = ["seed"]
        if names and not hasattr(owner, "state_dict"):
            warn(
                f"The {what} draws from a generator of its own ({names[0]}), so a resume will not be exact. Let it "
                "draw from the global generators, which are seeded for each batch."
            )


def has_adalora(trainer: Trainer) -> bool:
    return trainer.model is not None and bool(adalora.tuners(dict(trainer.model.named_modules())))


def warn_of_missing_files(trainer: Trainer, checkpoint: str) -> None:
    names = os.listdir(checkpoint)
    stems = {"optimizer": "optimizer", "scheduler": "scheduler", "random generators": "rng_state"}
    if has_adalora(trainer):
        stems["scores of AdaLoRA's"] = TRAINED_PART
    if missing := [what for what, stem in stems.items() if not any(name.startswith(stem) for name in names)]:
        warn(f"{checkpoint} has no {' and no '.join(missing)}, so the resume is not exact.")


def warn_of_trl_state(trainer: Trainer) -> None:
    """On resuming from a checkpoint of the stock Trainer, which has none of a subclass's attributes."""
    args = trainer.args
    if getattr(args, "sync_ref_model", False):
        warn("The reference model that sync_ref_model moves is not in a checkpoint, so the resume is not exact.")
    batches_of_a_generation = (getattr(args, "steps_per_generation", 1) or 1) * getattr(args, "num_iterations", 1)
    if trainer.state.global_step * args.gradient_accumulation_steps % batches_of_a_generation:
        warn(
            "The checkpoint lacks the completions that were still in use when it was saved, so the resume is not "
            "exact. Make save_steps a multiple of the steps that share one generation."
        )
