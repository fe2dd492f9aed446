"""Everything of Transformers' and PEFT's that statekeep uses and they do not document.

tests/ecosystem/test_pretrained.py and test_peft_adapters.py fail when a release takes one away.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Route(NamedTuple):
    name: str
    """The model's name for a stored entry; if it is converted, that of the first result."""
    pattern: str | None = None
    """Set if it is converted: which of its converter's sources it is."""


class WeightMapping:
    """The renamings and conversions that `from_pretrained` applies for a model. Transformers 4 has none."""

    def __init__(self, model: Any) -> None:
        self._model = model
        try:
            from transformers import core_model_loading
            from transformers.conversion_mapping import get_model_conversion_mapping
        except ImportError:
            self._loading: Any = None
            return
        self._loading = loading = core_model_loading
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]

    def route(self, key: str) -> Route:
        if self._loading is None:
            return Route(key)
        return Route(*self._loading.rename_source_key(key, self._renamings, self._converters))

    def in_order(self, keys: list[str]) -> list[str]:
        """As they are stacked: expert 2 comes before expert 10."""
        return sorted(keys, key=self._loading.dot_natural_key)

    def converter(self, name: str, patterns: Mapping[str, str]) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """A function from the tensors of these stored keys, in order, to the model's. `name` is their route's."""
        first = next(iter(patterns.values()))
        template = next(each for each in reversed(self._converters) if first in each.source_patterns)

        def convert(tensors: dict[str, Any]) -> dict[str, Any]:
            converter = copy.deepcopy(template)
            for key, pattern in patterns.items():
                converter.add_tensor(name, key, pattern, tensors.pop(key))
            results = converter.convert(name, model=self._model, config=self._model.config)
            return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

        return convert


def unused_patterns(model: Any) -> list[str]:
    """Regular expressions for the stored keys that `from_pretrained` passes over, if the model lacks them."""
    patterns = list(model._keys_to_ignore_on_load_unexpected or ())
    for once_saved in ("rotary_emb.inv_freq", "position_ids"):
        if any(name.endswith(once_saved) for name, _ in model.named_buffers()):
            patterns.append(rf"(^|\.){once_saved}$")
    return patterns


def optional_patterns(model: Any) -> list[str]:
    """Regular expressions for the model's keys that `from_pretrained` does not miss."""
    return list(model._keys_to_ignore_on_load_missing or ())


def never_saved(model: Any) -> list[str]:
    return list(model._keys_to_ignore_on_save or ())


def upgraded_adapter(model: Any, adapter: str, tensors: dict[str, Any]) -> dict[str, Any]:
    """An adapter that was trained before Transformers renamed or fused its base's layers, as PEFT converts it."""
    try:
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
    except ImportError:
        return tensors
    return convert_peft_adapter_state_dict_for_transformers(model, model.peft_config[adapter], tensors, adapter)
