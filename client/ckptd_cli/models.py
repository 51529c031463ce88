"""The commands that read tensors, and so import torch: convert, average and diff."""

import re
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from ckptd.errors import CheckpointError
from ckptd_cli import output
from ckptd_cli.inspection import AsJson

T = TypeVar("T")
_NUMBERS = re.compile(r"-?\.?\d[-\d.e,]*")


class Format(StrEnum):
    hf = "hf"
    dcp = "dcp"
    torch = "torch"
    ckptd = "ckptd"


class Lists(TyperCommand):
    """Lets `--steps 100 200` mean `--steps 100,200`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for argument in args:
            if joined[-2:-1] in (["--steps"], ["--weights"]) and _NUMBERS.fullmatch(argument):
                joined[-1] += f",{argument}"
            else:
                joined.append(argument)
        return super().parse_args(ctx, joined)


_ANY = "A checkpoint, a root, a Hugging Face, PEFT or DCP folder, or a file."
Source = Annotated[str, typer.Argument(help=_ANY)]
To = Annotated[Format, typer.Option(help="The format to write.")]
Item = Annotated[str | None, typer.Option(metavar="NAME", help="Take only this item.")]
Rank = Annotated[int | None, typer.Option(min=0, help="Whose per-rank state to take.")]
Dtype = Annotated[str | None, typer.Option(metavar="bfloat16", help="Cast ordinary floats.")]
KeepDtype = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Do not cast these, as in '*norm*'.")
]
ShardSize = Annotated[str, typer.Option(metavar="SIZE", help="The most for one file.")]
Config = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="Take the config and tokenizer from here.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a model that is there.")]


def convert(
    src: Source,
    dest: Annotated[str, typer.Argument(help="The folder to make, or for torch the file.")],
    to: To,
    item: Item = None,
    rank: Rank = None,
    dtype: Dtype = None,
    keep_dtype: KeepDtype = None,
    max_shard_size: ShardSize = "5GB",
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a checkpoint, or a root's latest, in another format."""
    options = dict(locals())
    import ckptd_client

    _write("Converting", ckptd_client.convert, options)


def average(
    sources: Annotated[list[str], typer.Argument(help=_ANY)],
    dest: Annotated[str, typer.Option("--output", "-o", metavar="DEST", help="Where to write.")],
    steps: Annotated[str | None, typer.Option(metavar="N...", help="Only these steps.")] = None,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the last N.")] = None,
    weights: Annotated[str | None, typer.Option(metavar="W...", help="One for each.")] = None,
    ema: Annotated[float | None, typer.Option(metavar="DECAY", help="A moving average.")] = None,
    to: To = Format.ckptd,
    item: Item = None,
    dtype: Dtype = None,
    keep_dtype: KeepDtype = None,
    max_shard_size: ShardSize = "5GB",
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Average the models of several checkpoints. A root stands for all of its own."""
    options = dict(locals())
    options.update(
        steps=_numbers(steps, int, "--steps"), weights=_numbers(weights, float, "--weights")
    )
    import ckptd_client

    _write("Averaging", ckptd_client.average, options)


def diff(
    a: Source, b: Source, item: Item = None, rank: Rank = None, as_json: AsJson = False
) -> None:
    """Show what differs. Exits with 1 if anything does, and with 2 if they cannot be read."""
    import ckptd_client

    try:
        with output.progress_bar("Comparing") as progress:
            found = ckptd_client.diff(a, b, item=item, rank=rank, progress=progress)
    except (CheckpointError, OSError) as error:
        output.complain(error)
        raise typer.Exit(2) from None
    if as_json:
        output.print_json(found)
        raise typer.Exit(bool(found))
    rows = [[key, "removed", "", "", ""] for key in found.removed]
    rows += [[key, "added", "", "", ""] for key in found.added]
    for each in found.changed:
        what = each.before if each.before == each.after else f"{each.before} to {each.after}"
        sizes = ["" if size is None else f"{size:.3g}" for size in (each.largest, each.relative)]
        rows.append([each.key, what, "" if each.elements is None else f"{each.elements:,}", *sizes])
    if rows:
        output.print_table(["Key", "Change", "Elements", "Largest", "Relative"], rows)
    for bad in found.not_finite:
        output.say(f"{bad.key} in {bad.side.upper()} has {bad.nan} NaN and {bad.inf} Inf")
    for name, reason in found.skipped.items():
        output.say(f"{name} was not compared. {reason}")
    output.say(
        f"{len(found.changed)} changed, {len(found.added)} added, {len(found.removed)} removed, "
        f"{len(found.unchanged)} unchanged"
    )
    raise typer.Exit(bool(found))


def _write(doing: str, function: Callable[..., object], options: dict[str, Any]) -> None:
    """A command's options have the names of the function's arguments."""
    given = {name: value for name, value in options.items() if value is not None}
    with output.progress_bar(doing) as progress:
        written = function(**given, progress=progress)
    output.say(f"Wrote {written}")


def _numbers(text: str | None, kind: Callable[[str], T], option: str) -> list[T] | None:
    try:
        return None if text is None else [kind(each) for each in text.replace(",", " ").split()]
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a list of numbers", param_hint=option) from None
