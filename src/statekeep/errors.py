"""What statekeep raises, warns about and logs, and how text from a file is made safe to show."""

import contextlib
import importlib
import logging
import os
import struct
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, ModuleType

import msgspec

log = logging.getLogger("statekeep")


class CheckpointError(Exception):
    """The base of statekeep's errors. A missing file or a full disk stays an `OSError`.

    It is raised by itself when no subclass fits: a run's folder is in use, a rank is missing, a framework is too old.

    Args:
        message: What went wrong, where, and the way out. Control characters in it are escaped.

    Example:
        ```python
        try:
            sk.restore(model, "state.safetensors", root="model")
        except sk.CheckpointError as error:
            print(error)
        ```
    """

    def __init__(self, message: str) -> None:
        super().__init__(_printable_lines(message))


class CorruptCheckpointError(CheckpointError):
    """The checkpoint is damaged: a checksum differs, a file is cut short or a part is missing.

    Args:
        message: Names the file and what is wrong with it.

    Example:
        ```python
        try:
            state = sk.load("state.safetensors")
        except sk.CorruptCheckpointError:
            state = sk.load("state.safetensors", verify=False)  # Rescue what is left.
        ```
    """


class FormatError(CheckpointError):
    """statekeep cannot read or write this format or version, or lacks the extra or the key for it.

    Args:
        message: Names the file, and the format if it is known.

    Example:
        ```python
        try:
            sk.save(model, "model.ckpt")  # Several formats use this extension.
        except sk.FormatError:
            sk.save(model, "model.ckpt", format="torch")
        ```
    """


class MismatchError(CheckpointError):
    """The checkpoint is sound, but does not fit the objects that it was asked to fill.

    Args:
        message: Lists the entries that do not fit, and the arguments that would help.

    Example:
        ```python
        try:
            sk.restore(model, "state.safetensors")
        except sk.MismatchError as error:
            print(error)  # ... The names would fit with root="model".
        ```
    """


class UnsupportedValueError(CheckpointError):
    """The state holds something that statekeep, or the chosen format, cannot store.

    Args:
        message: Names the entry and says what it is.

    Example:
        ```python
        state = {"model": model, "hook": print}
        try:
            sk.save(state, "new.safetensors")
        except sk.UnsupportedValueError:
            sk.save(state, "new.safetensors", exclude="hook")
        ```
    """


class ReplacedError(CheckpointError):
    """Another save replaced the checkpoint in the middle of a read; reading again gives the new one."""

    @classmethod
    def at(cls, where: object) -> "ReplacedError":
        return cls(f"{where} was replaced by another save while it was being read. Open it again.")


class CheckpointWarning(UserWarning):
    """The category of every warning that statekeep gives. The call went on, but its caller should know of this.

    Example:
        ```python
        import warnings

        warnings.simplefilter("error", sk.CheckpointWarning)  # Stop at the first one.
        ```
    """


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


def name_listing(names: Iterable[str], most: int = 12) -> str:
    return listing([(name, "") for name in names], most)


def warn(message: str) -> None:
    """Warn, pointing at the first line outside statekeep."""
    ours = (os.path.dirname(__file__), contextlib.__file__)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(_printable_lines(message), CheckpointWarning, stacklevel=level)


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)  # noqa: TID251
    except ImportError as error:
        package = module.partition(".")[0]
        raise FormatError(
            f"{purpose} needs {package}. Install statekeep's `{extra}` extra, or run `pip install {package}`."
        ) from error


def damaged(where: str, problem: object) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{where} is damaged: {printable(problem)[:500].rstrip('.')}. Copy it again, or use an earlier checkpoint."
    )


def missing_file(where: str, name: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{where} needs the file {printable(name)}, which is missing. "
        "Copy the whole folder, or use an earlier checkpoint."
    )


@contextlib.contextmanager
def parsing(where: str) -> Iterator[None]:
    """Report whatever trips a parser as damage. Parsers raise a plain ValueError that says what is wrong."""
    try:
        yield
    except (ValueError, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise damaged(where, error) from error
    except (LookupError, TypeError, ArithmeticError, AttributeError, RecursionError, struct.error) as error:
        raise damaged(where, f"its structure is not what the format has ({error!r})") from error
