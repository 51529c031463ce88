"""`average`: one model's weights from those of several checkpoints."""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

from ckptd.catalog.listing import Entry
from ckptd.errors import CheckpointError, NotFoundError, encodable
from ckptd.format.names import CONVERTED_RUN
from ckptd_client.conversion.blending import blend
from ckptd_client.conversion.contents import one_item
from ckptd_client.conversion.convert import AnyPath, Options, Target
from ckptd_client.formats.recognition import Found, find_all, open_found
from ckptd_client.state.collector import collector_paused
from ckptd_client.state.notes import to_json

_log = logging.getLogger("ckptd")
_RECORD = "averaged_from"


def average(
    sources: AnyPath | Iterable[AnyPath],
    dest: AnyPath,
    *,
    steps: Sequence[int] | None = None,
    last: int | None = None,
    weights: Sequence[float] | None = None,
    ema: float | None = None,
    to: str = "ckptd",
    item: str | None = None,
    **options: Unpack[Options],
) -> Any:
    """Write the mean of the models in `sources` to `dest`. A root stands for its checkpoints.

    What is not a float comes from the newest input, which is the last with the highest step.
    `convert` explains the other arguments.

    Args:
        steps: Take only these steps, in this order.
        last: Take only the last so many.
        weights: One for each input. They are scaled to add up to 1.
        ema: In place of `weights`, the decay of a moving average over rising steps.
    """
    target = Target(dest, to, **options)
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    found = [each for path in paths for each in _checkpoints_at(path)]
    if last and len(paths) > 1:  # A shell lists checkpoint-12 before checkpoint-4.
        found.sort(key=lambda each: each.step or 0)
    if (last or ema) and len({each.step for each in found}) < len(found):
        _log.warning("Some inputs have the same step, or none. Those count in the order given.")
    if len(chosen := _choose(found, steps, last)) == 1:
        _log.warning("%s is the only input, so the average is a copy of it.", chosen[0].path)
    shares = _shares([each.step or 0 for each in chosen], weights, ema)
    with collector_paused():
        inputs = [one_item(open_found(each), item, None) for each in chosen]
        contents = blend(inputs, shares)
    record = [
        {"path": encodable(each.path), "step": each.step, "weight": share}
        for each, share in zip(inputs, shares, strict=True)
    ]
    if to == "torch":
        contents.state[_RECORD] = record
    else:
        contents.files[f"{_RECORD}.json"] = to_json(record)
    return target.write(contents, [each.path for each in inputs])


def _checkpoints_at(path: AnyPath) -> list[Found]:
    """One for each step. An earlier average that was put in a root is none of its checkpoints."""
    found = find_all(path, prefer_steps=True)
    saved = [f for f in found if not (isinstance(f, Entry) and f.id and f.id.run == CONVERTED_RUN)]
    latest = {each.step: each for each in saved or found}
    return [each for each in saved or found if latest[each.step] is each]


def _choose(found: list[Found], steps: Sequence[int] | None, last: int | None) -> list[Found]:
    if steps is not None:
        if absent := [step for step in steps if all(each.step != step for each in found)]:
            present = sorted({each.step or 0 for each in found})[-20:]
            raise NotFoundError(f"There is no step {absent[0]} to average. There are {present}.")
        found = [each for step in steps for each in found if each.step == step]
    if last is not None:
        if not 0 < last <= len(found):
            raise NotFoundError(f"Cannot average the last {last} of {len(found)} checkpoint(s).")
        found = found[-last:]
    if not found:
        raise NotFoundError("There is nothing to average. Name at least one checkpoint.")
    return found


def _shares(steps: list[int], weights: Sequence[float] | None, ema: float | None) -> list[float]:
    count = len(steps)
    if ema is not None:
        if weights is not None or not 0 <= ema < 1:
            raise CheckpointError("ema must be from 0 up to 1, and cannot be given with weights.")
        order = sorted(range(count), key=steps.__getitem__)
        ages = [count - 1 - order.index(n) for n in range(count)]
        return [ema**age * (1 if age == count - 1 else 1 - ema) for age in ages]
    weights = [1.0] * count if weights is None else list(map(float, weights))
    if len(weights) != count:
        raise CheckpointError(f"There are {len(weights)} weights for {count} checkpoint(s).")
    if not (min(weights) >= 0 and 0 < (total := sum(weights)) < math.inf):
        raise CheckpointError(f"Weights must be finite, not negative and not all 0: {weights}.")
    return [weight / total for weight in weights]
