"""The entry point of `ckpt`."""

import sys

import typer

from ckptd.errors import CheckpointError
from ckptd_cli import output
from ckptd_cli.inspection import ls, show, status, verify
from ckptd_cli.upkeep import pin, prune, recover


def main() -> None:
    app = typer.Typer(
        help="Inspect and look after ckptd's checkpoints.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in (ls, show, verify, prune, pin, recover, status):
        app.command()(command)
    try:
        app(prog_name="ckpt")
    except (CheckpointError, OSError) as error:
        output.errors.print(output.printable(f"ckpt: {error}"))
        sys.exit(1)
