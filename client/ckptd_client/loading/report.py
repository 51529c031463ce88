"""What a load found, on one rank and on all."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["missing", "unexpected", "mismatched", "cast", "note"]


@dataclass(frozen=True)
class LoadReport:
    """The same on every rank. Keys are dotted."""

    step: int
    # As a Checkpoint's.
    path: Any
    # Wanted, but not in the checkpoint.
    missing: list[str] = field(default_factory=list)
    # In an item that was loaded, but wanted by no rank.
    unexpected: list[str] = field(default_factory=list)
    # In both, but of another shape or kind, or another rank's own. Left as they were.
    mismatched: list[str] = field(default_factory=list)
    # Loaded, after conversion to the target's dtype.
    cast: list[str] = field(default_factory=list)
    # Later checkpoints that `resume` passed over because they are corrupt.
    skipped: list[Any] = field(default_factory=list)
    # Over all ranks, what came from a dead trainer's memory and not from storage.
    bytes_from_memory: int = 0


class Finding(NamedTuple):
    kind: Kind
    item: str
    key: str
    detail: str = ""


class MisfitError(Exception):
    """Says why what was saved at a key cannot go where it is wanted."""
