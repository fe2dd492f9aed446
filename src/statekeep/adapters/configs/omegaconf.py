"""OmegaConf's configs, stored as the values that they resolve to.

Text from a file is escaped on its way into a config, so a file can call no resolver. It may only link one key to
another, and only where that gives the value that it stores.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from statekeep.adapters.base import WRAPPED_KEY, Attrs, Items, LiveBranch, Role, as_items
from statekeep.adapters.containers import children
from statekeep.snapshot.values import is_same

Path: TypeAlias = tuple[Any, ...]

_ONLY_REFERENCES = re.compile(r"(?:[^$\\]|\$\{\.*\w[\w-]*(?:\.\w[\w-]*|\[\w+\])*\})*", re.ASCII)
_ABSENT = object()


def _library() -> Any:
    return sys.modules.get("omegaconf")


def is_config(value: object) -> bool:
    return isinstance(value, getattr(_library(), "Container", ()))


def as_branch(value: Any) -> LiveBranch | None:
    if not is_config(value):
        return None
    data = to_data(value)
    items, attrs = as_items(data)
    if links := references(value):
        attrs = {**attrs, "references": links}

    def load(new: Items, stored: Attrs) -> None:
        fill(value, new if isinstance(data, dict) else new[WRAPPED_KEY], stored.get("references"))

    return LiveBranch("dict", items, Role.MODEL if data else Role.STATEFUL, attrs=attrs, load=load)


def to_data(config: Any) -> Any:
    """Dicts and lists of resolved values. What is missing, or cannot be resolved, stands as it was written."""
    written = _library().OmegaConf.to_container(config)
    if isinstance(written, dict):
        return {key: _resolved(config, key, item) for key, item in written.items()}
    if isinstance(written, list):
        return [_resolved(config, index, item) for index, item in enumerate(written)]
    return written


def _resolved(config: Any, key: Any, written: Any) -> Any:
    try:
        value = config[key]
        return to_data(value) if is_config(value) else value
    except (_library().errors.OmegaConfBaseException, RecursionError):
        return written


def references(config: Any) -> dict[str, str]:
    """The interpolations that call no resolver, by name."""
    return {_name(path): text for path, text in _interpolations(config).items() if _ONLY_REFERENCES.fullmatch(text)}


def failing_calls(config: Any) -> dict[Any, str]:
    """The interpolations that call a resolver and have no value, by the top-level key that they are under."""
    data, found = to_data(config), _interpolations(config).items()
    calls = {path: text for path, text in found if not _ONLY_REFERENCES.fullmatch(text)}
    return {path[0]: text for path, text in calls.items() if is_same(_at(data, path), text)}


def make(data: Any, stored_references: object) -> Any:
    """A new config. It may hold any object, as those that Hydra's `instantiate` passes on do."""
    config = _library().OmegaConf.create({} if isinstance(data, dict) else [], flags={"allow_objects": True})
    fill(config, data, stored_references)
    return config


def override(config: Any, values: Mapping[str, Any]) -> None:
    with _library().read_write(config), _library().open_dict(config):
        config.update(values)


def fill(config: Any, data: Any, stored_references: object) -> None:
    """Give a config these values. Its own interpolations stay, where they give them."""
    before, links = to_data(config), _interpolations(config)
    if is_same(data, before):
        return
    if any(isinstance(new, str) and not is_same(new, _at(before, path)) for path, new in _entries(data)):
        # One such as ${eval:${key}} would run the file's text.
        links = {path: text for path, text in links.items() if _ONLY_REFERENCES.fullmatch(text) or text.count("${") < 2}
    if isinstance(stored_references, Mapping):
        texts = {path: stored_references.get(_name(path)) for path, _ in _entries(data)}
        links |= {path: text for path, text in texts.items() if type(text) is str and _ONLY_REFERENCES.fullmatch(text)}
    links = {path: text for path, text in links.items() if not any(path[:cut] in links for cut in range(len(path)))}
    _write(config, data, links, ())
    while wrong := next((path for path in links if not _gives(config, path, links[path], _at(data, path))), None):
        del links[wrong]
        _write(config, data, links, ())


def _gives(config: Any, path: Path, text: str, wanted: Any) -> bool:
    if wanted is _ABSENT:
        return False
    for key in path[:-1]:
        config = config[key]
    return is_same(wanted, text) or is_same(wanted, _resolved(config, path[-1], text))


def _write(config: Any, data: Any, links: Mapping[Path, str], path: Path) -> None:
    """It resolves nothing."""
    library = _library()
    written, new = children(library.OmegaConf.to_container(config)), children(data)
    with library.read_write(config), library.open_dict(config):
        for key in reversed([key for key in written if key not in new]):
            del config[key]
        for key, item in new.items():
            place, old = (*path, key), written.get(key, _ABSENT)
            is_container = place not in links and isinstance(item, dict | list | tuple)
            wanted = ({} if isinstance(item, dict) else []) if is_container else links.get(place, _escaped(item))
            if old is _ABSENT and isinstance(config, library.ListConfig):
                config.append(wanted)
            elif not (type(old) is type(wanted) if is_container else is_same(old, wanted)):
                config[key] = wanted
            if is_container:
                _write(config[key], item, links, place)


def _escaped(value: Any) -> Any:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _interpolations(config: Any) -> dict[Path, str]:
    written = _library().OmegaConf.to_container(config)
    return {path: text for path, text in _entries(written) if isinstance(text, str) and "${" in text}


def _entries(data: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, item in children(data).items():
        yield (*path, key), item
        yield from _entries(item, (*path, key))


def _at(data: Any, path: Path) -> Any:
    for key in path:
        data = children(data).get(key, _ABSENT)
    return data


def _name(path: Path) -> str:
    return "/".join(map(str, path))
