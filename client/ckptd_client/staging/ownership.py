"""Which tensors `overlap` may defer: those that change only in a step that our hook sees."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch.optim import Optimizer

from ckptd_client.state.flatten import Flat
from ckptd_client.state.tensors import PLAIN

# A tensor's address and length. These also find it in a state dict, under another object.
_Memory = tuple[int, int]


def deferrable(flat: Flat, candidates: Iterable[Optimizer]) -> frozenset[int]:
    """The numbers of the leaves that belong to an optimizer in the state.

    `candidates` are further optimizers, which count if the state has their `state_dict()`.
    """
    memory = _memory_of(flat.tensors)
    present = set(memory)
    # Under ZeRO the wrapper has all the parameters, and the optimizer inside has the state.
    found = {id(each): each for part in flat.optimizers for each in part if each}
    owned: set[_Memory] = set()
    for optimizer in {**{id(each): each for each in candidates}, **found}.values():
        if not getattr(type(optimizer).step, "hooked", False):
            continue
        state = _memory_of(_shards(_state_of(optimizer)))
        if id(optimizer) in found or not present.isdisjoint(state):
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            trained = filter(attrgetter("requires_grad"), parameters)
            owned.update(state, _memory_of(_shards(trained)))
    for module in flat.modules:
        self_updating = (module.values[position] for position in module.survey.self_updating)
        owned.difference_update(_memory_of(_shards(self_updating)))
    return frozenset(number for number, each in enumerate(memory) if each in owned and each[1])


def _state_of(optimizer: Optimizer) -> list[Any]:
    entries = optimizer.state.values()
    return [value for entry in entries if isinstance(entry, dict) for value in entry.values()]


def _shards(values: Iterable[Any]) -> list[torch.Tensor]:
    """The dense local tensors among `values`."""
    local = (v if type(v) in PLAIN else getattr(v, "_local_tensor", v) for v in values)
    return [
        each
        for each in local
        if (type(each) in PLAIN or isinstance(each, torch.nn.Parameter))
        and each.layout is torch.strided
        and not torch.nn.parameter.is_lazy(each)
    ]


def _memory_of(tensors: list[torch.Tensor]) -> list[_Memory]:
    addresses, lengths = map(torch.Tensor.data_ptr, tensors), map(attrgetter("nbytes"), tensors)
    return list(zip(addresses, lengths, strict=True))
