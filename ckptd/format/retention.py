"""Which checkpoints to keep, and why."""

from collections.abc import Sequence
from math import isnan
from typing import Literal, NamedTuple

import msgspec


class Best(msgspec.Struct, frozen=True):
    """The `k` checkpoints with the lowest, or highest, value of a metric."""

    metric: str
    k: int = 1
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        if type(self.metric) is not str or self.mode not in ("min", "max"):
            raise ValueError("Best takes a metric's name, and 'min' or 'max' for its mode.")
        _check_count("k", self.k)


class Policy(msgspec.Struct, frozen=True):
    keep_last: int | None = None
    keep_best: Best | None = None
    keep_every: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.keep_best, Best | None):
            raise ValueError("keep_best must be a Best, as in Best('val_loss', k=2, mode='min').")
        for name in ("keep_last", "keep_every"):
            if getattr(self, name) is not None:
                _check_count(name, getattr(self, name))

    def __bool__(self) -> bool:
        return bool(self.keep_last or self.keep_best or self.keep_every)


class Candidate(NamedTuple):
    step: int
    metrics: dict[str, float]


def reasons_to_keep(saved: Sequence[Candidate], policy: Policy) -> list[list[str]]:
    """The reasons for each of `saved`, which is oldest first. With none, it may go."""
    if not (saved and policy):
        return [["nothing says what to keep"] for _ in saved]
    reasons: list[list[str]] = [[] for _ in saved]
    latest = saved[-1]
    # After a rollback, checkpoints of later steps are neither removed nor counted as recent.
    # A step that was saved twice counts once: either of the two may be the sound one.
    steps = dict.fromkeys(each.step for each in reversed(saved) if each.step <= latest.step)
    recent = list(steps)[: policy.keep_last or 1]
    for n, each in enumerate(saved):
        if each.step in recent:
            reasons[n].append(f"last {policy.keep_last}" if policy.keep_last else "latest")
    if doubt := doubt_about(saved, policy):
        return [[*each, doubt] for each in reasons]
    if best := policy.keep_best:
        for n in sorted(range(len(saved)), key=lambda n: (_badness(saved[n], best), -n))[: best.k]:
            reasons[n].append(f"best {best.k} by {best.metric}")
    for n, each in enumerate(saved):
        if policy.keep_every and each.step % policy.keep_every == 0:
            reasons[n].append(f"every {policy.keep_every} steps")
        if each.step >= latest.step and not reasons[n]:
            reasons[n].append("not an earlier step than the latest")
    return reasons


def doubt_about(saved: Sequence[Candidate], policy: Policy) -> str | None:
    """A metric that none has, while they have others, is likely to be misspelt."""
    names = {name for each in saved for name in each.metrics}
    if policy.keep_best and names and policy.keep_best.metric not in names:
        return f"none has the metric {policy.keep_best.metric!r}, only {sorted(names)[:10]}"
    return None


def _badness(candidate: Candidate, best: Best) -> tuple[bool, float]:
    value = candidate.metrics.get(best.metric)
    if value is None or isnan(value):
        return True, 0.0
    return False, value if best.mode == "min" else -value


def _check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be an integer from 1 up, not {value!r}.")
