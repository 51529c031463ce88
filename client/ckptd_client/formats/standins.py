"""Tensors that stand in for ones that are still on storage.

A state with stand-ins can be walked, planned and pickled like any other. Each has the shape and
dtype of the real thing, one element of memory, and an `origin` that says where its values are.
"""

import copy
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ckptd.errors import CheckpointError
from ckptd.format.names import Key, dotted
from ckptd.format.tree import MAX_DEPTH
from ckptd_client.ranks import Ranks
from ckptd_client.state.flatten import Flat, flatten


def stand_in(shape: Sequence[int], dtype: torch.dtype, origin: object) -> torch.Tensor:
    tensor = torch.empty((), dtype=dtype, device="cpu").expand(tuple(shape))
    vars(tensor)["origin"] = origin
    return tensor


def origin_of(tensor: torch.Tensor) -> Any:
    """None for a real tensor."""
    return vars(tensor).get("origin")


def flatten_alone(state: Mapping[str, Any]) -> Flat:
    """As a lone rank would for a save, whatever world this process is in."""
    return flatten(state, Ranks(distributed=False))


def map_tensors(value: Any, change: Callable[[torch.Tensor, Key], Any], key: Key = ()) -> Any:
    """A copy of nested containers, with each tensor replaced."""
    if isinstance(value, torch.Tensor):
        return change(value, key)
    if len(key) > MAX_DEPTH:
        raise CheckpointError(
            f"{dotted(key[:5])} holds itself, or is over {MAX_DEPTH} levels deep."
        )
    if type(value) in (list, tuple):
        return type(value)(map_tensors(each, change, (*key, n)) for n, each in enumerate(value))
    if type(value) is Namespace:
        return Namespace(**map_tensors(vars(value), change, key))
    if isinstance(value, dict):
        value = copy.copy(value)
        for name, each in value.items():
            value[name] = map_tensors(each, change, (*key, name))
    return value
