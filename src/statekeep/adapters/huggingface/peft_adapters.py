"""A PEFT adapter's file, in the model's own names. It has no adapter's name in its keys, and none of the base."""

import re
from collections.abc import Collection
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer

from statekeep.adapters.huggingface import adapter_config, private
from statekeep.adapters.huggingface.base import Saved, Translated, Translation
from statekeep.adapters.huggingface.converting import Conversions
from statekeep.adapters.torch.wrappers import without_wrappers
from statekeep.errors import MismatchError, listing, printable, warn
from statekeep.snapshot.arrays import Array

_PREFIX = "base_model.model."
"""Files have it even where the adapter was put into a model with no `PeftModel` around it."""

_USE_PEFT = "Load it with PeftModel.from_pretrained or load_adapter."


def translate(model: Any, wanted: Collection[str], saved: Saved) -> Translation | None:
    """None if the entries are no adapter's file. `wanted` are the names in the model's state dict."""
    adapter = _choose_adapter(model, saved.folder_name)
    if all(key in wanted for key in saved.entries):  # A state dict, or an adapter's file under the user's `rename`.
        if saved.adapter_config is not None and (objection := _objection(model, adapter, saved)):
            warn(objection)
        return None
    if not _is_adapter_file(saved, adapter):
        return None
    names = _names_by_key(model, adapter)

    def place(key: str) -> str | None:
        """Beside the adapter's own weights, a file may hold the base's embeddings."""
        keys = (key, key.removeprefix(_PREFIX))
        return next((names.get(each, each) for each in keys if each in names or each in wanted), None)

    entries = {key: Translated(node, (key,)) for key, node in saved.entries.items()}
    upgraded = {} if all(map(place, entries)) else _upgraded(model, adapter, saved)
    is_upgraded = bool(upgraded) and all(map(place, upgraded))
    own = set(names.values())
    return Translation(
        {name: entry for key, entry in (upgraded if is_upgraded else entries).items() if (name := place(key))},
        left_out=[name for name in wanted if name not in own],
        objection=_objection(model, adapter, saved, is_upgraded=is_upgraded),
    )


def _is_adapter_file(saved: Saved, adapter: str) -> bool:
    has_its_keys = any(key.startswith("base_model.") or key == "prompt_embeddings" for key in saved.entries)
    is_state_dict = saved.adapter_config is None and any(f".{adapter}." in f"{key}." for key in saved.entries)
    return has_its_keys and not is_state_dict


def _choose_adapter(model: Any, folder_name: str) -> str:
    """`save_pretrained` gives each adapter but the default one a folder of its name."""
    layers = (module for module in model.modules() if isinstance(module, PeftModel | BaseTunerLayer))
    candidates = (folder_name, "default", *getattr(next(layers, None), "active_adapters", ()), *model.peft_config)
    return next(name for name in candidates if name in model.peft_config)


def _names_by_key(model: Any, adapter: str) -> dict[str, str]:
    """For each key that PEFT would save, the model's name. PEFT is handed stand-ins, to see where each one goes."""
    state = model.state_dict(keep_vars=True)
    stand_ins = {
        key: torch.empty(value.shape, device="meta") for key, value in state.items() if isinstance(value, torch.Tensor)
    }
    by_id = {id(tensor): without_wrappers(key) for tensors in (state, stand_ins) for key, tensor in tensors.items()}
    with torch.random.fork_rng(devices=[]), torch.no_grad():  # A prompt encoder is run.
        to_save = get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
    names = {without_wrappers(key): by_id[id(tensor)] for key, tensor in to_save.items() if id(tensor) in by_id}
    if model.peft_config[adapter].is_prompt_learning:
        names.setdefault("prompt_embeddings", f"prompt_encoder.{adapter}.embedding.weight")
    if computed := [key for key in to_save if without_wrappers(key) not in names]:
        raise MismatchError(
            f"PEFT computes {printable(computed[0])} as it saves this kind of adapter, so statekeep cannot put its "
            f"file back; nothing was changed. {_USE_PEFT}"
        )
    return names


def _upgraded(model: Any, adapter: str, saved: Saved) -> dict[str, Translated]:
    """Empty if PEFT cannot convert it."""
    arrays = {key: node for key, node in saved.entries.items() if type(node) is Array}
    try:
        results = Conversions().plan(lambda tensors: private.upgraded_adapter(model, adapter, tensors), arrays)
    except (RuntimeError, ValueError, LookupError):
        return {}
    gone = tuple(key for key in arrays if key not in results)
    return {key: Translated(array, (key,) if key in arrays else gone) for key, array in results.items()}


def _objection(model: Any, adapter: str, saved: Saved, *, is_upgraded: bool = False) -> str | None:
    config, start = model.peft_config[adapter], f'{saved.source} does not fit the target\'s adapter "{adapter}"'
    if any(adapter in getattr(module, "merged_adapters", ()) for module in model.modules()):
        return f"{start}, which is merged into the base's weights. Call unmerge_adapter first."
    if config.is_prompt_learning and _encodes_its_prompt(model.prompt_encoder[adapter], saved.entries):
        return (
            f"{start}: it holds what the prompt's encoder gave, and not the encoder. Make the target's config with "
            "inference_mode=True. To go on training, save the model with statekeep.trainable."
        )
    if saved.adapter_config is None:
        warn(f"{saved.source} has no adapter_config.json beside it, so settings such as lora_alpha cannot be checked.")
        return None
    if _doubles_attention(saved.entries, saved.adapter_config.get("peft_version"), config):
        return f"{start}: PEFT before 0.22 applied a MultiheadAttention's out_proj twice. {_USE_PEFT}"
    # PEFT gives fused layers a rank and an alpha of their own, from `r` and `lora_alpha`.
    derived = [name for name in ("rank_pattern", "alpha_pattern") if is_upgraded and not saved.adapter_config.get(name)]
    if rows := adapter_config.differences(saved.adapter_config, config, ignoring=derived):
        return (
            f"{start}, whose settings differ:\n{listing(rows)}\n"
            "Make the target's adapter from the saved config, which peft.PeftConfig.from_pretrained reads. "
            "To train it, set that config's inference_mode=False first."
        )
    return None


def _encodes_its_prompt(encoder: torch.nn.Module, keys: Collection[str]) -> bool:
    return any(name != "embedding.weight" and name not in keys for name, _ in encoder.named_parameters())


def _doubles_attention(keys: Collection[str], saved_version: object, config: Any) -> bool:
    def is_old(version: object) -> bool:
        return [int(number) for number in re.findall(r"\d{1,9}", str(version))[:2]] < [0, 22]

    has_attention = any(key.endswith(".base_layer.out_proj.lora_B.weight") for key in keys)
    return has_attention and is_old(saved_version) and not is_old(getattr(config, "peft_version", None))
