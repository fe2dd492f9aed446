"""The options that several commands share, and their values in the library's terms."""

import contextlib
import os
import pathlib
import warnings
from typing import Annotated

import typer

from statekeep.api.options import key_bytes
from statekeep.api.reading import Selection
from statekeep.errors import CheckpointError
from statekeep.formats.opening import foreign_steps, open_snapshot
from statekeep.native import steps
from statekeep.native.steps import is_run
from statekeep.snapshot import tree as trees
from statekeep.snapshot.selection import NameFilter, select
from statekeep.storage.base import Path, Place, as_path
from statekeep.storage.locating import locate

Source = Annotated[str, typer.Argument(help="A checkpoint: a file, a folder, or an s3://, gs://, az:// or hf:// URL.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
KeyFile = Annotated[
    pathlib.Path | None,
    typer.Option(help="A file with the key. Otherwise STATEKEEP_KEY or STATEKEEP_KEY_HEX is used."),
]
StepChoice = Annotated[str | None, typer.Option(metavar="N|best|latest", help="Take this step of a run.")]
Root = Annotated[str | None, typer.Option(help="Take this subtree as the whole, such as model.")]
Include = Annotated[list[str] | None, typer.Option(help="Keep only names that match this glob. May repeat.")]
Exclude = Annotated[list[str] | None, typer.Option(help="Leave out names that match this glob. May repeat.")]
Renames = Annotated[list[str] | None, typer.Option(metavar="REGEX=NEW", help="Rewrite names. May repeat.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace DEST if it exists.")]


def decryption_key(file: pathlib.Path | None) -> bytes | None:
    if file is not None:
        try:
            key = file.expanduser().read_bytes()
        except OSError as error:  # Its name may be the key itself, given by mistake.
            raise OSError(error.errno, error.strerror, "The file that --key-file names") from None
        return key if len(key) in (16, 24, 32) else key.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")
    if text := os.environ.get("STATEKEEP_KEY"):
        return key_bytes(text)
    try:
        return bytes.fromhex(os.environ.get("STATEKEEP_KEY_HEX", "")) or None
    except ValueError:
        raise ValueError("STATEKEEP_KEY_HEX must hold pairs of hex digits.") from None


def step_choice(text: str | None) -> int | str | None:
    if text is None or text in ("best", "latest"):
        return text
    if not text.isdecimal():
        raise ValueError(f"--step takes a step's number, best or latest, not {text!r}.")
    return int(text)


def path(text: str) -> Path:
    return as_path(locate(text), "This command")


def chosen(source: str, step: str | None, key: bytes | None) -> Path:
    """The source, or the step of it that --step names."""
    which = step_choice(step)
    if which is None:
        return path(source)
    if is_run(folder := path(source)) or not (found := foreign_steps(folder)):
        return steps.choose(folder, which, key).place
    if (chosen := found.get(max(found) if which == "latest" else which)) is None:  # type: ignore[arg-type]
        raise CheckpointError(f"{folder} is another tool's run. Choose one of its steps: {', '.join(map(str, found))}.")
    return chosen


def selection(
    root: str | None, include: list[str] | None, exclude: list[str] | None, rename: list[str] | None
) -> Selection:
    if bad := [rule for rule in rename or () if "=" not in rule]:
        raise ValueError(f"--rename takes REGEX=NEW, and {bad[0]!r} has no =.")
    rules = {rule.rpartition("=")[0]: rule.rpartition("=")[2] for rule in rename or ()}
    return Selection(root, NameFilter(include or None, exclude), rules)


def nbytes(source: Place, key: bytes | None, root: str | None = None, name_filter: NameFilter | None = None) -> int:
    """For a progress bar. The work itself is about to give the same warnings and errors, so this gives none."""
    with warnings.catch_warnings(), contextlib.suppress(CheckpointError):
        warnings.simplefilter("ignore")
        with open_snapshot(source, key=key) as snapshot:
            return sum(array.nbytes for array in trees.arrays(select(snapshot, root, name_filter).tree))
    return 0
