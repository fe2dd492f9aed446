"""The `statekeep` command, and its table of subcommands."""

from typing import Annotated

import typer

import statekeep as sk
from statekeep.cli import drilling, managing, reading, writing

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"statekeep {sk.__version__}")
        raise typer.Exit


@app.callback()
def _statekeep(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect, verify, compare and convert the checkpoints of any framework, manage a run's folder, and drill a script.

    Exits with 0 for success, 1 for damage or a difference, and 2 for a wrong call or an unreadable file.
    """


for _command in (
    reading.inspect,
    reading.verify,
    reading.diff,
    writing.convert,
    writing.average,
    managing.prune,
    managing.copy,
):
    app.command()(_command)
app.command(context_settings={"allow_interspersed_args": False})(drilling.drill)
