"""What a subclass or a callback keeps for itself resumes as in an unbroken run, or the save warns."""

import collections
import copy
import functools
import io
import itertools
import logging
import random
import time

import datasets
import peft
import pytest
import torch
import tqdm
import trl
from transformers import Trainer, TrainerCallback

import statekeep as sk
from statekeep.integrations.transformers import attributes, own_state
from support import trainers
from support.trainers import assert_resumes_exactly, outcome, train


class Meter:
    def __init__(self):
        self.total, self.log = 0.0, logging.getLogger("meter")


class Scales(Trainer):
    """Each loss depends on all the earlier ones, by way of each kind of attribute."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.step, self.recent, self.random = 0, collections.deque(maxlen=3), random.Random(1)
        self.meters, self.counts = {"loss": Meter()}, collections.defaultdict(int)
        self.head = torch.nn.Linear(1, 1)
        self.head_optimizer = torch.optim.Adam(self.head.parameters())

    def compute_loss(self, model, inputs, **_):
        loss = model(**inputs).loss
        self.step += 1
        self.counts[self.step % 3] += 1
        self.recent.append(loss.item())
        self.meters["loss"].total += loss.item()
        self.average = 0.9 * getattr(self, "average", 0) + loss.detach()
        self.head_optimizer.zero_grad()
        (learned := self.head(torch.ones(1)).sum()).backward()
        self.head_optimizer.step()
        counted = self.step + self.counts[1] + sum(self.recent) + self.meters["loss"].total
        return loss * (2 + torch.sin(counted + self.random.random() + self.average + learned.detach()))


def test_a_subclasss_attributes(tmp_path):
    assert_resumes_exactly(tmp_path, [1, 3, 4], cls=Scales, max_steps=6)


class PullsBack(TrainerCallback):
    """To the first weights, and to a moving average, with a strength that alternates by epoch."""

    def __init__(self):
        self.is_strong = False

    def on_train_begin(self, *_, model, **__):
        self.parameters = list(model.parameters())
        self.first, self.average = [each.detach().clone() for each in self.parameters], copy.deepcopy(model)
        self.latest = self.first

    def on_epoch_begin(self, *_, **__):
        self.is_strong = not self.is_strong

    def on_step_end(self, *_, **__):
        for now, first, average in zip(self.parameters, self.first, self.average.parameters(), strict=True):
            average.data.lerp_(now.data, 0.5)
            now.data.lerp_((first + average.data) / 2, 0.2 if self.is_strong else 0.1)
        self.latest = [each.detach().clone() for each in self.parameters]


class FreezesOnce(TrainerCallback):
    def __init__(self, step):
        self.step, self.is_done = step, False

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step >= self.step and not self.is_done:
            self.is_done = True
            next(each for each in model.parameters() if each.requires_grad).requires_grad_(False)
            model.transformer.drop.p += 0.2


def test_a_callbacks_attributes(tmp_path):
    assert_resumes_exactly(tmp_path, [5, 6], callbacks=lambda: [PullsBack()], max_steps=7)


def test_what_callbacks_have_set_on_the_model(tmp_path):
    assert_resumes_exactly(tmp_path, [2, 4], callbacks=lambda: [FreezesOnce(1), FreezesOnce(3)], max_steps=5)


class Reports(TrainerCallback):
    def __init__(self, title):
        self.title, self.lines, self.logger, self.bar = title, 0, logging.getLogger(title), None

    def on_train_begin(self, args, state, control, **_):
        self.file, self.first_step = io.StringIO(), state.global_step

    def on_epoch_begin(self, *_, **__):
        self.bar = tqdm.tqdm(file=self.file)

    def on_step_end(self, *_, **__):
        self.lines += 1
        self.bar.update()


def test_settings_and_handles_are_each_launchs_own(tmp_path):
    train(tmp_path, Reports("before"), max_steps=2)
    train(tmp_path, reports := Reports("after"), max_steps=3)
    assert (reports.lines, reports.title, reports.first_step, reports.bar.n) == (3, "after", 2, 1)


class Pauses(TrainerCallback):
    def __init__(self, step):
        self.step, self.must_stop, self.began = step, False, None

    def on_step_end(self, args, state, control, **_):
        self.began = self.began or (time.time() if self.step == 1 else time.monotonic())
        self.must_stop |= state.global_step == self.step
        control.should_training_stop |= self.must_stop


@pytest.mark.parametrize("step", [1, 2])
def test_a_callback_that_paused_training_gets_neither_its_flag_nor_its_clock_back(step, tmp_path):
    train(tmp_path, first := Pauses(step), max_steps=4)
    assert train(tmp_path, second := Pauses(step), max_steps=4).state.global_step == 4
    assert second.began > first.began


CHANGES = {
    "an iterator": lambda self: next(vars(self).setdefault("extra", itertools.count())),
    "a module made late": lambda self: vars(self).setdefault("extra", torch.nn.Linear(1, 1)),
    "an object made late": lambda self: vars(self).setdefault("extra", Meter()),
    "a function": lambda self: setattr(self, "extra", abs),
    "a library's object": lambda self: setattr(self.extra, "length", self.steps),
    "a deleted one": lambda self: vars(self).pop("extra", None),
    "a handle and its flag": lambda self: vars(self).update(extra=io.StringIO(), is_open=True),
    "too large": lambda self: setattr(self, "extra", torch.ones(1000)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_cannot_be_stored_is_named_at_the_first_save_and_none_of_the_rest_comes_back(name, tmp_path, monkeypatch):
    class Changes(TrainerCallback):
        def __init__(self):
            self.steps = 0
            if name in ("a library's object", "a deleted one"):
                self.extra = torch.utils.data.SequentialSampler([])

        def on_step_end(self, *_, **__):
            self.steps += 1
            CHANGES[name](self)

    monkeypatch.setattr(own_state, "_MOST_BYTES", 2000)
    for steps in (2, 4):
        with pytest.warns(sk.CheckpointWarning, match="Changes.extra has changed during training") as caught:
            train(tmp_path, callback := Changes(), max_steps=steps)
        assert [each.category for each in caught].count(sk.CheckpointWarning) == 1
        assert callback.steps == 2


def test_what_the_trainer_sets_is_told_from_what_it_only_reads():
    names = attributes.set_by_transformers(Scales)
    assert {"state", "optimizer", "current_flos", "_tr_loss"} < names
    assert not {"step", "epoch", "loss"} & names


def adalora():
    schedule = {"total_step": 9, "tinit": 1, "tfinal": 3, "init_r": 6, "target_r": 2}
    config = peft.AdaLoraConfig(**schedule, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    return peft.get_peft_model(trainers.gpt2(), config)


class Allocates(TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **_):
        model.base_model.update_and_allocate(state.global_step)


def test_adalora_in_each_phase(tmp_path):
    def with_ranks(trainer):
        return outcome(trainer), trainer.model.peft_config["default"].rank_pattern

    options = {"model": adalora, "callbacks": lambda: [Allocates()], "max_steps": 9}
    resumed = assert_resumes_exactly(tmp_path, [1, 4, 7, 8], outcome=with_ranks, **options)
    trainers.transformers.set_seed(0)
    loaded = peft.PeftModel.from_pretrained(trainers.gpt2(), tmp_path / "broken" / "checkpoint-9")
    tokens = torch.arange(6)[None]
    torch.testing.assert_close(loaded(tokens).logits, resumed.model.eval()(tokens).logits)


def by_trl(cls, config, row, **more):
    data = datasets.Dataset.from_list([{key: f"w{2 + n} {text}" for key, text in row.items()} for n in range(8)])
    more["processing_class"] = trainers.tokenizer()
    return {"cls": cls, "config": config, "data": data, "more": more, "bf16": False, "gradient_checkpointing": False}


def test_a_reference_model_that_trl_moves(tmp_path):
    options = by_trl(trl.DPOTrainer, trl.DPOConfig, {"prompt": "w3", "chosen": "w4", "rejected": "w5"})
    trainers.gpt2().save_pretrained(tmp_path / "base")
    model = functools.partial(str, tmp_path / "base")
    assert_resumes_exactly(
        tmp_path, [2], model=model, max_steps=3, sync_ref_model=True, ref_model_sync_steps=1, **options
    )


def test_completions_that_two_of_trls_steps_share(tmp_path):
    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    options = by_trl(trl.GRPOTrainer, trl.GRPOConfig, {"prompt": "w3"}, reward_funcs=reward)
    generation = {"num_generations": 2, "max_completion_length": 3, "num_iterations": 2}
    assert_resumes_exactly(tmp_path, [1], max_steps=3, **generation, **options)
