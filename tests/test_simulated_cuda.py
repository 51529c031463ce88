"""The simulated CUDA does what the tests that rely on it take for granted."""

import copy
import ctypes
import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

from support import simulated_cuda
from support.worlds import run_ranks

MB, GB = 1 << 20, 1 << 30
CHECKS = {}


def check(function):
    """Register a test that runs in a child process, since the simulation cannot be removed."""
    CHECKS[function.__name__] = function
    return function


def _run_check(rank, name):
    sim = simulated_cuda.install(devices=4)
    CHECKS[name](sim)
    torch.cuda.synchronize()
    assert sim.faults == []


def in_thread(function, *args):
    with ThreadPoolExecutor(1, "other") as pool:
        return pool.submit(function, *args).result()


def pinned(size):
    return torch.zeros(size, pin_memory=True)


def register(tensor):
    return torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 1)


def unregister(tensor):
    return torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


@check
def tensors_keep_their_device_and_their_type(sim):
    device = torch.device("cuda", 3)
    model = nn.Linear(3, 2).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(3).cuda(3)).sum().backward()
    optimizer.step()
    weight = model.weight
    with device:
        made = [torch.ones(2), torch.tensor([1]), weight.data, weight.grad, weight.detach()[0]]
    with torch.inference_mode():
        made += [weight.T.reshape(-1), weight.half(), in_thread(torch.zeros_like, weight)]
    made += [*optimizer.state[weight].values(), copy.deepcopy(weight.data)]
    assert {(type(t), t.device, t.is_cuda, t.is_cpu) for t in made} == {
        (torch.Tensor, device, True, False)
    }
    assert type(weight) is nn.Parameter
    assert weight.cpu().is_cpu
    assert torch.empty_like(weight, device="cpu").is_cpu
    assert list(sim.contexts) == [3]
    with pytest.raises(TypeError, match="numpy"):
        weight.detach().numpy()
    with pytest.raises(RuntimeError, match="same device"):
        weight.data.add_(torch.ones(3))


@check
def leaving_a_stream_makes_a_context_on_a_new_threads_device(sim):
    torch.cuda.set_device(2)
    side = torch.cuda.Stream()

    def enter(context):
        with context:
            assert torch.cuda.current_device() == 2
        assert torch.cuda.current_device() == 0

    in_thread(enter, torch.cuda.device(2))
    assert not torch._C._cuda_hasPrimaryContext(0)
    in_thread(lambda: enter(torch.cuda.stream(side)))
    assert sim.contexts == {2: "MainThread", 0: "other_0"}


@check
def each_device_has_its_own_random_state(sim):
    torch.manual_seed(1)
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.randn(4, device="cuda").tolist()
    assert torch.randn(4, device="cuda").tolist() != first
    torch.cuda.set_rng_state(state)
    assert torch.randn(4, device="cuda").tolist() == first
    assert torch.equal(torch.get_rng_state(), host)


@check
def a_missing_wait_shows_under_some_seed(sim):
    def copied(seed, waits):
        sim.reset(seed=seed)
        weight, host, side = torch.zeros(4, device="cuda"), pinned(4), torch.cuda.Stream()
        weight.add_(1)
        if "before" in waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            host.copy_(weight, non_blocking=True)
        if "after" in waits:
            torch.cuda.current_stream().wait_stream(side)
        weight.add_(1)
        assert (weight._version, host[0]) == (2, 0)
        torch.cuda.synchronize()
        return host[0].item()

    assert {copied(seed, ["before", "after"]) for seed in range(6)} == {1}
    assert copied(0, ["before"]) == 2
    assert copied(1, ["after"]) == 0


@check
def only_copies_with_pinned_memory_are_late(sim):
    weight, pageable = torch.ones(100, device="cuda"), torch.zeros(100)
    assert pageable.copy_(weight, non_blocking=True).eq(1).all()
    late = weight.to("cpu", non_blocking=True)
    assert late.is_pinned()
    assert not late.eq(1).any()
    torch._foreach_copy_([pinned(100), pageable.zero_()], [weight, late])
    assert pageable.eq(1).all()
    weight.copy_(late, non_blocking=True)
    weight.copy_(late.half().pin_memory())
    assert (sim.uploaded_pinned_bytes, sim.uploaded_pageable_bytes) == (400, 200)
    assert (sim.host_casts, sim.largest_copy_to_host) == (1, 400)


@check
def a_full_queue_blocks(sim):
    weight, host = torch.ones(1, device="cuda"), pinned(1)
    host.copy_(weight, non_blocking=True)
    version = weight._version
    for _ in range(1020):
        torch._foreach_copy_([weight, weight], [weight, weight])
    assert (host.item(), weight._version) == (0, version + 2040)
    weight.add_(1)
    assert host.item() == 1


@check
def memory_lost_under_a_copy_is_a_fault(sim):
    side, host = torch.cuda.Stream(), torch.zeros(MB)
    register(host)
    for lose in (list.clear, lambda held: held[0].untyped_storage().resize_(0)):
        for is_ordered in (False, True):
            held = [torch.ones(MB, device="cuda")]
            with torch.cuda.stream(side):
                host.zero_().copy_(held[0], non_blocking=True)
            if is_ordered:
                torch.cuda.current_stream().wait_stream(side)
            lose(held)
            assert torch.cuda.memory_allocated() == 0
            torch.cuda.synchronize()
            assert host.eq(1).all() == is_ordered
    host.copy_(torch.ones(MB, device="cuda"), non_blocking=True)
    unregister(host)
    torch.cuda.synchronize()
    assert [fault.split()[-1] for fault in sim.faults] == ["resized", "resized", "unpinned"]
    sim.faults.clear()


@check
def events_complete_when_polled_and_time_copies(sim):
    assert torch.cuda.Event().query()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    sim.host_bytes_per_second = 4
    torch.cuda._sleep(1000)
    start.record()
    pinned(1000).copy_(torch.ones(1000, device="cuda"), non_blocking=True)
    end.record()
    assert not end.query()
    while not end.query():
        pass
    assert round(start.elapsed_time(end) / 1e6) == 1


@check
def a_hang_blocks_only_what_is_behind_it(sim):
    register(host := torch.zeros(4))
    release = sim.hang()
    event = torch.cuda.current_stream().record_event()
    calls = [event.synchronize, torch.cuda.synchronize, partial(unregister, host)]
    waiters = [threading.Thread(target=call) for call in calls]
    for waiter in waiters:
        waiter.start()
        waiter.join(0.1)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.ones(1, device="cuda").add_(1).item() == 2
    assert not any(event.query() for _ in range(3))
    assert all(waiter.is_alive() for waiter in waiters)
    release()
    for waiter in waiters:
        waiter.join()
    assert event.query()


@check
def freed_memory_is_cached_for_its_own_stream(sim):
    sim.reset(total_bytes=80 * GB)
    take = partial(torch.empty, dtype=torch.uint8, device="cuda")
    take(30 * GB)
    take(30 * GB)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, 30 * GB)
    with torch.cuda.stream(torch.cuda.Stream()):
        take(30 * GB)
        assert torch.cuda.mem_get_info() == (20 * GB, 80 * GB)
        take(70 * GB)
    sim.take_outside(0, 5 * GB)
    with pytest.raises(torch.OutOfMemoryError):
        take(76 * GB)
    stats = torch.cuda.memory_stats()
    assert (stats["num_device_alloc"], stats["num_alloc_retries"], stats["num_ooms"]) == (3, 2, 1)
    assert torch.cuda.max_memory_allocated() == 70 * GB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_reserved() == 0
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < 2 * GB
    sim.pluggable_allocator = True
    with pytest.raises(RuntimeError, match="Pluggable"):
        torch.cuda.memory_stats()


@check
def a_storage_can_be_resized(sim):
    image = torch.empty(0, dtype=torch.uint8, device="cuda")
    image.set_(image.untyped_storage().resize_(MB), 0, (MB,), (1,))
    assert (image.is_cuda, torch.cuda.memory_allocated(), image[0].item()) == (True, MB, 0xAB)
    image.fill_(1).untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == 0


@check
def a_failed_registration_is_raised_by_its_threads_next_kernel(sim):
    weight, host = torch.ones(1, device="cuda"), torch.zeros(100)
    assert in_thread(unregister, host) == 713
    assert (register(host), host[5:].is_pinned()) == (0, True)
    assert (sim.pinned, sim.pins) == ({host.data_ptr(): 400}, 1)
    sim.can_pin = False
    for tensor, code in ((host, 712), (host[:0], 1), (torch.zeros(1), 2)):
        assert register(tensor) == code
        with pytest.raises(RuntimeError, match=f"CUDA error {code},"):
            weight.add_(1)
    assert weight.item() == 1


@check
def graphs_replay_and_other_threads_can_invalidate_a_capture(sim):
    weight, outside = torch.zeros(2, device="cuda"), torch.cuda.current_stream().record_event()

    def synchronize(mode):
        library = ctypes.PyDLL("libcuda.so.1")
        assert library.cuThreadExchangeStreamCaptureMode(ctypes.byref(m := ctypes.c_int(mode))) == 0
        assert m.value == 0
        outside.synchronize()

    def capture(meanwhile):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            assert torch.cuda.is_current_stream_capturing()
            weight.add_(weight + 1)
            meanwhile()
        return graph

    graph = capture(lambda: in_thread(synchronize, 2))
    assert weight.tolist() == [0, 0]
    graph.replay()
    graph.replay()
    assert weight.tolist() == [3, 3]
    for meanwhile in (lambda: in_thread(synchronize, 0), outside.wait):
        with pytest.raises(RuntimeError, match="invalidated"):
            capture(meanwhile)


@pytest.mark.parametrize("name", CHECKS)
def test_simulator(name):
    run_ranks(1, _run_check, name)


def _train(rank, parallel):
    from torch.distributed.fsdp import fully_shard

    sim = simulated_cuda.install(devices=8, seed=rank)
    torch.cuda.set_device(rank)
    weights = {}
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8)).to(device)
        inputs = torch.randn(8, 3, 8)[rank].to(device)
        if device == "cuda" and parallel == "fsdp":
            for module in (*model, model):
                fully_shard(module)
        else:
            model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                model(inputs).square().sum().backward()
            optimizer.step()
        weight = next(model.parameters()).detach()
        weights[device] = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    assert weights["cuda"].device == torch.device("cuda", rank)
    torch.testing.assert_close(weights["cuda"].cpu(), weights["cpu"])
    assert (list(sim.contexts), sim.faults) == ([rank], [])


@pytest.mark.parametrize(("parallel", "size"), [("ddp", 8), ("fsdp", 3)])
def test_ranks_train_as_on_the_cpu_and_touch_only_their_own_device(parallel, size):
    run_ranks(size, _train, parallel)


def test_the_environment_installs_it_when_torch_is_imported():
    script = (
        "import sys; assert 'torch' not in sys.modules; import torch; from torch import cuda;"
        "print(cuda.device_count(), torch.tensor(1).cuda(1).device, cuda.mem_get_info())"
    )
    variables = os.environ | simulated_cuda.environment(devices=2, total_bytes=GB)
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert output == f"2 cuda:1 {GB, GB}\n"
