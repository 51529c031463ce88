"""Preemption, logs, metrics and the systemd units."""

import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from ckptd_client import Client, Preemption, SaveError, checkpoints, read
from support.daemons import wait_until
from support.worlds import run_ranks

UNITS = Path(__file__).parent.parent / "systemd"
needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-socket-activate"), reason="needs systemd's tools"
)


def _preempted(rank, root, number):
    with Client(root) as client, Preemption(client) as preemption:
        for step in itertools.count(1):
            time.sleep(0.01 * rank)
            if (rank, step) == (1, 4):
                signal.raise_signal(number)
            if checkpoint := preemption.save_if_signalled(step, {"at": step}):
                assert read(checkpoint) == {"at": 4}
                return step
    return None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_makes_all_save_one_step(root, number):
    assert run_ranks(3, _preempted, root, number) == [4, 4, 4]
    assert len(checkpoints(root)) == 1


def test_a_signal_to_the_whole_group_spares_loader_workers_and_no_other_child(root):
    script = """if True:
        import multiprocessing, sys, time
        from torch.utils.data import DataLoader
        from ckptd_client import Client, Preemption
        with Client(sys.argv[1]) as client, Preemption(client) as preemption:
            fork = multiprocessing.get_context("fork")
            (other := fork.Process(target=time.sleep, args=[99])).start()
            loader = DataLoader(range(99), num_workers=1, multiprocessing_context=fork)
            for step, _ in enumerate(loader):
                if step == 3:
                    print("ready", flush=True)
                    other.join()
                if step > 20 and preemption.save_if_signalled(step, {"at": step}):
                    break
        sys.exit(other.exitcode != -15)
    """
    command = [sys.executable, "-c", script, root]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as trainer:
        try:
            assert trainer.stdout.readline() == b"ready\n"
            os.killpg(trainer.pid, signal.SIGTERM)
            assert trainer.wait(60) == 0
        finally:
            trainer.kill()
    assert read(root) == {"at": 21}


def test_a_signal_that_comes_after_the_last_check_is_not_swallowed(root):
    caught = []
    earlier = signal.signal(signal.SIGUSR1, lambda number, _: caught.append(number))
    with Client(root) as client, Preemption(client):
        signal.raise_signal(signal.SIGUSR1)
        assert caught == []
    signal.signal(signal.SIGUSR1, earlier)
    assert caught == [signal.SIGUSR1]


def test_each_save_logs_the_figures_that_it_carries(root, caplog):
    with caplog.at_level("INFO", "ckptd"), Client(root) as client:
        save = client.save_async(5, {"w": torch.ones(1_000_000)})
    assert 4_000_000 < save.nbytes < 4_010_000
    assert 0 < save.staged_seconds <= min(save.blocked_seconds, save.durable_seconds)
    [line] = caplog.messages
    assert line.startswith(f"step 5, rank 0: 4.0 MB, blocked {save.blocked_seconds:.3f} s, staged")


def test_a_slow_commit_names_the_ranks_that_it_waits_for(root, start_daemon, caplog):
    daemon = start_daemon("HeldOptimizer")
    daemon.switch.touch()
    with Client(root, socket=daemon.socket, timeout=2) as client:
        client.save_async(1, {"optimizer": {"w": torch.ones(1)}}).exception()
        daemon.switch.unlink()
    assert caplog.text.count("is still waiting for rank 0") == 1


def test_metrics_are_served_on_loopback_and_only_if_asked_for(root, daemon, start_daemon):
    assert psutil.Process(daemon.pid).net_connections("inet") == []
    daemon = start_daemon(None, "--metrics-port", "0")
    [listener] = wait_until(lambda: psutil.Process(daemon.pid).net_connections("inet"))
    assert listener.laddr.ip == "127.0.0.1"
    with Client(root, socket=daemon.socket) as client:
        with pytest.raises(SaveError):
            client.save_async(1, {"unsavable": object()})
        save = client.save_async(2, {"w": torch.ones(1000)})
    wait_until(lambda: not daemon.status().saves)
    with closing(HTTPConnection(*listener.laddr)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    found = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert found["ckptd_saves_total", "committed"] == found["ckptd_saves_total", "failed"] == 1
    assert found["ckptd_committed_bytes_total",] == save.nbytes
    assert found["ckptd_saves_in_flight",] == found["ckptd_kept_bytes",] == 0
    assert found["ckptd_last_commit_timestamp_seconds",] > found["ckptd_save_seconds_sum",] > 0


@needs_systemd
def test_socket_activation_readiness_and_the_watchdog(root, tmp_path):
    address = tmp_path / "activated.sock"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(30)
        settings = [f"NOTIFY_SOCKET={tmp_path}/notify", "WATCHDOG_USEC=200000"]
        settings.append(f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}")
        command = ["systemd-socket-activate", "--seqpacket", "-l", address]
        command += [*(f"--setenv={each}" for each in settings), sys.executable, "-m", "ckptd"]
        with subprocess.Popen(command) as daemon:
            try:
                with Client(root, socket=address) as client:
                    client.save_async(1, {"x": 1})
                assert [manager.recv(99) for _ in range(3)] == [b"READY=1", *[b"WATCHDOG=1"] * 2]
            finally:
                daemon.terminate()
    assert daemon.returncode == 0
    assert address.exists()
    assert read(root) == {"x": 1}


# Resolves users, and like most services starts after basic.target, and so after sockets.target.
USER_LOOKUP = """
[Unit]
Before=nss-user-lookup.target
Wants=nss-user-lookup.target basic.target
[Service]
ExecStart=/bin/true
"""


def verify(folder, *units, level="info", edit=lambda text: text):
    """Run `systemd-analyze verify`, with ckptd's socket enabled as `systemctl enable` would."""
    for unit in UNITS.iterdir():
        text = re.sub("ExecStart=.*", f"ExecStart={sys.executable}", unit.read_text())
        (folder / unit.name).write_text(edit(text))
    (folder / "users.service").write_text(USER_LOOKUP)
    [target] = re.findall("WantedBy=(.*)", (UNITS / "ckptd@.socket").read_text())
    if not (wants := folder / f"{target}.wants").exists():
        wants.mkdir()
        (wants / "ckptd@root.socket").symlink_to("../ckptd@.socket")
    return subprocess.run(
        ["systemd-analyze", "verify", *(folder / unit for unit in units)],
        capture_output=True,
        text=True,
        env={**os.environ, "SYSTEMD_LOG_LEVEL": level},
    )


@needs_systemd
def test_systemd_accepts_the_units(tmp_path):
    result = verify(tmp_path, "ckptd@root.socket", "ckptd@root.service")
    # It exits with 0 even for a key that it does not know.
    assert (result.returncode, re.findall(".*ckptd.*", result.stderr)) == (0, [])


@needs_systemd
def test_the_socket_waits_for_user_lookups_without_an_ordering_cycle(tmp_path):
    assert "After: nss-user-lookup" in verify(tmp_path, "ckptd@root.socket", level="debug").stdout
    assert "ordering cycle" not in verify(tmp_path, "users.service").stderr
    naive = verify(
        tmp_path, "users.service", edit=lambda t: t.replace("DefaultDependencies=no", "")
    )
    assert "ordering cycle" in naive.stderr
