"""How two tensors on storage differ, found a window at a time."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ckptd.format.geometry import Box, split
from ckptd.threads import map_in_threads
from ckptd_client.conversion.recipes import Maker, Portion
from ckptd_client.conversion.stream import Progress
from ckptd_client.state.tensors import carrier

_WINDOW_ELEMENTS = 1 << 19
_THREADS = 4
_TINY_BYTES = 256 << 10


@dataclass
class Census:
    nan: int = 0
    inf: int = 0


@dataclass
class Distance:
    """The sizes are over elements that are finite on both sides."""

    differing: int = 0
    largest: float = 0.0
    squared: float = 0.0
    squared_before: float = 0.0


class Outcome(NamedTuple):
    # One for each tensor that was examined. Two tensors also have a distance.
    counts: list[Census]
    distance: Distance


def examine(
    groups: Sequence[Sequence[torch.Tensor]], progress: Progress = lambda *_: None
) -> list[Outcome]:
    """Each group is one stand-in, or two of the same shape."""
    outcomes = [Outcome([Census() for _ in group], Distance()) for group in groups]
    done, total = 0, sum(tensor.nbytes for group in groups for tensor in group)
    maker, lock = Maker(), threading.Lock()

    def work(batch: list[tuple[int, Box]]) -> None:
        nonlocal done
        windows = [
            [Portion(t, box, torch.empty(box.size, dtype=t.dtype, device="cpu")) for t in groups[n]]
            for n, box in batch
        ]
        maker.make([p for window in windows for p in window])
        found = [_measure([portion.target for portion in window]) for window in windows]
        with lock:
            for (number, _), part in zip(batch, found, strict=True):
                _add(outcomes[number], part)
            done += sum(portion.target.nbytes for window in windows for portion in window)
            progress(done, total)

    # Threads that each make many tiny calls spend their time passing the GIL around.
    threads = _THREADS if total > _TINY_BYTES * len(groups) else 1
    map_in_threads(work, list(_batches(groups)), threads)
    return outcomes


def _batches(groups: Sequence[Sequence[torch.Tensor]]) -> Iterator[list[tuple[int, Box]]]:
    batch: list[tuple[int, Box]] = []
    filled = 0
    for number, (first, *_) in enumerate(groups):
        for box in split(Box.whole(first.shape), _WINDOW_ELEMENTS) if first.numel() else ():
            batch.append((number, box))
            if (filled := filled + box.volume) >= _WINDOW_ELEMENTS:
                yield batch
                batch, filled = [], 0
    yield batch


def _measure(tensors: list[torch.Tensor]) -> Outcome:
    first, last = tensors[0], tensors[-1]
    is_same_kind = first.dtype == last.dtype
    before = _as_numbers(first)
    census = _census(before)
    if is_same_kind and torch.equal(*(t.view(-1).view(torch.uint8) for t in (first, last))):
        return Outcome([census] * len(tensors), Distance(squared_before=_squared(before, census)))
    after = _as_numbers(last)
    counts = [census, _census(after)]
    if is_same_kind and not (first.is_floating_point() or first.is_complex()):
        differs = first.view(carrier(first.dtype)) != last.view(carrier(last.dtype))
    else:
        differs = before != after
        if census.nan:
            differs &= ~(before.isnan() & after.isnan())
    change = (after - before).abs()
    if not (largest := change.max()).isfinite():
        largest = change.nan_to_num_(0, 0, 0).max()
    sizes = float(largest), _squared(change, Census()), _squared(before, census)
    return Outcome(counts, Distance(int(differs.count_nonzero()), *sizes))


def _as_numbers(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    is_narrow = tensor.itemsize <= 2 or tensor.dtype == torch.float32
    try:
        return tensor.to(torch.float32 if is_narrow else torch.float64)
    except RuntimeError:  # Packed bits, which only compare as bytes.
        return tensor.view(carrier(tensor.dtype)).float()


def _census(values: torch.Tensor) -> Census:
    if values.sum().isfinite():
        return Census()
    return Census(int(values.isnan().sum()), int(values.isinf().sum()))


def _squared(values: torch.Tensor, census: Census) -> float:
    finite = values[values.isfinite()] if census.nan or census.inf else values
    norm = float(torch.linalg.vector_norm(finite))
    return norm * norm


def _add(total: Outcome, part: Outcome) -> None:
    for census, more in zip(total.counts, part.counts, strict=True):
        census.nan += more.nan
        census.inf += more.inf
    total.distance.differing += part.distance.differing
    total.distance.largest = max(total.distance.largest, part.distance.largest)
    total.distance.squared += part.distance.squared
    total.distance.squared_before += part.distance.squared_before
