"""What `save_pretrained` wrote restores to what `from_pretrained` gives."""

import copy
import json

import pytest
import safetensors.torch
import torch
import transformers
from omegaconf import OmegaConf
from transformers.conversion_mapping import register_checkpoint_conversion_mapping

import statekeep as sk
from support import assert_same

SMALL = {"vocab_size": 16, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
MOE = {**SMALL, "num_key_value_heads": 1, "num_experts_per_tok": 1}
CONFIGS = {
    "Qwen3MoeForCausalLM": transformers.Qwen3MoeConfig(**MOE, moe_intermediate_size=4, num_experts=11),
    "MixtralForCausalLM": transformers.MixtralConfig(**MOE, num_local_experts=2),
    "GPT2LMHeadModel": transformers.GPT2Config(vocab_size=16, n_layer=1, n_embd=8, n_head=2, n_positions=8),
    "GPTNeoXForCausalLM": transformers.GPTNeoXConfig(**SMALL),
    "BertForMaskedLM": transformers.BertConfig(**SMALL),
    "NomicBertModel": transformers.NomicBertConfig(**SMALL),
    "ViTForImageClassification": transformers.ViTConfig(**SMALL, image_size=4, patch_size=2),
    "LlavaForConditionalGeneration": transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SMALL, image_size=4, patch_size=2),
        text_config=transformers.LlamaConfig(**SMALL),
    ),
    "MarianMTModel": transformers.MarianConfig(
        vocab_size=16, d_model=16, encoder_layers=1, decoder_layers=1, pad_token_id=0, decoder_start_token_id=0
    ),
}
EXPERTS = "model.layers.0.mlp.experts"


def make(name="Qwen3MoeForCausalLM", **changes):
    config = copy.deepcopy(CONFIGS[name])
    config.update(changes)
    model = getattr(transformers, name)(config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    return model


def state_of(model):
    return copy.deepcopy(dict(model.state_dict()))


@pytest.fixture
def saved(tmp_path):
    model = make()
    model.save_pretrained(tmp_path)
    return state_of(model)


def edit(folder, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("shard_size", ["1GB", "1KB"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_folder_gives_what_from_pretrained_gives(name, shard_size, tmp_path):
    make(name).save_pretrained(tmp_path, max_shard_size=shard_size)
    sk.restore(fresh := make(name), tmp_path)
    assert_same(state_of(fresh), state_of(type(fresh).from_pretrained(tmp_path)))


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GPT2LMHeadModel"])
def test_the_prefix_of_the_base_model_comes_and_goes(name, tmp_path):
    model = make(name, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "whole")
    model.base_model.save_pretrained(tmp_path / "bare")
    sk.restore(whole := make(name, tie_word_embeddings=True), tmp_path / "bare")
    sk.restore(bare := make(name).base_model, tmp_path / "whole")
    assert_same(state_of(whole), state_of(model))
    assert_same(state_of(bare), state_of(model.base_model))


def test_an_old_upload_needs_no_arguments(tmp_path):
    make("BertForMaskedLM").save_pretrained(tmp_path)
    old = {"bert.embeddings.position_ids": torch.arange(512)[None]}
    edit(tmp_path, lambda new: old | {k.replace("LayerNorm.weight", "LayerNorm.gamma"): v for k, v in new.items()})
    sk.restore(fresh := make("BertForMaskedLM"), tmp_path)
    assert_same(state_of(fresh), state_of(type(fresh).from_pretrained(tmp_path)))


def test_rename_and_exclude_still_serve_an_old_upload(tmp_path):
    (model := make("GPT2LMHeadModel")).transformer.save_pretrained(tmp_path)
    edit(tmp_path, lambda tensors: tensors | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)})
    for options in ({}, {"rename": {"^": "transformer."}, "exclude": "*.attn.bias"}):
        sk.restore(fresh := make("GPT2LMHeadModel"), tmp_path, **options)
        assert_same(state_of(fresh), state_of(model))


def test_a_trainers_checkpoint_gives_its_model_alone_or_in_a_dict(saved, tmp_path):
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 3}))
    sk.restore(alone := make(), tmp_path, root="model")
    sk.restore(state := {"model": make(), "trainer_state": {"global_step": 0}}, tmp_path)
    assert_same([state_of(alone), state_of(state["model"])], [saved, saved])
    assert state["trainer_state"] == {"global_step": 3}
    with pytest.raises(sk.MismatchError, match='root="model"'):
        sk.restore(make(), tmp_path)


def test_a_model_is_found_in_wrappers_and_in_other_modules(saved, tmp_path):
    wrapped, inner = make(), make()
    sk.restore(torch.compile(torch.nn.DataParallel(wrapped), backend="eager"), tmp_path)
    sk.restore({"nets": [torch.nn.ModuleDict({"backbone": inner})]}, tmp_path, rename={"^": "nets/0/backbone."})
    assert_same([state_of(wrapped), state_of(inner), state_of(sk.load(tmp_path, like=make()))], [saved] * 3)


def test_a_folder_goes_to_the_one_model_in_the_target(saved, tmp_path):
    sk.restore(state := {"nets": [make()]}, tmp_path)
    assert_same(state_of(state["nets"][0]), saved)
    for target in ({"student": make(), "teacher": make()}, {"model": make(), "epoch": 0}):
        with pytest.raises(sk.MismatchError, match="missing from the file"):
            sk.restore(target, tmp_path)


def test_fused_weights_of_many_blocks(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 512}
    (model := make(**sizes)).save_pretrained(tmp_path)
    sk.restore(fresh := make(**sizes), tmp_path)
    assert_same(state_of(fresh), state_of(model))


def test_fused_weights_are_cast_and_fill_the_meta_device(saved, tmp_path):
    sk.restore(half := make().to(torch.bfloat16), tmp_path)
    assert_same(state_of(half), state_of(type(half).from_pretrained(tmp_path, dtype=torch.bfloat16)))
    empty = make()
    empty.model.layers.to("meta")
    sk.restore(empty, tmp_path)
    assert_same(state_of(empty), saved)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {key: value for key, value in tensors.items() if ".experts.3." not in key},
        lambda tensors: {key: value for key, value in tensors.items() if "experts.3.up_proj" not in key},
        lambda tensors: {key: value for key, value in tensors.items() if "up_proj" not in key},
        lambda tensors: tensors | {f"{EXPERTS}.3.up_proj.weight": torch.ones(5, 8)},
        lambda tensors: tensors | {"norm.weight": torch.ones(8)},
    ],
)
def test_a_mismatch_changes_nothing(change, saved, tmp_path):
    edit(tmp_path, change)
    before = state_of(fresh := make())
    with pytest.raises(sk.MismatchError, match="_proj|norm.weight"):
        sk.restore(fresh, tmp_path)
    assert_same(state_of(fresh), before)


@pytest.mark.parametrize("pattern", ["*.gate_up_proj", ["*.gate_proj.weight", "*.up_proj.weight"]])
def test_patterns_may_have_the_models_names_or_the_files(pattern, saved, tmp_path):
    fused = f"{EXPERTS}.gate_up_proj"
    before = state_of(fresh := make())
    sk.restore(fresh, tmp_path, exclude=pattern)
    assert_same(state_of(fresh), saved | {fused: before[fused]})
    assert sk.restore(fresh, tmp_path, include=pattern).restored == [fused]
    assert_same(state_of(fresh), saved)


def test_a_conversion_that_keeps_the_name_is_for_pretrained_folders_only(tmp_path):
    class Turned(transformers.GPT2Model):
        @classmethod
        def is_custom_code(cls):
            return False

    loading = transformers.core_model_loading
    turn = loading.WeightConverter("attn.c_proj.weight", "attn.c_proj.weight", [loading.Transpose()])
    register_checkpoint_conversion_mapping("Turned", [turn], overwrite=True)
    model = Turned(CONFIGS["GPT2LMHeadModel"])
    model.save_pretrained(tmp_path)
    name = "h.0.attn.c_proj.weight"
    assert torch.equal(safetensors.torch.load_file(tmp_path / "model.safetensors")[name], model.state_dict()[name].T)
    sk.save(model, tmp_path / "ours.safetensors")
    torch.save(model.state_dict(), tmp_path / "theirs.pt")
    for source in (tmp_path, tmp_path / "model.safetensors", tmp_path / "ours.safetensors", tmp_path / "theirs.pt"):
        sk.restore(fresh := Turned(model.config), source)
        assert_same(state_of(fresh), state_of(model))


def test_a_config_beside_the_model_is_not_read_in_the_search_for_models(tmp_path):
    state = {"config": OmegaConf.create({"todo": "???"}), "model": torch.nn.Linear(1, 1)}
    sk.save(state, tmp_path / "state")
    assert "model/weight" in sk.restore(state, tmp_path / "state").restored


def test_of_two_entries_for_one_weight_neither_is_dropped_silently(saved, tmp_path):
    edit(tmp_path, lambda tensors: tensors | {"embed_tokens.weight": torch.zeros(16, 8)})
    with pytest.raises(sk.MismatchError, match=r" embed_tokens.weight +in the file, not in the target"):
        sk.restore(make(), tmp_path)
