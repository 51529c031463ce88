"""The entry point of `ckpt`."""

import logging
import signal
import sys

import typer

from ckptd.errors import CheckpointError
from ckptd_cli import output
from ckptd_cli.inspection import ls, show, status, verify
from ckptd_cli.models import Lists, average, convert, diff
from ckptd_cli.upkeep import pin, prune, recover


def main() -> None:
    app = typer.Typer(
        help="Inspect, look after and convert checkpoints.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in (ls, show, verify, diff, prune, pin, recover, status, convert):
        app.command()(command)
    app.command(cls=Lists)(average)
    logging.getLogger("ckptd").addHandler(output.Warnings(logging.WARNING))
    # As an exception, so that what is half written gets removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="ckpt")
    except (CheckpointError, OSError) as error:
        output.complain(error)
        sys.exit(1)
