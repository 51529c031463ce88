"""The CUDA path on a real device."""

import pytest
import torch
from torch import nn

from ckptd_client import Client, load, read
from ckptd_client.staging import cuda
from ckptd_client.staging.buffer import Buffer
from support.dtypes import sample_of_every_dtype, strided_views
from support.states import assert_same, frozen, save, train, training_state
from support.worlds import run_ranks, run_script

pytestmark = pytest.mark.gpu
MB = 1 << 20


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
    buffer = Buffer.allocate(8 * MB).made_ready(cuda.gpu_for(torch.device("cuda", 0)), False)
    assert buffer.tensor.is_pinned()
    buffer.close()


def test_training_and_saving_go_on_after_a_failed_registration(root, monkeypatch, caplog):
    pin = cuda.Gpu.pin
    monkeypatch.setattr(cuda.Gpu, "pin", lambda gpu, address, _: pin(gpu, address, 0))
    state = training_state(device="cuda")
    with Client(root) as client:
        train(state, 3)
        expected = frozen(state)
        client.save_async(1, state)
        train(state)
    assert "Could not pin" in caplog.text
    assert_same(read(root)["model"], expected["model"])


def test_a_nearly_full_device_is_not_pushed_over(root):
    state = big_state()
    torch.cuda.empty_cache()
    with Client(root) as client:
        big_step(state)
        activations = torch.cuda.mem_get_info()[0] - 500 * MB
        for step in range(6):
            torch.empty(activations, dtype=torch.uint8, device="cuda")
            big_step(state)
            before = torch.cuda.memory_allocated()
            client.save_async(step, state)
            assert torch.cuda.memory_allocated() <= before
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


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

    torch.cuda.set_device(0)
    saved, resumed = state(1), state(2)
    train(saved, 3)
    save(root, saved)
    load(root, resumed)
    for each in (saved, resumed):
        torch.manual_seed(0)
        train(each)
    for pair in zip(saved["model"].parameters(), resumed["model"].parameters(), strict=True):
        assert_same(*(parameter.to_local() for parameter in pair))


def test_fsdp2_over_nccl(root):
    run_ranks(1, _sharded, root, backend="nccl")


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
