"""Merging the findings of all ranks into one report, for people or for programs."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from rich.text import Text

from ckptd import __version__
from ckptd.errors import encodable
from ckptd.storage import Place
from ckptd_cli import output
from ckptd_cli.doctor.findings import Located

_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "failed": "bold red"}
_HOSTS_NAMED = 4


def show(found: Sequence[Located], root: Place, *, world_size: int, as_json: bool) -> None:
    merged = _merge(found)
    counts = Counter(each["status"] for each in merged)
    if as_json:
        heading = {"version": __version__, "root": encodable(root), "ranks": world_size}
        output.print_json({"ok": not counts["failed"], **heading, "findings": merged})
        return
    hosts = len({each.host for each in found})
    output.say(f"ckptd {__version__} at {root}: {world_size} rank(s) on {hosts} node(s)")
    for each in merged:
        message = _prefix(each["where"], world_size) + each["message"]
        _print_row(each["status"], each["check"], message)
        if each["remedy"]:
            _print_row("", "", f"Remedy: {each['remedy']}")
    output.say(
        f"{counts['failed']} failed, {counts['warning']} warning(s), {counts['skipped']} skipped, "
        f"{counts['ok']} ok"
    )


def _print_row(status: str, check: str, message: str) -> None:
    """Wrap only for a terminal, so that a log has one line for each finding."""
    row, indent = f"{status:<9}{check:<11}{output.printable(message)}", " " * 20
    if output.console.is_terminal:
        row = textwrap.fill(row, max(output.console.width, 60), subsequent_indent=indent)
    text = Text(row)
    text.stylize(_STYLES.get(status, ""), 0, len(status))
    output.console.print(text, soft_wrap=True)


def _merge(found: Sequence[Located]) -> list[dict[str, Any]]:
    groups: defaultdict[tuple[str, str, str, str | None], list[Located]] = defaultdict(list)
    for each in found:
        status, text, remedy, _ = each.finding
        groups[each.check, status, text, remedy].append(each)
    return [
        {
            "check": check,
            "status": status,
            "message": encodable(_fill_in(text, [each.finding.figures for each in group])),
            "remedy": remedy and encodable(remedy),
            "where": [
                {"rank": rank, "host": host, "device": device, "figures": finding.figures}
                for _, rank, host, device, finding in group
            ],
        }
        for (check, status, text, remedy), group in groups.items()
    ]


def _fill_in(text: str, figures: list[dict[str, float]]) -> str:
    """Put each figure into the text, as a range where ranks or devices differ."""
    for name in figures[0]:
        values = [each[name] for each in figures]
        low, high = _with_unit(name, min(values)), _with_unit(name, max(values))
        text = text.replace(f"{{{name}}}", low if low == high else f"{low} to {high}")
    return text


def _with_unit(name: str, value: float) -> str:
    if name.endswith("_bytes_per_second"):
        return f"{output.size(int(value))}/s"
    if name.endswith("_bytes"):
        return output.size(int(value))
    if name.endswith("_seconds"):
        return f"{value * 1e3:,.{2 if value < 0.01 else 0}f} ms"
    return f"{value:,}"


def _prefix(where: list[dict[str, Any]], world_size: int) -> str:
    """Name the devices, and the ranks and hosts unless every rank found the same."""
    places = []
    if len(ranks := {each["rank"] for each in where}) < world_size:
        hosts = sorted({each["host"] for each in where})
        named = ", ".join(hosts) if len(hosts) <= _HOSTS_NAMED else f"{len(hosts)} nodes"
        places.append(f"rank {_spans(ranks)} on {named}")
    devices = {each["device"] or "" for each in where}
    if gpus := {int(name.removeprefix("cuda:")) for name in devices if name.startswith("cuda:")}:
        places.append(f"GPU {_spans(gpus)}")
    return f"[{'; '.join(places)}] " if places else ""


def _spans(numbers: Iterable[int]) -> str:
    """Abbreviate numbers, as in 0-3,7."""
    runs = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
