"""The CUDA path on a real device."""

from contextlib import suppress

import pytest
import torch
from torch import nn

from ckptd_client import Client, SaveError, load, read
from ckptd_client.devices import Devices
from ckptd_client.staging.buffer import Buffer
from support.dtypes import sample_of_every_dtype, strided_views
from support.gpus import MB, count, counting_state, hold_background, scratch_taken, values_in
from support.states import assert_same, frozen, save, train, training_state
from support.worlds import run_ranks, run_script

pytestmark = pytest.mark.gpu


def fall_behind():
    """Keep the current stream busy, so that what is queued next runs long after the call."""
    torch.cuda._sleep(100_000_000)


def big_state():
    with torch.device("cuda"):
        model = nn.Sequential(nn.Linear(4096, 2100), nn.Linear(2100, 64), nn.BatchNorm1d(64))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}


def big_step(state):
    state["model"](torch.randn(4, 4096, device="cuda")).tanh().sum().backward()
    state["optimizer"].step()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("scratch", [None, 0, 50 * MB])
def test_a_snapshot_is_exact_though_a_fused_step_follows_at_once(root, overlap, scratch):
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        Client(root, overlap=overlap, max_device_bytes=scratch) as client,
    ):
        state = big_state()
        for _ in range(3):
            big_step(state)
        client.prepare(state)
        expected = {}
        for step in range(2):
            fall_behind()
            big_step(state)
            clone = frozen(state)
            expected[client.save_async(step, state)] = clone
            big_step(state)
            client.wait()
        for each, clone in expected.items():
            fresh = big_state()
            load(each.result(), fresh)
            assert_same(frozen(fresh), clone)


def test_the_call_does_not_wait_for_the_device(root):
    state = {"weight": torch.randn(64 * MB, device="cuda")}
    with Client(root, max_device_bytes=1 << 30) as client:
        client.prepare(state)
        before = torch.cuda.memory_allocated()
        torch.cuda._sleep(2_000_000_000)
        client.save_async(1, state)
        assert not torch.cuda.current_stream().query()
        assert torch.cuda.memory_allocated() > before
        client.wait()
        assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("scratch", [0, 1 << 30])
def test_every_dtype_and_stride(root, scratch):
    def state(seed):
        return {**sample_of_every_dtype(seed, "cuda"), **strided_views(seed, "cuda")}

    with Client(root, max_device_bytes=scratch) as client:
        client.save_async(1, state(1))
    assert_same(read(root), state(1))
    target = state(2)
    load(root, target)
    assert_same(target, state(1))


def test_buffers_are_pinned():
    buffer = Buffer.allocate(8 * MB).made_ready(Devices(1, 30)[torch.device("cuda", 0)], 1)
    assert buffer.tensor.is_pinned()
    buffer.close()


def test_training_and_saving_go_on_after_a_failed_registration(root, monkeypatch, caplog):
    pin = (kind := type(Devices(1, 30)[torch.device("cuda", 0)])).pin
    monkeypatch.setattr(kind, "pin", lambda gpu, address, _: pin(gpu, address, 0))
    state = training_state(device="cuda")
    with Client(root) as client:
        train(state, 3)
        expected = frozen(state)
        client.save_async(1, state)
        train(state)
    assert "Could not pin" in caplog.text
    assert_same(read(root)["model"], expected["model"])


def _nearly_full(rank, root):
    state, taken = big_state(), []
    with Client(root, distributed=False) as client:
        for step in range(6):
            if step == 4:
                torch.empty(
                    torch.cuda.mem_get_info()[0] - 500 * MB, dtype=torch.uint8, device="cuda"
                )
            big_step(state)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            taken.append(scratch_taken(client, state, step) > 0)
    return taken


def test_scratch_ends_once_training_has_needed_the_room_whatever_the_statistics_say(root):
    # In a process of its own, since ckptd remembers the peak.
    assert run_ranks(1, _nearly_full, root) == [[False, False, True, True, False, False]]


def test_a_pinned_tensor_that_the_gpu_has_yet_to_write_is_waited_for(root):
    weight, offloaded = torch.ones(MB, device="cuda"), torch.zeros(MB, pin_memory=True)
    with Client(root) as client:
        client.prepare({"offloaded": offloaded})
        fall_behind()
        offloaded.copy_(weight, non_blocking=True)
        client.save_async(1, {"offloaded": offloaded})
    assert read(root)["offloaded"].eq(1).all()


def test_timeout_covers_a_busy_gpu_and_the_next_save_is_right(root):
    state = counting_state(steps=1)
    with Client(root, timeout=1, max_device_bytes=1 << 30) as client:
        client.prepare(state)
        torch.cuda._sleep(4_000_000_000)
        with pytest.raises(SaveError, match="GPU 0 did not finish"):
            client.save_async(1, state).result()
        count(state)
        torch.cuda.synchronize()
        assert values_in(read(client.save_async(2, state).result())) == {2}


@pytest.mark.parametrize("scratch", [0, 1 << 30])
def test_a_graph_can_be_captured_while_a_save_drains(root, monkeypatch, scratch):
    is_capturing = hold_background(monkeypatch)
    state, graph = counting_state(steps=1), torch.cuda.CUDAGraph()
    with Client(root, overlap=True, max_device_bytes=scratch) as client:
        save = client.save_async(1, state)
        with torch.cuda.graph(graph):
            is_capturing.set()
            save.staged.result()
            count(state)
        graph.replay()
    assert values_in(read(root)) == {1}
    assert state["model"][0].eq(2).all()


def test_parameters_that_are_freed_during_an_overlapped_save_fail_it(root):
    state = counting_state(sizes=[16 * MB, 5], steps=1)
    with Client(root, overlap=True, max_device_bytes=0) as client:
        client.prepare(state)
        fall_behind()
        save = client.save_async(1, state)
        for parameter in state["model"]:
            parameter.untyped_storage().resize_(0)
        with pytest.raises(SaveError, match="swapped or freed"):
            save.result()
    assert torch.ones(3, device="cuda").sum().item() == 3


def test_a_restart_casts_and_transposes_from_the_daemons_memory(root):
    saved = {"cast": torch.randn(9 * MB, device="cuda"), "strided": torch.randn(700, 900).cuda()}
    with suppress(ZeroDivisionError), Client(root) as client:
        client.save_async(1, saved).result()
        raise ZeroDivisionError  # The daemon then keeps the memory.
    live = {"cast": saved["cast"].bfloat16().zero_(), "strided": torch.zeros(900, 700).cuda().T}
    with Client(root) as client:
        assert client.resume(live).bytes_from_memory
    assert_same(live, saved | {"cast": saved["cast"].bfloat16()})


@pytest.mark.parametrize("adam", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_a_resumed_run_equals_the_uninterrupted_one(root, adam):
    state = training_state(device="cuda", **adam)
    train(state, 3)
    save(root, state)
    train(state, 3)
    expected = frozen(state)
    resumed = training_state(seed=9, device="cuda", **adam)
    load(root, resumed)
    train(resumed, 3)
    assert_same(frozen(resumed), expected)


def test_a_save_commits_when_the_script_just_ends(root):
    script = """
        client = Client(sys.argv[1], max_device_bytes=1 << 30)
        weight = torch.ones(50_000_000, device="cuda")
        torch.cuda._sleep(1_000_000_000)
        client.save_async(1, {"weight": weight})
    """
    result = run_script(script, root)
    assert result.returncode == 0, result.stderr
    assert read(root)["weight"].eq(1).all()


def _sharded(rank, root):
    from torch.distributed.fsdp import fully_shard

    def state(seed):
        made = training_state(seed, "cuda")
        fully_shard(made["model"])
        return {"model": made["model"], "optimizer": torch.optim.AdamW(made["model"].parameters())}

    torch.cuda.set_device(rank)
    saved, resumed = state(1), state(2)
    with Client(root) as client:
        train(saved, 3)
        assert scratch_taken(client, saved) > 0
    load(root, resumed)
    for each in (saved, resumed):
        torch.manual_seed(0)
        train(each)
    for pair in zip(saved["model"].parameters(), resumed["model"].parameters(), strict=True):
        assert_same(*(parameter.to_local() for parameter in pair))
    return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))


def test_fsdp2_over_nccl_on_every_gpu_leaves_no_context_on_another(root):
    ranks = torch.cuda.device_count()
    assert run_ranks(ranks, _sharded, root, backend="nccl") == [[rank] for rank in range(ranks)]


def _replicas_on_one_device(rank, root):
    state = big_state()
    state["model"] = nn.parallel.DistributedDataParallel(state["model"], broadcast_buffers=False)
    with Client(root) as client:
        for _ in range(3):
            big_step(state)
        expected = frozen(state)
        client.save_async(1, state)
        big_step(state)
        client.resume(state)
    assert_same(frozen(state), expected)


def test_two_ddp_ranks_share_the_writing(root):
    run_ranks(2, _replicas_on_one_device, root)
