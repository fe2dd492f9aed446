"""What statekeep raises and warns about, and how text from a file is made safe to show."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from types import FrameType, ModuleType


class CheckpointError(Exception):
    """The base of statekeep's errors. A missing file or a full disk stays an `OSError`."""

    def __init__(self, message: str) -> None:
        super().__init__(_printable_lines(message))


class CorruptCheckpointError(CheckpointError):
    """The checkpoint is damaged: a checksum differs, a file is cut or a part is missing."""


class FormatError(CheckpointError):
    """The file is not in a format, or a version of one, that statekeep can read or write."""


class MismatchError(CheckpointError):
    """The checkpoint is sound, but does not fit what it was asked to fill."""


class UnsupportedValueError(CheckpointError):
    """The state holds something that the format cannot."""


class ReplacedError(CheckpointError):
    """Another save replaced the checkpoint in the middle of a read; reading again gives the new one."""

    @classmethod
    def at(cls, where: object) -> "ReplacedError":
        return cls(f"{where} was replaced by another save while it was being read. Open it again.")


class CheckpointWarning(UserWarning):
    """Something went on that its caller would want to know about."""


def printable(text: object) -> str:
    """Escape control characters, so that a name from a file cannot steer a terminal or fake a line."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def listing(rows: Sequence[tuple[str, str]], most: int = 12) -> str:
    """Lay (name, remark) rows out as an indented table for an error message."""
    shown = [(printable(name), printable(remark)) for name, remark in rows[:most]]
    width = min(60, max((len(name) for name, _ in shown), default=0))
    lines = [f"  {name:<{width}}  {remark}".rstrip() for name, remark in shown]
    if len(rows) > most:
        lines.append(f"  ... and {len(rows) - most:,} more")
    return "\n".join(lines)


def warn(message: str) -> None:
    """Warn, pointing at the first line outside statekeep."""
    package = os.path.dirname(__file__)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(_printable_lines(message), CheckpointWarning, stacklevel=level)


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise FormatError(
            f"{purpose} needs {package}. Install statekeep's `{extra}` extra, or run `pip install {package}`."
        ) from error
