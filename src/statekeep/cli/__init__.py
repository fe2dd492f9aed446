"""The `statekeep` command."""


def main() -> None:
    from statekeep.cli.commands import app

    app(prog_name="statekeep")
