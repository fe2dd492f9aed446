"""Printing: text that stays text, JSON, progress, and errors as exit codes."""

import contextlib
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import typer

from statekeep.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError, printable
from statekeep.runtime.progress import watching

DAMAGED_OR_DIFFERENT, CANNOT = 1, 2

_PROGRESS_FROM = 64 << 20


def console(*, stderr: bool = False) -> Any:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(*parts: str | tuple[str, str], stderr: bool = False) -> None:
    """Print one line. A part may come with a style, which only a terminal gets."""
    styled = [(printable(part), "") if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts]
    stream = sys.stderr if stderr else sys.stdout
    if stream.isatty():
        from rich.text import Text

        console(stderr=stderr).print(Text.assemble(*styled))
    else:
        print("".join(text for text, _ in styled), file=stream)


def table(rows: list[list[tuple[str, str]]]) -> None:
    """Print rows of (text, style) cells. Styles are slow on thousands of lines, so a long table has none."""
    for row in rows:
        if len(rows) > 200 or not sys.stdout.isatty():
            print("  ".join(printable(text) for text, _ in row).rstrip())
        else:
            say(*(part for cell in row for part in (cell, "  ")))


def say_lines(label: tuple[str, str], message: object, *, stderr: bool = False) -> None:
    first, *rest = str(message).split("\n")
    say(label, first, stderr=stderr)
    for line in rest:
        say(line, stderr=stderr)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def short(value: Any, width: int = 70) -> str:
    if isinstance(value, list | tuple | str | bytes) and len(value) > width:
        value = value[:width]
    text = (
        f"an integer of {value.bit_length()} bits"
        if _is_huge(value)
        else repr(_jsonable(value) if isinstance(value, list) else value)
    )
    return text if len(text) <= width else text[: width - 3] + "..."


def _is_huge(value: Any) -> bool:
    return isinstance(value, int) and value.bit_length() > 4096


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [_jsonable(item) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    if _is_huge(value):
        return hex(value)
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value.hex() if isinstance(value, bytes | bytearray) else str(value)


def print_json(data: dict[str, Any]) -> None:
    print(json.dumps(_jsonable(data), indent=2).replace("\x7f", "\\u007f"))


@contextlib.contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Show warnings and users' mistakes as plain lines, with the exit code that they call for."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", CheckpointWarning)
            warnings.showwarning = lambda message, *_, **__: say_lines(("warning: ", "yellow"), message, stderr=True)
            yield
    except BrokenPipeError:
        raise
    except (CheckpointError, OSError, ValueError) as error:
        if as_json:
            print_json(error_facts(error))
        say_lines(("error: ", "bold red"), _in_command_terms(error), stderr=True)
        raise typer.Exit(DAMAGED_OR_DIFFERENT if isinstance(error, CorruptCheckpointError) else CANNOT) from None


def error_facts(error: Exception) -> dict[str, Any]:
    return {"ok": False, "error": type(error).__name__, "message": _in_command_terms(error)}


def _in_command_terms(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        text = printable(f"{error.filename}: {error.strerror}.")
        return text.replace("and overwriting is off", "so pass --overwrite to replace it")
    text = str(error) if isinstance(error, CheckpointError) else printable(error)
    text = text.replace("as decryption_key", "with --key-file, or in STATEKEEP_KEY")
    text = text.replace(", or to a Run or a patch as encryption_key", ". For a base, also pass --encrypt")
    return (
        text.replace("as format:", "as --format:")
        .replace("Pass root to", "Pass --root to")
        .replace("out with exclude", "out with --exclude")
    )


@contextlib.contextmanager
def progress(label: str, total: Callable[[], int]) -> Iterator[None]:
    """A bar on standard error, if that is a terminal and the work is long."""
    if not sys.stderr.isatty() or (nbytes := total()) < _PROGRESS_FROM:
        yield
        return
    from rich import progress as bars

    columns = (bars.TextColumn(label), bars.BarColumn(), bars.DownloadColumn(), bars.TimeRemainingColumn())
    with bars.Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=nbytes)
        with watching(lambda count: bar.advance(task, count)):
            yield
