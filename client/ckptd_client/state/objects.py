"""Live objects that carry their own state, other than modules and optimizers."""

import random
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptd.format.tree import MAX_DEPTH, SCALARS


class Accessors(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def accessors(value: Any) -> Accessors | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Accessors(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if is_stateful_loader(value):
        return Accessors(value.state_dict, partial(_resume_loader, value))
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return Accessors(value.state_dict, value.load_state_dict)
    return None


def holds_object(value: Any, leaves: Any = (), depth: int = 0) -> bool:
    """Whether it is, or holds, an object with state of its own or an instance of `leaves`."""
    if type(value) in SCALARS or depth > MAX_DEPTH:
        return False
    if isinstance(value, Mapping | list | tuple):
        children = value.values() if isinstance(value, Mapping) else value
        if (kinds := set(map(type, children))) == {dict}:
            cells = chain.from_iterable(map(dict.values, children))
            kinds = set(map(type, cells))  # Many records of scalars need no walk.
        return not kinds <= SCALARS and any(holds_object(c, leaves, depth + 1) for c in children)
    return isinstance(value, leaves) or accessors(value) is not None


def is_stateful_loader(value: object) -> bool:
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(value).__mro__)


def _resume_loader(loader: Any, state: dict[str, Any]) -> None:
    """A resumed loader makes a new iterator, which draws a seed from torch's global generator.
    The uninterrupted run made no such draw, so this one must not count.
    """

    def get_iterator() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            return loader._get_iterator()

    loader.load_state_dict(state)
    loader._get_iterator = get_iterator
