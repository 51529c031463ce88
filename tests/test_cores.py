"""How many cores a process has, and the daemon's threads that follow from that."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from ckptd import host
from ckptd_client import Client

V1, V2 = "4:memory:/other\n3:cpu,cpuacct:/job/step\n", "0::/job/step\n"


@pytest.fixture
def on_cpus(monkeypatch):
    def pretend(cpus, membership=V2):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
        monkeypatch.setattr(host, "membership", lambda: membership)

    return pretend


def set_quota(mount, membership, group, cores):
    folder = mount / ("cpu" if membership == V1 else "") / group
    folder.mkdir(parents=True, exist_ok=True)
    quota = cores and int(cores * 100_000)
    if membership == V1:
        (folder / "cpu.cfs_quota_us").write_text(f"{quota or -1}\n")
        (folder / "cpu.cfs_period_us").write_text("100000\n")
    else:
        (folder / "cpu.max").write_text(f"{quota or 'max'} 100000\n")


@pytest.mark.parametrize("membership", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("quotas", "cores"),
    [
        ({"job": None, "job/step": None}, 64),
        ({"job": 6, "job/step": None}, 6),
        ({"job": 6, "job/step": 2.75}, 3),
        ({"job/step": 0.1}, 1),
        ({"job": 200}, 64),
        ({"": 4}, 4),  # A container's own cgroup is at the top, whatever its path says.
        ({"other": 4}, 64),
    ],
)
def test_cores_follow_the_tightest_quota(tmp_path, on_cpus, membership, quotas, cores):
    on_cpus(range(64), membership)
    for group, quota in quotas.items():
        set_quota(tmp_path, membership, group, quota)
    assert host.cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("affinities", "quota", "share"),
    [
        ([range(64)] * 8, None, 8),
        ([range(n, n + 8) for n in range(0, 64, 8)], None, 8),
        ([range(32)] * 2 + [range(32, 64)] * 6, None, 16),
        ([range(8), range(4, 12)], None, 6),
        ([range(2)] * 8, None, 1),
        ([range(64)] * 8, 16, 2),
    ],
)
def test_ranks_divide_the_cpus_that_they_share(tmp_path, on_cpus, affinities, quota, share):
    on_cpus(affinities[0])
    set_quota(tmp_path, V2, "job", quota)
    assert host.share_of_cores([set(cpus) for cpus in affinities], tmp_path) == share


@pytest.mark.parametrize(("cores", "writers", "hashers"), [(1, 8, 2), (48, 24, 12), (384, 64, 16)])
def test_the_daemons_threads_follow_its_cores(
    tmp_path, monkeypatch, start_daemon, cores, writers, hashers
):
    site = f"from ckptd import host\nhost.cores = lambda: {cores}\n"
    (tmp_path / "sitecustomize.py").write_text(site)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    daemon = start_daemon()
    daemon.status()
    assert f"{writers} write threads and {hashers} hash threads" in daemon.log()


def test_threads_can_be_set_and_only_hashers_yield_to_training(root, start_daemon, monkeypatch):
    monkeypatch.setenv("CKPTD_WRITE_THREADS", "3")
    monkeypatch.setenv("CKPTD_HASH_THREADS", "5")
    daemon = start_daemon(None, "--hash-threads", "1")
    with Client(root, socket=daemon.socket) as client:
        client.save_async(1, {f"item{n}": {"w": torch.ones(1_000_000)} for n in range(8)})
    assert "3 write threads and 1 hash threads" in daemon.log()
    policies = [os.sched_getscheduler(each.id) for each in psutil.Process(daemon.pid).threads()]
    assert policies.count(os.SCHED_BATCH) == 1 < len(policies)
    assert os.sched_getscheduler(daemon.pid) == os.SCHED_OTHER


@pytest.mark.parametrize("value", ["0", "2.5", "many", "100000"])
def test_a_bad_number_of_threads_is_refused(tmp_path, value):
    command = [sys.executable, "-m", "ckptd", "--socket", tmp_path / "s", "--write-threads", value]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 2
    assert f"--write-threads: '{value}' is not a whole number from 1" in result.stderr
