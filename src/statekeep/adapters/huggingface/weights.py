"""What `save_pretrained` wrote for a Transformers model, in the model's own names and layouts."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from statekeep.adapters.huggingface import private
from statekeep.adapters.huggingface.base import Saved, Translated, Translation
from statekeep.adapters.huggingface.converting import Conversions
from statekeep.adapters.huggingface.private import Route, WeightMapping
from statekeep.errors import printable
from statekeep.snapshot.arrays import Array


def translate(model: Any, wanted: Collection[str], saved: Saved) -> Translation:
    """`wanted` are the names in the model's state dict."""
    if not saved.is_pretrained and all(key in wanted for key in saved.entries):
        return Translation()
    mapping = WeightMapping(model)
    routes = _routes(mapping, model.base_model_prefix, wanted, saved)
    if not routes:  # The file is another model's, and the error must show its names as they are.
        return Translation()
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for key, route in routes.items():
        groups[route.name].append(key)

    translation, conversions = Translation(), Conversions()
    for name, keys in groups.items():
        patterns = {key: pattern for key in keys if (pattern := routes[key].pattern) is not None}
        if len(patterns) == len(keys):
            try:
                translation.entries |= _converted(mapping, conversions, name, patterns, saved)
            except (RuntimeError, ValueError, LookupError) as error:
                translation.objection = (
                    f"{saved.source} does not fit the target: Transformers cannot make {printable(name)} from "
                    f"{printable(keys[0])} and {len(keys) - 1} more ({error}). Build the model from the saved config."
                )
        elif len(keys) == 1:  # If two entries claim one name, both stay as they are, and the match reports them.
            translation.entries[name] = Translated(saved.entries[keys[0]], (keys[0],))
    translation.ignored = _matching(private.unused_patterns(model), saved.entries.keys() - routes.keys() - set(wanted))
    # `from_pretrained` is silent about some parameters too, which it leaves random.
    buffers = (name for name, _ in model.named_buffers())
    translation.left_out = [*private.never_saved(model), *_matching(private.optional_patterns(model), buffers)]
    return translation


def _routes(mapping: WeightMapping, prefix: str, wanted: Collection[str], saved: Saved) -> dict[str, Route]:
    """For each stored entry that has a place in the model."""

    def placed(route: Route) -> Route | None:
        """A model with a head takes the bare model's weights, and the other way round."""
        names = (route.name, route.name.removeprefix(f"{prefix}."), f"{prefix}.{route.name}")
        return next((route._replace(name=name) for name in names if name in wanted), None)

    as_named = {key: route for key in saved.entries if (route := placed(Route(key)))}
    arrays = (key for key, node in saved.entries.items() if type(node) is Array)
    mapped = {key: route for key in arrays if (route := placed(mapping.route(key)))}
    # Some conversions keep a weight's name, and a state dict has been through those already.
    is_state_dict = not saved.is_pretrained and mapped.keys() <= as_named.keys()
    return as_named if is_state_dict else as_named | mapped


def _converted(
    mapping: WeightMapping, conversions: Conversions, name: str, patterns: Mapping[str, str], saved: Saved
) -> dict[str, Translated]:
    keys = tuple(mapping.in_order(list(patterns)))
    convert = mapping.converter(name, {key: patterns[key] for key in keys})
    results = conversions.plan(convert, {key: saved.entries[key] for key in keys})
    return {result: Translated(array, keys) for result, array in results.items()}


def _matching(patterns: Collection[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if any(re.search(pattern, name) for pattern in patterns)]
