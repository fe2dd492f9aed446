"""A restore of a Transformers model gives what `torch.save` and `load_state_dict` give."""

import copy

import pytest

import statekeep as sk
from support import assert_same, module

torch = module("torch")
transformers = module("transformers")

LANGUAGE_MODELS = "bloom falcon gemma2 gpt2 gpt_neox gptj llama mamba mistral mixtral opt phi qwen2 qwen3_moe rwkv"
MASKED_MODELS = "albert bart bert deberta-v2 distilbert electra esm roberta"
OTHERS = "convnext hubert regnet resnet t5 vit wav2vec2 whisper"
ARCHITECTURES = {
    **dict.fromkeys(LANGUAGE_MODELS.split(), "AutoModelForCausalLM"),
    **dict.fromkeys(MASKED_MODELS.split(), "AutoModelForMaskedLM"),
    **dict.fromkeys(OTHERS.split(), "AutoModel"),
}

SMALL = {
    16: "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim attention_hidden_size image_size",
    8: "intermediate_size moe_intermediate_size ffn_dim hidden_dim d_ff encoder_ffn_dim decoder_ffn_dim head_dim d_kv",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers num_experts "
    "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads decoder_attention_heads "
    "num_local_experts num_experts_per_tok rotary_dim",
    32: "vocab_size max_position_embeddings n_positions max_source_positions max_target_positions",
    0: "pad_token_id bos_token_id eos_token_id decoder_start_token_id",
}
SMALL_LISTS = {"hidden_sizes": 16, "depths": 1, "conv_dim": 16}


def small(name, seed):
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    sizes = {key: size for size, keys in SMALL.items() for key in keys.split() if key in defaults}
    sizes |= {key: [size] * len(defaults[key]) for key, size in SMALL_LISTS.items() if key in defaults}
    torch.manual_seed(seed)
    model = getattr(transformers, ARCHITECTURES[name]).from_config(transformers.AutoConfig.for_model(name, **sizes))
    for tensor in model.state_dict().values():
        tensor.add_(torch.rand(tensor.shape).to(tensor.dtype) if tensor.is_floating_point() else 0)
    return model


def under_older_names(state):
    """As checkpoints were before weight norm, batch norm and Mamba changed."""
    renames = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    renames["backbone.embeddings."] = "backbone.embedding."
    for new, older in renames.items():
        state = {key.replace(new, older): value for key, value in state.items()}
    return {key: value for key, value in state.items() if not key.endswith("num_batches_tracked")}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_gives_what_pytorch_gives(name, tmp_path):
    saved, fresh = small(name, 0), small(name, 1)
    sk.save(saved, tmp_path / "own")
    torch.save(saved.state_dict(), tmp_path / "now.pt")
    torch.save(under_older_names(saved.state_dict()), tmp_path / "older.pt")
    for file, oracle in ("own", "now.pt"), ("now.pt", "now.pt"), ("older.pt", "older.pt"):
        control, target = copy.deepcopy(fresh), copy.deepcopy(fresh)
        addresses = [tensor.data_ptr() for tensor in target.parameters()]
        control.load_state_dict(torch.load(tmp_path / oracle))
        sk.restore(target, tmp_path / file)
        assert_same(target.state_dict(), control.state_dict())
        assert [tensor.data_ptr() for tensor in target.parameters()] == addresses
