"""The order of copies, waits and fences, on a simulated GPU that runs everything late."""

import os
import signal
import threading

import pytest
import torch
from torch import nn

from ckptd_client import RNG, CheckpointError, Client, CorruptError, SaveError, load, read
from support import simulated_cuda
from support.daemons import segments, wait_until
from support.gpus import (
    MB,
    count,
    counting_state,
    hold_background,
    record_warnings,
    simulated,
    values_in,
)
from support.states import assert_same, frozen
from support.worlds import run_ranks

ROUTES = {
    "scratch": {"max_device_bytes": 100 * MB},
    "part scratch": {"max_device_bytes": 2 * MB},
    "straight": {"max_device_bytes": 0},
    "scratch, small host": {"max_device_bytes": 100 * MB, "max_host_bytes": MB},
    "straight, small host": {"max_device_bytes": 0, "max_host_bytes": MB},
}


def torn_saves(root, **options):
    """Save after each of three steps. Return the steps whose checkpoint holds anything else."""
    state, saves = counting_state(), []
    with Client(root, **options) as client:
        for step in (1, 2, 3):
            count(state)
            saves.append(client.save_async(step, state))
        count(state)
        torch.cuda.synchronize()
    return [save.step for save in saves if values_in(read(save.result())) != {save.step}]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("route", ROUTES)
@simulated
def test_each_checkpoint_holds_its_own_step(sim, root, route, overlap):
    for seed in range(3):
        sim.reset(seed)
        assert torn_saves(root / str(seed), overlap=overlap, **ROUTES[route]) == []
        assert sim.faults == []
        assert (torch.cuda.max_memory_allocated() > 4 * MB) == ("scratch" in route)


@pytest.mark.parametrize(
    ("wait", "route", "overlap"),
    [
        ("devices.cuda.Gpu.follow_compute", "scratch", False),
        ("devices.cuda.Gpu.follow_compute", "straight", False),
        ("devices.cuda.Gpu.hold_compute", "scratch", False),
        ("devices.cuda.Gpu.hold_compute", "straight", False),
        ("devices.cuda.Gpu.wait", "straight", False),
        ("staging.snapshot.Snapshot.fence", "straight", True),
    ],
)
@simulated
def test_the_simulation_exposes_a_missing_wait(sim, root, wait, route, overlap):
    pytest.MonkeyPatch().setattr(f"ckptd_client.{wait}", lambda *_: 0)

    def run_each_order():
        for seed in range(3):
            sim.reset(seed)
            assert torn_saves(root / str(seed), overlap=overlap, **ROUTES[route]) == [], "torn"

    # A copy that lands between the daemon's hash and its write shows as corruption.
    with pytest.raises(
        (AssertionError, CorruptError, SaveError), match=r"torn|checksum|was changed"
    ):
        run_each_order()


def _one_of_eight(rank, root):
    sim = simulated_cuda.install(devices=8)
    torch.cuda.set_device(rank)
    state = counting_state(sizes=(30_000, 5)) | {"rng": RNG()}
    state["model"] = nn.parallel.DistributedDataParallel(model := state["model"])
    for step, options in enumerate([{}, {"max_device_bytes": 0, "overlap": True}], start=1):
        with Client(root, **options) as client:
            client.prepare(state)
            for _ in range(3):
                count({**state, "model": model})
            offloaded = {"copy": model[0].detach().to("cpu", non_blocking=True)}
            client.save_async(step, state | offloaded)
            count({**state, "model": model})
            client.resume(state)
    return list(sim.contexts), sim.faults, model[0].unique().tolist()


def test_each_of_eight_ranks_touches_only_its_own_gpu(root):
    assert run_ranks(8, _one_of_eight, root) == [([rank], [], [6]) for rank in range(8)]


@simulated
def test_the_drain_leaves_gaps_and_strided_tensors_need_little_room(sim, root):
    wide = torch.ones(3000, 4000, device="cuda")
    for options, state in [({"max_device_bytes": 100 * MB}, wide), ({}, wide.T)]:
        with Client(root, **options) as client:
            client.save_async(1, {"wide": state})
        assert read(root)["wide"].eq(1).all()
    assert 16 * MB < sim.largest_copy_to_host <= 32 * MB


@simulated
def test_the_drain_needs_the_gil_for_one_call_however_many_parts_there_are(sim, root):
    state = {f"item{n}": {"weight": torch.ones(MB, device="cuda")} for n in range(5)}
    copy, to_host = torch._foreach_copy_, []

    def watched(targets, sources, **options):
        to_host.append(targets[0].is_cpu)
        copy(targets, sources, **options)

    torch._foreach_copy_ = watched
    with Client(root, max_device_bytes=100 * MB) as client:
        assert len(list(client.save_async(1, state).result().path.glob("item*/*"))) == 5
    assert to_host.count(True) == 1


@simulated
def test_saves_are_right_when_memory_cannot_be_pinned(sim, root):
    sim.can_pin, warnings = False, record_warnings()
    assert torn_saves(root, max_device_bytes=2 * MB) == []
    assert "Could not pin" in warnings()[0]


@simulated
def test_each_buffer_is_pinned_once_and_unpinned_at_close(sim, root):
    state = counting_state()
    with Client(root, max_device_bytes=100 * MB) as client:
        client.prepare(state)
        pins = sim.pins
        for step in range(5):
            client.save_async(step, state).result()
        assert sim.pins == pins == len(sim.pinned) > 0
    assert sim.pinned == {}


PINNED = {
    "tensor": lambda tensor: ({"offloaded": tensor}, None),
    "small array": lambda tensor: ({"offloaded": tensor.numpy()[::2]}, None),
    "metric": lambda tensor: ({"step": 1}, {"offloaded": tensor[0]}),
}


@pytest.mark.parametrize("kind", PINNED)
@simulated
def test_pinned_memory_is_saved_only_once_the_gpu_has_written_it(sim, root, kind):
    offloaded = torch.zeros(100)
    torch.cuda.cudart().cudaHostRegister(offloaded.data_ptr(), offloaded.nbytes, 0)
    offloaded.copy_(torch.ones(100, device="cuda").add_(1), non_blocking=True)
    state, metrics = PINNED[kind](offloaded)
    with Client(root) as client:
        saved = client.save_async(1, state, metrics=metrics).result()
    assert torch.as_tensor((saved.metrics or read(saved))["offloaded"]).eq(2).all()


@simulated
def test_a_load_into_a_pinned_tensor_is_not_overwritten_by_an_earlier_copy(sim, root):
    with Client(root) as client:
        client.save_async(1, {"offloaded": torch.full((1000,), 7.0)})
    offloaded = torch.ones(1000, device="cuda").to("cpu", non_blocking=True)
    load(root, {"offloaded": offloaded})
    torch.cuda.synchronize()
    assert offloaded.eq(7).all()


STUCK = {
    "scratch": (ROUTES["scratch"], 4),
    "straight": (ROUTES["straight"], 4),
    "deferred": ({**ROUTES["straight"], "overlap": True}, 4),
    "streamed": (ROUTES["straight, small host"], 4),
    "more tensors than a stream queues": (ROUTES["straight"], 600),
}


@pytest.mark.parametrize("case", STUCK)
@simulated
def test_a_stuck_gpu_fails_the_save_in_time_and_is_named(sim, root, case):
    options, tensors = STUCK[case]
    state = counting_state(sizes=[400_000 // tensors] * tensors, steps=1)
    with Client(root, timeout=2, **options) as client:
        client.prepare(state)
        release = sim.hang()
        with pytest.raises(SaveError, match="GPU 0 did not finish its queued work in 2 s"):
            client.save_async(1, state | {"on the host": torch.ones(3)}).result(30)
        client.fence()
    assert sim.pinned, "the GPU may yet write to the buffers"
    release()
    wait_until(lambda: not sim.pinned and not segments())
    with Client(root, **options) as client:
        assert values_in(read(client.save_async(1, state).result())) == {1}


@simulated
def test_a_client_saves_again_once_its_gpu_has_recovered(sim, root):
    state = counting_state(steps=1)
    with Client(root, timeout=2, **ROUTES["scratch"]) as client:
        release = sim.hang()
        with pytest.raises(SaveError, match="GPU 0"):
            client.save_async(1, state).result(30)
        release()
        count(state)
        assert values_in(read(client.save_async(2, state).result())) == {2}


@simulated
def test_a_stuck_gpu_holds_up_neither_a_load_nor_close_for_good(sim, root):
    state = counting_state()
    with Client(root, timeout=2) as client:
        client.save_async(1, state).result()
        release = sim.hang()
        with pytest.raises(CheckpointError, match="GPU 0 did not finish"):
            client.resume(state)
    release()


@simulated
def test_ctrl_c_ends_a_call_that_waits_for_a_stuck_gpu(sim, root):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Client(root) as client:
        release = sim.hang()
        offloaded = torch.empty(9, device="cuda").to("cpu", non_blocking=True)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            client.save_async(1, {"offloaded": offloaded})
    release()


@simulated
def test_a_save_ends_though_python_starts_no_more_threads(sim, root):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    with Client(root, max_device_bytes=100 * MB) as client, pytest.MonkeyPatch.context() as patch:
        may_go = hold_background(patch)
        save = client.save_async(1, counting_state(steps=1))
        patch.setattr(threading.Thread, "start", refuse)
        may_go.set()
        assert values_in(read(save.result())) == {1}


@simulated
def test_rng_holds_the_gpus_generator(sim, root):
    torch.rand(3, device="cuda")
    with Client(root) as client:
        client.save_async(1, {"rng": RNG()})
        expected = torch.rand(3, device="cuda")
        client.resume({"rng": RNG()})
    assert_same(torch.rand(3, device="cuda"), expected)


@pytest.mark.parametrize("from_memory", [False, True])
@simulated
def test_loads_go_through_pinned_memory_and_cast_on_the_device(sim, root, from_memory):
    saved = {"plain": torch.randn(MB), "cast": torch.randn(MB), "strided": torch.randn(700, 900)}
    with pytest.raises(ZeroDivisionError), Client(root) as client:  # noqa: PT012
        client.save_async(1, saved).result()
        raise ZeroDivisionError  # The daemon then keeps the memory.
    live = {
        "plain": torch.zeros(MB, device="cuda"),
        "cast": torch.zeros(MB, device="cuda", dtype=torch.bfloat16),
        "strided": torch.zeros(900, 700, device="cuda").T,
    }
    for tensor in live.values():
        tensor.add_(1)  # Queued, and so must come before the load.
    with Client(root) as client:
        report = client.resume(live) if from_memory else load(root, live)
    assert bool(report.bytes_from_memory) == from_memory
    assert sim.uploaded_pinned_bytes == sum(tensor.nbytes for tensor in saved.values())
    assert sim.uploaded_pageable_bytes == sim.host_casts == 0
    assert_same(frozen(live), saved | {"cast": saved["cast"].bfloat16()})
    assert sim.pinned == {}


@pytest.mark.parametrize(
    ("steps", "options", "advice"),
    [
        (3, {"max_device_bytes": 0}, "pass overlap=True, or raise max_device_bytes"),
        (0, {}, "an optimizer has stepped 3 times"),
        (3, {"max_device_bytes": 0, "overlap": True}, None),
        (3, {}, None),
    ],
)
@simulated
def test_a_long_wait_for_a_straight_copy_is_reported_once(sim, root, steps, options, advice):
    sim.host_bytes_per_second, warnings = 10e6, record_warnings()
    with Client(root, **options) as client:
        state = counting_state(steps=steps)
        client.prepare(state)
        assert warnings() == []
        for step in range(3):
            client.save_async(step, state).result()
    assert len(warnings()) == bool(advice)
    assert all("3.0 MB went straight" in each and advice in each for each in warnings())
