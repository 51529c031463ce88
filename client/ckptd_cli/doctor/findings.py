"""What a check found, and where."""

import platform
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ckptd.errors import CheckpointError

Status = Literal["ok", "skipped", "warning", "failed"]


class Finding(NamedTuple):
    """`text` names its figures in braces, so that ranks that differ only in those share a line.

    The end of a figure's name gives its unit: `_bytes`, `_seconds` or `_bytes_per_second`.
    """

    status: Status
    text: str
    remedy: str | None
    figures: dict[str, float]


class Located(NamedTuple):
    check: str
    rank: int
    host: str
    device: str | None
    finding: Finding


def ok(text: str, **figures: float) -> Finding:
    return Finding("ok", text, None, figures)


def skipped(text: str) -> Finding:
    return Finding("skipped", text, None, {})


def warning(text: str, remedy: str, **figures: float) -> Finding:
    """Report that saves are right, but slower or less protected than they could be."""
    return Finding("warning", text, remedy, figures)


def failed(text: str, remedy: str, **figures: float) -> Finding:
    return Finding("failed", text, remedy, figures)


def locate(check: str, rank: int, device: str | None, found: Iterable[Finding]) -> list[Located]:
    return [Located(check, rank, platform.node(), device, finding) for finding in found]


def describe(error: BaseException) -> str:
    """Return an error as one sentence, without the paths that would differ from rank to rank."""
    if isinstance(error, OSError) and error.strerror:
        text = error.strerror
    elif isinstance(error, CheckpointError):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}"
    return text.partition("\n")[0].rstrip(".") + "."
