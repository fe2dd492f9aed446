"""Put a ZeRO checkpoint together: `model`, `optimizer` by parameter name, and the rest under `engine`."""

import contextlib
from collections.abc import Sequence
from typing import Any

from statekeep.errors import FormatError, UnsupportedValueError, parsing
from statekeep.formats.base import FolderSource
from statekeep.formats.common.unread import warn_of_unread
from statekeep.formats.deepspeed import files, flat
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, check_shape
from statekeep.snapshot.boxes import Shape
from statekeep.snapshot.tree import Snapshot
from statekeep.snapshot.values import untagged

_OF_THE_MODEL = {"module", "buffer_names", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"}


def read_folder(source: FolderSource) -> Snapshot | None:
    if (folder := files.step_folder(source)) is None:
        return None
    with contextlib.ExitStack() as resources, parsing(where := str(folder)):
        try:
            zero = _Zero(ranks := files.RankFiles(source, folder, resources), where)
            engine = {key: item for key, item in zero.first.items() if key not in _OF_THE_MODEL}
            tree = trees.from_containers({"model": zero.model(), "optimizer": zero.optimizer(), "engine": engine})
            trees.leaves(tree)
        except UnsupportedValueError as error:
            raise FormatError(f"{where} cannot be read. {error}") from None
        warn_of_unread(where, zero.unread)
        return Snapshot(tree, checksummed=ranks.checksummed, resources=resources.pop_all())


def _shapes(stored: Any) -> dict[str, Shape]:
    return {name: check_shape(untagged(shape), dtypes.UINT8) for name, shape in (stored or {}).items()}


class _Zero:
    def __init__(self, ranks: files.RankFiles, where: str) -> None:
        self._ranks, self.unread = ranks, list[tuple[str, str]]()
        (self.first,) = ranks.open("model", [0])
        if not ranks.count("optim") and self.first.get("param_shapes") is None:
            raise FormatError(f"{where} is a DeepSpeed checkpoint without ZeRO. Name its *_model_states.pt file.")
        self._states = [ranks.open("optim", [0])[0]["optimizer_state_dict"]]
        counts = self._states[0].get("partition_count")
        is_known = type(self.first.get("param_shapes")) is list and not self.first.get("ds_autoep_layers")
        if not is_known or counts is None or (type(counts) is list and len(set(counts)) > 1):
            raise FormatError(f"{where} is from a DeepSpeed before 0.6, or has experts. Use its own zero_to_fp32.py.")
        size = counts[0] if type(counts) is list else counts
        if ranks.count("optim") > size:
            raise ValueError(f"it has the files of more than its {size} ranks, as when it was saved over another")
        self._states += [each["optimizer_state_dict"] for each in ranks.open("optim", range(1, size))]
        self._is_stage_3 = self._states[0].get("zero_stage") == 3
        self._groups = list(map(_shapes, self.first["param_shapes"]))

    def _cut(self, group: int, parts: Sequence[Array]) -> dict[str, Array]:
        shapes = self._groups[group]
        if self._is_stage_3:
            return flat.cut_side_by_side(parts, shapes)
        paddings = self._states[0].get("param_alignment_paddings")
        return flat.cut_end_to_end(parts, shapes, paddings[group] if paddings else [0] * len(shapes))

    def model(self) -> dict[str, Any]:
        module, found = self.first["module"] or {}, self._frozen()
        key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        for group, parts in enumerate(zip(*(state[key] for state in self._states), strict=True)):
            found |= self._cut(group, parts)
        if len(self._states[0][key]) != len(self._groups):
            raise ValueError("its optimizer has other groups than its model")
        for name in set(self.first["buffer_names"]) & module.keys():
            is_float = dtypes.is_float(module[name].dtype)
            found[name] = module[name].cast(dtypes.parse("float32")) if is_float else module[name]
        shared = dict(self.first.get("shared_params") or {})
        found |= {name: found[other] for name, other in shared.items() if other in found}
        for name in [name for name in module if name not in found]:
            if self._is_stage_3 and type(module[name]) is Array and not module[name].nbytes:
                self.unread.append((name, "a parameter that DeepSpeed saved without its values"))
            else:
                found[name] = module[name]
        return {name: found[name] for name in (*module, *found) if name in found}

    def _frozen(self) -> dict[str, Array]:
        shapes = _shapes(self.first.get("frozen_param_shapes"))
        if not self._is_stage_3 or not shapes:
            return {name: self.first["frozen_param_fragments"][name] for name in shapes}
        models = [self.first, *self._ranks.open("model", range(1, len(self._states)))]
        found: dict[str, Array] = {}
        for name, shape in shapes.items():
            found |= flat.cut_side_by_side([model["frozen_param_fragments"][name] for model in models], {name: shape})
        return found

    def optimizer(self) -> dict[str, Any]:
        """To the inner optimizer, each flat buffer is one parameter."""
        inner = [
            state.get("optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state") for state in self._states
        ]
        groups = inner[0].get("param_groups", ()) if type(inner[0]) is dict else ()
        if len(keys := [key for group in groups for key in group["params"]]) != len(self._groups):
            self.unread.append(("optimizer", "its state is elsewhere, or in a form that statekeep does not know"))
            return {}
        state: dict[str, dict[str, Any]] = {}
        for group, key in enumerate(keys):
            for slot in inner[0]["state"].get(key, ()):
                for name, item in self._slot(group, slot, [each["state"][key][slot] for each in inner]).items():
                    state.setdefault(name, {})[slot] = item
        names = dict(zip(keys, self._groups, strict=True))
        named = [group | {"params": [name for key in group["params"] for name in names[key]]} for group in groups]
        return {"state": state, "param_groups": named}

    def _slot(self, group: int, slot: str, parts: list[Any]) -> dict[str, Any]:
        """By parameter. Each gets its own copy of a count, such as `step`."""
        if type(first := parts[0]) is not Array:
            return dict.fromkeys(self._groups[group], first)
        if not first.shape:
            return {name: Array(first.dtype, (), first.pieces, first.kind) for name in self._groups[group]}
        try:
            return self._cut(group, parts)
        except ValueError:
            self.unread.append((f"the optimizer's {slot}", "it has no value for each element of the parameters"))
            return {}
