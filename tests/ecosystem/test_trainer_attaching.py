"""What `attach` refuses, what it leans on, and the example and the drill."""

import os
import re
import runpy
import sys
import textwrap

import peft
import pytest
import transformers
from accelerate import DistributedType
from transformers import Trainer
from transformers.integrations import MLflowCallback, WandbCallback
from transformers.integrations.integration_utils import WandbLogModel

import statekeep as sk
from statekeep.integrations.transformers import attach, private
from support import ROOT, assert_same, trainers
from support.command import run


def test_this_transformers_has_every_hook():
    assert private.missing_hooks() == []


@pytest.mark.parametrize(("version", "advice"), [("4.57.0", "5.27 or later"), ("9.0.0", "no longer has: _run_epoch")])
def test_a_version_that_lacks_a_hook_is_refused(version, advice, tmp_path, monkeypatch):
    trainer = trainers.trainer(tmp_path, attached=False)
    monkeypatch.delattr(Trainer, "_run_epoch")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(sk.CheckpointError, match=advice):
        attach(trainer)


@pytest.mark.parametrize(("switch", "reason"), [("is_deepspeed_enabled", "DeepSpeed"), ("is_fsdp_enabled", "sharded")])
def test_what_cannot_be_served_is_refused_and_left_as_it_was(switch, reason, tmp_path):
    trainer = trainers.trainer(tmp_path, attached=False)
    assert getattr(trainer, switch) is False
    setattr(trainer, switch, True)  # Neither runs on a CPU.
    with pytest.raises(sk.CheckpointError, match=reason):
        attach(trainer)
    assert type(trainer) is Trainer


def test_other_ways_to_run_and_a_method_replaced_on_the_object_are_refused(tmp_path, monkeypatch):
    trainer = trainers.trainer(tmp_path, attached=False, save_on_each_node=True)
    changes = {
        "it runs under XLA": (type(trainer.accelerator), "distributed_type", DistributedType.XLA),
        "save_on_each_node": (type(trainer.args), "world_size", 2),
        "_save_checkpoint has been replaced": (trainer, "_save_checkpoint", print),
    }
    for reason, change in changes.items():
        with monkeypatch.context() as patch, pytest.raises(sk.CheckpointError, match=reason):
            patch.setattr(*change)
            attach(trainer)


def test_a_subclass_with_a_loop_of_its_own_is_refused(tmp_path):
    class OwnLoop(Trainer):
        def _inner_training_loop(self, **_):
            pass

    with pytest.raises(sk.CheckpointError, match="OwnLoop._inner_training_loop does not call super"):
        trainers.trainer(tmp_path, cls=OwnLoop)


def test_attaching_twice_gives_the_same_trainer(tmp_path):
    trainer = trainers.trainer(tmp_path)
    assert attach(trainer) is trainer
    with pytest.raises(TypeError, match="not a GPT2LMHeadModel"):
        attach(trainer.model)


@pytest.mark.parametrize(
    ("cls", "switch", "off", "on"),
    [
        (WandbCallback, "_log_model", WandbLogModel.FALSE, WandbLogModel.CHECKPOINT),
        (MLflowCallback, "_log_artifacts", False, True),
    ],
)
def test_a_logger_is_waited_for_only_if_it_uploads(cls, switch, off, on):
    assert switch in cls.on_save.__code__.co_names
    callback = cls.__new__(cls)
    for value in (off, on):
        setattr(callback, switch, value)
        assert private.may_read_checkpoints(callback) == (value is on)
    assert not private.may_read_checkpoints(transformers.ProgressCallback())


@pytest.mark.parametrize("page", ["README.md", "docs/trainer.md", None])
def test_the_code_in_the_docs_trains(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = attach.__doc__ if page is None else (ROOT / page).read_text()
    [code] = [block for block in re.findall(r"```python\n(.*?) *```", text, re.DOTALL) if "attach(" in block]
    given = {"model": trainers.gpt2(), "dataset": trainers.Samples(2), "attach": attach, "Trainer": Trainer}
    given |= {"trainer": trainers.trainer("out", attached=False, max_steps=3)}
    exec(textwrap.dedent(code), given | {"TrainingArguments": transformers.TrainingArguments})
    assert sk.verify("out/checkpoint-3").checksummed


def test_the_example_ends_with_an_adapter_that_peft_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["trainer_lora.py", str(tmp_path)])
    names = runpy.run_path(str(ROOT / "examples" / "trainer_lora.py"))
    assert capsys.readouterr().out.endswith("Trained to step 6\n")
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-4", "checkpoint-6"]
    last = tmp_path / "checkpoint-6"
    assert sk.verify(last).checksummed
    assert sum(file.stat().st_size for file in last.iterdir()) < 8 << 20
    trained = {name: value.clone() for name, value in peft.get_peft_model_state_dict(names["model"]).items()}
    assert all(value.any() for value in trained.values())  # Half of them start as zeros.
    loaded = peft.PeftModel.from_pretrained(names["model"].unload(), last)
    assert_same(peft.get_peft_model_state_dict(loaded), trained)


def test_the_example_passes_a_drill_which_leaves_its_folder_empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, ROOT / "examples" / "trainer_lora.py", "out"]
    report = run("drill", "--json", "--steps", 4, "--stops", 1, "--", *command)
    assert (report["ok"], len(report["stops"])) == (True, 1)
    assert os.listdir(tmp_path / "out") == []
