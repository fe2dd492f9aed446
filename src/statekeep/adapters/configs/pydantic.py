"""pydantic 2's models, stored as their fields."""

import contextlib
import copy
import dataclasses
import decimal
import fractions
import inspect
import sys
import uuid
from collections.abc import Iterable
from typing import Any

from statekeep.adapters import containers
from statekeep.adapters.base import WRAPPED_ATTRS, WRAPPED_KEY, Items, LiveBranch, MatchContext
from statekeep.adapters.configs import model_classes
from statekeep.adapters.stand_ins import with_stand_ins
from statekeep.snapshot.tree import Branch, Node, prefix_of
from statekeep.snapshot.values import is_same, untagged

_STANDARD_TEXT = (decimal.Decimal, fractions.Fraction, uuid.UUID)
_MODULES_OF_TEXT = ("pydantic.networks", "pydantic_core", "ipaddress")
_UNSET = object()


def is_model(value: object) -> bool:
    return model_classes.is_model_class(type(value))


def fields_of(model: Any) -> Items:
    own = vars(model)
    return {name: own[name] for name in type(model).model_fields if name in own} | (model.model_extra or {})


def as_branch(value: Any) -> LiveBranch | None:
    if not is_model(value) or hasattr(value, "state_dict"):
        return None
    fields, declared = fields_of(value), type(value).model_fields

    def for_restore(context: MatchContext, name: str | None) -> LiveBranch:
        """Where the target's field is None, empty or of another class, its annotation gives the value its class."""
        validated, cleared = {}, []
        for field in [field for field in declared if prefix_of(name) + field in context.stored]:
            entry, current, annotation = prefix_of(name) + field, fields.get(field), declared[field].annotation
            node = context.stored[entry]
            try:
                if _is_empty(current) or model_classes.has_other_class(current, node, annotation):
                    if not _is_empty(stored := context.read_now(node)) or (type(node) is Branch and node.attrs):
                        validated[field] = _validated(annotation, _with_models(stored, node, annotation))
                elif node is None:
                    with contextlib.suppress(ValueError):
                        _validated(annotation, None)
                        cleared.append(field)
            except ValueError as error:
                context.note_mismatch(entry, str(error))
        live = _branch(value, fields | dict.fromkeys(validated) | dict.fromkeys(cleared, _UNSET), validated)
        return dataclasses.replace(live, any_shape=frozenset(cleared))

    return dataclasses.replace(_branch(value, fields, {}), for_restore=for_restore)


def _branch(value: Any, fields: Items, validated: Items) -> LiveBranch:
    def assign(model: Any, items: Items) -> Any:
        for name, item in (items | validated).items():
            if not is_same(item, fields.get(name)):
                is_extra = name not in type(model).model_fields and model.model_extra is not None
                (model.model_extra if is_extra else vars(model))[name] = item
                model.model_fields_set.add(name)
        return model

    live = LiveBranch(
        "object",
        fields,
        attrs={model_classes.ATTR: model_classes.name_of(type(value))},
        load=None if value.model_config.get("frozen") else lambda items, _: assign(value, items),
        rebuild=lambda items: assign(copy.copy(value), items),
    )
    return with_stand_ins(live, _text_branch)


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) in (list, tuple, dict) and not value)


def _with_models(data: Any, node: Node, annotation: object) -> Any:
    """The data, with a model or a dataclass wherever the file had one, so that no union has to guess."""
    if type(node) is not Branch or not isinstance(data, dict | list | tuple):
        return data
    cls = model_classes.stored_class(node, annotation)
    if cls is None and model_classes.is_instance(node):
        return data
    declared, items = model_classes.annotations(cls) if cls else {}, dict(containers.children(data))
    for stored_key, child in node.items.items():
        if (key := untagged(stored_key)) in items:
            items[key] = _with_models(items[key], child, declared.get(key, annotation))
    if cls is not None:
        if not isinstance(made := _validated(cls, items), cls):
            raise ValueError(f"a {cls.__name__} in the file, which pydantic cannot make. Put one in the target")
        return made
    return items if type(data) is dict else type(data)(items.values()) if type(data) in (list, tuple) else data


def _validated(annotation: object, stored: Any) -> Any:
    """ValueError, with the reason, if the annotation does not take the value."""
    library: Any = sys.modules["pydantic"]
    try:
        adapter = library.TypeAdapter(annotation)
    except library.PydanticSchemaGenerationError:  # An arbitrary type, such as an array's.
        return stored
    if "import_string" in repr(adapter.core_schema):
        raise ValueError("an ImportString, which would import what the file names")
    options = {"by_name": True} if "by_name" in inspect.signature(adapter.validate_python).parameters else {}
    try:
        return adapter.validate_python(stored, **options)
    except library.ValidationError as error:
        raise ValueError(f"the field does not take the file's value: {error.errors()[0]['msg']}") from None


def _text_branch(value: Any) -> LiveBranch | None:
    """A URL, a UUID, a decimal and the like are stored as text. A secret is not stored, and stays the target's."""
    if isinstance(value, type) or is_model(value):
        return None
    if hasattr(type(value), "get_secret_value"):
        return LiveBranch("object", {WRAPPED_KEY: None}, attrs=WRAPPED_ATTRS, rebuild=lambda _: value)
    if not isinstance(value, _STANDARD_TEXT) and not type(value).__module__.startswith(_MODULES_OF_TEXT):
        return None

    def rebuild(items: Items) -> Any:
        return value if items[WRAPPED_KEY] == str(value) else type(value)(items[WRAPPED_KEY])

    return LiveBranch("object", {WRAPPED_KEY: str(value)}, attrs=WRAPPED_ATTRS, rebuild=rebuild)


def declared_fields(cls: Any) -> list[str] | None:
    """None unless it is a model's class that `make` can make. Private attributes are not stored."""
    return list(cls.model_fields) if model_classes.is_model_class(cls) and not cls.__private_attributes__ else None


def make(cls: Any, fields: Items, fields_set: Iterable[str]) -> Any:
    """An instance of a model's class, with none of its validators or other code run."""
    model = object.__new__(cls)
    extra = {name: item for name, item in fields.items() if name not in cls.model_fields}
    state = {
        "__dict__": {name: item for name, item in fields.items() if name not in extra},
        "__pydantic_extra__": extra if cls.model_config.get("extra") == "allow" else None,
        "__pydantic_fields_set__": set(fields_set),
        "__pydantic_private__": None,
    }
    for name, item in state.items():
        object.__setattr__(model, name, item)
    return model
