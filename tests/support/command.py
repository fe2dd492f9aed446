import json

from typer.testing import CliRunner

from statekeep.cli.commands import app


def run(*args, status=0, **options):
    """Run the command, and return its output, which is parsed if it is JSON."""
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in args else result.output
