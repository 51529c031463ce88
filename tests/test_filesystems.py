"""Roots on filesystems that fall short, and checkpoints that were copied, cut off or damaged."""

import errno
import logging.handlers
import os
import shutil
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from ckptd.catalog import recovery
from ckptd.catalog.listing import find
from ckptd.catalog.runs import claim_run
from ckptd.catalog.verify import verify
from ckptd.format.names import SaveId
from ckptd.storage import PosixStorage
from ckptd_client import Client, CorruptError, SaveError, checkpoints, load, read
from support.simulation import commit, intercept
from support.states import assert_same, flip, save
from support.worlds import run_ranks


def state_at(step, rank=0):
    return {"model": {"weight": torch.full((5000,), 10.0 * step + rank)}}


def steps_in(root):
    return [checkpoint.step for checkpoint in checkpoints(root)]


@pytest.mark.parametrize("code", ["ENOSYS", "EOPNOTSUPP", "EPERM", "EXDEV"])
@pytest.mark.parametrize("call", ["link", "rename"])
def test_a_bucket_mount_is_refused_but_can_be_read(root, tmp_path, monkeypatch, call, code):
    shutil.copytree(save(tmp_path / "local", state_at(1)), root / "uploaded")
    real, number = getattr(os, call), getattr(errno, code)

    def unsupported(source, target):
        if call == "link" or os.path.isdir(source):
            raise OSError(number, os.strerror(number))
        real(source, target)

    monkeypatch.setattr(os, call, unsupported)
    with pytest.raises(SaveError, match=r"bucket mounts lack\. Use the bucket's own URL"):
        Client(root)
    assert [path for path in (root / ".ckptd").rglob("*") if path.is_file()] == []
    assert_same(read(root), state_at(1))


@pytest.mark.parametrize("home", ["root", "another root"])
def test_a_plain_copy_loads_and_survives_clean_up(root, tmp_path, home):
    original = save(root, state_at(1))
    copy = shutil.copytree(original, tmp_path / home / "copy", copy_function=shutil.copyfile)
    with Client(copy.parent, keep_last=1) as client:
        state = state_at(0)
        assert client.resume(state).step == 1
        assert_same(state, state_at(1))
        for step in (2, 3):
            client.save_async(step, state_at(step), name=original.path.name, overwrite=True)
        assert client.resume(state).step == 3
    assert steps_in(copy.parent) == [1, 3]
    load(copy, state)
    assert_same(state, state_at(1))


def test_a_step_that_was_cut_off_at_any_point_can_be_saved_again(root, tmp_path, monkeypatch):
    scenes = []

    @contextmanager
    def around(name, arguments):
        yield
        if name in ("mkdir", "pwritev", "rename", "link"):
            scenes.append(shutil.copytree(root, tmp_path / str(len(scenes))))

    save(root, {"w": torch.zeros(8, dtype=torch.uint8)}, 10)
    cut_off = SaveId(claim_run(PosixStorage(root)).number, 0)
    with pytest.MonkeyPatch.context() as patch:
        intercept(patch, around)
        commit(root, cut_off, name="step-00000020")
    monkeypatch.setattr(recovery, "_QUIET_SECONDS", -1)
    resumed = []
    for scene in scenes:
        has_all_votes = bool(list(scene.rglob("00001.index")))
        with Client(scene) as client:
            resumed.append(client.resume({"w": torch.ones(8, dtype=torch.uint8)}).step)
            again = client.save_async(20, state_at(20)).result()
        assert resumed[-1] == (20 if has_all_votes else 10)
        assert sorted(os.listdir(again)) == ["manifest.json", "model", "ranks"]
        assert os.listdir(again.path / "ranks") == ["00000.index"]
        assert_same(read(scene), state_at(20))
    assert set(resumed) == {10, 20}


def test_retention_and_a_rollback_pay_no_heed_to_timestamps(root):
    def save_with_equal_times(client, step):
        client.save_async(step, state_at(step)).result()
        for path in root.rglob("*"):
            os.utime(path, (0, 0))

    with Client(root, keep_last=2) as client:
        save_with_equal_times(client, 800)
        shutil.copytree(root / "step-00000800", root / "backup")
        for step in (900, 1000):
            save_with_equal_times(client, step)
        kept = [checkpoint.path.name for checkpoint in checkpoints(root)]
        assert kept == ["backup", "step-00000900", "step-00001000"]
        assert client.load(state_at(0), 900).step == 900
        save_with_equal_times(client, 950)
        assert client.resume(state_at(0)).step == 950
    assert_same(read(root / "step-00001000"), state_at(1000))


def _resume_with_a_stale_listing(rank, root):
    with Client(root) as client:
        for step in (1, 2):
            client.save_async(step, state_at(step, rank))
        client.wait()
        if rank == 1:
            names = PosixStorage.names
            PosixStorage.names = lambda *args: [n for n in names(*args) if n != "step-00000002"]
            assert steps_in(root) == [1]
        step = client.resume(state := state_at(0)).step
    assert_same(state, state_at(step, rank))
    return step


def test_ranks_resume_from_one_step_though_their_listings_differ(root):
    assert run_ranks(2, _resume_with_a_stale_listing, root) == [2, 2]


DAMAGE = {
    "flipped": lambda path: flip(path, -1),
    "truncated": lambda path: os.truncate(path, 5000),
    "removed": os.unlink,
}


def _resume_past_damage(rank, root, shard, damage):
    logging.getLogger("ckptd").addHandler(log := logging.handlers.BufferingHandler(100))
    with Client(root) as client:
        for step in (1, 2):
            client.save_async(step, state_at(step, rank))
        client.wait()
        if rank == 0:
            DAMAGE[damage](shard)
        dist.barrier()
        with pytest.raises(CorruptError, match=shard.name):
            client.load(state_at(0))
        report = client.resume(state := state_at(0))
    assert_same(state, state_at(1, rank))
    assert any(str(shard) in record.getMessage() for record in log.buffer)
    return report.step, report.skipped


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_that_one_rank_sees_sends_all_back_a_checkpoint(root, damage):
    latest = root / "step-00000002"
    shard = latest / "model" / "rank-00001-part-000.safetensors"
    assert run_ranks(2, _resume_past_damage, root, shard, damage) == [(1, [latest])] * 2
    [fault] = verify(find(PosixStorage(root)), lambda *_: None)
    assert str(shard) in fault
