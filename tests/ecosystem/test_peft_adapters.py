"""An adapter's folder restores to what `PeftModel.from_pretrained` gives."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

import statekeep as sk
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = torch.arange(6)[None]
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], **options})


CONFIGS = {
    "lora": lora(),
    "modules_to_save": lora(modules_to_save=["lm_head", "norm"]),
    "dora": lora(use_dora=True),
    "biases": lora(bias="all"),
    "embeddings": lora(target_modules=["embed_tokens", "q_proj"]),
    "tokens": lora(trainable_token_indices=[1, 3]),
    "all-linear": lora(target_modules="all-linear", use_rslora=True, alpha_pattern={"q_proj": 3}),
    "ia3": peft.IA3Config(),
    "vera": peft.VeraConfig(r=2),
    "loha": peft.LoHaConfig(r=2, target_modules=["q_proj"]),
    "prompt": peft.PromptTuningConfig(**PROMPT),
    "prefix": peft.PrefixTuningConfig(**PROMPT),
}


def base(cls=transformers.LlamaForCausalLM, **options):
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_bias": True}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return cls(cls.config_class(**sizes, **heads, tie_word_embeddings=True, **options))


def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    return model


def make(config=CONFIGS["lora"], name="default", **options):
    return trained(peft.get_peft_model(base(**options), copy.deepcopy(config), name))


def output(model):
    return model.eval()(TOKENS).logits.detach()


def state_of(model):
    return copy.deepcopy(dict(model.state_dict()))


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_folder_gives_what_peft_gives(kind, tmp_path):
    make(CONFIGS[kind]).save_pretrained(tmp_path)
    fresh, expected = make(CONFIGS[kind]), peft.PeftModel.from_pretrained(base(), tmp_path)
    assert not torch.equal(output(fresh), output(expected))
    sk.restore(fresh, tmp_path)
    assert_same(state_of(fresh), state_of(expected))
    assert_same(output(fresh), output(expected))


def test_each_named_adapter_has_its_folder(tmp_path):
    def with_two():
        model = make()
        model.add_adapter("other", lora(r=3, lora_alpha=5))
        model.set_adapter("other")
        return trained(model)

    (model := with_two()).save_pretrained(tmp_path)
    before = state_of(fresh := with_two())
    sk.restore(fresh, tmp_path / "other")
    assert_same(state_of(fresh), before | {k: v for k, v in state_of(model).items() if ".other." in k})
    sk.restore(fresh, tmp_path)
    assert_same(state_of(fresh), state_of(model))
    sk.restore(renamed := make(lora(r=3, lora_alpha=5), "mine"), tmp_path / "other")
    assert_same(output(renamed), output(model))


def test_a_trainers_checkpoint_and_an_adapter_that_transformers_holds(tmp_path):
    (model := make()).save_pretrained(tmp_path)
    (tmp_path / "trainer_state.json").write_text('{"global_step": 1}')
    (plain := base()).add_adapter(lora())
    sk.restore(plain, tmp_path, root="model")
    sk.restore({"model": torch.nn.DataParallel(fresh := make())}, tmp_path, include="model")
    assert_same([output(plain), output(fresh)], [output(model)] * 2)
    with pytest.raises(sk.MismatchError, match='root="model"'):
        sk.restore(make(), tmp_path)


def test_an_adapter_that_was_injected_or_has_been_merged_away(tmp_path):
    (model := make()).save_pretrained(tmp_path / "adapter")
    injected = peft.inject_adapter_in_model(lora(), base(), "mine")
    sk.restore(injected, tmp_path / "adapter")
    assert_same(output(injected), output(model))
    (merged := model.merge_and_unload()).save_pretrained(tmp_path / "merged")
    sk.restore(other := make().unload(), tmp_path / "merged")
    assert_same(output(other), output(merged))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lora(lora_alpha=16), "lora_alpha +8 in adapter_config.json, 16 in the target"),
        (lora(use_rslora=True), "use_rslora"),
        (lora(alpha_pattern={"q_proj": 1}), "alpha_pattern"),
        (lora(init_lora_weights="pissa"), "init_lora_weights"),
        (lora(r=3), "r +2 in"),
        (lora(target_modules=["q_proj"]), "v_proj.lora_A.weight +in the file, not in the target"),
        (lora(target_modules=["q_proj", "k_proj", "v_proj"]), "k_proj.lora_A.default.weight +missing"),
        (lora(modules_to_save=["lm_head"]), "lm_head.modules_to_save.default.weight +missing"),
        (peft.IA3Config(), "peft_type"),
    ],
)
def test_another_adapter_is_a_mismatch_and_nothing_changes(config, named, tmp_path):
    make().save_pretrained(tmp_path)
    before = state_of(fresh := make(config))
    with pytest.raises(sk.MismatchError, match=named):
        sk.restore(fresh, tmp_path)
    assert_same(state_of(fresh), before)


def test_settings_that_do_not_change_the_result_may_differ(tmp_path):
    (model := make()).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    old = ("peft_type", "r", "lora_alpha", "target_modules")
    path.write_text(json.dumps({key: json.loads(path.read_text())[key] for key in old}))
    config = lora(lora_dropout=0.5, init_lora_weights="gaussian", target_modules=".*[qv]_proj", task_type="CAUSAL_LM")
    sk.restore(fresh := make(config), tmp_path)
    assert_same(output(fresh), output(model))


def test_calls_that_ran_before_the_config_was_checked_only_warn(tmp_path):
    make().save_pretrained(tmp_path)
    for options in ({"strict": False}, {"include": "*lora_*", "rename": {r"\.weight": ".default.weight"}}):
        with pytest.warns(sk.CheckpointWarning, match="lora_alpha"):
            assert len(sk.restore(make(lora(lora_alpha=1)), tmp_path, **options).restored) == 4


def test_a_file_with_no_config_warns_and_a_state_dict_does_not(tmp_path):
    (model := make()).save_pretrained(tmp_path)
    sk.save(model, tmp_path / "whole.safetensors")
    torch.save(model.state_dict(), tmp_path / "whole.pt")
    for name in ("whole.safetensors", "whole.pt"):
        assert len(sk.restore(make(), tmp_path / name).restored) == len(model.state_dict())
    (tmp_path / "adapter_config.json").unlink()
    with pytest.warns(sk.CheckpointWarning, match="cannot be checked"):
        sk.restore(fresh := make(), tmp_path)
    assert_same(output(fresh), output(model))


def test_what_would_be_silently_wrong_is_refused_with_a_way_out(tmp_path):
    make().save_pretrained(tmp_path / "lora")
    (merged := make()).merge_adapter()
    with pytest.raises(sk.MismatchError, match="unmerge_adapter"):
        sk.restore(merged, tmp_path / "lora")
    with pytest.raises(sk.MismatchError, match="get_peft_model"):
        sk.restore(base(), tmp_path / "lora")

    make(sparse := peft.ShiraConfig(r=1, target_modules=["q_proj"])).save_pretrained(tmp_path / "shira")
    with pytest.raises(sk.MismatchError, match="PeftModel.from_pretrained"):
        sk.restore(make(sparse), tmp_path / "shira")

    (model := make(peft.PromptEncoderConfig(**PROMPT))).save_pretrained(tmp_path / "encoder")
    with pytest.raises(sk.MismatchError, match="inference_mode=True"):
        sk.restore(make(peft.PromptEncoderConfig(**PROMPT)), tmp_path / "encoder")
    sk.restore(fresh := make(peft.PromptEncoderConfig(**PROMPT, inference_mode=True)), tmp_path / "encoder")
    assert_same(output(fresh), output(model))


def test_an_adapter_from_before_the_experts_were_fused(tmp_path):
    options = {"cls": transformers.MixtralForCausalLM, "num_local_experts": 2}
    lora(target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path)
    tensors = {
        f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.w{w}.lora_{half}.weight": torch.randn(shape)
        for expert in (0, 1)
        for w in (1, 2, 3)
        for half, shape in (("A", (2, 8)), ("B", (8, 2)))
    }
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    sk.restore(fresh := make(peft.PeftConfig.from_pretrained(tmp_path), **options), tmp_path)
    assert_same(state_of(fresh), state_of(peft.PeftModel.from_pretrained(base(**options), tmp_path)))


def test_the_advice_to_use_the_saved_config_gives_a_model_that_trains(tmp_path):
    (saved := make(lora(lora_alpha=32))).save_pretrained(tmp_path)
    with pytest.raises(sk.MismatchError, match="PeftConfig.from_pretrained.*inference_mode=False"):
        sk.restore(make(), tmp_path)
    config = peft.PeftConfig.from_pretrained(tmp_path)
    config.inference_mode = False
    sk.restore(target := make(config), tmp_path)
    assert target.get_nb_trainable_parameters() == saved.get_nb_trainable_parameters()
    assert_same(output(target), output(saved))


def test_an_attention_adapter_that_an_older_peft_applied_otherwise_is_refused(tmp_path):
    def attention():
        model = torch.nn.ModuleDict({"attention": torch.nn.MultiheadAttention(4, 2)})
        return peft.get_peft_model(model, lora(target_modules=["attention"], peft_version="0.22.0"))

    attention().save_pretrained(tmp_path)
    sk.restore(attention(), tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"peft_version": "0.9.0"}))
    with pytest.raises(sk.MismatchError, match="out_proj twice"):
        sk.restore(attention(), tmp_path)
