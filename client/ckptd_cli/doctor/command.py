"""The options of `ckpt doctor`. Everything else is imported only when the command runs."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from ckptd.storage import open_storage
from ckptd_cli.inspection import AsJson

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_SMALLEST_BYTES = 10**6


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)B?", text.upper())
    if not found or (nbytes := int(float(found[1]) * _UNITS[found[2]])) < _SMALLEST_BYTES:
        raise typer.BadParameter(f"{text!r} is not a size of 1MB or more, such as 500MB or 10GB")
    return nbytes


def _positive(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise typer.BadParameter("it must be a positive number of seconds")
    return seconds


def doctor(
    root: Annotated[str, typer.Argument(help="The root that you will give to Client.")],
    size: Annotated[
        int | None,
        typer.Option(
            parser=_size,
            metavar="BYTES",
            help="The state to time, for each rank. By default 1GB on a GPU, and 256MB on the CPU.",
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(callback=_positive, help="Seconds without progress after which a save fails."),
    ] = 30.0,
    socket: Annotated[
        Path | None, typer.Option(envvar="CKPTD_SOCKET", help="Use the daemon that listens here.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Prove that saves work here, alone or under torchrun, and time them. Exits with 1 if not."""
    from ckptd_cli.doctor import findings, report, system

    storage = open_storage(root)
    try:
        from ckptd_cli.doctor.checks import Options, run
    except Exception as error:  # A broken or old torch can raise anything.
        remedy = "Reinstall ckptd and torch, with pip, into the environment that trains."
        broken = findings.failed(f"ckptd's client cannot be imported: {error!r}.", remedy)
        found = findings.locate("python", 0, None, [*system.check_python(), broken])
        report.show(found, storage.root, world_size=1, as_json=as_json)
        raise typer.Exit(1) from None
    raise typer.Exit(run(storage, Options(size, timeout, socket, as_json)))
