"""Making room for an optimizer's state, and handing it to the optimizer exactly as it was read."""

from typing import Any

import torch
from torch.optim import Optimizer

from ckptd.catalog.source import Stored
from ckptd.format.names import Key, dotted
from ckptd.format.tree import Node
from ckptd_client.loading.report import MisfitError
from ckptd_client.loading.targets import device_of, new_tensor
from ckptd_client.loading.values import Build
from ckptd_client.state.codecs import TORCH_DTYPES
from ckptd_client.state.optimizers import GROUPS, PARAMS, STATE, Unwrapped, hyperparameters
from ckptd_client.state.tensors import is_dtensor


def allocate_like(parameter: Any, stored: Stored, node: Node, key: Key) -> torch.Tensor:
    """State is laid out as its parameter is, as the optimizer itself would have made it."""
    if key[-1] == "step" or (parameter.ndim and not stored.shape):
        return new_tensor(stored, device_of(node))
    is_local = stored.per_rank and any(size == stored.shape for _, _, size in stored.boxes)
    if not (is_dtensor(parameter) and is_local):
        if stored.shape == parameter.shape:
            return torch.empty_like(parameter, dtype=TORCH_DTYPES[stored.dtype])
        if is_dtensor(parameter):
            return _reduced_like(parameter, stored)
    return new_tensor(stored, parameter.device)


def _reduced_like(parameter: Any, stored: Stored) -> torch.Tensor:
    """A DTensor for a factored moment, such as Adafactor's: replicated where it was reduced."""
    from torch.distributed import tensor as dtensor

    if len(stored.shape) != parameter.ndim:
        raise MisfitError(f"there is no telling how to shard its {dotted(stored.key)}")
    placements = [
        p
        if p.is_replicate() or stored.shape[p.dim] == parameter.shape[p.dim]
        else dtensor.Replicate()
        for p in parameter.placements
    ]
    dtype, mesh = TORCH_DTYPES[stored.dtype], parameter.device_mesh
    return dtensor.empty(stored.shape, dtype=dtype, device_mesh=mesh, placements=placements)


def install(
    part: Unwrapped,
    states: dict[int, Build],
    groups: list[Build | None],
    extras: dict[str, Build],
) -> None:
    optimizer, parameters = part.optimizer, part.parameters
    state = {
        position: values
        for position, p in enumerate(parameters)
        if (values := states[id(p)]() if id(p) in states else optimizer.state.get(p))
    }
    packed = []
    first = 0
    for group, build in zip(optimizer.param_groups, groups, strict=True):
        # torch searches this once for each tensor, and a range answers at once.
        positions = range(first, first := first + len(group[PARAMS]))
        packed.append({**(build() if build else hyperparameters(group)), PARAMS: positions})
    given = {n: _without_casts(optimizer, parameters[n], values) for n, values in state.items()}
    optimizer.load_state_dict(
        {STATE: given, GROUPS: packed, **{name: build() for name, build in extras.items()}}
    )
    # torch has copied any tensor among the hyperparameters, which others may hold.
    for group, ours in zip(optimizer.param_groups, packed, strict=True):
        group.update({name: v for name, v in ours.items() if isinstance(v, torch.Tensor)})
    # It has also cast the state to its parameter's dtype, and rebuilt strings and containers.
    for position, values in state.items():
        loaded = optimizer.state[parameters[position]]
        for name, value in values.items():
            theirs = loaded.get(name, value)
            if not (isinstance(value, torch.Tensor) and isinstance(theirs, torch.Tensor)):
                loaded[name] = value
            elif given[position][name] is not value or (
                theirs.dtype != value.dtype and name != "step"
            ):
                loaded[name] = value.to(theirs.device)
    if part.zero:
        for outer, group in zip(part.zero.param_groups, optimizer.param_groups, strict=True):
            outer.update(hyperparameters(group))


def _without_casts(optimizer: Optimizer, parameter: torch.Tensor, values: Any) -> Any:
    """torch casts state to its parameter's dtype, which for bf16 weights is gigabytes of copies
    that `install` throws away. Its own optimizers never look at them, so they get empty tensors.
    """
    has_hooks = (
        optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )
    if has_hooks or not type(optimizer).__module__.startswith("torch.optim."):
        return values
    return {
        name: torch.empty(0, dtype=value.dtype, device=value.device)
        if isinstance(value, torch.Tensor) and value.dtype != parameter.dtype and value.ndim
        else value
        for name, value in values.items()
    }
