"""The entry point of `ckpt`."""

import logging
import signal
import sys
from typing import Annotated

import typer

from ckptd import __version__
from ckptd.errors import CheckpointError
from ckptd_cli import output
from ckptd_cli.doctor.command import doctor
from ckptd_cli.inspection import ls, show, status, verify
from ckptd_cli.models import Lists, average, convert, diff
from ckptd_cli.upkeep import pin, prune, recover


def _print_version(asked: bool) -> None:
    if asked:
        output.say(__version__)
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print ckptd's version.")
    ] = False,
) -> None:
    """Declare the options that come before any command."""


def main() -> None:
    app = typer.Typer(
        help="Inspect, look after and convert checkpoints.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in (ls, show, verify, diff, prune, pin, recover, status, doctor, convert):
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
