"""What is kept, what goes, and what a reader sees meanwhile."""

import math
import os
import shutil

import pytest
import torch

from ckptd.catalog.pruning import set_pinned
from ckptd.format.retention import Candidate, Policy, reasons_to_keep
from ckptd.storage import PosixStorage
from ckptd_client import Best, Client, NotFoundError, SaveError, checkpoints, follow, read
from support.daemons import wait_until
from support.states import save
from support.worlds import run_ranks


def names_in(root):
    return sorted(name.removeprefix("step-").lstrip("0") for name in os.listdir(root))[1:]


def save_steps(root, steps, **policy):
    with Client(root, **policy) as client:
        for step in steps:
            client.save_async(step, {"x": torch.tensor(step)})


LOSSES = {10: 0.5, 20: math.nan, 30: 0.1, 40: None, 50: 0.9, 60: 0.1, 70: 0.7}


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (Policy(), list(LOSSES)),
        (Policy(keep_last=2), [60, 70]),
        (Policy(keep_every=30), [30, 60, 70]),
        (Policy(keep_best=Best("loss")), [60, 70]),
        (Policy(keep_best=Best("loss", 3)), [10, 30, 60, 70]),
        (Policy(keep_best=Best("loss", 3, "max")), [10, 50, 70]),
        (Policy(keep_best=Best("loss", 6)), [10, 30, 40, 50, 60, 70]),
        (Policy(2, Best("loss", 1, "max"), 40), [40, 50, 60, 70]),
    ],
    ids=str,
)
def test_each_rule_keeps_its_own(policy, kept):
    saved = [Candidate(step, {"loss": loss} if loss else {}) for step, loss in LOSSES.items()]
    reasons = reasons_to_keep(saved, policy)
    assert [each.step for each, why in zip(saved, reasons, strict=True) if why] == kept


@pytest.mark.parametrize(
    "options", [{"keep_last": 0}, {"keep_every": 1.5}, {"keep_best": "loss"}], ids=str
)
def test_a_rule_that_makes_no_sense_is_refused(root, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Client(root, **options)


def test_a_backup_and_later_steps_are_spared(root):
    shutil.copytree(save(root, {"x": 0}, 800).path, root / "step-00000001")
    (root / "step-00000002").mkdir()
    save_steps(root, [900, 1000], keep_last=2)
    assert names_in(root) == ["1", "1000", "2", "900"]
    save_steps(root, [950], keep_last=2)
    assert [checkpoint.step for checkpoint in checkpoints(root)] == [800, 900, 1000, 950]


def test_the_best_is_remembered_across_restarts(root):
    for step, loss in LOSSES.items():
        with Client(root, keep_best=Best("loss", 2)) as client:
            client.save_async(step, {"x": step}, metrics={"loss": loss} if loss else None)
    assert names_in(root) == ["30", "60", "70"]


def test_a_pin_holds_against_retention_overwrite_and_remove(root):
    set_pinned(save(root, {"x": 1}, name="first").path, True)
    with Client(root, keep_last=1) as client:
        client.remove("first")
        client.save_async(2, {"x": 2}, name="first", overwrite=True)
    [pinned, _] = checkpoints(root)
    set_pinned(pinned.path, False)
    save_steps(root, [3], keep_last=1)
    assert names_in(root) == ["3"]


def test_a_failed_save_prunes_nothing_and_stops_a_removal(root, start_daemon, caplog):
    daemon = start_daemon("FullDisk")
    daemon.switch.touch()
    save_steps(root, [1, 2])
    with Client(root, keep_last=1, socket=daemon.socket) as client:
        failing = client.save_async(3, {"x": torch.ones(1)})
        client.remove("step-00000001")
        assert isinstance(failing.exception(), SaveError)
        client.remove("step-00000002")
    assert names_in(root) == ["1", "2"]
    assert "is kept" in caplog.text


def test_remove_waits_for_earlier_saves_and_spares_later_ones(root, daemon):
    save(root, {"x": 1}, name="old")
    with Client(root, socket=daemon.socket) as client, daemon.paused():
        client.save_async(2, {"x": 2}, name="best")
        client.remove("old")
        client.remove("best")
        client.save_async(3, {"x": 3}, name="best")
        assert names_in(root) == ["old"]
    assert [read(checkpoint) for checkpoint in checkpoints(root)] == [{"x": 3}]


def _two_nodes(rank, root, sockets):
    save_steps(root, range(1, 9), keep_last=2, keep_every=3, socket=sockets[rank])


def test_retention_across_two_daemons(root, start_daemon):
    run_ranks(2, _two_nodes, root, [start_daemon().socket, start_daemon().socket])
    assert names_in(root) == ["3", "6", "7", "8"]


def test_follow_yields_each_checkpoint_once(root):
    followed = follow(root, poll_seconds=0.01, timeout=0.2)
    save_steps(root, [1, 2])
    assert next(followed).step == 1
    shutil.copytree(root / "step-00000001", root / "backup")
    for step in (3, 4):
        save(root, {"x": step}, step, name="last")
    assert [checkpoint.step for checkpoint in followed] == [2, 3, 4]


def test_a_checkpoint_pruned_under_a_reader_is_not_found_and_not_corrupt(root, monkeypatch):
    save_steps(root, [1])
    read_into = PosixStorage.read_into

    def prune_first(self, *args, **options):
        if self.root.name == "step-00000001":
            save_steps(root, [2], keep_last=1)
        return read_into(self, *args, **options)

    monkeypatch.setattr(PosixStorage, "read_into", prune_first)
    with pytest.raises(NotFoundError, match="removed or replaced"):
        read(root)
    save_steps(root, [1])
    with Client(root) as client:
        report = client.resume({"x": torch.tensor(0)})
    assert (report.step, report.skipped) == (2, [])


def test_a_misspelt_metric_deletes_nothing_and_says_so(root, caplog):
    with Client(root, keep_best=Best("val_loss")) as client:
        for step in range(3):
            client.save_async(step, {"x": 1}, metrics={"val/loss": step})
    assert len(checkpoints(root)) == 3
    assert caplog.text.count("none has the metric 'val_loss', only ['val/loss']") == 1


def test_a_step_that_is_saved_twice_takes_one_place(root):
    with Client(root, keep_last=2) as client:
        for step in (10, 20, 30, 30):
            client.save_async(step, {"x": 1})
    assert [checkpoint.step for checkpoint in checkpoints(root)] == [20, 30, 30]


def test_one_checkpoint_that_cannot_be_deleted_keeps_no_other(root, caplog):
    with Client(root, keep_last=1) as client:
        stuck = client.save_async(1, {"x": 1}).result().path
        (stuck / ".removed").mkdir()  # As a read-only folder would be, for any user but root.
        for step in (2, 3):
            client.save_async(step, {"x": 1})
    assert [checkpoint.step for checkpoint in checkpoints(root)] == [1, 3]
    assert f"{stuck.name} could not be removed" in caplog.text
    assert not list((root / ".ckptd" / "saves").iterdir())


def test_a_checkpoint_is_never_mistaken_for_the_one_that_took_its_name(root):
    with Client(root) as client:
        client.save_async(1, {"x": 1}, name="last").result()
        first = next(follow(root))
        second = client.save_async(2, {"x": 2}, name="last").result()
        client.save_async(3, {"x": 3}, name="last", overwrite=True)
    assert read(first) == {"x": 1}
    with pytest.raises(NotFoundError, match="step 2"):
        read(second)


def test_removing_a_name_twice_spares_what_it_displaced(root, caplog):
    with Client(root) as client:
        for step in (1, 2):
            client.save_async(step, {"x": 1}, name="last")
        client.remove("last")
        client.remove("last")
    assert [checkpoint.step for checkpoint in checkpoints(root)] == [1]
    assert "was not removed" in caplog.text


def test_a_later_commit_clears_away_a_dead_runs_unfinished_save(root):
    with Client(root) as client:
        unfinished = root / ".ckptd" / "saves" / "000009-00000000"
        unfinished.mkdir()
        (unfinished / "beat").write_text('{"time": 0, "timeout": 600}')
        client.save_async(1, {"x": 1})
    wait_until(lambda: not unfinished.exists())
