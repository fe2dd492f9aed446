"""Small Trainers on data with random augmentation. Run as a script, it trains one and stores what it ends with."""

import json
import os
import random
import signal
import sys
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models
from transformers import Trainer, TrainerCallback, TrainingArguments

from statekeep.integrations.transformers import attach
from support import assert_same
from support.relaunching import Crash

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 32
_STEPS = weakref.WeakKeyDictionary()


def sample(index, augments):
    tokens = (torch.arange(6) * (index + 1) + index) % VOCABULARY
    if augments:
        tokens[:3] = torch.tensor([random.randrange(9), np.random.randint(9), torch.randint(9, ())])
    return {"input_ids": tokens, "labels": tokens}


class Samples(torch.utils.data.Dataset):
    def __init__(self, count=14, augments=True):
        self.count, self.augments = count, augments

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample(range(self.count)[index], self.augments)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (sample(index, augments=True) for index in range(14))


def tokenizer():
    words = models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w1")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="w0", pad_token="w0")


def gpt2():
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 16, "vocab_size": VOCABULARY}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def lora():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), config)


def experts():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=32, num_hidden_layers=1, num_local_experts=2, **sizes)
    return transformers.MixtralForCausalLM(config)


class StopsAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == self.step


class Interrupt(TrainerCallback):
    """An exception as a step begins stands for a kill."""

    def __init__(self, after, by_signal=False):
        self.after, self.by_signal = after, by_signal

    @property
    def steps(self):
        """Those of this launch. A resume would restore an attribute."""
        return _STEPS.get(self, 0)

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.after and not self.by_signal:
            raise Crash
        if state.global_step + 1 == self.after and self.by_signal and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        _STEPS[self] = self.steps + 1


ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 3,
    "learning_rate": 0.01,
    "save_steps": 1,
    "logging_steps": 3,
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
}
"""Seven batches, and so four steps, make an epoch."""


def trainer(
    folder,
    *,
    model=gpt2,
    data=None,
    callbacks=(),
    cls=Trainer,
    config=TrainingArguments,
    attached=True,
    more=None,
    **arguments,
):
    transformers.set_seed(0)
    made = cls(
        model=model(),
        args=config(str(folder), **ARGUMENTS | arguments),
        train_dataset=Samples() if data is None else data,
        eval_dataset=Samples(4) if arguments.get("eval_strategy") else None,
        callbacks=list(callbacks),
        **more or {},
    )
    made.remove_callback(transformers.PrinterCallback)
    return attach(made) if attached else made


def outcome(trainer):
    logged = [
        {key: line[key] for key in ("step", "epoch", "loss", "eval_loss") if key in line}
        for line in trainer.state.log_history
    ]
    return {
        "weights": dict(trainer.model.state_dict()),
        "slots": trainer.optimizer.state_dict()["state"],
        "step": trainer.state.global_step,
        "logged": [line for line in logged if "loss" in line or "eval_loss" in line],
    }


def train(folder, *extra_callbacks, callbacks=list, **options):
    made = trainer(folder, callbacks=[*callbacks(), *extra_callbacks], **options)
    made.train(resume_from_checkpoint=True)
    return made


def assert_resumes_exactly(folder, stops, *, by_signal=False, outcome=outcome, **options):
    unbroken = train(folder / "unbroken", **options)
    for stop in stops:
        with pytest.raises(SystemExit if by_signal else Crash):
            train(folder / "broken", Interrupt(stop, by_signal), **options)
    resumed = train(folder / "broken", counter := Interrupt(None), **options)
    assert_same(outcome(resumed), outcome(unbroken))
    assert counter.steps < unbroken.state.global_step
    return resumed


def launch_on_this_rank(folder, stop, arguments):
    made = trainer(folder, callbacks=[Interrupt(stop, by_signal=True)], **arguments)
    try:
        made.train(resume_from_checkpoint=True)
    except SystemExit as exit:
        return exit.code
    return outcome(made)


if __name__ == "__main__":
    folder, launches = sys.argv[1], json.loads(sys.argv[2])
    results = [launch_on_this_rank(f"{folder}/{name}", stop, arguments) for name, stop, arguments in launches]
    torch.save(results, f"{folder}/rank{os.environ.get('RANK', 0)}.pt")
