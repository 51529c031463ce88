"""Matching optimizers parameter by parameter, whichever ranks and groups they were saved in."""

from functools import partial
from typing import Any

from ckptd.format import tree
from ckptd.format.names import Key
from ckptd_client.loading.moments import allocate_like, install
from ckptd_client.loading.optimizer_records import Record, Records
from ckptd_client.loading.report import MisfitError
from ckptd_client.loading.saved import DIFFERS, Rename, Saved, Version, agreed
from ckptd_client.loading.targets import Targets
from ckptd_client.loading.values import Build, tensor_nodes
from ckptd_client.state.optimizers import (
    GROUPS,
    PARAMS,
    STATE,
    Member,
    Owner,
    Unwrapped,
    hyperparameters,
    members_of_all,
    shard_of,
)


class OptimizerMatcher:
    def __init__(self, targets: Targets, rename: Rename) -> None:
        # By the id of each parameter in the state's modules.
        self.owners: dict[int, Owner] = {}
        # The ids of optimizers whose groups are not in their saved order.
        self.regrouped: set[int] = set()
        self._targets = targets
        self._rename = rename

    def match(self, parts: list[Unwrapped], saved: Saved, key: Key) -> Build:
        records = Records(saved, self._rename)
        members = members_of_all(parts, self.owners)
        loads = []
        first_group = 0
        for part in parts:
            found: dict[int, list[Record]] = {}
            states: dict[int, Build] = {}
            for parameter in part.parameters:
                member = members[id(parameter)]
                candidates = records.find(member)
                self._targets.wanted.update((*key, STATE, record.name) for record in candidates)
                if not candidates:
                    self._targets.report("missing", (*key, STATE, member.name))
                elif state := self._targets.attempt(
                    (*key, STATE, member.name), self._state, part, member, candidates
                ):
                    found[id(parameter)], states[id(parameter)] = candidates, state
            groups = []
            for place, group in enumerate(part.optimizer.param_groups):
                number = first_group + place
                versions = [r.group for p in group[PARAMS] for r in found.get(id(p), ())]
                if not group[PARAMS]:  # Empty, or all of it fell to other ranks of ZeRO.
                    outer = [members[id(p)] for p in part.outermost.param_groups[place][PARAMS]]
                    versions = [record.group for each in outer for record in records.find(each)]
                    versions = versions or saved.child(GROUPS).child(number).versions()
                if any(version.key[-1] not in (place, number) for version in versions):
                    self.regrouped.add(id(part.outermost))
                groups.append(
                    self._targets.attempt((*key, GROUPS, number), self._group, group, versions)
                )
            first_group += len(groups)
            extras = {
                str(name): self._targets.rebuild(saved.child(name).pick())
                for name in saved.labels()
                if name not in (STATE, GROUPS)
            }
            loads.append(partial(install, part, states, groups, extras))
        for name in records.names:
            if (*key, STATE, name) not in self._targets.wanted:
                self._targets.report("unexpected", (*key, STATE, name))
        self._targets.compare_class(saved, tree.OPTIMIZER, parts[0].optimizer, key)
        return lambda: [load() for load in loads]

    def _state(self, part: Unwrapped, member: Member, candidates: list[Record]) -> Build:
        first, parameter = candidates[0], member.parameter
        if any(r.name != first.name or bool(r.state) != bool(first.state) for r in candidates):
            raise MisfitError(DIFFERS)
        if first.shape is not None and first.shape != list(parameter.shape):
            shapes = f"{tuple(parameter.shape)} here, and {tuple(first.shape)} as saved"
            raise MisfitError(f"its parameter's shape is {shapes}")
        if first.shard and first.shard != shard_of(parameter):
            raise MisfitError("it describes one shard of its parameter, and this rank has another")
        if first.state is None:
            self._targets.matched += 1
            return dict
        version = agreed([record.state for record in candidates if record.state])
        allocate = partial(allocate_like, parameter)
        return self._targets.rebuild(version, part.optimizer.state.get(parameter), allocate)

    def _group(self, live: dict[str, Any], versions: list[Version]) -> Build | None:
        distinct = {}
        for version in {id(version.node): version for version in versions}.values():
            values = hyperparameters(tree.children(version.node))
            node = [tree.DICT, list(values), list(values.values())]
            # Equal trees say nothing of the tensors in them, such as a learning rate.
            tensors = tuple(key for key, _ in tensor_nodes(node, version.key))
            distinct[tree.encode_tree(node), tensors] = version._replace(node=node)
        if len(distinct) > 1:
            raise MisfitError("its parameters were saved with different hyperparameters")
        if not distinct:
            return None
        return self._targets.rebuild(distinct.popitem()[1], hyperparameters(live))
