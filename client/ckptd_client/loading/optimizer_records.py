"""What ranks saved of each parameter of an optimizer, and how a live parameter finds its own."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ckptd.format import tree
from ckptd_client.loading.report import MisfitError
from ckptd_client.loading.saved import DIFFERS, Label, Rename, Saved, Version
from ckptd_client.state.optimizers import GROUPS, PARAMS, STATE, Member


class Record(NamedTuple):
    name: Label
    state: Version | None
    group: Version
    # An optimizer that was saved as a plain state dict has only the position.
    position: int
    shape: list[int] | None = None
    owner: str | None = None
    # The offset and size of the shard that its state describes, if that is in plain tensors.
    shard: list[list[int]] | None = None


class Records:
    def __init__(self, saved: Saved, rename: Rename) -> None:
        self._saved = saved
        self._rename = rename
        self._own = _Lookup([saved.own] if saved.own else [], rename)

    @property
    def names(self) -> list[Label]:
        """Those that this rank answers for: its own, or failing that, all."""
        return list((self._own if self._saved.own else self._others).names)

    def find(self, member: Member) -> list[Record]:
        if found := self._own.find(member):
            return found
        # Another rank's positions are not this one's, unless they divided one list, as ZeRO's do.
        if member.owner or not self._saved.own or self._others.is_one_list:
            return self._others.find(member)
        return []

    @cached_property
    def _others(self) -> "_Lookup":
        return _Lookup(self._saved.others(), self._rename)


class _Lookup:
    """Finds a parameter's records by its key in the state, its name, or else its position."""

    def __init__(self, versions: list[Version], rename: Rename) -> None:
        self.names: dict[Label, None] = {}
        self._records: defaultdict[tuple[str, Label], list[Record]] = defaultdict(list)
        for record in (record for version in versions for record in _records(version)):
            self.names[record.name] = None
            renamed = rename(record.owner) if rename and record.owner else record.owner
            if renamed:
                self._records["key", renamed].append(record)
            if renamed == record.owner:
                self._records["name", record.name].append(record)
            self._records["position", record.position].append(record)
        self.is_one_list = len(self._records.get(("position", 0), ())) == 1

    def find(self, member: Member) -> list[Record]:
        if member.owner is None:
            return self._records.get(("position", member.position), [])
        ways = (("key", member.owner.key), ("name", member.name), ("name", member.position))
        return next((self._records[way] for way in ways if way in self._records), [])


def _records(version: Version) -> Iterator[Record]:
    if version.per_rank and version.own_rank is None:
        raise MisfitError(DIFFERS)
    members = tree.children(version.node)
    if STATE not in members or GROUPS not in members:
        raise MisfitError("it is an optimizer here, but was not saved as one")
    wrapper = tree.wrapper(version.node, tree.OPTIMIZER)
    table = wrapper[3] if wrapper else {}
    states, of_states = tree.children(members[STATE]), version.child(STATE, members[STATE])
    groups = version.child(GROUPS, members[GROUPS])
    listed = [
        (name, group)
        for number, node in tree.children(groups.node).items()
        for group in [groups.child(number, node)]
        for name in tree.children(tree.children(node).get(PARAMS)).values()
    ]
    for position, (name, group) in enumerate(listed):
        if type(name) not in (str, int):
            raise MisfitError("its groups do not list their parameters by name or position")
        label = name if name in states else str(name)  # DCP makes every key a string.
        state = of_states.child(label, states[label]) if label in states else None
        yield Record(name, state, group, *table.get(name, [position]))
