"""Trainers and daemons in different user, mount and PID namespaces, and under Slurm's cgroups."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from ckptd import launch, protocol
from ckptd_client import Client, checkpoints, read
from support.daemons import segments, wait_until
from support.worlds import own_mounts, run_script

STRANGER = 54321
# Seconds in which the daemon looks at the memory that it keeps several times.
SEVERAL_CHECKS = 1
# Listens as another user and passes the socket to a daemon, as systemd does.
ACTIVATOR = f"""
import os, socket, sys
listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind(sys.argv[1])
os.chmod(sys.argv[1], 0o600)
os.seteuid({STRANGER})
listener.listen()
os.seteuid(0)
os.set_inheritable(os.dup2(listener.fileno(), 3), True)
os.environ["LISTEN_PID"] = str(os.getpid())
os.execv(sys.executable, [sys.executable, "-P", "-m", "ckptd"])
"""


@pytest.fixture
def serve(tmp_path):
    """Runs a command that starts a daemon, and returns its process once that listens."""
    log = tmp_path / "log"
    with log.open("w") as output, ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, stderr=output))
            stack.callback(process.kill)
            wait_until(lambda: "listening" in log.read_text())
            return psutil.Process(process.pid)

        yield start
    assert "Traceback" not in log.read_text()


@pytest.fixture
def activated(tmp_path, serve):
    """A socket file of ours whose listener has no uid in a new user namespace."""
    if os.geteuid() != 0:
        pytest.skip("only root can listen as another user")
    serve(sys.executable, "-c", ACTIVATOR, path := tmp_path / "a.sock")
    return path


def test_in_a_user_namespace_the_socket_file_vouches_for_its_listener(root, activated):
    script = "Client(sys.argv[1], socket=sys.argv[2]).save_async(1, {'x': 1}).result()"
    trainer = run_script(script, root, activated, under=own_mounts())
    assert trainer.returncode == 0, trainer.stderr
    assert read(root) == {"x": 1}


@pytest.mark.parametrize(("owner", "mode"), [(0, 0o660), (0, 0o602), (STRANGER, 0o666)])
def test_a_socket_file_that_is_not_ours_alone_does_not(activated, owner, mode):
    os.chown(activated, owner, 0)
    activated.chmod(mode)
    command = [*own_mounts(), sys.executable, "-m", "ckptd_cli", "status", "--socket", activated]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "its socket is not yours alone" in " ".join(result.stderr.split())


def test_another_users_standing_daemon_is_passed_over_with_one_warning(
    root, activated, daemon, monkeypatch, caplog
):
    monkeypatch.delenv("CKPTD_SOCKET")
    monkeypatch.setattr(launch, "standing_sockets", lambda: [activated, daemon.socket])
    for step in (1, 2):
        with Client(root) as client:
            client.save_async(step, {"x": 1})
    assert len(checkpoints(root)) == 2
    [warning] = caplog.messages
    assert f"{activated} belongs to user {STRANGER}" in warning
    assert activated not in launch.known_sockets()


@pytest.mark.parametrize(
    "layout",
    [
        "0::/system.slice/slurmstepd.scope/job_{0}/step_{1}/user/task_{2}\n",
        "6:memory:/slurm/uid_7/job_{0}/step_{1}/task_{2}\n5:freezer:/slurm/uid_7/job_{0}/step_{1}\n"
        "4:cpu,cpuacct:/slurm/uid_7/job_{0}/step_{1}/task_{2}\n",
    ],
    ids=["v2", "v1"],
)
def test_the_tasks_of_a_slurm_step_share_a_private_daemon(tmp_path, monkeypatch, layout):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def socket_in(cgroups):
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_text", lambda _: cgroups)
            return launch.private_socket()

    first = socket_in(layout.format(1, 0, 0))
    assert socket_in(layout.format(1, 0, 11)) == first
    assert first not in (socket_in(layout.format(1, 1, 0)), socket_in(layout.format(2, 0, 0)))
    assert socket_in("0::/other/task_0\n") != socket_in("0::/other/task_1\n")
    monkeypatch.setattr(protocol, "VERSION", protocol.VERSION + 1)
    assert socket_in(layout.format(1, 0, 0)) != first


def use_memory(mount, percent):
    """Write a container's /sys/fs/cgroup in both layouts, since the host may have either."""
    limit = 1 << 40
    for folder, limit_file, usage_file, prefix in [
        (mount, "memory.max", "memory.current", ""),
        (mount / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ]:
        folder.mkdir(exist_ok=True)
        (folder / limit_file).write_text(str(limit))
        (folder / usage_file).write_text(str(limit * percent // 100))
        (folder / "memory.stat").write_text(f"{prefix}active_file 0\n{prefix}inactive_file 0\n")


def die_in_a_container(root, socket, mount):
    use_memory(mount, 10)
    enter = [*own_mounts(), "sh", "-c", 'mount --bind "$0" /sys/fs/cgroup && exec "$@"', mount]
    script = """
        client = Client(sys.argv[1], socket=sys.argv[2])
        client.save_async(1, {"weight": torch.ones(1000)}).result()
        os.killpg(0, signal.SIGKILL)
    """
    trainer = run_script(script, root, socket, under=enter)
    assert trainer.returncode == -9, trainer.stderr


def has_open(process, folder):
    found = []
    for fd in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(fd.stat())
    return any(os.path.samestat(folder, each) for each in found)


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (lambda mount: use_memory(mount, 95), "memory is scarce"),
        (shutil.rmtree, "its container has ended"),
    ],
    ids=["full", "ended"],
)
def test_a_sidecar_watches_the_limit_of_its_trainers_container(
    root, tmp_path, serve, event, reason
):
    socket, mount = tmp_path / "sidecar.sock", tmp_path / "cgroup"
    own_pids = [*own_mounts(), "--pid", "--fork", "--kill-child"]
    command = [*own_pids, sys.executable, "-m", "ckptd", "--socket", socket]
    [sidecar] = serve(*command).children()
    die_in_a_container(root, socket, mount)
    time.sleep(SEVERAL_CHECKS)
    assert segments(sidecar.pid)
    folder = mount.stat()
    event(mount)
    wait_until(lambda: not segments(sidecar.pid), seconds=10)
    assert reason in (tmp_path / "log").read_text()
    wait_until(lambda: not has_open(sidecar, folder))


def test_a_daemon_on_the_host_keeps_memory_when_the_trainers_cgroup_goes(root, tmp_path, daemon):
    die_in_a_container(root, daemon.socket, tmp_path / "cgroup")
    wait_until(lambda: daemon.status().kept)
    shutil.rmtree(tmp_path / "cgroup")
    time.sleep(SEVERAL_CHECKS)
    assert daemon.status().kept
