"""`diff`: what was added, removed and changed between two checkpoints."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ckptd.catalog.source import Source
from ckptd.errors import MismatchError
from ckptd.format.checksums import digest
from ckptd.format.names import Key, dotted
from ckptd_client.conversion.alignment import aligned_weights, with_ties
from ckptd_client.conversion.comparison import Outcome, examine
from ckptd_client.conversion.contents import leaves, one_item
from ckptd_client.conversion.convert import AnyPath
from ckptd_client.conversion.recipes import deferred, terms_of
from ckptd_client.conversion.stream import Progress
from ckptd_client.formats.foreign import Foreign
from ckptd_client.formats.recognition import open_latest
from ckptd_client.formats.standins import flatten_alone, map_tensors
from ckptd_client.loading.read import item_names, read_source
from ckptd_client.state.codecs import dtype_name
from ckptd_client.state.collector import collector_paused


@dataclass(frozen=True)
class Change:
    key: str
    # A tensor's dtype and shape, or the beginning of a value.
    before: str
    after: str
    # For tensors of one shape: how many elements differ, by how much at most, and the norm of the
    # change over that of the first tensor.
    elements: int | None = None
    largest: float | None = None
    relative: float | None = None


@dataclass(frozen=True)
class NotFinite:
    key: str
    # "a" or "b".
    side: str
    nan: int
    inf: int


@dataclass(frozen=True)
class Diff:
    """True if anything was added, removed or changed. Keys are dotted."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    changed: list[Change] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    not_finite: list[NotFinite] = field(default_factory=list)
    # Items that could not be compared, and why.
    skipped: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)


@collector_paused()
def diff(
    a: AnyPath,
    b: AnyPath,
    *,
    item: str | None = None,
    rank: int | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Compare two checkpoints in any formats. If either is only a model, compare their models."""
    sources = [open_latest(a), open_latest(b)]
    found = Diff()
    if item or any(isinstance(each, Foreign) and each.is_one_model for each in sources):
        models = [one_item(source, item, rank) for source in sources]
        sides = [{models[0].item: weights} for weights in aligned_weights(models)]
    else:
        sides = [_readable_items(source, rank, found.skipped) for source in sources]
    first, second = with_ties([_flat(side, found.skipped) for side in sides])
    found.added.extend(key for key in second if key not in first)
    found.removed.extend(key for key in first if key not in second)

    pairs = {key: [first[key], second[key]] for key in first if key in second}
    groups = {("ab", key): pair for key, pair in pairs.items() if _are_comparable(*pair)}
    for side, entries in (("a", first), ("b", second)):
        for key, value in entries.items():
            if isinstance(value, torch.Tensor) and ("ab", key) not in groups:
                groups[side, key] = [value]
    examined = examine(list(groups.values()), progress or (lambda *_: None))
    outcomes = dict(zip(groups, examined, strict=True))
    for (of_sides, key), (counts, _) in outcomes.items():
        for side, census in zip(of_sides, counts, strict=True):
            if census.nan or census.inf:
                found.not_finite.append(NotFinite(key, side, census.nan, census.inf))
    for key, (before, after) in pairs.items():
        if change := _change(key, before, after, outcomes.get(("ab", key))):
            found.changed.append(change)
        else:
            found.unchanged.append(key)
    return found


def _readable_items(source: Source, rank: int | None, skipped: dict[str, str]) -> dict[str, Any]:
    names = item_names(source)
    groups = [[name] for name in names if name in source.items]
    state: dict[str, Any] = {}
    for group in [*groups, [name for name in names if name not in source.items]]:
        try:
            state |= read_source(source, rank, group, partial(deferred, source))
        except MismatchError as error:
            skipped.update(dict.fromkeys(group, str(error)))
    return state


def _flat(state: dict[str, Any], skipped: dict[str, str]) -> dict[str, Any]:
    """Tensors within a value, such as a tuple's, get keys of their own."""
    found: dict[str, Any] = {}

    def set_aside(tensor: torch.Tensor, key: Key) -> str:
        found[dotted(key)] = tensor
        return "tensor"

    for key, value in leaves({name: v for name, v in state.items() if name not in skipped}):
        is_tensor = isinstance(value, torch.Tensor)
        found[dotted(key)] = value if is_tensor else map_tensors(value, set_aside, key)
    return found


def _are_comparable(a: Any, b: Any) -> bool:
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.shape == b.shape


def _change(key: str, before: Any, after: Any, outcome: Outcome | None) -> Change | None:
    texts = _describe(before), _describe(after)
    if outcome is None:
        has_tensor = isinstance(before, torch.Tensor) or isinstance(after, torch.Tensor)
        return Change(key, *texts) if has_tensor or _encoded(before) != _encoded(after) else None
    distance = outcome.distance
    if not distance.differing and before.dtype == after.dtype:
        return None
    relative = math.sqrt(distance.squared / base) if (base := distance.squared_before) else None
    return Change(key, *texts, distance.differing, distance.largest, relative)


def _encoded(value: Any) -> object:
    """Equal exactly if the values would be saved alike, which also holds for NaNs and arrays."""
    flat = flatten_alone({"value": [value]})
    real = [tensor.contiguous().view(-1) for tensor in flat.tensors if not terms_of(tensor)]
    return flat.items, [digest(tensor.view(torch.uint8).numpy().data) for tensor in real]


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)} {list(value.shape)}"
    return f"{value!r:.40}"
