"""A checkpoint holds the state as it was at the call, whatever happens next."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from ckptd_client import Client, checkpoints, load, read
from ckptd_client.link.link import Link
from ckptd_client.staging.snapshot import Snapshot
from support.states import assert_same, frozen, train, training_state
from support.worlds import run_ranks, run_script


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.fixture
def slow_background(monkeypatch):
    finish = Snapshot.finish
    monkeypatch.setattr(Snapshot, "finish", lambda self: (time.sleep(0.2), finish(self)))


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.detach().fill_(2),
        lambda weight: weight.data.fill_(2),
        lambda weight: weight.detach().numpy().fill(2),
        lambda weight: setattr(weight, "data", torch.full_like(weight, 2)),
    ],
    ids=["in place", "through data", "through numpy", "by assignment"],
)
def test_changes_after_the_call_stay_out(root, daemon, change):
    model = nn.ParameterList([torch.ones(500_000)])
    with Client(root, socket=daemon.socket) as client, daemon.paused():
        save = client.save_async(1, {"model": model})
        assert save.staged.done()
        change(model[0])
        assert not save.done()
    assert model[0].eq(2).all()
    assert read(root)["model"]["0"].eq(1).all()


def test_optimizer_counters_stay_behind_and_live_tensors_stay_put(root, daemon):
    state = training_state()
    train(state)
    live = [t for each in state["optimizer"].state.values() for t in each.values()]
    live += state["model"].parameters()
    addresses = [tensor.data_ptr() for tensor in live]
    with Client(root, socket=daemon.socket) as client, daemon.paused():
        client.save_async(1, state)
        train(state)
    assert {each["step"].item() for each in read(root)["optimizer"]["state"].values()} == {1}
    assert [tensor.data_ptr() for tensor in live] == addresses
    assert not any(tensor.is_shared() for tensor in live)


def test_values_and_metrics_are_as_at_the_call(root, daemon):
    counter, history, metrics = Counter(10), [10], {"loss": 1.0}
    with Client(root, socket=daemon.socket) as client, daemon.paused():
        client.save_async(10, {"counter": counter, "history": history}, metrics=metrics)
        counter.count, metrics["loss"] = 13, 0.5
        history.append(13)
    [checkpoint] = checkpoints(root)
    assert (checkpoint.path.name, checkpoint.step) == ("step-00000010", 10)
    assert checkpoint.metrics == {"loss": 1.0}
    assert read(root) == {"counter": {"count": 10}, "history": [10]}


def assert_each_holds_its_step(root, steps):
    assert [checkpoint.step for checkpoint in checkpoints(root)] == steps
    for checkpoint in checkpoints(root):
        assert read(checkpoint)["optimizer"]["weight"].eq(checkpoint.step).all()


def test_later_saves_wait_for_memory_and_none_is_skipped(root, start_daemon):
    daemon = start_daemon("HeldOptimizer")
    daemon.switch.touch()
    weight = torch.zeros(100_000)
    with Client(root, socket=daemon.socket) as client, ThreadPoolExecutor(1) as trainer:

        def save(step):
            return client.save_async(step, {"optimizer": {"weight": weight.fill_(step)}})

        first, second, third = (trainer.submit(save, step) for step in (1, 2, 3))
        second.result()
        with pytest.raises(TimeoutError):
            third.result(0.5)
        assert daemon.fired.exists()
        assert not first.result().done()
        daemon.switch.unlink()
    assert_each_holds_its_step(root, [1, 2, 3])


def test_saves_keep_their_order_across_a_restart_of_the_trainer(root, start_daemon):
    daemon = start_daemon("HeldOptimizer")
    daemon.switch.touch()
    script = """
        client = Client(sys.argv[1], socket=sys.argv[2])
        client.save_async(1, {"optimizer": {"weight": torch.ones(100_000)}})
        os.killpg(0, signal.SIGKILL)
    """
    assert run_script(script, root, daemon.socket).returncode == -9
    weight = torch.zeros(100_000)
    with Client(root, socket=daemon.socket) as client:
        for step in (2, 3):
            client.save_async(step, {"optimizer": {"weight": weight.fill_(step)}})
        assert checkpoints(root) == []
        daemon.switch.unlink()
        assert client.resume({"optimizer": {"weight": weight}}).step == 3
    assert_each_holds_its_step(root, [1, 2, 3])


@pytest.mark.parametrize("overlap", [False, True])
def test_batch_norm_is_exact_though_staging_is_slow(root, slow_background, overlap):
    state = training_state()
    expected = {}
    with Client(root, overlap=overlap) as client:
        for step in range(3):
            train(state)
            clone = frozen(state)
            expected[save := client.save_async(step, state)] = clone
            assert save.staged.done() != overlap
        train(state)
    for save, clone in expected.items():
        fresh = training_state(seed=5)
        load(save.result(), fresh)
        assert_same(frozen(fresh), clone)


@pytest.mark.parametrize("fence", ["fence", "load"])
def test_an_explicit_fence_or_a_load_waits_for_deferred_copies(root, slow_background, fence):
    model = nn.ParameterList([torch.zeros(10)])
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with Client(root, overlap=True) as client:
        first = client.save_async(0, {"model": model}).result()
        model[0].data.fill_(1)
        assert not client.save_async(1, state).staged.done()
        client.fence() if fence == "fence" else load(first, {"model": model})
        model[0].data.fill_(2)
    assert read(root)["model"]["0"].eq(1).all()


def test_a_cached_plan_follows_new_memory_and_new_shapes(root):
    with Client(root) as client:
        for step, size in enumerate([100, 100, 7, 100, 5000, 101, 7]):
            weight = torch.full((size,), float(step))
            assert_same(read(client.save_async(step, {"w": weight}).result()), {"w": weight})


def test_a_save_may_be_made_in_inference_mode_and_the_next_outside(root):
    state = training_state()
    with Client(root) as client:
        with torch.inference_mode():
            client.save_async(1, state).result()
        train(state)
        client.save_async(2, state)
    assert_same(read(root)["model"], state["model"].state_dict())


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("cores", [1, 64])
def test_any_host_hashes_large_tensors_as_it_copies_them(root, monkeypatch, cores, overlap):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    parts, lend = [], Link.lend
    monkeypatch.setattr(Link, "lend", lambda *args: parts.append(args[2].sums) or lend(*args))
    model = nn.ParameterList(torch.randn(size) for size in [5_000_001, 3, 65_536, 700_000])
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    odd = {"big": torch.ones(2_000_000), "none": torch.ones(0), "half": torch.ones(7).half()}
    with Client(root, overlap=overlap) as client:
        client.save_async(1, state | {"odd": odd})
    assert [bool(sums) for sums in parts] == [True, True]
    assert_same(read(root, items=["model", "odd"]), frozen({"model": model, "odd": odd}))


def _copying_threads(rank, root):
    os.sched_getaffinity = lambda _: set(range(8))
    threads, copy = set(), torch._foreach_copy_
    all_began = threading.Barrier(4, timeout=30)

    def watched(*args):
        threads.add(threading.get_ident())
        all_began.wait()
        copy(*args)

    torch._foreach_copy_ = watched
    strided = torch.full((4096, 8192), float(rank))[:, ::2]
    with Client(root) as client:
        client.save_async(1, {"strided": strided})
    assert read(root, rank=rank)["strided"].eq(rank).all()
    return len(threads)


def test_ranks_copy_on_their_share_of_the_cores_though_torch_has_one_thread(root):
    assert run_ranks(2, _copying_threads, root) == [4, 4]


def test_small_tensors_do_not_push_large_ones_off_vector_alignment(root):
    state = training_state()
    state["model"] = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 3))
    state["optimizer"] = torch.optim.AdamW(state["model"].parameters())
    del state["scheduler"]
    train(state)
    with Client(root) as client:
        [file] = client.save_async(1, state).result().path.glob("optimizer/*")
    data = file.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    spans = [entry["data_offsets"] for entry in header.values() if "data_offsets" in entry]
    assert [start % 128 for start, end in spans if (end - start) % 128 == 0] == [0] * 6
