"""An attached Trainer that is stopped and resumed ends as one that never stopped."""

import json
import os

import datasets
import peft
import pytest
import torch
import transformers
import trl
from transformers import EarlyStoppingCallback, TrainerCallback

import statekeep as sk
from support import SUPPORT, assert_same, trainers
from support.relaunching import Crash
from support.servers import torchrun
from support.trainers import Interrupt, Samples, Stream, assert_resumes_exactly, experts, lora, outcome, train

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class PlainModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = torch.nn.Embedding(32, 6), torch.nn.BatchNorm1d(6)

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.dropout(self.norm(self.embedding(input_ids))).sin().mean()}


def lora_beside_batch_norm():
    return peft.get_peft_model(PlainModel(), peft.LoraConfig(r=2, target_modules=["embedding"]))


class Draws(TrainerCallback):
    def on_train_begin(self, *_, **__):
        torch.rand(1)

    on_epoch_begin = on_epoch_end = on_train_begin


class CutsEpochsShort(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 3 == 0


PROGRAMS = {
    "accumulation and augmentation": {},
    "persistent workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "a stream that ends": {"data": Stream(), "max_steps": 11},
    "grouped by length": {"train_sampling_strategy": "group_by_length"},
    "evaluation at each epoch's end": {"eval_strategy": "epoch", "eval_on_start": True, "callbacks": lambda: [Draws()]},
    "saves at each epoch's end": {"save_strategy": "epoch", "eval_strategy": "epoch", "callbacks": lambda: [Draws()]},
    "a rate that follows the metric": {
        "eval_strategy": "epoch",
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "mode": "max"},
    },
    "epochs that a callback ends": {"callbacks": lambda: [CutsEpochsShort()], "num_train_epochs": 4},
    "LoRA": {"model": lora},
    "LoRA on a base whose buffers change": {"model": lora_beside_batch_norm},
    "experts, which are stored under other names": {"model": experts},
    "a model that is not Transformers'": {"model": PlainModel},
    "Adafactor": {"optim": "adafactor"},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_killed_trainer_ends_as_an_unbroken_one(name, tmp_path):
    assert_resumes_exactly(tmp_path, [2, 4, 9], **PROGRAMS[name])


def test_the_stock_trainer_does_not(tmp_path):
    unbroken = trainers.trainer(tmp_path, attached=False, **PROGRAMS["persistent workers"])
    unbroken.train()
    resumed = trainers.trainer(tmp_path, attached=False, **PROGRAMS["persistent workers"])
    resumed.train(str(tmp_path / "checkpoint-6"))
    with pytest.raises(AssertionError):
        assert_same(outcome(resumed)["weights"], outcome(unbroken)["weights"])


def test_attaching_changes_no_result_if_the_data_draws_nothing(tmp_path):
    stock = trainers.trainer(tmp_path / "stock", data=Samples(augments=False), attached=False)
    stock.train()
    assert_same(outcome(train(tmp_path / "attached", data=Samples(augments=False))), outcome(stock))


@pytest.mark.parametrize("step", [4, 6])
def test_each_trainer_resumes_from_the_others_folders(step, tmp_path):
    for attached in (False, True):
        options = {"folder": tmp_path / str(attached), "data": Samples(augments=False)}
        (first := trainers.trainer(**options, attached=attached)).train()
        second = trainers.trainer(**options, attached=not attached)
        second.train(str(options["folder"] / f"checkpoint-{step}"))
        assert_same(outcome(second)["weights"], outcome(first)["weights"])


def test_sigterm_saves_after_the_step_and_exits_with_143(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "once", Interrupt(3, by_signal=True), save_strategy="no")
    assert os.listdir(tmp_path / "once") == ["checkpoint-3"]
    assert_resumes_exactly(tmp_path, [3, 4, 9], by_signal=True, save_steps=100, eval_strategy="epoch")


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_finished_job_does_no_step_until_its_limit_is_raised(strategy, tmp_path):
    options = {"save_strategy": strategy, "lr_scheduler_type": "constant"}
    first = train(tmp_path / "a", max_steps=6, **options)
    assert_same(outcome(train(tmp_path / "a", Interrupt(6), max_steps=6, **options)), outcome(first))
    longer = train(tmp_path / "a", max_steps=11, **options)
    assert_same(outcome(longer), outcome(train(tmp_path / "b", max_steps=11, **options)))


@pytest.mark.parametrize("rebuilds_callbacks", [False, True])
def test_early_stopping_keeps_its_count_and_the_best_model_is_loaded(rebuilds_callbacks, tmp_path):
    options = {
        "callbacks": lambda: [EarlyStoppingCallback(3)],
        "restore_callback_states_from_checkpoint": rebuilds_callbacks,
        "more": {"compute_metrics": lambda _: {"score": 1}},
        "metric_for_best_model": "score",
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "save_total_limit": 2,
        "load_best_model_at_end": True,
    }
    resumed = assert_resumes_exactly(tmp_path, [3, 7], **options)
    assert sorted(os.listdir(tmp_path / "broken")) == ["checkpoint-2", "checkpoint-8"]
    best = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "broken" / "checkpoint-2")
    assert_same(dict(resumed.model.state_dict()), dict(best.state_dict()))
    assert train(tmp_path / "broken", Interrupt(8), **options).state.global_step == 8


def test_another_batch_size_is_warned_of(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, Interrupt(2))
    with pytest.warns(sk.CheckpointWarning, match="batch size was 2 when .*checkpoint-2 was saved, and is now 1"):
        assert train(tmp_path, per_device_train_batch_size=1).state.global_step == 21


def test_an_adapter_does_not_resume_on_another_base(tmp_path):
    def another_base():
        torch.manual_seed(1)
        return lora()

    with pytest.raises(Crash):
        train(tmp_path, Interrupt(1), model=lora)
    with pytest.raises(sk.MismatchError, match="saved from another model"):
        train(tmp_path, model=another_base)
    for name in ("statekeep_trainable.safetensors", "statekeep_checksums.json"):
        (tmp_path / "checkpoint-1" / name).unlink()
    assert train(tmp_path, model=another_base, max_steps=2).state.global_step == 2


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def test_a_sequence_to_sequence_trainer(tmp_path):
    classes = {"cls": transformers.Seq2SeqTrainer, "config": transformers.Seq2SeqTrainingArguments}
    assert_resumes_exactly(tmp_path, [3], model=t5, eval_strategy="epoch", max_steps=6, **classes)


@pytest.mark.parametrize("model", [trainers.gpt2, lora], ids=["whole", "LoRA"])
def test_trls_trainer(model, tmp_path):
    data = datasets.Dataset.from_list([{"input_ids": sample["input_ids"].tolist()} for sample in Samples(14, False)])
    options = {"cls": trl.SFTTrainer, "config": trl.SFTConfig, "more": {"processing_class": trainers.tokenizer()}}
    resumed = assert_resumes_exactly(tmp_path, [3], model=model, data=data, max_steps=6, bf16=False, **options)
    assert isinstance(resumed, trl.SFTTrainer)
    assert type(resumed).__name__ == "SFTTrainer"


def test_two_ranks_with_a_signal_to_one_of_them(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = {"ddp_backend": "gloo", "save_steps": 100, "num_train_epochs": 4, "per_device_train_batch_size": 1}
    launches = [(name, stop, options) for name, stop in [("a", None), ("b", 3), ("b", 8), ("b", None)]]
    torchrun(2, SUPPORT / "trainers.py", tmp_path, json.dumps(launches))
    for rank in range(2):
        unbroken, *statuses, resumed = torch.load(tmp_path / f"rank{rank}.pt")
        assert statuses == [143, 143]
        assert_same(resumed, unbroken)
    assert {"rng_state_0.pth", "rng_state_1.pth"} < set(os.listdir(tmp_path / "b" / "checkpoint-3"))


def test_other_data_is_warned_of(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, Interrupt(2), max_steps=3)
    with pytest.warns(sk.CheckpointWarning, match="The last batch before the save, loaded again, is another"):
        train(tmp_path, data=Samples(augments=False), max_steps=3)


def test_a_generator_of_the_collators_own_is_warned_of_before_any_resume(tmp_path):
    collator = transformers.DataCollatorForLanguageModeling(trainers.tokenizer(), mlm=False, seed=5)
    with pytest.warns(sk.CheckpointWarning, match="collator draws from a generator of its own"):
        train(tmp_path, more={"data_collator": collator}, max_steps=1)


@pytest.mark.parametrize(
    ("cls", "setting", "value", "message"),
    [(trl.DPOConfig, "sync_ref_model", True, "reference model"), (trl.GRPOConfig, "num_iterations", 4, "completions")],
)
def test_state_of_trls_that_a_stock_checkpoint_lacks_is_warned_of(cls, setting, value, message, tmp_path):
    assert setting in cls.__dataclass_fields__
    trainers.trainer(tmp_path, max_steps=1, attached=False).train()
    trainer = trainers.trainer(tmp_path, max_steps=2)
    setattr(trainer.args, setting, value)
    with pytest.warns(sk.CheckpointWarning, match=message):
        trainer.train(resume_from_checkpoint=True)
