"""Many ranks, many daemons, one commit."""

import os
import random
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ckptd_client import RNG, Client, checkpoints, read
from support.daemons import paused, wait_until
from support.states import assert_same
from support.worlds import run_ranks, run_script


def own_state(rank, step=1):
    return {"weight": torch.full((1000,), 10.0 * step + rank), "cursor": rank}


def assert_whole(checkpoint, size):
    for rank in range(size):
        assert_same(read(checkpoint, rank=rank), own_state(rank, checkpoint.step))


def test_a_save_commits_though_the_trainers_group_is_killed_at_once(root, daemon):
    # So many tensors that their description would not fit in the socket's buffer.
    script = """
        client = Client(sys.argv[1], socket=sys.argv[2])
        os.kill(int(sys.argv[3]), signal.SIGSTOP)
        client.save_async(1, {f"tensor {n}": torch.full((100,), n) for n in range(10_000)})
        os.killpg(0, signal.SIGKILL)
    """
    assert run_script(script, root, daemon.socket, daemon.pid).returncode == -9
    assert checkpoints(root) == []
    daemon.process.send_signal(signal.SIGCONT)
    wait_until(lambda: checkpoints(root))
    assert_same(read(root), {f"tensor {n}": torch.full((100,), n) for n in range(10_000)})


def _one_daemon_paused(rank, root, sockets, pid, held):
    with Client(root, socket=sockets[rank]) as client:
        if rank != held:
            save = client.save_async(1, own_state(rank))
        else:
            with paused(pid):
                save = client.save_async(1, own_state(rank))
                wait_until(lambda: list(root.glob(f".ckptd/saves/*/*/ranks/{1 - held:05d}.index")))
                time.sleep(0.5)
                assert os.listdir(root) == [".ckptd"]
                assert not save.done()
        return save.result()


@pytest.mark.parametrize("held", [0, 1])
def test_nothing_is_visible_while_one_of_two_daemons_is_paused(
    root, start_daemon, monkeypatch, held
):
    for name in ("RANK", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    daemons = [start_daemon(), start_daemon()]
    sockets = [daemon.socket for daemon in daemons]
    results = run_ranks(2, _one_daemon_paused, root, sockets, daemons[held].pid, held)
    assert checkpoints(root) == results[:1] == results[1:]
    assert_whole(results[0], 2)


def _leader_stalls(rank, root, sockets, leader):
    with Client(root, socket=sockets[rank]) as client:
        if rank == 0:
            return client.save_async(1, own_state(rank)).result()
        wait_until(lambda: list(root.glob(".ckptd/saves/*/*/ranks/00000.index")))
        with paused(leader):
            return client.save_async(1, own_state(rank)).result()


def test_another_daemon_takes_over_from_a_stalled_leader(root, start_daemon):
    daemons = [start_daemon(), start_daemon()]
    results = run_ranks(2, _leader_stalls, root, [d.socket for d in daemons], daemons[0].pid)
    assert checkpoints(root) == results[:1] == results[1:]


def _save_while_reducing(rank, root, sockets):
    with Client(root, socket=sockets[rank // 2]) as client:
        for step in range(20):
            if rank == step % 4:
                time.sleep(0.02)
            client.save_async(step, own_state(rank, step))
            total = torch.tensor(step + rank)
            dist.all_reduce(total)
            assert total == 4 * step + 6


def test_four_ranks_on_two_daemons_save_at_every_step(root, start_daemon):
    run_ranks(4, _save_while_reducing, root, [start_daemon().socket, start_daemon().socket])
    assert [checkpoint.step for checkpoint in checkpoints(root)] == list(range(20))
    for checkpoint in checkpoints(root):
        assert_whole(checkpoint, 4)
    assert os.listdir(root / ".ckptd" / "saves") == []


def _save_once(rank, root, sockets):
    with Client(root, socket=sockets[rank]) as client:
        return client.save_async(1, own_state(rank)).result()


def test_late_listings_and_short_writes_still_commit(root, start_daemon):
    daemons = [start_daemon("LateListing"), start_daemon("ShortWrites")]
    for daemon in daemons:
        daemon.switch.touch()
    results = run_ranks(2, _save_once, root, [daemon.socket for daemon in daemons])
    assert all(daemon.fired.exists() for daemon in daemons)
    assert_whole(results[0], 2)


def _own_streams(rank, root):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
    with Client(root) as client:
        client.save_async(1, {"rng": RNG(), **own_state(rank)})
        expected = draw()
        state = {"rng": RNG(), **own_state(7, 7)}
        client.resume(state)
    assert draw() == expected
    del state["rng"]
    assert_same(state, own_state(rank))
    return expected


def test_each_rank_gets_its_own_state_back(root):
    first, second = run_ranks(2, _own_streams, root)
    assert not set(first) & set(second)


def _subgroups(rank, root):
    group = [dist.new_group([0, 2]), dist.new_group([1])][rank % 2]
    with Client(root / f"group {rank % 2}", group=group) as client:
        client.save_async(1, own_state(dist.get_rank(group)))
    if rank == 2:
        with Client(root / "alone", distributed=False) as client:
            client.save_async(1, own_state(0))


def test_a_group_or_one_rank_can_save_without_the_rest(root):
    run_ranks(3, _subgroups, root)
    for name, size in [("group 0", 2), ("group 1", 1), ("alone", 1)]:
        assert_whole(checkpoints(root / name)[0], size)


def _no_collectives(rank, root):
    with Client(root) as client:
        if rank == 1:
            dist.barrier()  # Rank 0 gets here only if its saves needed nothing of this rank.
        for step in (1, 2):
            client.save_async(step, own_state(rank, step))
        if rank == 0:
            dist.barrier()


def test_a_save_does_not_wait_for_other_ranks(root):
    run_ranks(2, _no_collectives, root)
    assert len(checkpoints(root)) == 2
