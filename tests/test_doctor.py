"""`ckpt doctor` on sound setups and on broken ones, and `ckpt --version`."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import psutil
import pytest
import torch

import ckptd
from ckptd_client import Client, checkpoints
from support import simulated_cuda
from support.buckets import free_ports
from support.commands import ckpt
from support.daemons import wait_until

SMALL = ("--size", "4MB")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
simulated = pytest.mark.skipif(
    torch.backends.cuda.is_built(), reason="the simulation needs the CPU build of torch"
)


@contextmanager
def started(root, *options, prelude="", launcher=(), env=None, cwd=None):
    """Start `ckpt doctor --json`, in a process that has first run `prelude`."""
    script = textwrap.dedent(prelude) + "\nfrom ckptd_cli.main import main\nmain()"
    command = [sys.executable, "-c", script, "doctor", root, "--json", *SMALL, *options]
    with subprocess.Popen(
        list(map(str, [*launcher, *command])),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children():
                    child.kill()
                process.kill()


def report_of(process, code):
    out, errors = process.communicate(timeout=120)
    assert process.returncode == code, out + errors
    assert "Traceback" not in errors
    report = json.loads(out) if out else None
    if report:
        assert report["ok"] == (code == 0)
        assert all(each["remedy"] for each in report["findings"] if each["status"] == "failed")
    return report


def doctor(root, *options, code=0, **how):
    with started(root, *options, **how) as process:
        return report_of(process, code)


@contextmanager
def two_ranks(roots, *options, env=None, **how):
    """Start ranks without torchrun, which would hide their exit codes."""
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1))}
    world |= env or {}
    with (
        started(roots[0], *options, env={**world, "RANK": "0"}, **how) as first,
        started(roots[1], *options, env={**world, "RANK": "1"}, **how) as second,
    ):
        yield first, second


def torchrun(ranks):
    return [sys.executable, *TORCHRUN, f"--nproc-per-node={ranks}", "--no-python"]


def findings(report, check, status=None):
    return [
        each
        for each in report["findings"]
        if each["check"] == check and status in (None, each["status"])
    ]


def checks_with(report, status):
    return {each["check"] for each in report["findings"] if each["status"] == status}


def contents(folder):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns)
        for path in folder.rglob("*")
    }


def assert_holds_nothing(daemon):
    status = daemon.status()
    assert (status.saves, status.kept) == ([], [])


def test_version():
    assert ckpt("--version") == f"{ckptd.__version__}\n"


@pytest.mark.parametrize("option", [("--size", "lots"), ("--size", "5"), ("--timeout", "0")])
def test_bad_options_are_refused(root, option):
    assert option[0] in ckpt("doctor", root, *option, code=2)
    assert not root.exists()


def test_a_root_in_use_is_left_as_it_was(root, daemon):
    with Client(root, socket=daemon.socket) as client:
        client.save_async(1, {"weight": torch.ones(10)}).result()
        wait_until(lambda: not daemon.status().saves and not any(root.glob(".ckptd/saves/*")))
        before = contents(root)
        said = ckpt("doctor", root, *SMALL, "--socket", daemon.socket)
        assert contents(root) == before
        client.save_async(2, {"weight": torch.ones(10)})
    assert [each.step for each in checkpoints(root)] == [1, 2]
    assert_holds_nothing(daemon)
    for text in (f"named daemon at {daemon.socket}", "hard links", "for each GB", "\n0 failed"):
        assert text in said


def test_under_torchrun_there_is_one_merged_report(tmp_path, daemon):
    report = doctor(tmp_path / "new/root", "--socket", daemon.socket, launcher=torchrun(2))
    assert checks_with(report, "ok") >= {"ranks", "daemon", "root", "commit", "snapshot", "rates"}
    assert all([at["rank"] for at in each["where"]] == [0, 1] for each in report["findings"])
    disk = findings(report, "rates")[-1]["where"][0]["figures"]
    assert disk["total_bytes"] == pytest.approx(8e6, rel=0.01)
    assert not (tmp_path / "new").exists()
    assert_holds_nothing(daemon)


def test_a_bucket(bucket, server):
    assert checks_with(doctor(bucket), "ok") >= {"root", "commit", "snapshot", "rates"}
    assert server.keys(bucket) == []


def test_each_fault_is_reported_though_others_came_before(tmp_path):
    (tmp_path / "file").touch()
    few_files = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))"
    socket = tmp_path / "dead.sock"
    report = doctor(tmp_path / "file/root", "--socket", socket, code=1, prelude=few_files)
    assert checks_with(report, "failed") == {"daemon", "root"}
    assert checks_with(report, "skipped") == {"commit", "snapshot", "rates"}
    assert "ulimit -n" in findings(report, "limits", "warning")[0]["remedy"]
    assert f"ckptd --socket {socket}" in findings(report, "daemon")[0]["remedy"]
    assert f"{tmp_path}/file is not a folder" in findings(report, "root")[0]["message"]


def test_a_torch_that_does_not_import(root):
    report = doctor(root, code=1, prelude="import sys; sys.modules['torch'] = None")
    assert checks_with(report, "failed") == {"python"}


def test_ranks_that_see_different_folders_all_fail(tmp_path):
    with two_ranks([tmp_path / "a", tmp_path / "b"]) as ranks:
        report, silence = (report_of(rank, code=1) for rank in ranks)
    assert silence is None
    assert checks_with(report, "failed") == {"commit"}
    assert "does not see" in findings(report, "commit")[0]["message"]
    assert len(findings(report, "snapshot", "ok")[0]["where"]) == 2
    assert not list(tmp_path.iterdir())


def test_a_wrong_snapshot_is_caught_and_a_private_daemon_is_explained(root, tmp_path):
    prelude = """
        from ckptd import launch
        from ckptd_client import Client

        launch.standing_sockets = lambda: []
        save_async = Client.save_async

        def save_a_step_late(client, step, state):
            if "optimizer" in state:
                state["optimizer"].step()
            return save_async(client, step, state)

        Client.save_async = save_a_step_late
    """
    try:
        report = doctor(root, code=1, prelude=prelude, env={"CKPTD_SOCKET": "", "TMPDIR": tmp_path})
    finally:
        for socket in tmp_path.glob("ckptd-*/*.sock"):
            os.kill(
                ckpt("status", "--json", "--socket", socket)[0]["daemon"]["pid"], signal.SIGKILL
            )
    assert checks_with(report, "failed") == {"snapshot"}
    assert not findings(report, "snapshot", "ok")
    assert "Slurm" in findings(report, "daemon", "ok")[0]["message"]


def test_a_hung_mount_and_a_hung_daemon_do_not_hang_it(root, daemon):
    hang = "import os, threading; os.link = lambda *_, **__: threading.Event().wait()"
    with daemon.paused():
        report = doctor(root, "--socket", daemon.socket, "--timeout", 1, code=1, prelude=hang)
    assert checks_with(report, "failed") == {"daemon", "root"}
    assert "no progress" in findings(report, "root", "failed")[0]["message"]
    assert not root.exists()


def test_a_signal_to_one_rank_in_a_save_stops_all_and_leaves_nothing(root, start_daemon):
    daemon = start_daemon("SlowDisk")
    daemon.switch.touch()
    with two_ranks([root, root], "--socket", daemon.socket) as ranks:
        wait_until(daemon.fired.exists, 60)
        ranks[1].send_signal(signal.SIGTERM)
        report, _ = (report_of(rank, code=128 + signal.SIGTERM) for rank in ranks)
    assert checks_with(report, "failed") == {"signal"}
    assert not root.exists()
    assert_holds_nothing(daemon)


def devices_of(finding):
    return [(at["rank"], at["device"]) for at in finding["where"]]


@simulated
def test_alone_it_tests_every_gpu_and_only_warns_if_pinning_fails(root):
    prelude = "import torch; from support.simulated_cuda.simulator import sim; sim.can_pin = False"
    report = doctor(root, prelude=prelude, env=simulated_cuda.environment(devices=2))
    [snapshot], [pinning] = findings(report, "snapshot"), findings(report, "pinning")
    assert devices_of(snapshot) == devices_of(pinning) == [(0, "cuda:0"), (0, "cuda:1")]
    assert (snapshot["status"], pinning["status"]) == ("ok", "warning")
    rates = [each["message"].split(":")[0] for each in findings(report, "rates", "ok")]
    assert [rate.split()[0] for rate in rates] == ["Copy", "Copy", "Drain", "Disk"]


@simulated
def test_under_torchrun_a_rank_touches_only_its_own_gpu(root, tmp_path):
    prelude = f"""
        import atexit, os, pathlib, torch
        from support.simulated_cuda.simulator import sim

        @atexit.register
        def record():
            used = list(sim.contexts)
            pathlib.Path("{tmp_path}", os.environ["RANK"]).write_text(str([used, sim.faults]))
    """
    env = simulated_cuda.environment(devices=2)
    report = doctor(root, prelude=prelude, launcher=torchrun(3), env=env)
    for check in ("snapshot", "pinning"):
        [finding] = findings(report, check, "ok")
        assert devices_of(finding) == [(0, "cuda:0"), (1, "cuda:1"), (2, "cuda:0")]
    used = [json.loads((tmp_path / rank).read_text()) for rank in "012"]
    assert used == [[[0], []], [[1], []], [[0], []]]


@simulated
def test_a_copy_that_starts_early_or_ends_late_is_caught(root):
    prelude = """
        import os, torch

        wait = torch.cuda.Event.wait

        def wait_on_one_side(event, stream):
            # On rank 0 the copy does not wait for compute. On rank 1 compute does not wait for it.
            if (stream == torch.cuda.default_stream()) == (os.environ["RANK"] == "0"):
                wait(event, stream)

        torch.cuda.Event.wait = wait_on_one_side
    """
    with two_ranks([root, root], prelude=prelude, env=simulated_cuda.environment()) as ranks:
        report, _ = (report_of(rank, code=1) for rank in ranks)
    assert checks_with(report, "failed") == {"snapshot"}
    wrong = {at for each in findings(report, "snapshot", "failed") for at in devices_of(each)}
    assert wrong == {(0, "cuda:0"), (1, "cuda:0")}
