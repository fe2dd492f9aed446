"""The command that tests whether a training script resumes exactly: drill."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from statekeep.cli import output
from statekeep.cli.arguments import Json
from statekeep.cli.output import counted, say
from statekeep.drill import driver
from statekeep.drill.report import DrillError, Finding, Interrupted, Report

_ENTRIES_SHOWN = 12
_LINES_SHOWN = 100


def drill(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="What starts the training. Put -- before it.")
    ],
    steps: Annotated[int, typer.Option(min=2, metavar="N", help="End each launch after this many steps.")] = 50,
    stops: Annotated[int, typer.Option(min=1, metavar="K", help="Stop and resume at this many points.")] = 5,
    as_json: Json = False,
) -> None:
    """Test that a training script resumes exactly. Its runs go to a scratch folder, and are stopped and compared."""
    with output.reporting(as_json):
        try:
            with _interruptible(), _progress(steps) as progress:
                report = driver.drill(command, steps, stops, progress)
        except DrillError as error:
            _show_error(error, as_json)
            raise typer.Exit(output.CANNOT) from None
        except Interrupted as interruption:
            name = signal.Signals(interruption.signal).name
            _show_error(DrillError(f"The drill was ended by {name}.", interruption.output), as_json)
            raise typer.Exit(128 + interruption.signal) from None
        if as_json:
            output.print_json(_facts(report))
        else:
            _show(report)
        raise typer.Exit(output.DAMAGED_OR_DIFFERENT if report.finding else 0)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """The first signal unwinds the drill, and later ones cannot cut its cleaning up short."""
    earlier: dict[int, Any] = {}

    def leave(number: int, _frame: object) -> None:
        for each in earlier:
            signal.signal(each, signal.SIG_IGN)
        raise Interrupted(number)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
                    earlier[number] = signal.signal(number, leave)
        yield
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler or signal.SIG_DFL)


@contextlib.contextmanager
def _progress(steps: int) -> Iterator[driver.Progress]:
    """On standard error: a bar in a terminal, and otherwise a line for each launch."""
    labels: list[str] = []
    if not sys.stderr.isatty():

        def show_line(label: str, _done: int) -> None:
            if label not in labels:
                labels.append(label)
                say(label, stderr=True)

        yield show_line
        return
    from rich import progress as bars

    columns = (bars.TextColumn("{task.description}"), bars.BarColumn(), bars.MofNCompleteColumn())
    with bars.Progress(*columns, bars.TimeElapsedColumn(), console=output.console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=steps)
        # A task that is complete stops its clock.
        yield lambda label, done: bar.update(task, description=label, completed=min(done, steps - 0.5))


def _facts(report: Report) -> dict[str, Any]:
    finding = report.finding
    found = ("step", "entries", "cause", "ranks", "message", "fix", "output")
    nothing: dict[str, Any] = {"entries": [], "ranks": [], "message": _success(report)}
    return {
        "ok": finding is None,
        **{key: getattr(finding, key) if finding else nothing.get(key) for key in found},
        "steps": report.steps,
        "stops": [{**vars(resume), "place": resume.place and resume.place.value} for resume in report.resumes],
        "notes": report.notes,
    }


def _success(report: Report) -> str:
    ranks = f" on {report.ranks} ranks" if report.ranks > 1 else ""
    return f"Bit-identical for {counted(report.steps, 'step')}{ranks}, through {counted(len(report.resumes), 'stop')}."


def _show(report: Report) -> None:
    finding = report.finding
    if finding is None:
        for resume in report.resumes:
            say(("ok ", "green"), str(resume))
        for note in report.notes:
            say(("note: ", "yellow"), note)
        say((_success(report), "bold green"))
    else:
        _show_finding(finding, has_ranks=report.ranks > 1)


def _show_finding(finding: Finding, *, has_ranks: bool) -> None:
    _show_output(finding.output or "")
    say(("nondeterministic: " if finding.cause == "nondeterministic" else "not exact: ", "bold red"), finding.message)
    if finding.entries:
        ranks = f", on rank {', '.join(map(str, finding.ranks))}" if has_ranks else ""
        say(f"The entries that differ there{ranks}:")
        for name in finding.entries[:_ENTRIES_SHOWN]:
            say(f"  {name}")
        if len(finding.entries) > _ENTRIES_SHOWN:
            say(f"  ... and {len(finding.entries) - _ENTRIES_SHOWN:,} more")
    say(("The likely fix:", "bold"))
    for line in finding.fix.split("\n"):
        say(f"  {line}")


def _show_error(error: DrillError, as_json: bool) -> None:
    if as_json:
        output.print_json({**output.error_facts(error), "output": error.output})
    _show_output(error.output)
    output.say_lines(("error: ", "bold red"), error, stderr=True)


def _show_output(text: str) -> None:
    """Of a line that was drawn again and again, as a progress bar is, only the last form is shown."""
    if not text.strip():
        return
    say(("The end of the command's output:", "bold"), stderr=True)
    for line in text.rstrip().split("\n")[-_LINES_SHOWN:]:
        say(("| ", "dim"), line.rstrip("\r").rpartition("\r")[2].expandtabs(), stderr=True)
