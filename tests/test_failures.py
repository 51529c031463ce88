"""Whatever goes wrong, every rank hears of it in bounded time, and no checkpoint is harmed."""

import os

import pytest
import torch
import torch.distributed as dist

from ckptd_client import CheckpointError, Client, SaveError, checkpoints, load, read
from support.daemons import wait_until
from support.states import assert_same, frozen, save, train, training_state
from support.worlds import own_mounts, run_ranks, run_script


def state_at(step):
    return {"optimizer": {"weight": torch.full((50_000,), float(step))}}


def assert_intact(root, steps):
    assert [checkpoint.step for checkpoint in checkpoints(root)] == steps
    for checkpoint in checkpoints(root):
        assert_same(read(checkpoint), state_at(checkpoint.step))


def _one_disk_fails(rank, root, sockets, switch, cause):
    with Client(root, socket=sockets[rank], timeout=3) as client:
        client.save_async(1, state_at(1)).result()
        dist.barrier()
        switch.touch()
        dist.barrier()
        with pytest.raises(SaveError, match=cause[rank]):
            client.save_async(2, state_at(2)).result()
        dist.barrier()
        switch.unlink(missing_ok=True)
        client.save_async(3, state_at(3))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("FullDisk", ["rank 1 could not write .* No space left on device"] * 2),
        ("ReadOnly", ["waited for rank 1", "rank 1 could not write .* Read-only file system"]),
    ],
)
def test_a_disk_that_fails_under_one_rank(root, start_daemon, fault, cause):
    healthy, faulty = start_daemon(), start_daemon(fault)
    run_ranks(2, _one_disk_fails, root, [healthy.socket, faulty.socket], faulty.switch, cause)
    assert faulty.fired.exists()
    assert_intact(root, [1, 3])
    assert os.listdir(root / ".ckptd" / "saves") == []


def _unwritable(rank, root):
    with pytest.raises(SaveError, match=r"Cannot save under .* Choose one that"):
        Client(root)


def test_an_unwritable_root(tmp_path):
    (tmp_path / "file").touch()  # Unlike permissions, this stops the superuser too.
    run_ranks(2, _unwritable, tmp_path / "file" / "root")


def _separate_roots(rank, root):
    with pytest.raises(SaveError, match=r"rank 1: .* must be the same folder"):
        Client(root / str(rank))


def test_ranks_that_do_not_share_the_root(root):
    run_ranks(2, _separate_roots, root)


def _one_save_goes_wrong(rank, root, odd_call, cause):
    with Client(root) as client:
        client.save_async(1, state_at(1))
        call = {"step": 2, "state": state_at(2), **(odd_call if rank else {})}
        with pytest.raises(SaveError, match=cause):
            client.save_async(**call).result()
        client.save_async(3, state_at(3))


@pytest.mark.parametrize(
    ("odd_call", "cause"),
    [
        ({"state": {"extra": {"hook": len}}}, r"extra\.hook: ckptd has no codec for builtins"),
        ({"step": 5}, "ranks disagree on the step: rank . passed . and rank . passed ."),
        ({"name": "best"}, "ranks disagree on the name"),
    ],
    ids=["unsupported value", "step", "name"],
)
def test_one_rank_makes_a_bad_call(root, odd_call, cause):
    run_ranks(2, _one_save_goes_wrong, root, odd_call, cause)
    assert_intact(root, [1, 3])


def _one_never_saves(rank, root):
    client = Client(root, timeout=1)
    client.save_async(1, state_at(1)).result()
    if rank == 0:
        with pytest.raises(SaveError, match="nothing happened for 1 s while it waited for rank 1"):
            client.save_async(2, state_at(2)).result()
        dist.barrier()
        client.close()
    else:
        dist.barrier()
        with pytest.raises(SaveError, match="a save that rank 1 never did"):
            client.close()


def test_a_rank_that_never_saves(root):
    run_ranks(2, _one_never_saves, root)
    assert_intact(root, [1])


def _one_leaves(rank, root):
    client = Client(root)
    if rank == 1:
        client.close()
    dist.barrier()
    if rank == 0:
        with pytest.raises(SaveError, match="rank 1 closed its Client without making this save"):
            client.save_async(1, state_at(1)).result()


def test_a_rank_that_has_left_is_not_waited_for(root):
    run_ranks(2, _one_leaves, root)
    assert_intact(root, [])


@pytest.mark.parametrize("call", ["save_async", "wait", "close"])
def test_a_failure_that_nobody_saw_is_raised_once(root, start_daemon, call):
    daemon = start_daemon("FullDisk")
    daemon.switch.touch()
    with Client(root, socket=daemon.socket) as client:
        failing = client.save_async(1, state_at(1))
        wait_until(failing.done)
        daemon.switch.unlink()
        with pytest.raises(SaveError, match=r"step 1 failed.*No space"):
            getattr(client, call)(*([2, state_at(2)] if call == "save_async" else []))
    assert_intact(root, [2] if call == "save_async" else [])


def test_a_slow_disk_that_makes_progress_is_no_timeout(root, start_daemon):
    daemon = start_daemon("SlowDisk")
    daemon.switch.touch()
    with Client(root, socket=daemon.socket, timeout=1.5) as client:
        client.save_async(1, state_at(1))
    assert daemon.fired.exists()
    assert_intact(root, [1])


def test_a_disk_that_hangs_is_a_timeout(root, start_daemon):
    daemon = start_daemon("HeldOptimizer")
    daemon.switch.touch()
    with Client(root, socket=daemon.socket, timeout=1) as client:
        with pytest.raises(SaveError, match="for 1 s"):
            client.save_async(1, state_at(1)).result()
        daemon.switch.unlink()
        client.save_async(2, state_at(2))
    assert_intact(root, [2])


def test_memory_lent_to_a_stopped_daemon_is_not_reused_after_a_timeout(root, daemon):
    with Client(root, socket=daemon.socket, timeout=0.5) as client:
        with daemon.paused():
            for step in (1, 2, 3):
                with pytest.raises(SaveError, match="nothing was heard from the daemon"):
                    client.save_async(step, state_at(step)).result()
        wait_until(lambda: len(checkpoints(root)) == 2)
        client.save_async(4, state_at(4))
    assert_intact(root, [1, 2, 4])


@pytest.mark.parametrize("max_host_bytes", [None, 1 << 20])
def test_a_save_survives_its_daemon(root, start_daemon, max_host_bytes):
    daemon = start_daemon("HeldOptimizer")
    daemon.switch.touch()
    state = training_state()
    train(state)
    state = {"bulk": {"weight": torch.randn(1_000_000)}, **state}
    expected = frozen(state)
    with Client(root, socket=daemon.socket, max_host_bytes=max_host_bytes) as client:
        client.save_async(1, state)
        train(state)
        wait_until(lambda: daemon.fired.exists() and list(root.rglob("model/*.safetensors")))
        daemon.kill()
        daemon.switch.unlink()
        daemon.start()
    state["bulk"]["weight"].zero_()
    load(root, state)
    assert_same(frozen(state), expected)
    assert os.listdir(root / ".ckptd" / "saves") == []


def test_a_daemon_that_never_returns_is_an_error(root, daemon):
    save(root, state_at(1))
    with Client(root, socket=daemon.socket, timeout=1) as client:
        daemon.kill()
        with pytest.raises(SaveError, match="nothing listens there"):
            client.save_async(2, state_at(2)).result()
        daemon.start()
        client.save_async(3, state_at(3))
    assert_intact(root, [1, 3])


def test_no_daemon_at_a_named_socket_is_an_error(root, tmp_path):
    with pytest.raises(SaveError, match=r"typo\.sock: nothing listens there"):
        Client(root, socket=tmp_path / "typo.sock", timeout=0.3)


@pytest.mark.parametrize("opening", ["client = Client(*args, **options)", "WITH"])
@pytest.mark.parametrize(
    ("ending", "code"), [("pass", 0), ("sys.exit(3)", 3), ("raise KeyError('training')", 1)]
)
def test_a_save_commits_however_the_script_ends(root, start_daemon, opening, ending, code):
    daemon = start_daemon("SlowDisk")
    daemon.switch.touch()
    opening = (
        "with Client(*args, **options) as client:" if opening == "WITH" else f"{opening}\nif 1:"
    )
    script = (
        f"args, options = sys.argv[1:2], dict(socket=sys.argv[2], overlap=True)\n{opening}\n"
        "    client.save_async(1, {'model': torch.nn.ParameterList([torch.ones(9)])})\n"
        f"    {ending}"
    )
    assert run_script(script, root, daemon.socket).returncode == code
    assert read(root)["model"]["0"].eq(1).all()


def test_the_training_exception_stays_primary_when_the_save_fails_too(root, start_daemon, caplog):
    daemon = start_daemon("FullDisk")
    daemon.switch.touch()

    def training():
        with Client(root, socket=daemon.socket) as client:
            client.save_async(1, state_at(1))
            raise KeyError("training")

    with pytest.raises(KeyError, match="training"):
        training()
    assert "No space left" in caplog.text


def _one_raises(rank, root):
    try:
        with Client(root) as client:
            if rank == 1:
                dist.barrier()  # Only once rank 0 has left, without waiting for this one.
            client.save_async(1, state_at(1))
            if rank == 0:
                raise KeyError
    except KeyError:
        dist.barrier()


def test_leaving_on_an_exception_waits_only_for_this_ranks_bytes(root):
    run_ranks(2, _one_raises, root)
    assert_intact(root, [1])


def test_a_forked_child_cannot_use_the_client_or_disturb_it(root):
    with Client(root) as client:
        client.save_async(1, state_at(1)).result()
        if (pid := os.fork()) == 0:
            try:
                client.save_async(2, {})
            except CheckpointError:
                client.close()
                os._exit(7)
            os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        client.save_async(3, state_at(3))
    assert_intact(root, [1, 3])


def test_resume_says_so_when_there_is_only_an_unfinished_save(root, start_daemon, caplog):
    daemon = start_daemon("HeldOptimizer")
    daemon.switch.touch()
    script = """
        Client(sys.argv[1], socket=sys.argv[2]).save_async(1, {"optimizer": {"w": torch.ones(1)}})
        os.killpg(0, signal.SIGKILL)
    """
    run_script(script, root, daemon.socket)
    wait_until(daemon.fired.exists)
    daemon.kill()
    with Client(root) as client:
        assert client.resume(state_at(0)) is None
        assert "never finished" in caplog.text
        client.save_async(1, state_at(1))
    assert_intact(root, [1])


def test_a_disk_that_is_really_full(tmp_path):
    script = """
        import subprocess
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", sys.argv[1]], check=True)
        daemon = subprocess.Popen([sys.executable, "-m", "ckptd", "--socket", sys.argv[2]])
        try:
            with Client(sys.argv[1], socket=sys.argv[2], timeout=20) as client:
                for step, count in enumerate([2, 20, 2]):
                    state = {str(n): {"w": torch.rand(1 << 18)} for n in range(count)}
                    print(client.save_async(step, state).exception())
            print([len(read(checkpoint)) for checkpoint in checkpoints(sys.argv[1])])
        finally:
            daemon.kill()
    """
    (tmp_path / "disk").mkdir()
    result = run_script(script, tmp_path / "disk", tmp_path / "d.sock", under=own_mounts())
    first, full, later, sizes = result.stdout.splitlines()
    assert "No space left on device" in full
    assert (first, later, sizes) == ("None", "None", "[2, 2]")


def test_a_failure_under_a_root_whose_name_is_not_utf8(tmp_path, start_daemon):
    daemon = start_daemon("FullDisk")
    daemon.switch.touch()
    with Client(tmp_path / "caf\udce9", socket=daemon.socket, timeout=20) as client:
        assert "No space left" in str(client.save_async(1, {"w": torch.ones(1)}).exception())
