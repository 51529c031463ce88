"""The short ways through a state give just what the plain walk does, however the state changes."""

from collections import OrderedDict
from enum import IntEnum

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate

from ckptd.memo import Memo
from ckptd_client import Client, PerRank, SaveError, read
from ckptd_client.ranks import Ranks
from ckptd_client.state import flatten as walking
from support.states import assert_same, save
from support.worlds import run_ranks

COUNT = 40


class Run:
    def __init__(self):
        self.model = nn.ModuleList(nn.Linear(2, 2) for _ in range(COUNT))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.flat = {f"t{n}": torch.ones(2, 2) for n in range(COUNT)}
        self.deep = {n: {"a": torch.ones(2, 2), "b": torch.ones(2)} for n in range(COUNT)}
        self.loose = [torch.ones(2, 2)]
        self.step()

    def step(self):
        for parameter in self.model.parameters():
            parameter.grad = torch.ones_like(parameter)
        self.optimizer.step()

    def state(self):
        plain = {"flat": self.flat, "deep": self.deep, "loose": self.loose}
        return {"model": self.model, "optimizer": self.optimizer, "plain": plain}


def swap(values, a, b):
    values[a], values[b] = values[b], values[a]


def with_pieces(tensor):
    tensor.global_shape, tensor.global_offsets = tensor.shape, [(0,) * tensor.ndim]
    tensor.local_offsets, tensor.local_sizes = tensor.global_offsets, [tensor.shape]


CHANGES = [
    lambda run, n: None,
    lambda run, n: run.flat.update({f"t{n}": torch.zeros(2, 2)}),
    lambda run, n: run.flat.update({f"t{n}": torch.zeros(0)}),
    lambda run, n: run.flat.update({f"t{n}": run.flat["t0"]}),
    lambda run, n: run.flat.update({f"t{n}": run.flat["t0"].t()}),
    lambda run, n: run.flat.update({f"t{n}": run.flat["t0"].detach()}),
    lambda run, n: run.flat.update({f"t{n}": run.deep[n]["a"]}),
    lambda run, n: run.flat.update({f"t{n}": run.loose[0]}),
    lambda run, n: run.flat.update({f"t{n}": nn.Parameter(torch.ones(2, 2), False)}),
    lambda run, n: run.flat.update({f"t{n}": run.flat.pop(f"t{n}")}),
    lambda run, n: run.flat.update({f"new{n}": torch.ones(1)}),
    lambda run, n: run.flat[f"t{n}"].detach().t_(),
    lambda run, n: setattr(run.flat[f"t{n}"], "data", run.flat[f"t{n}"].t()),
    lambda run, n: setattr(run.flat[f"t{n}"], "data", torch.ones(4)),
    lambda run, n: with_pieces(run.deep[n]["a"]),
    lambda run, n: run.deep[n].update(c=torch.ones(1)),
    lambda run, n: run.deep[n].update(a=run.deep[n].pop("a")),
    lambda run, n: run.deep.update({float(n): run.deep.pop(n)}),
    lambda run, n: run.model[n].weight.requires_grad_(not run.model[n].weight.requires_grad),
    lambda run, n: run.model[n].double(),
    lambda run, n: run.model[n].register_buffer("count", torch.ones(())),
    lambda run, n: setattr(run.model[n], "weight", run.model[0].weight),
    lambda run, n: swap(run.model, 0, n),
    lambda run, n: swap(run.optimizer.param_groups[0]["params"], 0, 2 * n),
    lambda run, n: run.optimizer.param_groups[0].update(lr=n),
    lambda run, n: run.optimizer.state.pop(run.model[n].bias, None),
]


def assert_as_if_new(state, ranks, memo):
    walked, quick = (walking.flatten(state, ranks, each) for each in (None, memo))
    assert (decoded(quick), quick.leaves) == (decoded(walked), walked.leaves)
    assert [t.data_ptr() for t in quick.tensors] == [t.data_ptr() for t in walked.tensors]


def decoded(flat):
    return {name: msgspec.msgpack.decode(data) for name, data in flat.items.items()}


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(1, 2)), min_size=1, max_size=5))
def test_no_change_goes_unseen(changes):
    run, ranks, memo = Run(), Ranks(), Memo()
    assert_as_if_new(run.state(), ranks, memo)
    for change, n in changes:
        change(run, n)
        assert_as_if_new(run.state(), ranks, memo)


def test_an_unchanged_structure_is_not_walked_again(monkeypatch):
    run, ranks, memo, added = Run(), Ranks(), Memo(), []
    walking.flatten(run.state(), ranks, memo)
    run.step()
    add = walking.Leaves.add_plain
    monkeypatch.setattr(walking.Leaves, "add_plain", lambda *args: added.append(1) or add(*args))
    assert len(walking.flatten(run.state(), ranks, memo).leaves) == 11 * COUNT + 1
    assert len(added) == 1


def _sharded_twice(rank):
    run, ranks, memo, added = Run(), Ranks(), Memo(), []
    fully_shard(model := nn.Sequential(*run.model), mesh=init_device_mesh("cpu", (2,)))
    walking.flatten({"model": model}, ranks, memo)
    add = walking.Leaves.add
    walking.Leaves.add = lambda *args: added.append(1) or add(*args)
    return len(walking.flatten({"model": model}, ranks, memo).leaves), len(added)


def test_an_unchanged_fsdp2_module_is_not_walked_again():
    assert run_ranks(2, _sharded_twice) == [(2 * COUNT, 0)] * 2


def _sharded(rank):
    run, ranks, memo = Run(), Ranks(), Memo()
    fully_shard(model := nn.Sequential(*run.model), mesh=init_device_mesh("cpu", (2,)))
    run.model, run.optimizer = model, torch.optim.Adam(model.parameters())
    run.step()
    run.flat = dict(model.state_dict())
    for change in (
        lambda: None,
        lambda: run.flat.update({"0.bias": run.flat["1.bias"]}),
        lambda: run.flat.update({"0.bias": run.flat["1.bias"].detach()}),
        lambda: run.flat.update({"0.bias": run.flat["0.bias"].redistribute(None, [Replicate()])}),
        lambda: run.optimizer.state[model[0].bias].update(own=torch.ones(1)),
        lambda: setattr(run, "flat", PerRank(run.flat)),
    ):
        change()
        for _ in range(2):
            assert_as_if_new({"plain": run.flat}, ranks, memo)
            tied = {"all": model, "head": model[3].bias}
            assert_as_if_new({"model": tied, "optimizer": run.optimizer}, ranks, memo)


def test_no_change_to_sharded_tensors_goes_unseen():
    run_ranks(2, _sharded)


def test_repeated_saves_hold_the_values_of_their_time_and_no_tensor(root):
    state = OrderedDict((f"t{n}", torch.zeros(2)) for n in range(COUNT))
    with Client(root) as client:
        for step in range(3):
            state["t7"] = torch.full((2,), float(step))
            state["t8"] += 1
            assert_same(read(client.save_async(step, state).result()), dict(state))
        state["t9"] = torch.ones(2).to_sparse()
        with pytest.raises(SaveError, match="t9: it is sparse"):
            client.save_async(3, state)


class Sharing:
    """Its state dict is refilled by each of them in turn."""

    shared = {n: {} for n in range(COUNT)}  # noqa: RUF012

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        for each in self.shared.values():
            each["w"] = torch.full((1,), self.value)
        return self.shared

    def load_state_dict(self, state):
        raise NotImplementedError


def test_a_state_dict_is_read_before_the_next_is_asked_for(root):
    save(root, {"a": Sharing(1), "b": Sharing(2)})
    assert [item[0]["w"] for item in read(root).values()] == [1, 2]


class Level(IntEnum):
    LOW = 1


@pytest.mark.parametrize("length", [32, 4096 + 15, 4096 + 16])
@pytest.mark.parametrize("row", [7, {"a": 1.5, 2: None}, [True, "é"], (b"x", 2), ()])
def test_long_lists_and_dicts_keep_every_type(root, length, row):
    odd = [row, 2**64 - 1, -(2**70), "\udc80", {1.0: 2}, [{3}], (torch.ones(1),), bytearray(2)]
    state = {f"list{n}": [*[row] * (length - 1), each] for n, each in enumerate(odd)}
    state |= {
        f"dict{n}": {**dict.fromkeys(range(2, length), row), name: row}
        for n, name in enumerate(["a", True, 2**70, "\udc80", (1,) * 40])
    }
    save(root, state)
    assert_same(read(root), state)


def test_a_subclass_in_a_long_list_is_still_refused(root):
    with pytest.raises(SaveError, match=r"order\.99: ckptd has no codec"):
        save(root, {"order": [*range(99), Level.LOW]})
