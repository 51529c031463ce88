"""Shard geometry, replicas, and state that belongs to one rank."""

import random
from itertools import pairwise, product

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from ckptd.storage import PosixStorage
from ckptd_client import (
    Client,
    MismatchError,
    PerRank,
    Replicated,
    SaveError,
    Sharded,
    checkpoints,
    load,
    read,
)
from ckptd_client.loading import fill
from ckptd_client.staging import plan
from support.states import assert_same, frozen, save, train, training_state
from support.worlds import run_ranks


def counting(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def cut(tensor, chance):
    """The pieces of a random grid, some of them empty, as views."""
    spans = [
        pairwise([0, *sorted(chance.randint(0, n) for _ in range(chance.randint(0, 2))), n])
        for n in tensor.shape
    ]
    return [
        (tuple(start for start, _ in box), tensor[tuple(slice(*span) for span in box)])
        for box in product(*spans)
    ]


@given(st.lists(st.integers(0, 9), max_size=4), st.randoms(use_true_random=False), st.booleans())
def test_any_split_loads_into_any_other(tmp_path_factory, shape, chance, tiny_blocks):
    root = tmp_path_factory.mktemp("split")
    expected, found = counting(*shape), torch.full(shape, -1.0)
    with pytest.MonkeyPatch.context() as patch:
        if tiny_blocks:
            patch.setattr(plan, "BLOCK_BYTES", 24)
            patch.setattr(fill, "_RUN_BYTES", 100)
        save(root, {"x": Sharded(shape, cut(expected, chance))})
        load(root, {"x": Sharded(shape, cut(found, chance))})
    assert_same(found, expected)


SHAPES = [(), (0,), (1,), (5,), (7, 3), (2, 9), (3, 0, 2), (4, 5, 6), (300, 41), (3, 2000)]


def _dealt(tensors, seed):
    """Random grids whose pieces are dealt out to the ranks at random."""
    chance, size = random.Random(seed), dist.get_world_size()
    return {
        name: Sharded(
            t.shape, [p for p in cut(t, chance) if chance.randrange(size) == dist.get_rank()]
        )
        for name, t in tensors.items()
    }


def _save_dealt(rank, root):
    tensors = {f"{n} {shape}": counting(*shape) for n in range(5) for shape in SHAPES}
    save(root, {"dealt": _dealt(tensors, 1), "replicated": Replicated(tensors)})
    return tensors


def _load_dealt(rank, root, tensors):
    zeros = {item: {n: torch.zeros_like(t) for n, t in tensors.items()} for item in "ab"}
    state = {"dealt": _dealt(zeros["a"], 2), "replicated": _dealt(zeros["b"], 3)}
    load(root, state)
    for found in zeros.values():
        for tensor in found.values():
            dist.all_reduce(tensor)
        assert_same(found, tensors)


@pytest.mark.parametrize(("saving", "loading"), [(4, 3), (2, 4), (3, 1)])
def test_random_pieces_move_between_worlds(root, saving, loading):
    tensors = run_ranks(saving, _save_dealt, root)[0]
    run_ranks(loading, _load_dealt, root, tensors)


def _five_rows(rank, root, is_saving):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    rows = distribute_tensor(counting(5, 2) * is_saving, mesh, [Shard(0)])
    state = {"rows": rows, "scalar": torch.tensor(7 * is_saving), "empty": torch.empty(0, 4)}
    if is_saving:
        save(root, state if rank < 3 else {})
    else:
        load(root, state)
        assert_same((rows.full_tensor(), state["scalar"]), (counting(5, 2), torch.tensor(7)))


def test_uneven_and_empty_shards_and_a_rank_with_no_state(root):
    run_ranks(4, _five_rows, root, True)
    for size in (1, 3):
        run_ranks(size, _five_rows, root, False)


ROWS = [8, 6, 2, 9, 5, 3, 1]


def _tp_then_fsdp(rank, root):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.ParameterDict(
        {
            str(n): nn.Parameter(distribute_tensor(counting(n, 2), mesh["tp"], [Shard(0)]))
            for n in ROWS
        }
    )
    model.forward = lambda: None
    wrapper = nn.Module()
    wrapper.rows = model
    save(root, {"model": fully_shard(wrapper, mesh=mesh["dp"])})


def test_fsdp_over_tp_counts_in_order_even_when_uneven(root):
    run_ranks(4, _tp_then_fsdp, root)
    assert_same(dict(read(root)["model"]), {f"rows.{n}": counting(n, 2) for n in ROWS})


def _declared(rank, root):
    whole = counting(8, 3)
    gate_and_up = [((start, 0), whole[start : start + 2]) for start in (2 * rank, 4 + 2 * rank)]
    rows = counting(6)[:1] if rank == 0 else counting(6)[1:]
    save(root, {"fused": Sharded((8, 3), gate_and_up), "rows": Sharded((6,), [((rank,), rows)])})

    mesh = init_device_mesh("cpu", (2,))
    shape = {"shape": torch.Size([6]), "stride": (1,)}
    refusals = {
        r"give this rank a shard of size \(3,\)": DTensor.from_local(
            rows, mesh, [Shard(0)], **shape
        ),
        "is not a box of values": DTensor.from_local(torch.ones(2), mesh, [Partial()]),
        "interleaves rows": DTensor.from_local(
            torch.ones(4), mesh, [_StridedShard(0, split_factor=2)]
        ),
        r"no piece holds element \(2,\)": Sharded((6,), [((3 * rank,), torch.ones(2))]),
        r"several pieces hold element \(2,\)": Sharded((6,), [((2 * rank,), torch.ones(4))]),
        "lies outside": Sharded((6,), [((5,), torch.ones(2))]),
        "Declare it alike": Sharded((2 + rank,), [((rank,), torch.ones(1))]),
        "different lists of tensors": Replicated([torch.ones(1)] * rank + [torch.ones(2)]),
    }
    for message, value in refusals.items():
        with pytest.raises(SaveError, match=message):
            save(root, {"bad": value}, 2)


def test_declared_pieces_are_exact_and_contradictions_are_refused(root):
    run_ranks(2, _declared, root)
    assert_same(read(root), {"fused": counting(8, 3), "rows": counting(6)})


def test_the_checkpointable_tensor_protocol_is_honoured(root):
    def halves(values):
        values.global_shape, values.global_offsets = (4,), ((2,), (0,))
        values.local_offsets, values.local_sizes = ((0,), (2,)), ((2,), (2,))
        return values

    save(root, {"x": halves(torch.tensor([2.0, 3, 0, 1]))})
    assert_same(read(root)["x"], counting(4))
    load(root, {"x": halves(found := torch.zeros(4))})
    assert found.tolist() == [2, 3, 0, 1]


def stage_state(rank, seed, name):
    torch.manual_seed(seed + rank)
    model = nn.ModuleDict({name: nn.Linear(3, 3)})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (rank + 1) * seed)
    model[name](torch.ones(3)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def _stages(rank, root, names):
    state, fresh = (stage_state(rank, seed, names[rank]) for seed in (1, 5))
    save(root, state)
    load(root, fresh)
    assert_same(frozen(fresh), frozen(state))


def test_stages_with_the_same_names_load_only_into_themselves(root):
    run_ranks(2, _stages, root, ["0", "0"])
    with pytest.raises(MismatchError, match=r"'model\.0\.weight': each rank saved its own"):
        load(root, stage_state(0, 5, "0"))
    with pytest.raises(MismatchError, match=r"model\.0\.weight.*pass rank="):
        read(root)


def test_stages_with_global_names_load_into_one_process(root):
    run_ranks(2, _stages, root, ["0", "1"])
    stages = [stage_state(rank, 5, str(rank)) for rank in (0, 1)]
    load(root, {item: [stage[item] for stage in stages] for item in ("model", "optimizer")})
    for rank, stage in enumerate(stages):
        assert_same(frozen(stage), frozen(stage_state(rank, 1, str(rank))))

    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in "01"})
    with pytest.raises(MismatchError, match="saved with different hyperparameters"):
        load(root, {"model": model, "optimizer": torch.optim.Adam(model.parameters())})


def local_moments(value):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = fully_shard(nn.Linear(2, 4, bias=False), mesh=mesh)
    optimizer = torch.optim.Optimizer(model.parameters(), {})
    if value is not None:
        optimizer.state[model.weight]["moment"] = torch.full_like(model.weight.to_local(), value)
    return {"model": model, "optimizer": optimizer}


def _local_moments(rank, root, equal):
    save(root, local_moments(0 if equal else rank))
    load(root, state := local_moments(None))
    moment = state["optimizer"].state[state["model"].weight]["moment"]
    assert type(moment) is torch.Tensor
    assert_same(moment, torch.full((2, 2), 0.0 if equal else float(rank)))
    assert_moments_do_not_fit_a_whole_parameter(root)


@pytest.mark.parametrize("equal", [False, True])
def test_plain_moments_of_a_sharded_parameter_stay_with_their_rank(root, equal):
    run_ranks(2, _local_moments, root, equal)
    assert_moments_do_not_fit_a_whole_parameter(root)


def assert_moments_do_not_fit_a_whole_parameter(root):
    model = nn.Linear(2, 4, bias=False)
    state = {"model": model, "optimizer": torch.optim.Optimizer(model.parameters(), {})}
    assert load(root, state, strict=False).mismatched == ["optimizer.state.weight"]


def _per_rank(rank, root):
    mesh = init_device_mesh("cpu", (2,))

    def state(value):
        shard = DTensor.from_local(torch.full((2,), float(value)), mesh, [Shard(0)])
        return {
            "own": PerRank(value),
            "equal": PerRank(torch.ones(1)),
            "shard": PerRank(shard),
            "all": 5,
        }

    save(root, state(rank))
    load(root, fresh := state(9))
    assert fresh["own"] == PerRank(rank)
    assert fresh["shard"].value.to_local().tolist() == [rank, rank]


def test_per_rank_state_is_never_given_to_another_world(root):
    run_ranks(2, _per_rank, root)
    state = {"own": None, "equal": torch.zeros(1), "all": None}
    assert load(root, state, strict=False).mismatched == ["own", "equal"]
    assert (state["own"], state["equal"].item(), state["all"]) == (None, 0, 5)


def _batch_norm_replicas(rank, root):
    state = training_state(seed=rank)
    state["model"] = nn.parallel.DistributedDataParallel(state["model"])
    train(state, 2)
    save(root, state)
    expected = frozen(state)
    train(state)
    load(root, state)
    assert_same(frozen(state), expected)
    return state["model"].module.state_dict()


def test_on_another_world_buffers_are_rank_zeros_and_rng_is_left_alone(root, caplog):
    first, second = run_ranks(2, _batch_norm_replicas, root)
    assert not torch.equal(first["1.running_mean"], second["1.running_mean"])
    state = training_state(seed=7)
    generator = torch.get_rng_state()
    load(root, state)
    assert_same(state["model"].state_dict(), first)
    assert_same(torch.get_rng_state(), generator)
    assert "takes the first rank's values" in caplog.text
    assert "'rng' is left as it is" in caplog.text
    assert_same(read(root)["model"], first)
    assert_same(read(root, rank=1)["model"], second)


def _ddp_ignoring(rank, root):
    def model(value):
        module = nn.ParameterDict(
            {"expert": torch.full((4,), float(value)), "shared": torch.ones(4)}
        )
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            module, ["expert", ".expert"]
        )
        return nn.parallel.DistributedDataParallel(module)

    save(root, {"model": model(rank)})
    load(root, {"model": (fresh := model(9))})
    assert fresh.module["expert"].eq(rank).all()


def test_parameters_that_ddp_ignores_stay_with_their_rank(root):
    run_ranks(2, _ddp_ignoring, root)


def _warnings_of(rank, root, kind):
    import logging

    messages = []
    logging.getLogger("ckptd").addFilter(lambda record: messages.append(record.getMessage()))
    item = Replicated(torch.full((9,), rank)) if kind == "drift" else torch.ones(20_000_000)
    with Client(root) as client:
        for step in (1, 2):
            client.save_async(step, {"item": item})
    return messages


@pytest.mark.parametrize(
    ("kind", "advice"), [("drift", "should be equal on its replicas"), ("waste", "in Replicated")]
)
def test_replicas_that_differ_and_copies_that_do_not_each_earn_one_warning(root, kind, advice):
    [message], none = run_ranks(2, _warnings_of, root, kind)
    assert advice in message
    assert none == []
    assert advice in (checkpoints(root)[0].path / "manifest.json").read_text()


def uneven_model():
    return nn.Sequential(nn.Embedding(9000, 64), *(nn.Linear(64 + n, 256) for n in range(20)))


def _four_replicas(rank, root):
    from test_memory import segments

    model = nn.parallel.DistributedDataParallel(uneven_model())
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    with Client(root) as client:
        client.save_async(1, {"model": model, "optimizer": optimizer})
        return sum(segments().values())


def test_four_ddp_ranks_stage_and_write_one_copy_evenly(root):
    staged = run_ranks(4, _four_replicas, root)
    quarter = 3 * sum(parameter.nbytes for parameter in uneven_model().parameters()) / 4
    files = [list(root.glob(f"*/*/rank-0000{rank}-*")) for rank in range(4)]
    written = [sum(path.stat().st_size for path in paths) for paths in files]
    assert all(0.95 * quarter < size < 1.05 * quarter for size in (*staged, *written))
    for path in (path for paths in files for path in paths):
        with safe_open(path, "pt") as shard:
            assert all(shard.get_tensor(name).numel() for name in shard.keys())  # noqa: SIM118


def rows_state(fill):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    tensors = {str(n): counting(n, 1000) * fill for n in (500, 768, 2304, 3072)}
    return {"model": {n: distribute_tensor(t, mesh, [Shard(0)]) for n, t in tensors.items()}}


def _save_rows(rank, root):
    save(root, {**rows_state(1), "replicated": Replicated(counting(1000, 1000))})


def _count_reads(rank, root):
    reads, read_into = [], PosixStorage.read_into

    def counted(self, path, *args, cached):
        reads.append(
            (path.split("/")[0], cached, count := read_into(self, path, *args, cached=cached))
        )
        return count

    PosixStorage.read_into = counted
    load(root, state := {**rows_state(0), "replicated": torch.zeros(1000, 1000)})
    needed = sum(tensor.to_local().nbytes for tensor in state["model"].values())
    assert needed <= sum(count for folder, _, count in reads if folder == "model") <= 1.2 * needed
    # What all ranks want goes through the page cache, so it leaves the disk once.
    assert {(folder, cached) for folder, cached, _ in reads} == {
        ("model", False),
        ("tensors", True),
    }


def test_a_resharded_load_reads_little_more_than_it_needs(root):
    run_ranks(4, _save_rows, root)
    run_ranks(3, _count_reads, root)


def _stage_that_grew(rank, root):
    def state(layers):
        torch.manual_seed(rank)
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(layers)))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    save(root, state(2 - rank))
    return load(root, state(2), strict=False).missing


def test_a_stage_with_local_names_borrows_nothing_from_another(root):
    assert run_ranks(2, _stage_that_grew, root)[1] == ["model.1.weight", "optimizer.state.1"]
