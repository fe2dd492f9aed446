"""Select from a checkpoint for a target that holds models of Transformers or PEFT, which save under other names."""

import dataclasses
import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from statekeep.adapters.huggingface.base import Saved, Translated
from statekeep.api.reading import Selection
from statekeep.errors import MismatchError, parsing, warn
from statekeep.snapshot import tree as trees
from statekeep.snapshot.selection import NameFilter, select
from statekeep.snapshot.tree import Branch, Node, Snapshot, key_name
from statekeep.storage.base import Path, Place
from statekeep.storage.hub import HubPath

_PRETRAINED_FILE = re.compile(r"(pytorch_|adapter_)?model[.-]")
_ADAPTER_CONFIG = "adapter_config.json"
_MAX_CONFIG = 16 << 20


def select_for(target: object, stored: Snapshot, selection: Selection, place: Place, *, strict: bool) -> Snapshot:
    """As `selection.of(stored)`, with such a model's entries in its own names and layouts."""
    if not sys.modules.get("transformers.modeling_utils") or type(stored.tree) is not Branch:  # PEFT imports it too.
        return selection.of(stored)
    from statekeep.adapters.huggingface import models

    if not (found := list(models.find(target))):
        return selection.of(stored)
    # The filter waits, so that its patterns can have the model's names too. It cannot wait until after `rename`.
    snapshot = (selection if selection.rename else selection._replace(name_filter=NameFilter())).of(stored)
    beside = _Beside(place)
    if len(found) == 1 and beside.is_of_a_model and not selection.root and not selection.rename:
        snapshot = _nested_as(found[0][0], snapshot)
    leaves, branches = trees.leaves(snapshot.tree), dict(trees.branches(snapshot.tree))
    entries: dict[str, Translated] = {}
    ignored: list[str] = []
    left_out: list[str] = []
    objections: dict[str, str] = {}
    for prefix, model in found:
        own = {name.removeprefix(prefix): node for name, node in leaves.items() if _is_key_of(prefix, name)}
        if not own:
            continue
        branch = branches.get(prefix.rpartition("/")[0] or None)
        is_state_dict = snapshot.exact_types and branch is not None and "_metadata" in branch.attrs
        is_pretrained = beside.has_config and not is_state_dict
        config = beside.adapter_config() if models.has_adapters(model) and not is_state_dict else None
        translation = models.translate(model, Saved(own, snapshot.source, is_pretrained, beside.folder_name, config))
        if translation.objection:
            objections[prefix] = translation.objection
        for name, (node, sources) in translation.entries.items():
            entries[prefix + name] = Translated(node, tuple(prefix + source for source in sources))
        ignored += [prefix + name for name in translation.ignored]
        left_out += [prefix + name for name in translation.left_out]

    either = _EitherName(selection.name_filter, entries, is_applied=bool(selection.rename))
    snapshot = select(_with_entries(snapshot, entries), name_filter=either)
    for prefix, objection in objections.items():
        if any(_is_key_of(prefix, name) for name in trees.leaves(snapshot.tree)):
            if strict:
                raise MismatchError(f"{objection} Nothing was changed.")
            warn(objection)
    tree = _replaced(snapshot.tree, "", {name: {} for name in ignored})
    return dataclasses.replace(snapshot, tree=tree, excluded=[*snapshot.excluded, *left_out])


def advice(stored: Snapshot, selection: Selection) -> str:
    """What to add to a mismatch's message, where Hugging Face's names hide the way out from the general hints."""
    names = trees.leaves(stored.tree)
    if any(name.rpartition("/")[2].startswith("base_model.model.") and ".lora_A.weight" in name for name in names):
        is_nested = not selection.root and any(name.startswith("model/") for name in names)
        option = ', and its weights are under root="model"' if is_nested else ""
        return f"This is a PEFT adapter. It fits what get_peft_model returns for the same config{option}."
    if not selection.root and any(name.startswith("trainer_state/") for name in names):
        return 'This is a Trainer\'s checkpoint. For its model alone, pass root="model".'
    return ""


def _nested_as(prefix: str, snapshot: Snapshot) -> Snapshot:
    """A file with nothing but one model's weights is for the target's one model, in whatever containers that lies."""
    if not prefix.endswith("/") or any("/" in name for name in trees.leaves(snapshot.tree)):
        return snapshot
    tree = snapshot.tree
    for key in reversed(prefix.split("/")[:-1]):
        tree = Branch("dict", {key: tree})
    return dataclasses.replace(snapshot, tree=tree, excluded=[prefix + name for name in snapshot.excluded])


def _is_key_of(prefix: str, name: str) -> bool:
    return name.startswith(prefix) and "/" not in name[len(prefix) :]


class _Beside:
    """The folder that a checkpoint is, or that it lies in under a name that `save_pretrained` gives."""

    def __init__(self, place: Place) -> None:
        self._folder: Path | None = None
        if isinstance(place, Path) and place.kind() == "folder":
            self._folder = place
        elif isinstance(place, Path) and _PRETRAINED_FILE.match(place.name):
            self._folder = place.parent
        self.folder_name = self._folder.name if self._folder else ""
        # Offline, a model of the Hub lists only the files that have been downloaded.
        self.has_config = isinstance(self._folder, HubPath) or self._has("config.json")
        self.is_of_a_model = self.has_config or self._has(_ADAPTER_CONFIG)

    def _has(self, name: str) -> bool:
        return self._folder is not None and (self._folder / name).kind() == "file"

    def adapter_config(self) -> dict[str, Any] | None:
        if self._folder is None or not self._has(_ADAPTER_CONFIG):
            return None
        with parsing(str(path := self._folder / _ADAPTER_CONFIG)):
            return dict(json.loads(path.read_bytes(_MAX_CONFIG)))


class _EitherName(NameFilter):
    """The user's filter, for entries that have one name in the model and others in the file."""

    def __init__(self, name_filter: NameFilter, entries: Mapping[str, Translated], *, is_applied: bool) -> None:
        super().__init__()
        self._filter, self._entries, self._is_applied = name_filter, entries, is_applied

    def __bool__(self) -> bool:
        return bool(self._filter)

    def selects(self, name: str) -> bool:
        sources = self._entries[name].sources if name in self._entries else (name,)
        if self._is_applied:
            return sources == (name,) or not self._filter.excludes(name)
        # Lists, so that every pattern that matches counts as used.
        is_excluded = any([self._filter.excludes(each) for each in (name, *sources)])  # noqa: C419
        by_name, *by_sources = [self._filter.selects(each) for each in (name, *sources)]
        return not is_excluded and (by_name or all(by_sources))


def _with_entries(snapshot: Snapshot, entries: Mapping[str, Translated]) -> Snapshot:
    """Each new entry takes the place of its first source."""
    changes: dict[str, dict[str, Node]] = {source: {} for entry in entries.values() for source in entry.sources}
    for name, (node, sources) in entries.items():
        changes[sources[0]][name] = node
    return dataclasses.replace(snapshot, tree=_replaced(snapshot.tree, "", changes))


def _replaced(node: Node, prefix: str, changes: Mapping[str, Mapping[str, Node]]) -> Node:
    """`changes` has, by a leaf's name, the siblings that come in its place, by theirs."""
    if type(node) is not Branch or not changes:
        return node
    items = {}
    for key, child in node.items.items():
        if (name := prefix + key_name(key)) in changes:
            items.update({new.removeprefix(prefix): leaf for new, leaf in changes[name].items()})
        else:
            items[key] = _replaced(child, f"{name}/", changes)
    return node.with_items(items)
