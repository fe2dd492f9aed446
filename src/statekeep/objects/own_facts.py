"""What a restore cannot change in an object, and so only compares: its class, and its static fields."""

from statekeep.adapters.base import CLASS_ATTR, STATIC_ATTR, Attrs
from statekeep.adapters.configs import model_classes
from statekeep.snapshot.tree import prefix_of


def differences(name: str | None, stored: Attrs, own: Attrs) -> list[tuple[str, str]]:
    """Names, and how each differs. What only one side has recorded is no difference."""
    if (in_file := _class(stored)) and (in_target := _class(own)) and in_file != in_target:
        return [(name or "the target", f"class {in_file} in the file, {in_target} in the target")]
    if not isinstance(static := stored.get(STATIC_ATTR), dict):
        return []
    return [
        (prefix_of(name) + field, f"{static[field]} in the file, {text} in the target")
        for field, text in own.get(STATIC_ATTR, {}).items()
        if static.get(field, text) != text
    ]


def _class(attrs: Attrs) -> str:
    """Its bare name, since a class may move to another module or out of a function."""
    if CLASS_ATTR in attrs:
        return str(attrs[CLASS_ATTR])
    return model_classes.bare_name(str(attrs.get(model_classes.ATTR, "")))
