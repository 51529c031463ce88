"""The commands that change a root: prune, pin and recover."""

from typing import Annotated

import typer

from ckptd.catalog import pruning, recovery
from ckptd.catalog.listing import entries
from ckptd.catalog.watch import DEFAULT_TIMEOUT
from ckptd.format.retention import Best, Policy
from ckptd_cli import output
from ckptd_cli.inspection import AsJson, Root, open_root


def prune(
    root: Root,
    keep_last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the last N.")
    ] = None,
    keep_best: Annotated[
        str | None, typer.Option(metavar="METRIC", help="Keep the best by this.")
    ] = None,
    best_count: Annotated[int, typer.Option(min=1, metavar="K", help="How many of the best.")] = 1,
    highest: Annotated[bool, typer.Option("--highest", help="The best is the highest.")] = False,
    keep_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep steps that N divides.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete the checkpoints that no rule keeps, and say why each of the others stays."""
    if not keep_best and (keep_best is not None or best_count != 1 or highest):
        raise typer.BadParameter("name the metric to rank by, with --keep-best")
    best = Best(keep_best, best_count, "max" if highest else "min") if keep_best else None
    if not (policy := Policy(keep_last, best, keep_every)):
        raise typer.BadParameter("say what to keep, with --keep-last, --keep-best or --keep-every")
    storage = open_root(root)
    verdicts = pruning.judge(storage, policy)
    metrics = {name for entry, _ in verdicts if entry.summary for name in entry.summary.metrics}
    if best and best.metric not in metrics:
        raise typer.BadParameter(
            f"no checkpoint has the metric {best.metric!r}, only {sorted(metrics)}"
        )
    if not dry_run:
        pruning.prune(storage, verdicts)
    if as_json:
        output.print_json(
            [{"path": e.path, "keep": bool(why), "reasons": why} for e, why in verdicts]
        )
        return
    gone = "would remove" if dry_run else "removed"
    output.print_table(
        ["Name", "Step", "Action", "Why"],
        ([e.path.name, e.step, "keep" if why else gone, ", ".join(why)] for e, why in verdicts),
    )


def pin(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint's folder.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take the pin away.")] = False,
) -> None:
    """Keep a checkpoint from ever being deleted by ckptd."""
    pruning.set_pinned(checkpoint, not remove)
    output.say(f"{checkpoint}: {'not pinned' if remove else 'pinned'}")


def recover(root: Root, as_json: AsJson = False) -> None:
    """Commit the saves that a crash left complete, and clear away those past their deadline."""
    storage = open_root(root)
    before = {entry.id for entry in entries(storage)}
    unfinished = [str(save_id) for save_id in recovery.recover(storage, DEFAULT_TIMEOUT)]
    committed = [entry.path for entry in entries(storage) if entry.id not in before]
    if as_json:
        output.print_json({"committed": committed, "unfinished": unfinished})
        return
    lines = [f"Committed {path}" for path in committed]
    lines += [
        f"Save {save_id} is unfinished, and was left unless its deadline had passed"
        for save_id in unfinished
    ]
    for line in lines or ["Nothing to recover."]:
        output.say(line)
