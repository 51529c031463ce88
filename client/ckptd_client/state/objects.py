"""Live objects that carry their own state, other than modules and optimizers."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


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
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return Accessors(value.state_dict, value.load_state_dict)
    return None
