import os

import pytest

import statekeep as sk
from support import assert_same, module, needs

torch, transformers = module("torch"), module("transformers")


def tiny(seed=0):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("options", [{}, {"format": "safetensors"}, {"shard_size": 3000}])
def test_from_pretrained_reads_a_saved_model_with_its_ties(options, tmp_path):
    model = tiny()
    model.config.save_pretrained(tmp_path)
    sk.save(model, tmp_path / "model.safetensors", **options)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_restore_fills_a_real_model_from_its_hub_folder():
    hub, name = module("huggingface_hub"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hub.hf_hub_download(name, "config.json")
        folder = os.path.dirname(hub.hf_hub_download(name, "model.safetensors"))
    except OSError:
        needs(False, name)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    sk.restore(model, folder)
    assert_same(model.state_dict(), transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict())


def test_a_trainer_checkpoint_folder_opens_whole(tmp_path):
    module("accelerate")
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    transformers.Trainer(model := tiny(), arguments, train_dataset=data).train()
    found = sk.open(tmp_path / "checkpoint-2")
    assert (
        found.values["trainer_state/global_step"]
        == found["scheduler/last_epoch"]
        == found["optimizer/state/0/step"]
        == 2
    )
    sk.restore(fresh := tiny(1), tmp_path / "checkpoint-2", root="model")
    assert_same(fresh.state_dict(), model.state_dict())
