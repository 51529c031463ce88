"""The daemon as a process: how it starts and stops, and what it will not put up with."""

import multiprocessing.util
import os
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import psutil
import pytest
import torch

from ckptd import launch, linux, protocol
from ckptd.catalog.runs import claim_run
from ckptd.format.index import Shard
from ckptd.format.retention import Policy
from ckptd.storage import PosixStorage
from ckptd_client import Client, SaveError, checkpoints, read
from ckptd_client.link.link import Link
from support.daemons import wait_until
from support.worlds import own_mounts, run_ranks, run_script


@pytest.fixture
def private_daemons(tmp_path, monkeypatch):
    """Lets clients start daemons of their own, and lists the ones that are alive."""
    if any(path.exists() for path in launch.standing_sockets()):
        pytest.skip("this user has a standing daemon")
    multiprocessing.util.get_temp_dir()  # Settles where the fork server's socket goes.
    folder = tmp_path / ("deep" * 30)  # Too long for a socket's address.
    folder.mkdir()
    monkeypatch.delenv("CKPTD_SOCKET")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))

    def alive():
        logs = "".join(log.read_text() for log in folder.glob("*/*.log"))
        pids = {int(word[6:-1]) for word in logs.split() if word.startswith("ckptd[")}
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if process.pid in pids and str(folder) in "".join(process.info["cmdline"] or ())
        ]

    yield alive
    for process in alive():
        process.kill()


def test_a_private_daemon_outlives_a_killed_trainer_and_then_goes(
    root, private_daemons, monkeypatch
):
    monkeypatch.setenv("CKPTD_KEEP_SECONDS", "1")
    script = """
        Client(sys.argv[1]).save_async(1, {"weight": torch.ones(10_000_000)})
        os.killpg(0, signal.SIGKILL)
    """
    assert run_script(script, root).returncode == -9
    [daemon] = private_daemons()
    assert not [each.path for each in daemon.memory_maps() if "libtorch" in each.path]
    wait_until(lambda: not private_daemons())
    assert read(root)["weight"].eq(1).all()


def _save(rank, root):
    with Client(root) as client:
        client.save_async(1, {"rank": rank})


def test_ranks_that_start_together_share_one_private_daemon(root, private_daemons):
    run_ranks(4, _save, root)
    assert len(private_daemons()) == len(checkpoints(root)) == 1


def test_a_private_daemon_that_dies_is_replaced(root, private_daemons):
    with Client(root) as client:
        [first] = private_daemons()
        first.suspend()
        save = client.save_async(1, {"weight": torch.ones(5)})
        first.kill()
        assert read(save.result())["weight"].eq(1).all()


def test_a_private_daemon_takes_its_threads_from_its_trainer(root, private_daemons, monkeypatch):
    monkeypatch.setenv("CKPTD_HASH_THREADS", "none")
    with pytest.raises(SaveError, match=r"'none' is not a whole number.*CKPTD_HASH_THREADS"):
        Client(root)
    monkeypatch.setenv("CKPTD_HASH_THREADS", "7")
    Client(root).close()
    assert "7 hash threads" in launch.private_socket().with_suffix(".log").read_text()


def test_a_deleted_tmpdir_is_made_again_and_its_old_daemon_spares_the_new_socket(
    root, private_daemons
):
    Client(root).close()
    [old] = private_daemons()
    try:
        shutil.rmtree(os.environ["TMPDIR"])
        assert launch.known_sockets() == []
        with Client(root) as client:
            old.terminate()
            wait_until(lambda: not old.is_running() or old.status() == psutil.STATUS_ZOMBIE)
            assert launch.private_socket().exists()
            assert client.save_async(1, {"x": 1}).result().step == 1
    finally:
        with suppress(psutil.NoSuchProcess):
            old.kill()


@pytest.mark.parametrize("was_used", [False, True])
def test_a_tmpdir_that_has_become_read_only_is_named(root, private_daemons, was_used):
    if was_used:
        launch.private_socket()
    script = """
        import subprocess, tempfile
        folder = tempfile.gettempdir()
        subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], check=True)
        Client(sys.argv[1])
    """
    error = run_script(script, root, under=own_mounts()).stderr.splitlines()[-1]
    for words in ("Read-only file system", os.environ["TMPDIR"], "Set TMPDIR", "pass socket="):
        assert words in error


def test_status_needs_no_writable_folder(private_daemons):
    freeze = 'for each in /tmp /var/tmp "$TMPDIR"; do mount --rbind -o ro $each $each; done; "$@"'
    command = [
        *own_mounts(),
        "sh",
        "-ec",
        freeze,
        "sh",
        sys.executable,
        "-m",
        "ckptd_cli",
        "status",
    ]
    result = subprocess.run(command, capture_output=True, text=True, cwd="/proc", timeout=60)
    assert (result.returncode, result.stderr) == (1, "")
    assert "No daemon answers" in result.stdout


def test_sigterm_finishes_saves_in_flight_and_takes_new_ones_meanwhile(root, start_daemon):
    daemon = start_daemon("HeldOptimizer")
    daemon.switch.touch()
    with Client(root, socket=daemon.socket) as client:
        client.save_async(1, {"optimizer": {"w": torch.ones(5)}})
        wait_until(daemon.fired.exists)
        daemon.process.terminate()
        wait_until(lambda: "exiting once" in daemon.log())
        client.save_async(2, {"x": 2})
        daemon.switch.unlink()
    assert daemon.process.wait(30) == 0
    assert [checkpoint.step for checkpoint in checkpoints(root)] == [1, 2]
    assert not daemon.socket.exists()


def test_an_idle_daemon_awaits_its_trainers_last_save_until_a_second_signal(root, daemon):
    with Client(root, socket=daemon.socket, timeout=10) as client:
        daemon.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            daemon.process.wait(0.5)
        assert client.save_async(1, {"x": 1}).result().step == 1
        daemon.process.terminate()
        assert daemon.process.wait(10) == 0


def test_the_command_refuses_a_socket_in_use_and_spares_other_files(daemon, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path, message in [(daemon.socket, "already serves"), (tmp_path / "notes", "cannot listen")]:
        command = [sys.executable, "-m", "ckptd", "--socket", path]
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert result.returncode == 1
        assert message in result.stderr
    assert (tmp_path / "notes").read_text() == "mine"
    assert daemon.socket.stat().st_mode & 0o777 == 0o600


def hello(root, **changes):
    run = claim_run(PosixStorage(root))
    usual = protocol.Hello(
        protocol.VERSION, os.getpid(), bytes(root), *run, 0, 1, 0o22, 30.0, Policy(), 0
    )
    return msgspec.structs.replace(usual, **changes)


def test_a_private_daemon_runs_on_the_cpus_of_all_ranks(root, private_daemons):
    if len(cpus := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    os.sched_setaffinity(0, {min(cpus)})
    try:
        with closing(Link(None, hello(root), cpus)):
            assert os.sched_getaffinity(0) == {min(cpus)}
            [daemon] = private_daemons()
            assert set(daemon.cpu_affinity()) == cpus
    finally:
        os.sched_setaffinity(0, cpus)


def test_the_daemon_is_blamed_only_once_it_owes_an_answer(root, daemon, caplog, monkeypatch):
    monkeypatch.setattr("ckptd_client.link.link._WARN_SECONDS", 0.2)
    with closing(Link(daemon.socket, hello(root, timeout=1.0))) as link:
        save = link.open_save()  # As if it were waiting for its GPU.
        assert not save.ended.wait(2)
        assert caplog.messages == []
        with daemon.paused():
            link.conclude(save, protocol.Abandon(save.counter, "a test"))
            assert save.ended.wait(30)
    assert "nothing was heard from the daemon" in save.result.reason
    assert "A save is waiting for the daemon" in caplog.text


def greet(daemon, root, **changes):
    sock = launch.connect(daemon.socket)
    sock.settimeout(30)
    protocol.send(sock, hello(root, **changes))
    return sock


def hear(sock, kind):
    while True:
        with protocol.received(sock, protocol.FROM_DAEMON) as (message, _):
            if isinstance(message, kind):
                return message


def send_part(sock, path="model/rank-00000-part-000.safetensors", size=4096, sealed=True):
    with open(linux.sealed_memfd("test", 4096) if sealed else linux.memfd("test"), "wb") as memory:
        memory.truncate(4096)
        shard = msgspec.msgpack.encode(Shard(path, size, 4096, 4096, []))
        protocol.send(sock, protocol.Part(0, 0, 0, shard), [memory.fileno()])


MISBEHAVIOUR = {
    "garbage": (lambda sock: sock.send(b"i\xc1garbage"), protocol.Refused, "malformed"),
    "oversized": (lambda sock: sock.send(b"i" * 10_000), protocol.Refused, "too large"),
    "unsealed": (lambda sock: send_part(sock, sealed=False), protocol.Refused, "not sealed"),
    "short": (lambda sock: send_part(sock, size=1 << 20), protocol.Failed, "shorter"),
    "escaping": (lambda sock: send_part(sock, path="../../x"), protocol.Failed, "misnamed"),
}


@pytest.mark.parametrize("case", MISBEHAVIOUR)
def test_a_misbehaving_client_costs_only_itself(root, daemon, case):
    misbehave, answer, reason = MISBEHAVIOUR[case]
    with Client(root, socket=daemon.socket) as client, greet(daemon, root) as sock:
        misbehave(sock)
        assert reason in hear(sock, answer).reason
        client.save_async(1, {"x": 1})
    assert len(checkpoints(root)) == 1


def test_a_client_that_never_speaks_or_never_listens_stalls_nobody(root, daemon):
    with launch.connect(daemon.socket), greet(daemon, root) as deaf:
        send_part(deaf)
        for _ in range(2000):
            protocol.send(deaf, protocol.Settle())
        with Client(root.with_name("other"), socket=daemon.socket) as client:
            assert client.save_async(1, {"x": 1}).result(30).step == 1


def test_another_protocol_version_is_refused(root, daemon):
    with greet(daemon, root, version=protocol.VERSION + 1) as sock:
        assert "same installation" in hear(sock, protocol.Refused).reason


def test_a_save_that_its_rank_left_half_handed_over_is_aborted_and_removed(root, daemon):
    with greet(daemon, root) as sock:
        send_part(sock)
        hear(sock, protocol.Released)
    wait_until(lambda: not os.listdir(root / ".ckptd" / "saves"))
    [outcome] = Path(root, ".ckptd", "outcomes").iterdir()
    assert "rank 0 exited" in outcome.read_text()
    assert checkpoints(root) == []
