"""Loading optimizers parameter by parameter, whichever ranks and groups they were saved in."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ckptd.catalog.reader import Stored
from ckptd.format import tree
from ckptd.format.geometry import Shape
from ckptd.format.names import Key, dotted
from ckptd.format.tree import Node
from ckptd_client.loading.report import Finding, MisfitError
from ckptd_client.loading.saved import DIFFERS, Label, Rename, Saved, Version, agreed
from ckptd_client.loading.targets import Targets, device_of, new_tensor
from ckptd_client.loading.values import tensor_nodes
from ckptd_client.state.codecs import TORCH_DTYPES
from ckptd_client.state.optimizers import (
    GROUPS,
    PARAMS,
    STATE,
    Owner,
    Unwrapped,
    hyperparameters,
    parameter_names,
)
from ckptd_client.state.tensors import is_dtensor

Build = Callable[[], Any]


class _Record(NamedTuple):
    """What one rank saved of one parameter."""

    name: Label
    shape: Shape | None
    state: Version | None
    group: Version


class _Lookup:
    """Finds a parameter's records by its key in the state, its name, or else its position."""

    def __init__(self, versions: list[Version], rename: Rename) -> None:
        self.names: dict[Label, None] = {}
        self._records: defaultdict[tuple[str, Label], list[_Record]] = defaultdict(list)
        for version in versions:
            for position, (record, owner) in enumerate(_records(version)):
                self.names[record.name] = None
                renamed = rename(owner) if rename and owner else owner
                if renamed:
                    self._records["key", renamed].append(record)
                if renamed == owner:
                    self._records["name", record.name].append(record)
                self._records["position", position].append(record)

    def find(self, name: Label, owner: Owner | None, position: int) -> list[_Record]:
        if owner is None:
            return self._records.get(("position", position), [])
        ways = (("key", owner.key), ("name", name), ("name", position))
        return next((self._records[way] for way in ways if way in self._records), [])


def match_optimizers(
    parts: list[Unwrapped],
    saved: Saved,
    key: Key,
    owners: dict[int, Owner],
    targets: Targets,
    rename: Rename,
    wanted: set[Key],
) -> Build:
    own = _Lookup([saved.own] if saved.own else [], rename)
    others = cache(lambda: _Lookup(saved.others(), rename))
    parameters = [parameter for part in parts for parameter in part.parameters]
    found = [owners.get(id(parameter)) for parameter in parameters]
    records: dict[int, list[_Record]] = {}
    states: dict[int, Build] = {}
    live = {id(p): state for part in parts for p, state in part.optimizer.state.items()}
    for position, name in enumerate(parameter_names(found)):
        parameter, owner = parameters[position], found[position]
        # Positions mean nothing on another rank, as long as this one saved an optimizer.
        candidates = own.find(name, owner, position)
        if not candidates and (owner or not saved.own):
            candidates = others().find(name, owner, position)
        wanted.update((*key, STATE, record.name) for record in candidates)
        if not candidates:
            targets.findings.append(Finding.at("missing", (*key, STATE, name)))
            continue
        try:
            states[id(parameter)] = _match_state(
                parameter, live.get(id(parameter)), candidates, targets
            )
            records[id(parameter)] = candidates
        except MisfitError as error:
            targets.findings.append(Finding.at("mismatched", (*key, STATE, name), str(error)))
    for name in (own if saved.own else others()).names:
        if (*key, STATE, name) not in wanted:
            targets.findings.append(Finding.at("unexpected", (*key, STATE, name)))

    loads = []
    first_group = 0
    for part in parts:
        groups: list[Build | None] = []
        for number, group in enumerate(part.optimizer.param_groups, first_group):
            versions = [r.group for p in group[PARAMS] for r in records.get(id(p), ())]
            if part.zero and not versions:  # None of this group's parameters fell to this rank.
                outer = [
                    owners.get(id(p)) for p in part.zero.param_groups[number - first_group][PARAMS]
                ]
                versions = [r.group for o in outer if o for r in others().find(o.entry.name, o, -1)]
            if not group[PARAMS] and not versions:
                versions = saved.child(GROUPS).child(number).versions()
            try:
                groups.append(_match_group(versions, targets) if versions else None)
            except MisfitError as error:
                groups.append(None)
                targets.findings.append(
                    Finding.at("mismatched", (*key, GROUPS, number), str(error))
                )
        first_group += len(groups)
        extras = {
            name: targets.rebuild(saved.child(name).pick())
            for name in saved.labels()
            if name not in (STATE, GROUPS)
        }
        loads.append(partial(_load, part, states, groups, extras))
    return lambda: [load() for load in loads]


def _records(version: Version) -> Iterator[tuple[_Record, str | None]]:
    if version.per_rank and version.own_rank is None:
        raise MisfitError(DIFFERS)
    members = tree.children(version.node)
    if STATE not in members or GROUPS not in members:
        raise MisfitError("it is an optimizer here, but was not saved as one")
    wrapper = tree.wrapper(version.node, tree.OPTIMIZER)
    table = wrapper[2] if wrapper else {}
    states, of_states = tree.children(members[STATE]), version.child(STATE, members[STATE])
    for number, node in tree.children(members[GROUPS]).items():
        group = version.child(GROUPS, members[GROUPS]).child(number, node)
        for name in tree.children(tree.children(node)[PARAMS]).values():
            shape, owner = table.get(name, (None, None))
            state = of_states.child(name, states[name]) if name in states else None
            yield _Record(name, None if shape is None else tuple(shape), state, group), owner


def _match_state(
    parameter: torch.Tensor, live: Any, candidates: list[_Record], targets: Targets
) -> Build:
    first = candidates[0]
    if any(r.name != first.name or bool(r.state) != bool(first.state) for r in candidates):
        raise MisfitError(DIFFERS)
    if first.shape is not None and first.shape != parameter.shape:
        shape = tuple(parameter.shape)
        raise MisfitError(f"its parameter's shape is {shape} here, and {first.shape} as saved")
    if first.state is None:
        targets.matched += 1
        return dict
    version = agreed([record.state for record in candidates if record.state])
    return targets.rebuild(version, live, partial(_allocate, parameter))


def _allocate(parameter: Any, stored: Stored, node: Node, key: Key) -> torch.Tensor:
    """State is laid out as its parameter is, as the optimizer itself would have made it."""
    if key[-1] == "step" or (parameter.ndim and not stored.shape):
        return new_tensor(stored, device_of(node))
    is_local = stored.per_rank and sum(box[2] == stored.shape for box in stored.boxes) > 0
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


def _match_group(versions: list[Version], targets: Targets) -> Build:
    distinct = {}
    for version in {id(version.node): version for version in versions}.values():
        values = hyperparameters(tree.children(version.node))
        node = [tree.DICT, list(values), list(values.values())]
        # Equal trees say nothing of the tensors in them, such as a learning rate.
        tensors = tuple(key for key, _ in tensor_nodes(node, version.key))
        distinct[tree.encode_tree(node), tensors] = version._replace(node=node)
    if len(distinct) > 1:
        raise MisfitError("its parameters were saved with different hyperparameters")
    return targets.rebuild(distinct.popitem()[1])


def _load(
    part: Unwrapped,
    states: dict[int, Build],
    groups: list[Build | None],
    extras: dict[Label, Build],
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
    optimizer.load_state_dict(
        {STATE: state, GROUPS: packed, **{str(n): b() for n, b in extras.items()}}
    )
    # torch has cast the state to its parameter's dtype, and rebuilt strings and containers.
    for position, values in state.items():
        loaded = optimizer.state[parameters[position]]
        for name, value in values.items():
            theirs = loaded.get(name, value)
            if not (isinstance(value, torch.Tensor) and isinstance(theirs, torch.Tensor)):
                loaded[name] = value
            elif theirs.dtype != value.dtype and name != "step":
                loaded[name] = value.to(theirs.device)
    if part.zero:
        for outer, group in zip(part.zero.param_groups, optimizer.param_groups, strict=True):
            outer.update(hyperparameters(group))
