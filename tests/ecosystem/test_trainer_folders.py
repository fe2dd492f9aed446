"""Each `checkpoint-N` is whole or absent, checked, and readable by the ecosystem."""

import errno
import os
import shutil
import threading

import peft
import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback

import statekeep as sk
from statekeep.api import background
from statekeep.api.staging import StagingBuffer
from statekeep.runtime import buffers
from support import assert_same, trainers
from support.command import run
from support.relaunching import Crash
from support.trainers import Interrupt, outcome


def train(folder, resume=True, **options):
    trainer = trainers.trainer(folder, **{"max_steps": 3} | options)
    trainer.train(resume)
    return trainer


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) * 9 // 10] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("model", [trainers.gpt2, trainers.experts, trainers.lora], ids=lambda model: model.__name__)
def test_a_checkpoint_has_the_stock_trainers_files_and_loads_as_one_of_those(model, tmp_path):
    options = {"model": model, "more": {"processing_class": trainers.tokenizer()}, "max_steps": 2}
    ours, stock = tmp_path / "ours" / "checkpoint-2", tmp_path / "stock" / "checkpoint-2"
    trained = train(ours.parent, **options).model
    train(stock.parent, False, attached=False, **options)
    assert [name for name in sorted(os.listdir(ours)) if not name.startswith("statekeep")] == sorted(os.listdir(stock))
    assert list(sk.load(ours)["model"].keys() ^ sk.load(stock)["model"].keys()) == []
    if model is trainers.lora:
        transformers.set_seed(0)
        loaded = peft.PeftModel.from_pretrained(trainers.gpt2(), ours)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(ours)
    assert_same(dict(loaded.state_dict()), dict(trained.state_dict()))
    assert transformers.PreTrainedTokenizerFast.from_pretrained(ours).convert_tokens_to_ids("w7") == 7


def test_damage_to_any_file_is_found_and_a_resume_falls_back_past_it(tmp_path):
    whole = outcome(train(tmp_path / "whole"))
    names = sorted(os.listdir(tmp_path / "whole" / "checkpoint-3"))
    assert {"model.safetensors", "optimizer.pt", "config.json", "trainer_state.json"} < set(names)
    for number, name in enumerate(names):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / name)
        flip_a_bit(folder / "checkpoint-3" / name)
        with pytest.raises(sk.CorruptCheckpointError):
            sk.verify(folder / "checkpoint-3")
        if number % 3 == 0:
            assert_same(outcome(train(folder, callbacks=[counter := Interrupt(None)])), whole)
            assert counter.steps == 1
            assert len(list(folder.glob("_damaged-checkpoint-3*"))) == 1
    run("verify", tmp_path / "whole" / "checkpoint-3")


@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "trainer_state.json"])
def test_a_stock_checkpoint_that_was_cut_short_is_passed_over(name, tmp_path):
    train(tmp_path, False, attached=False)
    os.truncate(tmp_path / "checkpoint-3" / name, 200)
    (tmp_path / "checkpoint-4").mkdir()
    with pytest.raises(Exception, match="checkpoint-4"):
        train(tmp_path, attached=False)
    train(tmp_path, callbacks=[counter := Interrupt(None)])
    assert counter.steps == 1


def test_with_no_whole_checkpoint_or_a_damaged_one_named_nothing_is_trained_or_moved(tmp_path):
    train(tmp_path, max_steps=1)
    (tmp_path / "checkpoint-1" / "optimizer.pt").unlink()
    for resume in (True, str(tmp_path / "checkpoint-1")):
        with pytest.raises(sk.CorruptCheckpointError, match="optimizer.pt is missing"):
            train(tmp_path, resume)
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_training_goes_on_while_a_checkpoint_is_written_and_it_is_absent_until_whole(tmp_path, monkeypatch):
    gate, sync, seen = threading.Event(), os.fsync, []

    def slow_sync(fd):
        assert threading.current_thread() is threading.main_thread() or gate.wait(60)
        sync(fd)

    class Looks(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                seen.extend(tmp_path.glob("a/checkpoint-*"))
                gate.set()

    monkeypatch.setattr(os, "fsync", slow_sync)
    train(tmp_path / "a", max_steps=4, save_steps=2, callbacks=[Looks()])
    assert seen == []
    monkeypatch.undo()
    at_two = train(tmp_path / "b", max_steps=4, save_steps=2, callbacks=[trainers.StopsAt(2)])
    assert_same(sk.load(tmp_path / "a" / "checkpoint-2")["optimizer"]["state"], outcome(at_two)["slots"])


@pytest.mark.parametrize(("strategy", "buffers_made"), [("steps", 1), ("no", 0)])
def test_the_memory_for_the_first_copy_is_made_ready_on_another_thread(strategy, buffers_made, tmp_path, monkeypatch):
    made, touched = [], []

    def noting(size):
        made.append(threading.current_thread())
        return StagingBuffer(size)

    background.free_spare_buffers()
    monkeypatch.setattr(background, "StagingBuffer", noting)
    monkeypatch.setattr(buffers, "touch", touched.append)
    train(tmp_path, max_steps=2, save_steps=2, save_strategy=strategy)
    assert len(made) == len(touched) == buffers_made
    assert threading.main_thread() not in made


def test_a_write_that_fails_ends_training_and_removes_no_checkpoint(tmp_path, monkeypatch):
    with pytest.raises(Crash):
        train(tmp_path, callbacks=[Interrupt(1)])
    sync = os.fsync

    def full_disk(fd):
        if "optimizer" in os.readlink(f"/proc/self/fd/{fd}"):
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(fd)

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        train(tmp_path, save_total_limit=1)
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_what_a_kill_in_a_commit_leaves_is_put_right(tmp_path):
    whole = outcome(train(tmp_path))
    shutil.copytree(tmp_path / "checkpoint-3", tmp_path / "_unfinished-checkpoint-3")
    (tmp_path / "checkpoint-3").rename(tmp_path / "_replaced-checkpoint-3")
    (tmp_path / "checkpoint-1").rename(tmp_path / "_removed-checkpoint-1")
    assert_same(outcome(train(tmp_path, callbacks=[Interrupt(2)])), whole)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-3"]


def test_the_limit_keeps_the_newest_and_leaves_links_and_copies_alone(tmp_path):
    train(tmp_path / "other", max_steps=1)
    (folder := tmp_path / "run").mkdir()
    (folder / "checkpoint-0").symlink_to(tmp_path / "other" / "checkpoint-1")
    (folder / "checkpoint-mine").mkdir()
    train(folder, False, max_steps=4, save_total_limit=2)
    assert sorted(os.listdir(folder)) == ["checkpoint-0", "checkpoint-3", "checkpoint-4", "checkpoint-mine"]


def test_save_only_model_saves_no_optimizer_and_a_resume_says_so(tmp_path):
    train(tmp_path, save_only_model=True, max_steps=1)
    assert set(sk.load(tmp_path / "checkpoint-1")) == {"model", "trainer_state"}
    with pytest.warns(sk.CheckpointWarning, match="has no optimizer"):
        assert train(tmp_path, save_only_model=True).state.global_step == 3


def test_a_callback_that_uploads_finds_each_checkpoint_whole(tmp_path):
    class Uploads(TrainerCallback):
        def on_save(self, args, state, control, **_):
            shutil.copytree(f"{args.output_dir}/checkpoint-{state.global_step}", tmp_path / str(state.global_step))

    train(tmp_path / "run", callbacks=[Uploads()], save_total_limit=1)
    assert [sk.verify(tmp_path / step).checksummed for step in "123"] == [True] * 3


def test_files_that_a_subclass_adds_before_or_after_the_save_are_kept(tmp_path):
    class Adds(Trainer):
        def _save_checkpoint(self, model, trial):
            folder = tmp_path / f"checkpoint-{self.state.global_step}"
            folder.mkdir()
            (folder / "before.txt").touch()
            super()._save_checkpoint(model, trial)
            torch.save({}, folder / "after.pt")

    train(tmp_path, cls=Adds)
    assert {"before.txt", "after.pt", "optimizer.pt"} < set(os.listdir(tmp_path / "checkpoint-2"))
    with pytest.warns(sk.CheckpointWarning, match=r"name it:\n  after.pt"):
        sk.verify(tmp_path / "checkpoint-2")


def test_a_second_job_in_the_same_folder_is_refused(tmp_path):
    class StartsAnother(TrainerCallback):
        def on_step_end(self, *_, **__):
            train(tmp_path)

    with pytest.raises(sk.CheckpointError, match="in use by another live job"):
        train(tmp_path, callbacks=[StartsAnother()])


BEST_AT_TWO = {
    "more": {"compute_metrics": lambda _: {"score": 1}},
    "metric_for_best_model": "score",
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "save_total_limit": 1,
    "load_best_model_at_end": True,
    "max_steps": 6,
}


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree, None], ids=["moved", "copied", "forked"])
def test_the_best_checkpoint_is_found_in_a_folder_of_another_name(carry, tmp_path):
    with pytest.raises(Crash):
        train(tmp_path / "a", callbacks=[Interrupt(5)], **BEST_AT_TWO)
    best = sk.load(tmp_path / "a" / "checkpoint-2")["model"]["transformer.wte.weight"]
    if carry:
        carry(tmp_path / "a", tmp_path / "b")
    resumed = train(tmp_path / "b", bool(carry) or str(tmp_path / "a" / "checkpoint-4"), **BEST_AT_TWO)
    assert_same(resumed.model.transformer.wte.weight.detach(), best)
    assert os.listdir(tmp_path / "b") == ["checkpoint-2" if carry else "checkpoint-6"]


def test_a_damaged_best_checkpoint_is_not_loaded_at_the_end(tmp_path):
    options = BEST_AT_TWO | {"model": trainers.lora, "save_only_model": True, "max_steps": 3}

    class Damages(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == 3:
                flip_a_bit(tmp_path / "checkpoint-2" / "adapter_model.safetensors")

    with pytest.raises(sk.CorruptCheckpointError, match="adapter_model.safetensors"):
        train(tmp_path, callbacks=[Damages()], **options)


def test_the_scaler_is_saved_and_restored(tmp_path):
    for steps in (1, 2):
        trainer = trainers.trainer(tmp_path, max_steps=steps)
        scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1)
        trainer.train(resume_from_checkpoint=True)
    assert scaler.get_scale() == 16


def test_a_save_on_a_signal_does_not_become_the_best(tmp_path):
    options = BEST_AT_TWO | {"eval_steps": 1, "max_steps": 2}
    with pytest.raises(SystemExit):
        train(tmp_path, callbacks=[Interrupt(1, by_signal=True)], **options)
    assert train(tmp_path, **options).state.best_model_checkpoint is None


@pytest.mark.parametrize("start", [False, "checkpoint-1"], ids=["afresh", "rewound"])
def test_a_requeue_does_not_go_back_to_a_run_that_was_given_up(start, tmp_path, caplog):
    train(tmp_path, max_steps=4)
    with pytest.raises(Crash):
        train(tmp_path, start and str(tmp_path / start), callbacks=[Interrupt(2)], max_steps=4)
    assert "has checkpoints up to checkpoint-4" in caplog.text
    train(tmp_path, callbacks=[counter := Interrupt(None)], max_steps=4)
    assert counter.steps == 2
    assert list(tmp_path.glob("*/SET-ASIDE.txt")) == []


def test_what_a_callback_rewrites_on_a_save_is_no_damage(tmp_path):
    class SavesAgain(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            model.save_pretrained(tmp_path / f"checkpoint-{state.global_step}")

    train(tmp_path, callbacks=[SavesAgain()], max_steps=1)
    assert sk.verify(tmp_path / "checkpoint-1").checksummed
