"""Instant restart: resuming from what a dead trainer left in the daemon's memory."""

import shutil
from contextlib import suppress

import torch
from torch import nn

from ckptd_client import Client, checkpoints, read
from support.daemons import segments, wait_until
from support.states import assert_same, flip
from support.worlds import run_ranks, run_script

ELEMENTS = 5_000_000


def weights(value):
    return {"model": {"w": torch.full((ELEMENTS,), float(value))}}


def crash(root, daemon, *steps, then=lambda client: None):
    """Leave `with` on an exception, which the daemon cannot tell from a death."""
    with suppress(ZeroDivisionError), Client(root, socket=daemon.socket) as client:
        for step in steps:
            client.save_async(step, weights(step)).result()
        then(client)
        raise ZeroDivisionError
    wait_until(lambda: daemon.status().kept)


def resume(root, daemon):
    state = weights(0)
    with Client(root, socket=daemon.socket) as client:
        report = client.resume(state)
    assert_same(state, weights(report.step))
    return report


def test_a_killed_trainers_memory_is_resumed_from_and_saved_into(root, daemon):
    script = f"""
        client = Client(sys.argv[1], socket=sys.argv[2])
        client.save_async(7, {{"model": {{"w": torch.full(({ELEMENTS},), 7.0)}}}})
        os.killpg(0, signal.SIGKILL)
    """
    assert run_script(script, root, daemon.socket).returncode == -9
    wait_until(lambda: daemon.status().kept and checkpoints(root))
    kept, before = segments(daemon.pid), segments()
    [shard] = root.glob("*/model/*")
    flip(shard, -1)  # So that a read from storage would fail.
    state = weights(0)
    with Client(root, socket=daemon.socket) as client:
        assert client.resume(state).bytes_from_memory == 4 * ELEMENTS
        assert_same(state, weights(7))
        client.save_async(8, weights(8)).result()
        assert segments().keys() - before.keys() == kept.keys()
        assert daemon.status().kept == []
    assert_same(read(root), weights(8))
    wait_until(lambda: segments(daemon.pid) == {})


def test_memory_that_a_later_snapshot_overwrote_is_not_believed(root, daemon):
    half_new = weights(1)
    half_new["model"]["w"][:1000] = 2
    crash(root, daemon, 1, then=lambda client: client.prepare(half_new))
    assert 0 < resume(root, daemon).bytes_from_memory < 4 * ELEMENTS


def test_memory_serves_a_second_restart_and_no_other_checkpoint(root, daemon):
    crash(root, daemon, 1, 2)
    assert resume(root, daemon).bytes_from_memory == resume(root, daemon).bytes_from_memory > 0
    shutil.rmtree(checkpoints(root)[-1])
    report = resume(root, daemon)
    assert (report.step, report.bytes_from_memory) == (1, 0)


def test_two_successors_never_share_a_buffer(root, daemon):
    crash(root, daemon, 1)
    with Client(root, socket=daemon.socket) as first:
        assert first.resume(weights(0)).bytes_from_memory > 0
        assert resume(root, daemon).bytes_from_memory == 0


def test_a_client_that_closes_leaves_nothing(root, daemon):
    with Client(root, socket=daemon.socket) as client:
        client.save_async(1, weights(1))
    wait_until(lambda: segments(daemon.pid) == {})
    assert resume(root, daemon).bytes_from_memory == 0


def test_memory_is_dropped_when_its_time_is_up(root, start_daemon, monkeypatch):
    monkeypatch.setenv("CKPTD_KEEP_SECONDS", "0.5")
    crash(root, daemon := start_daemon(), 1)
    wait_until(lambda: segments(daemon.pid) == {})
    assert "time is up" in daemon.log()
    assert resume(root, daemon).bytes_from_memory == 0


def test_memory_is_dropped_as_soon_as_it_is_scarce(root, start_daemon):
    crash(root, daemon := start_daemon("ScarceMemory"), 1)
    daemon.switch.touch()
    wait_until(lambda: segments(daemon.pid) == {})
    assert "memory is scarce" in daemon.log()


def _replicas(rank, root, socket, crashes):
    torch.manual_seed(crashes)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1000, 1000))
    with suppress(ZeroDivisionError), Client(root, socket=socket) as client:
        report = client.resume({"model": model})
        held = set(segments())
        client.save_async(2 - crashes, {"model": model}).result()
        if crashes:
            raise ZeroDivisionError
    return model.module.weight.detach(), report, held


def test_replicas_read_each_others_shares_and_each_takes_over_its_own(root, daemon):
    [(saved, _, _), _] = run_ranks(2, _replicas, root, daemon.socket, True)
    wait_until(lambda: len(daemon.status().kept) == 2)
    kept = set(segments(daemon.pid))
    first, second = run_ranks(2, _replicas, root, daemon.socket, False)
    for weight, report, _ in (first, second):
        assert_same(weight, saved)
        assert report.bytes_from_memory == 2 * 4 * 1001 * 1000
    assert len(first[2]) == len(second[2]) == 1
    assert sorted([*first[2], *second[2]]) == sorted(kept)
    assert_same(read(root)["model"]["weight"], saved)
