"""How long a checkpoint of GPT-2 with AdamW holds up the Hugging Face Trainer, stock and attached."""

import os
import statistics
import time

import common
from transformers import AutoTokenizer, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from statekeep.integrations.transformers import attach

FIRST_SAVE = 4
"""Each step from this one on is saved. Real training does not save at its first step either."""


class Stalls(TrainerCallback):
    """From the end of one step to the start of the next, which holds the save."""

    def __init__(self, folder):
        self.seconds, self._folder, self._ended = [], folder, None

    def on_step_begin(self, args, state, control, **_):
        if self._ended is not None and state.global_step >= FIRST_SAVE:
            self.seconds.append(time.perf_counter() - self._ended)
            # Saves are minutes apart in real training, so neither trainer's meets the one before.
            while not (self._folder / f"checkpoint-{state.global_step}").exists():
                time.sleep(0.05)
            os.sync()

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step >= FIRST_SAVE
        self._ended = time.perf_counter()


def stalls(folder, prepare, rounds):
    samples = [{"input_ids": row, "labels": row} for row in common.tokens()[:1024].view(-1, 16)]
    arguments = TrainingArguments(
        folder,
        max_steps=FIRST_SAVE + rounds + 1,
        per_device_train_batch_size=1,
        save_steps=1,
        save_total_limit=2,
        disable_tqdm=True,
    )
    model, tokenizer = common.gpt2_with_adamw(steps=0)["model"], AutoTokenizer.from_pretrained(common.GPT2)
    tokenizer.pad_token = tokenizer.eos_token
    trainer = Trainer(model, arguments, train_dataset=samples, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(measured := Stalls(folder))
    prepare(trainer).train()
    common.remove(folder)
    first, *later = measured.seconds
    return {"stall": statistics.median(later), "stall at the first save": first}


def main():
    options = common.arguments(rounds=5)
    trainers = {"statekeep": attach, "stock Trainer": lambda trainer: trainer}
    results = {name: stalls(options.folder / "out", prepare, options.rounds) for name, prepare in trainers.items()}
    common.ratio_table(results, "statekeep")


if __name__ == "__main__":
    main()
