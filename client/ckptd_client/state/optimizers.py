"""Optimizers without their wrappers, and the names that their parameters go by."""

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ckptd.format.names import Key, dotted
from ckptd_client.state.modules import Entry, Surveyed
from ckptd_client.state.tensors import localize

STATE, GROUPS = "state", "param_groups"
# The members of a parameter group that are not hyperparameters.
PARAMS, PARAM_NAMES = "params", "param_names"


class Owner(NamedTuple):
    """Where in the state a parameter was found."""

    module: Key
    entry: Entry

    @property
    def key(self) -> str:
        return f"{dotted(self.module)}.{self.entry.name}"


class Member(NamedTuple):
    parameter: torch.Tensor
    owner: Owner | None
    position: int
    # Its name in its module, or its position if no module in the state has it.
    name: str | int


class Unwrapped(NamedTuple):
    optimizer: Optimizer
    # ZeRO's wrapper, which has the hyperparameters and copies them inward at each step.
    zero: Optimizer | None

    @property
    def outermost(self) -> Optimizer:
        return self.zero or self.optimizer

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [p for group in self.optimizer.param_groups for p in group[PARAMS]]

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        if self.zero:
            for group, outer in zip(state[GROUPS], self.zero.param_groups, strict=True):
                group.update(hyperparameters(outer))
        return state


def as_optimizers(value: object) -> list[Unwrapped]:
    """One optimizer, or a list of them that share a namespace. Anything else gives none."""
    values = value if isinstance(value, list | tuple) else [value]
    return list(map(_unwrap, values)) if all(isinstance(v, Optimizer) for v in values) else []


def is_standard(state: dict[str, Any]) -> bool:
    """Containers that only pose as optimizers have state dicts of their own design."""
    return isinstance(state.get(STATE), dict) and isinstance(state.get(GROUPS), list)


def hyperparameters(group: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in group.items() if name not in (PARAMS, PARAM_NAMES)}


def members_of_all(parts: list[Unwrapped], owners: dict[int, Owner]) -> dict[int, Member]:
    """Every parameter, by its id. Under ZeRO, that includes those of other ranks."""
    parameters = [p for part in parts for g in part.outermost.param_groups for p in g[PARAMS]]
    found = [owners.get(id(parameter)) for parameter in parameters]
    qualify = len({owner.module for owner in found if owner}) > 1
    return {
        id(p): Member(p, owner, n, (owner.key if qualify else owner.entry.name) if owner else n)
        for n, (p, owner) in enumerate(zip(parameters, found, strict=True))
    }


def members_by_part(parts: list[Unwrapped], modules: list[Surveyed]) -> list[list[Member]]:
    owners: dict[int, Owner] = {}
    for key, survey, values in modules:
        for entry, value in zip(survey.entries, values, strict=True):
            if entry.is_parameter and id(value) not in owners:
                owners[id(value)] = Owner(key, entry)
    everyone = members_of_all(parts, owners)
    return [[everyone[id(parameter)] for parameter in part.parameters] for part in parts]


def lineup_of(parts: list[Unwrapped], modules: list[Surveyed]) -> object:
    """All that `members_by_part` depends on, with no tensor in it."""
    groups = [
        (bool(part.zero), [list(map(id, group[PARAMS])) for group in optimizer.param_groups])
        for part in parts
        for optimizer in (part.optimizer, part.outermost)
    ]
    return groups, [(key, survey, list(map(id, values))) for key, survey, values in modules]


def shard_of(parameter: torch.Tensor) -> list[list[int]]:
    """The offset and size of what this rank holds of a parameter."""
    return [list(each) for at, local in localize(parameter).pieces for each in (at, local.shape)]


def _unwrap(optimizer: Any) -> Unwrapped:
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}
    if "AcceleratedOptimizer" in kinds:
        return _unwrap(optimizer.optimizer)
    if "ZeroRedundancyOptimizer" in kinds:
        return Unwrapped(optimizer.optim, optimizer)
    return Unwrapped(optimizer, None)
