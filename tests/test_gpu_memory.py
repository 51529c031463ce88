"""Scratch takes only what training has never needed, on a simulated GPU of 80 GiB."""

import pytest
import torch

from ckptd_client import Client, read
from support.gpus import GB, MB, count, counting_state, scratch_taken, simulated, values_in
from support.worlds import run_script

SIZES = [MB] * 4
STATE_BYTES = 32 * MB
MARGIN = 4 * GB


def step_with_peak(state, nbytes):
    torch.empty(nbytes, dtype=torch.uint8, device="cuda")  # As activations: gone by the step.
    count(state)


def on_another_stream(sim):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(77 * GB, dtype=torch.uint8, device="cuda")


def in_a_graph(sim):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.empty(77 * GB, dtype=torch.uint8, device="cuda")
    return graph


# What loops do to the allocator between a step and a save.
HABITS = {
    "nothing": lambda: None,
    "reset the peak": torch.cuda.reset_peak_memory_stats,
    "empty the cache": torch.cuda.empty_cache,
    "empty, then reset": lambda: (torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()),
    "reset, then empty": lambda: (torch.cuda.reset_peak_memory_stats(), torch.cuda.empty_cache()),
}


@pytest.mark.parametrize("habit", HABITS)
@simulated
def test_a_nearly_full_device_gives_no_scratch(sim, root, habit):
    state = counting_state(sizes=SIZES)
    with Client(root) as client:
        for step in range(1, 6):
            step_with_peak(state, 77 * GB if step == 2 else GB)
            HABITS[habit]()
            assert scratch_taken(client, state, step) == 0


@pytest.mark.parametrize("habit", HABITS)
@simulated
def test_scratch_is_not_mistaken_for_trainings_own_memory(sim, root, habit):
    state = counting_state(sizes=SIZES)
    # This leaves room for the state once, but not twice.
    peak = 80 * GB - MARGIN - torch.cuda.memory_reserved() - STATE_BYTES - 10 * MB
    with Client(root) as client:
        for step in range(1, 8):
            step_with_peak(state, peak)
            HABITS[habit]()
            assert (scratch_taken(client, state, step) > STATE_BYTES) == (step >= 3)
            HABITS[habit]()


@simulated
def test_a_peak_counts_though_the_cache_is_emptied_before_the_step(sim, root):
    state = counting_state(sizes=SIZES)
    with Client(root) as client:
        for _ in range(4):
            count(state)
        torch.empty(77 * GB, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        count(state)
        torch.cuda.reset_peak_memory_stats()
        assert scratch_taken(client, state) == 0


@pytest.mark.parametrize("resets_each_step", [False, True])
@simulated
def test_a_validation_counts_though_it_leaves_no_peak_behind(sim, root, resets_each_step):
    state = counting_state(sizes=SIZES)
    with Client(root) as client:
        for step in range(6):
            if step == 4:
                torch.empty(77 * GB, dtype=torch.uint8, device="cuda")
            if step == 4 or resets_each_step:
                HABITS["empty, then reset"]()
            step_with_peak(state, GB)
        assert scratch_taken(client, state) == 0


@pytest.mark.parametrize("batches", [1, 5])
@simulated
def test_a_validation_that_empties_the_cache_does_not_end_scratch(sim, root, batches):
    state = counting_state(sizes=SIZES)
    # One batch leaves room for the state once. Five come to more than the device has.
    peak = 80 * GB - MARGIN - torch.cuda.memory_reserved() - STATE_BYTES - 10 * MB
    peak = peak if batches == 1 else 30 * GB
    with Client(root) as client:
        for step in range(1, 7):
            step_with_peak(state, peak)
            torch.cuda.empty_cache()
            assert (scratch_taken(client, state, step) > STATE_BYTES) == (step >= 3)
            for _ in range(batches):
                torch.empty(peak, dtype=torch.uint8, device="cuda")
                torch.cuda.empty_cache()


@simulated
def test_memory_that_is_released_and_taken_again_counts_once(sim, root):
    state = counting_state(sizes=SIZES)
    with Client(root) as client:
        for _ in range(4):
            torch.cuda.empty_cache()
            step_with_peak(state, 39 * GB)
        assert scratch_taken(client, state) > STATE_BYTES


def test_the_step_hook_passes_over_a_gpu_that_was_never_initialised():
    script = """
        from torch._subclasses import FakeTensorMode
        from ckptd_client.integrations import dcp
        with FakeTensorMode():
            torch.optim.SGD([torch.empty(3, device="cuda", requires_grad=True)]).step()
    """
    result = run_script(script)
    assert result.returncode == 0, result.stderr


OTHER_USES = {
    "another stream's cache": on_another_stream,
    "a graph's pool": in_a_graph,
    "another process": lambda sim: sim.take_outside(0, 79 * GB),
    "a limit on this process": lambda sim: torch.cuda.set_per_process_memory_fraction(0.01),
}


@pytest.mark.parametrize("use", OTHER_USES)
@simulated
def test_memory_that_is_not_ours_to_take_is_no_room(sim, root, use):
    with Client(root) as client:
        state = counting_state(sizes=SIZES, steps=3)
        assert scratch_taken(client, state) > STATE_BYTES
        _kept = OTHER_USES[use](sim)
        torch.cuda.reset_peak_memory_stats()
        count(state)
        assert scratch_taken(client, state) == 0


@pytest.mark.parametrize("limit", [None, GB])
@simulated
def test_a_pluggable_allocator_has_no_statistics_and_saves_all_the_same(sim, root, limit):
    sim.pluggable_allocator = True
    with Client(root, max_device_bytes=limit) as client:
        save = client.save_async(3, counting_state(steps=3))
    assert values_in(read(save.result())) == {3}


@simulated
def test_scratch_that_cannot_be_had_is_done_without(sim, root):
    state = counting_state(sizes=SIZES, steps=1)
    sim.take_outside(0, torch.cuda.mem_get_info()[0] - 20 * MB)
    with Client(root, max_device_bytes=GB) as client:
        assert 0 < scratch_taken(client, state) < STATE_BYTES
    assert values_in(read(root)) == {1}
