"""Find and open the ranks' files of one step."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from statekeep.errors import FormatError, missing_file, parsing, printable
from statekeep.formats.base import FolderSource
from statekeep.formats.common import zips
from statekeep.formats.common.pickle.interpreter import Rule, attributes
from statekeep.formats.common.unread import other_checkpoints, warn_of_unread
from statekeep.formats.pytorch import reader, tensors
from statekeep.snapshot import tree as trees
from statekeep.storage.base import Path

_FILE = re.compile(r"(?:(?:bf16_)?zero_pp_rank_(?P<rank>\d+)_)?mp_rank_00_(?P<kind>model|optim)_states\.pt")
_ANY_FILE = re.compile(r".*_(model|optim)_states\.pt")

_RULES: dict[str, Rule] = {
    **tensors.RULES,
    "deepspeed.runtime.zero.config.ZeroStageEnum": lambda interpreter, record: interpreter.value(record.args[0]),
    **dict.fromkeys(
        (
            "deepspeed.runtime.fp16.loss_scaler.LossScaler",
            "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
            "deepspeed.utils.tensor_fragment.fragment_address",
        ),
        lambda interpreter, record: interpreter.mapping(attributes(record)),
    ),
}


def step_folder(source: FolderSource) -> Path | None:
    """The folder itself, or the one in it that the file `latest` names."""
    folder = source.folder
    if any(map(_ANY_FILE.fullmatch, source.names)):
        return folder
    if "latest" not in source.names or (folder / "latest").kind() != "file":
        return None
    tag = (folder / "latest").read_bytes(1024).decode(errors="replace").strip()
    if tag not in source.names and re.fullmatch(r"global_step\d+", tag):
        raise missing_file(str(folder), tag)
    return folder / tag if tag in source.names and any(map(_ANY_FILE.fullmatch, (folder / tag).names())) else None


class RankFiles:
    def __init__(self, source: FolderSource, folder: Path, resources: contextlib.ExitStack) -> None:
        self._source, self._folder, self._resources = source, folder, resources
        self._names: dict[tuple[str, int], str] = {}
        self.checksummed = True
        names = folder.names()
        others = sorted(name for name in {*names, *source.names} if not _ANY_FILE.fullmatch(name))
        warn_of_unread(str(source.folder), other_checkpoints(others))
        for name in filter(_ANY_FILE.fullmatch, names):
            if (match := _FILE.fullmatch(name)) is None:
                raise FormatError(
                    f"{folder} is a DeepSpeed checkpoint with tensor, pipeline or expert parallelism, as "
                    f"{printable(name)} shows. statekeep joins only ZeRO's parts. Use DeepSpeed's ds_to_universal.py."
                )
            self._names[match["kind"], int(match["rank"] or 0)] = name

    def count(self, kind: str) -> int:
        return sum(each == kind for each, _ in self._names)

    def open(self, kind: str, ranks: Iterable[int]) -> list[Any]:
        """Each file's state, as dicts and lists. `kind` is "model" or "optim"."""
        return [self._open(kind, rank) for rank in ranks]

    def _open(self, kind: str, rank: int) -> Any:
        if (name := self._names.get((kind, rank))) is None:
            raise missing_file(str(self._folder), f"*_{kind}_states.pt of rank {rank}")
        file = self._resources.enter_context((path := self._folder / name).open())
        if file.read(0, min(2, file.size)) == b"PK":
            with parsing(str(path)):
                archive = zips.Archive(file, self._source.verify)
                archive.warn_of_other_bytes()
                tree = reader.read_zip(archive, name, _RULES)
            self.checksummed &= archive.checksummed
        else:
            tree, self.checksummed = self._resources.enter_context(self._source.open_part(path)).tree, False
        return trees.to_containers(tree)
