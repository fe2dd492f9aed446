"""Compare a PEFT adapter's saved config with the model's. Another `lora_alpha` fits every shape, and is wrong."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

# Any other setting must agree, so that one which a later PEFT adds is checked too.
_HARMLESS = re.compile(
    # Where it came from.
    "auto_mapping|base_model_name_or_path|revision|peft_version|task_type|inference_mode|runtime_config|megatron_.*"
    # How it was initialised and trained.
    "|.*dropout|init_weights|init_ia3_weights|prompt_tuning_init.*|tokenizer_.*|(eva|corda|astra|lora_ga|velora)_config"
    "|tinit|tfinal|deltaT|total_step|beta[12]|orth_reg_weight"
    # Which layers it adapts, which the names show.
    "|(target|exclude)_modules|target_parameters|modules_to_(save|tie)|target_modules_to_tie|layers_to_transform"
    "|layers_pattern|bias|fan_in_fan_out"
)
_LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")
"""Values of `init_lora_weights`. The others, such as "pissa", change the base's weights."""


def differences(saved: Mapping[str, Any], config: Any, *, ignoring: Collection[str] = ()) -> list[tuple[str, str]]:
    """A table of the settings that differ. One that an older PEFT did not write has its default."""
    own = config.to_dict()
    if (method := saved.get("peft_type")) != _as_json(own["peft_type"]):
        return [_row("peft_type", method, _as_json(own["peft_type"]))]
    rows = []
    for field in dataclasses.fields(config):
        name, default = field.name, None if field.default is dataclasses.MISSING else field.default
        if name in own and name not in ignoring and not _HARMLESS.fullmatch(name):
            in_file, in_target = _as_json(saved.get(name, default)), _as_json(own[name])
            if _meaning(name, in_file) != _meaning(name, in_target):
                rows.append(_row(name, in_file, in_target))
    return rows


def _row(name: str, in_file: object, in_target: object) -> tuple[str, str]:
    return name, f"{in_file!r} in adapter_config.json, {in_target!r} in the target"


def _as_json(value: object) -> Any:
    return json.loads(json.dumps(value, default=lambda other: sorted(other) if isinstance(other, set) else str(other)))


def _meaning(name: str, value: Any) -> Any:
    if name == "init_lora_weights" and value in _LEAVE_THE_BASE_ALONE:
        return None
    return sorted(value, key=str) if name.endswith("_modules") and isinstance(value, list) else value or None
