"""The commit through a crash at every step, and through races between all who may take part."""

import errno
import os
import shutil
from contextlib import contextmanager
from functools import partial

import pytest

from ckptd.catalog import recovery
from ckptd.catalog.commit import Abort, Commit, SaveFolder
from ckptd.catalog.listing import entries
from ckptd.catalog.pruning import is_pinned, remove, set_pinned
from ckptd.catalog.runs import claim_run, sees_run
from ckptd.catalog.watch import Published, Watch
from ckptd.format.checksums import digest
from ckptd.format.index import Attachment, decode_index
from ckptd.format.names import SaveId
from ckptd.format.retention import Policy
from ckptd.format.tally import Tally
from ckptd.storage import PosixStorage
from support.scenarios import (
    FIRST,
    NEXT_RUN,
    SECOND,
    SEEDS,
    THIRD,
    WAYS,
    check_next_run,
    check_recovery,
    race,
    recover,
)
from support.simulation import (
    Disk,
    Interleaving,
    commit,
    hand_over,
    intercept,
    see_through,
    whole_saves,
)


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    monkeypatch.setattr(recovery, "_QUIET_SECONDS", -1)


@pytest.fixture
def claimed(root):
    claim_run(PosixStorage(root))
    return root


@pytest.mark.parametrize("aftermath", ["crash", "power_loss", "power_loss_with_names"])
@pytest.mark.parametrize("way", WAYS)
def test_a_crash_at_any_step_tears_nothing_and_loses_nothing(root, tmp_path, way, aftermath):
    disk, acknowledged, scenes = Disk(root), [], []

    def take_scene():
        scenes.append((tmp_path / str(len(scenes)), acknowledged[-1]))
        getattr(disk, f"after_{aftermath}")(scenes[-1][0])

    @contextmanager
    def around(name, arguments):
        yield
        if name == "fsync":
            disk.note_sync(arguments[0])
        if acknowledged and name != "listdir":
            take_scene()

    with pytest.MonkeyPatch.context() as patch:
        intercept(patch, around)
        claim_run(PosixStorage(root))
        for save_id in (FIRST, SECOND):
            assert isinstance(commit(root, save_id, **WAYS[way]), Published)
            acknowledged.append(save_id)
    take_scene()
    disk.close()

    seen = set()
    for scene, last_acknowledged in scenes:
        seen.add(check_recovery(scene, way, last_acknowledged))
        assert not list(scene.glob("*/.removed"))
        check_next_run(scene, way)
    assert len(scenes) > 40
    assert {(FIRST, FIRST), (SECOND, SECOND)} <= seen


@pytest.mark.parametrize("way", WAYS)
def test_daemons_a_recoverer_and_retention_may_race_in_any_order(tmp_path, monkeypatch, way):
    endings = set()

    @contextmanager
    def around(name, arguments):
        interleaving.maybe_switch()
        yield

    interleaving = Interleaving(0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    intercept(monkeypatch, around)
    for seed in SEEDS:
        root, interleaving = tmp_path / str(seed), Interleaving(seed)
        endings.add(len(race(root, way, interleaving)))
        assert "name" not in WAYS[way] or entries(PosixStorage(root))[-1].path.name == "last", seed
        shutil.rmtree(root)
    assert endings == {2, 3}


def test_a_second_hand_over_writes_nothing(claimed):
    def files():
        return {path: path.stat().st_ino for path in claimed.rglob("*")}

    hand_over(claimed, FIRST, 0)
    voted = files()
    hand_over(claimed, FIRST, 0)
    assert files() == voted
    commit(claimed, FIRST)
    published = files()
    hand_over(claimed, FIRST, 0)
    assert files() == published


def counted(save):
    tally = Tally(save.id)
    for rank in range(2):
        hand_over(save.storage.root, save.id, rank)
        ballot, tally.listings[ballot.listing], digest = save.read_vote(rank)
        tally.add(ballot, digest)
    return tally.manifest()


def test_a_slow_daemon_does_not_revive_a_published_save(claimed):
    manifest = counted(save := SaveFolder(PosixStorage(claimed), FIRST))
    save.commit(manifest)
    save.storage.move(save.draft, manifest.name)
    with pytest.raises(FileNotFoundError):
        save.commit(manifest)
    assert not (claimed / save.draft).exists()


def test_the_first_outcome_is_what_everyone_is_told_for_good(claimed):
    manifest = counted(aborted := SaveFolder(PosixStorage(claimed), FIRST))
    assert aborted.abort("first") == aborted.commit(manifest) == Abort("first")
    commit(claimed, SECOND)
    commit(claimed, THIRD, Policy(keep_last=1))
    recover(claimed)
    assert whole_saves(claimed) == [THIRD]
    assert SaveFolder(PosixStorage(claimed), SECOND).abort("late") == Commit("step-11")
    assert commit(claimed, FIRST) == Abort("first")


def test_a_latecomer_displaces_and_prunes_nothing_newer(claimed):
    commit(claimed, NEXT_RUN, name="last")
    late = commit(claimed, FIRST, Policy(keep_last=1), name="last", overwrite=True)
    assert late.folder == f"last.{FIRST}"
    assert whole_saves(claimed) == [FIRST, NEXT_RUN]


def test_a_deletion_spares_whatever_takes_the_name_meanwhile(claimed, monkeypatch):
    commit(claimed, FIRST, name="last")
    remove(PosixStorage(claimed), "last", SECOND)
    assert whole_saves(claimed) == [FIRST]
    rename = os.rename

    def save_again_first(*args, **options):
        monkeypatch.undo()
        commit(claimed, SECOND, name="last")
        rename(*args, **options)

    monkeypatch.setattr(os, "rename", save_again_first)
    remove(PosixStorage(claimed), "last", FIRST)
    assert whole_saves(claimed) == [SECOND]


def test_a_root_is_not_empty_because_its_checkpoint_vanished(claimed, monkeypatch):
    commit(claimed, FIRST)
    read = PosixStorage.read

    def replace_first(*args):
        monkeypatch.undo()
        commit(claimed, SECOND, Policy(keep_last=1))
        return read(*args)

    monkeypatch.setattr(PosixStorage, "read", replace_first)
    assert [entry.id for entry in entries(PosixStorage(claimed))] == [SECOND]


def test_an_unfinished_save_is_left_until_its_deadline_and_then_removed(claimed, monkeypatch):
    hand_over(claimed, FIRST, 0)
    assert recover(claimed) == [FIRST]
    save = SaveFolder(PosixStorage(claimed), FIRST)
    assert (save.voters(), save.outcome()) == ({0}, None)
    monkeypatch.setattr(recovery.time, "time", lambda: save.last_beat().time + 1000)
    assert recover(claimed) == [FIRST]
    assert isinstance(save.outcome(), Abort)
    assert os.listdir(claimed / ".ckptd" / "saves") == []


def test_unfinished_saves_are_all_watched_at_once(claimed, monkeypatch):
    naps = []
    monkeypatch.setattr(recovery, "_QUIET_SECONDS", 10)
    monkeypatch.setattr(recovery, "Watch", partial(Watch, clock=lambda: len(naps)))
    monkeypatch.setattr(recovery.time, "sleep", naps.append)
    for save_id in (FIRST, SECOND, THIRD):
        hand_over(claimed, save_id, 0)
    assert recover(claimed) == [FIRST, SECOND, THIRD]
    assert len(naps) == 11


def once_after(monkeypatch, method, act):
    """Somebody else acts just after the next call of a Storage method."""
    real = getattr(PosixStorage, method)

    def call(*args):
        monkeypatch.setattr(PosixStorage, method, real)
        result = real(*args)
        act()
        return result

    monkeypatch.setattr(PosixStorage, method, call)


def test_a_hand_over_writes_nothing_if_the_save_is_published_as_it_looks(claimed, monkeypatch):
    counted(save := SaveFolder(PosixStorage(claimed), FIRST))
    once_after(monkeypatch, "read", partial(see_through, claimed, FIRST))
    assert not save.begin(0, timeout=60)
    assert whole_saves(claimed) == [FIRST]
    assert os.listdir(claimed / ".ckptd" / "saves") == []


def test_a_manifest_does_not_revive_a_save_that_is_published_meanwhile(claimed, monkeypatch):
    manifest = counted(save := SaveFolder(PosixStorage(claimed), FIRST))
    once_after(monkeypatch, "sync", partial(see_through, claimed, FIRST))
    with pytest.raises(FileNotFoundError):
        save.commit(manifest)
    assert os.listdir(claimed / ".ckptd" / "saves") == []


def test_an_outcome_stands_though_its_link_reported_failure(claimed, monkeypatch):
    manifest = counted(save := SaveFolder(PosixStorage(claimed), FIRST))
    link = os.link

    def lose_the_reply(*args):
        link(*args)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "link", lose_the_reply)
    assert save.commit(manifest) == Commit(manifest.name)


def test_run_claims_outlast_their_checkpoints(root):
    runs = []
    for _ in range(3):
        runs.append(claim_run(PosixStorage(root)))
        commit(root, SaveId(runs[-1].number, 0), Policy(keep_last=1))
        recover(root)
    assert whole_saves(root) == [SaveId(3, 0)]
    assert all(sees_run(PosixStorage(root), run) for run in runs)


@pytest.fixture
def disk(root, monkeypatch):
    """Knows what has been synced, in a root that has been claimed."""
    disk = Disk(root)
    monkeypatch.setattr(os, "fsync", disk.note_sync)
    claim_run(PosixStorage(root))
    yield disk
    disk.close()


def test_a_power_loss_spares_claims_outcomes_and_pins(root, disk, tmp_path):
    run = claim_run(PosixStorage(root))
    set_pinned(root / (folder := commit(root, FIRST).folder), True)
    SaveFolder(PosixStorage(root), SECOND).abort("final")
    disk.after_power_loss(tmp_path / "scene")
    scene = PosixStorage(tmp_path / "scene")
    assert sees_run(scene, run)
    assert SaveFolder(scene, SECOND).outcome() == Abort("final")
    assert is_pinned(scene, folder)


def test_a_power_loss_spares_the_files_passed_with_a_save(root, disk, tmp_path):
    counted(save := SaveFolder(PosixStorage(root), FIRST))
    index, _ = decode_index(save.storage.read(f"{save.draft}/ranks/00000.index"), "")
    index.attachments["notes/deep/hello.txt"] = Attachment(5, digest(b"hello"))
    save.write_attachment("notes/deep/hello.txt", b"hello")
    save.vote(index)
    folder = see_through(root, FIRST).folder
    disk.after_power_loss(tmp_path / "scene")
    assert (tmp_path / "scene" / folder / "notes/deep/hello.txt").read_bytes() == b"hello"


def test_an_overwrite_is_finished_after_a_power_loss(root, disk, tmp_path):
    commit(root, FIRST, name="last")
    for rank in range(2):
        hand_over(root, SECOND, rank, name="last", overwrite=True)
    with pytest.MonkeyPatch.context() as patch:
        once_after(patch, "move", partial(disk.after_power_loss_with_names, tmp_path / "scene"))
        see_through(root, SECOND)
    recover(tmp_path / "scene")
    assert whole_saves(tmp_path / "scene") == [SECOND]


def test_a_checkpoint_is_unlisted_for_good_before_any_of_it_is_deleted(
    root, disk, tmp_path, monkeypatch
):
    folder, rmtree, listings = commit(root, FIRST).folder, shutil.rmtree, []

    def lose_power_first(*args, **options):
        disk.after_power_loss(scene := tmp_path / str(len(listings)))
        listings.append(entries(PosixStorage(scene)))
        rmtree(*args, **options)

    monkeypatch.setattr(shutil, "rmtree", lose_power_first)
    remove(PosixStorage(root), folder, FIRST)
    assert listings == [[], []]
