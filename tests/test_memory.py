"""Host memory, shared memory and descriptors stay bounded, and are given back."""

import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from ckptd import host
from ckptd_client import Client, read
from ckptd_client.staging import buffer
from support.daemons import segments, wait_until
from support.states import assert_same
from support.worlds import own_mounts, run_script

MB = 1 << 20


@pytest.fixture
def new_segments():
    gc.collect()
    before = segments()
    return lambda: {inode: size for inode, size in segments().items() if inode not in before}


def test_a_small_dev_shm_is_no_limit(root):
    script = """
        import subprocess
        subprocess.run("mount -t tmpfs -o size=64m none /dev/shm".split(), check=True)
        with Client(sys.argv[1]) as client:
            client.save_async(1, {"weight": torch.ones(64 << 20)})
        assert os.listdir("/dev/shm") == []
    """
    result = run_script(script, root, under=own_mounts())
    assert result.returncode == 0, result.stderr
    assert read(root)["weight"].eq(1).all()


def test_thirty_saves_keep_memory_flat_with_no_collector(root, daemon, new_segments):
    state = {"weight": torch.randn(4 * MB)}
    processes = [psutil.Process(), psutil.Process(daemon.pid)]
    handles, readings = [], []
    gc.disable()
    try:
        with Client(root, socket=daemon.socket) as client:
            for step in range(30):
                handles.append(client.save_async(step, state, name="last", overwrite=True))
                client.wait()
                readings.append([process.memory_info().rss for process in processes])
                assert 16 * MB < sum(new_segments().values()) < 16.8 * MB
    finally:
        gc.enable()
    assert all(last - warm < 8 * MB for warm, last in zip(readings[5], readings[-1], strict=True))
    assert new_segments() == {}
    wait_until(lambda: segments(daemon.pid) == {})


def test_the_pool_grows_to_two_snapshots_only_if_saves_overlap(root, daemon, new_segments):
    state = {"a": {"w": torch.ones(MB)}, "b": {"w": torch.ones(MB)}}
    with Client(root, socket=daemon.socket) as client:
        client.prepare(state)
        prepared = new_segments()
        assert len(prepared) == 2
        client.save_async(1, state).result()
        assert new_segments() == prepared
        with daemon.paused():
            client.save_async(2, state)
            client.save_async(3, state)
        for step in range(4, 10):
            client.save_async(step, state)
        assert len(new_segments()) == 4


def test_saves_that_need_no_buffer_do_not_queue_without_end(root, daemon):
    with Client(root, socket=daemon.socket) as client, ThreadPoolExecutor(1) as trainer:
        with daemon.paused():
            calls = [trainer.submit(client.save_async, step, {"x": step}) for step in range(9)]
            calls[7].result()
            with pytest.raises(TimeoutError):
                calls[8].result(0.3)
        assert calls[8].result().result().step == 8


def test_a_growing_state_lets_go_of_its_old_buffers(root, daemon, new_segments):
    with Client(root, socket=daemon.socket) as client:
        for step in range(1, 9):
            client.save_async(step, {"replay": torch.ones(step * MB // 4)}).result()
        assert sum(new_segments().values()) < 16 * MB
        wait_until(lambda: segments(daemon.pid).keys() <= new_segments().keys())


@pytest.mark.parametrize("item", ["torch.ones(3)", "{'w': torch.ones(3)}"])
def test_descriptors_do_not_grow_with_tensors(root, item):
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with Client(sys.argv[1]) as client:
            for count in (100, 3000):
                client.save_async(count, {{str(n): {item} for n in range(count)}}).result()
                print(len(os.listdir("/proc/self/fd")))
    """
    result = run_script(script, root)
    assert result.returncode == 0, result.stderr
    few, many = map(int, result.stdout.split())
    assert many <= few + 1
    assert len(read(root)) == 3000


@pytest.mark.parametrize("overlap", [False, True])
def test_a_state_over_the_budget_is_saved_within_it(
    root, monkeypatch, caplog, new_segments, overlap
):
    held = []
    allocate = buffer.Buffer.__init__

    def watched(self, *args):
        allocate(self, *args)
        held.append(sum(new_segments().values()))

    model = torch.nn.ParameterList([torch.randn(2, 2 * MB), *torch.randn(16, MB // 4)])
    with (
        monkeypatch.context() as patch,
        Client(root, max_host_bytes=8 * MB, overlap=overlap) as client,
    ):
        patch.setattr(buffer.Buffer, "__init__", watched)
        for step in (1, 2):
            client.save_async(step, {"model": model, "sgd": torch.optim.SGD(model.parameters())})
    assert 0 < max(held) <= 8 * MB
    assert caplog.text.count("over its host memory budget") == 1
    assert_same(read(root)["model"], model.state_dict())


def test_the_default_budget_follows_memory_that_is_taken_later(root, monkeypatch, new_segments):
    state, available = {"weights": list(torch.ones(16, MB))}, [1000 * MB]
    monkeypatch.setattr(
        host, "available_bytes", lambda _: available[0] - sum(new_segments().values())
    )
    with Client(root) as client:
        available[0] = 40 * MB  # The optimizer has made its state.
        client.save_async(1, state).result()
        assert 0 < sum(new_segments().values()) <= 20 * MB
        available[0] = 1000 * MB
        client.save_async(2, state).result()
        assert sum(new_segments().values()) > 64 * MB
    assert_same(read(root), state)


def test_a_first_save_streams_in_a_cgroup_that_training_has_nearly_filled(root):
    own = re.search(r":memory:/(.*)", host.membership())
    group = Path("/sys/fs/cgroup/memory", own[1] if own else "none", f"ckptd-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("this needs root and version 1 of cgroups")
    script = """
        open(sys.argv[2] + "/cgroup.procs", "w").write(str(os.getpid()))
        with Client(sys.argv[1]) as client:
            state = {"moments": [torch.ones(10 << 20) for _ in range(10)]}
            client.save_async(1, state)
    """
    try:
        (group / "memory.limit_in_bytes").write_text(str(560 * MB))
        result = run_script(script, root, group)
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
    assert result.returncode == 0, result.stderr
    assert "over its host memory budget" in result.stderr


def test_forked_workers_hold_none_of_the_buffers(root, new_segments):
    with Client(root) as client:
        client.prepare({"weight": torch.ones(MB)})
        assert new_segments()
        if (pid := os.fork()) == 0:
            os._exit(len(new_segments()) + ("ckptd-part" in Path("/proc/self/maps").read_text()))
        assert os.waitpid(pid, 0)[1] == 0


def test_a_dropped_client_finishes_its_save_and_frees_its_memory(root, new_segments):
    save = Client(root).save_async(1, {"weight": torch.ones(MB)})
    assert save.result().step == 1
    wait_until(lambda: new_segments() == {})


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        (
            "4:memory:/job/step",
            "memory/job",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
        ),
    ],
)
def test_available_memory_respects_a_parent_cgroup(tmp_path, line, folder, limit, usage, prefix):
    cgroups = f"3:cpu:/\n{line}\n"
    stat = f"file 900\nshmem 600\n{prefix}active_file 100\n{prefix}inactive_file 200\n"
    for group, most in [(tmp_path / folder, "5000"), (tmp_path / folder / "step", "max")]:
        group.mkdir(parents=True)
        for name, text in [(limit, most), (usage, "2000"), ("memory.stat", stat)]:
            (group / name).write_text(text)
    assert host.available_bytes(cgroups, tmp_path) == 3300
    assert not host.is_memory_scarce(cgroups, tmp_path)
    (tmp_path / folder / usage).write_text("4500")
    assert host.is_memory_scarce(cgroups, tmp_path)


def test_buffers_are_touched_from_the_cpus_near_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 8, 9})
    for cpulist, expected in [("1-4,9\n", {1, 2, 9}), ("32-63\n", {0, 1, 2, 8, 9})]:
        (tmp_path / "local_cpulist").write_text(cpulist)
        assert host.cpus_near(tmp_path) == expected
