"""The commands that change nothing: ls, show, verify and status."""

from math import prod
from pathlib import Path
from typing import Annotated, Any

import typer

from ckptd import launch, protocol
from ckptd.catalog import verify as verification
from ckptd.catalog.commit import PRIVATE
from ckptd.catalog.listing import Entry, entries, entries_at, find, inspect
from ckptd.catalog.pruning import is_pinned
from ckptd.catalog.reader import Reader
from ckptd.errors import NotFoundError
from ckptd.format.dtypes import DTYPES
from ckptd.format.names import BARE, dotted
from ckptd.storage import Storage, open_storage, to_place
from ckptd_cli import output

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _existing(path: str) -> str:
    if isinstance(place := to_place(path), Path) and not place.is_dir():
        raise typer.BadParameter(f"{path!r} does not exist, or is not a folder")
    return path


Root = Annotated[str, typer.Argument(callback=_existing, help="The root given to Client.")]
CheckpointOrRoot = Annotated[
    str, typer.Argument(callback=_existing, help="A checkpoint or a root.")
]
_STATUS_SECONDS = 2.0
NO_ANSWER = (OSError, EOFError, protocol.ProtocolError)


def ls(path: CheckpointOrRoot, as_json: AsJson = False) -> None:
    """List checkpoints, oldest first."""
    found = [_describe(entry) for entry in _entries_at(path)]
    if as_json:
        output.print_json(found)
        return
    output.print_table(
        ["Name", "Step", "Saved", "Ranks", "Metrics", ""],
        (
            [
                *(each["path"].name, each["step"], output.when(each["time"]), each["ranks"]),
                output.metrics(each["metrics"]),
                "damaged" if each["damage"] else "pinned" * each["pinned"],
            ]
            for each in found
        ),
    )


def show(
    path: CheckpointOrRoot,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: AsJson = False,
) -> None:
    """Describe a checkpoint, or a root's latest."""
    entry = find(open_storage(path))
    manifest = Reader(entry).manifest
    items = {item: {"tensors": 0, "bytes": 0} for item in manifest.items}
    for tensor in manifest.tensors:
        counts = items.get(str(tensor.key[0])) or items[BARE]
        counts["tensors"] += 1
        counts["bytes"] += prod(tensor.shape) * DTYPES[tensor.dtype].width
    listed = [
        {"key": dotted(t.key), "dtype": t.dtype, "shape": list(t.shape), "per_rank": t.per_rank}
        for t in (manifest.tensors if tensors else ())
    ]
    if as_json:
        extras = {"files": list(manifest.attachments), "warnings": manifest.warnings}
        output.print_json({**_describe(entry), "items": items, **extras, "tensors": listed})
        return
    output.say(
        f"{entry.path}: step {manifest.step}, {manifest.world_size} rank(s), "
        f"{output.when(manifest.time)}"
    )
    for line in filter(None, [output.metrics(manifest.metrics), *manifest.warnings]):
        output.say(line)
    rows = [
        [name or "(top level)", n["tensors"], output.size(n["bytes"])] for name, n in items.items()
    ]
    rows += [[name, "", output.size(file.size)] for name, file in manifest.attachments.items()]
    output.print_table(["Item or file", "Tensors", "Size"], rows)
    if listed:
        output.print_table(
            ["Tensor", "Dtype", "Shape", ""],
            (
                [t["key"], t["dtype"], t["shape"], "per rank" if t["per_rank"] else ""]
                for t in listed
            ),
        )


def verify(path: CheckpointOrRoot, as_json: AsJson = False) -> None:
    """Check every byte of a checkpoint, or of all in a root. Exits with 1 if any is damaged."""
    find(open_storage(path))  # Finding nothing to check must not pass for success.
    faults: dict[str, list[str]] = {}
    with output.progress_bar("Verifying") as progress:
        for entry in _entries_at(path):
            try:
                faults[str(entry.path)] = verification.verify(entry, progress)
            except NotFoundError as error:
                output.complain(error)
    if as_json:
        output.print_json([{"path": path, "faults": found} for path, found in faults.items()])
    else:
        for checkpoint, found in faults.items():
            output.say(f"{checkpoint}: {'DAMAGED' if found else 'sound'}")
            for fault in found:
                output.say(f"  {fault}")
    raise typer.Exit(not faults or any(faults.values()))


def status(
    socket: Annotated[
        Path | None, typer.Option(envvar="CKPTD_SOCKET", help="Ask only this daemon.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show your daemons on this node, and their saves. Exits with 1 if none answers."""
    answers = {path: _ask(path) for path in ([socket] if socket else launch.known_sockets())}
    daemons = {path: answer for path, answer in answers.items() if answer}
    if as_json:
        output.print_json([{"socket": path, "daemon": daemon} for path, daemon in daemons.items()])
    elif not daemons:
        where = f" at {socket}." if socket else ". A Client starts one when it needs one."
        output.say(f"No daemon answers{where}")
    else:
        for path, daemon in daemons.items():
            _print_status(path, daemon)
    raise typer.Exit(not daemons)


def open_root(path: str) -> Storage:
    storage = open_storage(path)
    refuse_checkpoint(storage)
    if PRIVATE not in (names := storage.names("")) and (names or storage.is_bucket):
        find(storage)  # Raises, unless checkpoints were copied here.
    return storage


def refuse_checkpoint(storage: Storage) -> None:
    """Raise if what should be a root is itself a checkpoint."""
    if inspect(storage, ""):
        raise NotFoundError(f"{storage.root} is a checkpoint. Pass the folder above it.")


def ask_status(path: Path, seconds: float) -> protocol.Status:
    """Ask the daemon at `path` for its status, or raise one of `NO_ANSWER`."""
    with launch.connect(path) as sock:
        sock.settimeout(seconds)
        protocol.send(sock, protocol.AskStatus())
        with protocol.received(sock, protocol.FROM_DAEMON) as (answer, _):
            if not isinstance(answer, protocol.Status):
                raise protocol.ProtocolError(f"it answered {answer}")
            return answer


def _ask(path: Path) -> protocol.Status | None:
    try:
        return ask_status(path, _STATUS_SECONDS)
    except TimeoutError:
        output.complain(f"the daemon at {path} does not respond")
        return None
    except NO_ANSWER:
        return None


def _print_status(path: Path, daemon: protocol.Status) -> None:
    output.say(f"{path}: ckptd {daemon.version}, pid {daemon.pid}, {len(daemon.saves)} in flight")
    if daemon.saves:
        output.print_table(["Root", "Save", "Rank", "State"], daemon.saves)
    if daemon.kept:
        rows = [(*which, output.size(nbytes)) for *which, nbytes in daemon.kept]
        output.print_table(["Root", "Save", "Rank", "Kept for a restart"], rows)


def _entries_at(path: str) -> list[Entry]:
    return entries_at(open_storage(path)) or entries(open_root(path))


def _describe(entry: Entry) -> dict[str, Any]:
    summary = entry.summary
    return {
        "path": entry.path,
        "step": entry.step,
        "time": summary and summary.time,
        "ranks": summary and summary.world_size,
        "metrics": summary.metrics if summary else {},
        "pinned": is_pinned(open_storage(entry.path), ""),
        "damage": entry.damage or None,
    }
