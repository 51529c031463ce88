"""The Client's everyday use, in one process."""

import concurrent.futures
import math
import os
import shutil
import signal
import threading

import pytest
import torch

from ckptd_client import (
    CheckpointError,
    Client,
    CorruptError,
    NotFoundError,
    SaveError,
    checkpoints,
    load,
    read,
)
from support.states import assert_same, flip, frozen, save, train, training_state
from support.worlds import run_script


def steps_in(root):
    return [checkpoint.step for checkpoint in checkpoints(root)]


def test_a_resumed_run_equals_the_uninterrupted_one(root):
    state = training_state()
    with Client(root) as client:
        assert client.resume(state) is None
        train(state, 3)
        client.save_async(3, state)
        train(state, 4)
    expected = frozen(state)
    resumed = training_state(seed=1)
    with Client(root) as client:
        report = client.resume(resumed)
    assert (report.step, report.path) == (3, root / "step-00000003")
    train(resumed, 4)
    assert_same(frozen(resumed), expected)


def test_a_save_is_a_future_of_its_checkpoint(root):
    metrics = {"loss": torch.tensor(0.5, requires_grad=True), "diverged": math.inf}
    with Client(root) as client:
        future = client.save_async(7, {"x": 1}, metrics=metrics)
        assert not future.cancel()
        assert concurrent.futures.wait([future, future.staged]).not_done == set()
    assert checkpoints(root) == [future.result()]
    assert future.result().metrics == {"loss": 0.5, "diverged": math.inf}


def test_load_takes_a_step_or_the_latest(root):
    state = {"x": None}
    with Client(root) as client:
        with pytest.raises(NotFoundError, match="holds none"):
            client.load(state)
        for step in (1, 2):
            client.save_async(step, {"x": step})
        assert (client.load(state).step, state) == (2, {"x": 2})
        assert (client.load(state, step=1).step, state) == (1, {"x": 1})
        with pytest.raises(NotFoundError, match=r"no checkpoint of step 5\. Its latest: 1, 2"):
            client.load(state, step=5)


def test_the_latest_is_the_last_saved_whatever_its_name_or_time(root):
    for step in (900, 1000, 950):
        os.utime(save(root, {"x": step}, step).path, (0, 1e9 - step))
    shutil.copytree(root / "step-00000900", root / "zz-backup")
    (root / "logs").mkdir()
    (root / "logs" / "manifest.json").write_text("{}")
    assert steps_in(root) == [900, 900, 1000, 950]
    assert read(root) == {"x": 950}


def test_a_copied_checkpoint_loads_and_later_saves_follow_it(root, tmp_path):
    for step in (1, 2, 3):
        checkpoint = save(root, {"x": step}, step)
    shutil.copytree(checkpoint.path, tmp_path / "other" / "start")
    shutil.rmtree(root)
    assert read(tmp_path / "other" / "start") == {"x": 3}
    save(tmp_path / "other", {"x": 4}, 4)
    assert steps_in(tmp_path / "other") == [3, 4]


def test_saving_a_name_again_keeps_the_earlier_one_unless_asked(root):
    for step in (1, 2):
        save(root, {"x": step}, step, name="last")
    assert [c.path.name for c in checkpoints(root)] == ["last.000001-00000000", "last"]
    save(root, {"x": 3}, 3, name="last", overwrite=True)
    assert steps_in(root) == [1, 3]
    assert sorted(os.listdir(root)) == [".ckptd", "last", "last.000001-00000000"]


def test_a_folder_that_ckptd_did_not_write_is_never_touched(root):
    (root / "best").mkdir(parents=True)
    (root / "best" / "notes.txt").write_text("mine")
    checkpoint = save(root, {"x": 1}, name="best", overwrite=True)
    assert checkpoint.path == root / "best.000001-00000000"
    assert os.listdir(root / "best") == ["notes.txt"]


def test_files_are_committed_with_the_rest(root):
    files = {"config.json": b"{}", "tokenizer/merges 100%.txt": b"a b\n" * 10_000}
    checkpoint = save(root, {"x": 1}, files=files)
    assert {name: (checkpoint.path / name).read_bytes() for name in files} == files


def test_a_relative_root_and_the_umask_are_the_clients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o027)
    try:
        checkpoint = save("runs/ünï code", {"w": torch.ones(1)})
    finally:
        os.umask(before)
    assert checkpoint.path.parent == tmp_path / "runs" / "ünï code"
    modes = {(p.is_dir(), p.stat().st_mode & 0o777) for p in (tmp_path / "runs").rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}


def test_odd_item_names_stay_inside_the_checkpoint(root):
    names = ["..", "../up", "a/b", "ranks", "manifest.json", ".removed", "é" * 300, "tensors"]
    state = {name: {"__metadata__": torch.tensor(n)} for n, name in enumerate(names)}
    checkpoint = save(root, state)
    assert len(list(checkpoint.path.glob("*/*.safetensors"))) == len(names)
    assert_same(read(root), state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": -1}, "step must be"),
        ({"step": 1.5}, "step must be"),
        ({"state": torch.nn.Linear(1, 1)}, "state must be a dict"),
        ({"state": {1: 2}}, "printable strings"),
        ({"name": "../outside"}, "one folder's name"),
        ({"name": ".ckptd"}, "one folder's name"),
        ({"metrics": {"note": "good"}}, "single numbers"),
        ({"files": {"../x": b""}}, "relative path"),
        ({"files": {"/x": b""}}, "relative path"),
        ({"files": {"manifest.json": b""}}, "checkpoint itself uses"),
        ({"metrics": 0.5}, "must be a dict"),
        ({"files": {"a": b"", "a/b": b""}}, "also the name of a folder"),
        ({"files": {"x": "text"}}, "must be bytes"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_and_the_next_save_works(root, arguments, message):
    with Client(root) as client:
        with pytest.raises(SaveError, match=message):
            client.save_async(**{"step": 1, "state": {"x": 1}, **arguments})
        client.save_async(2, {"x": 2})
    assert steps_in(root) == [2]


def test_roots_that_cannot_work_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="cannot use a hdfs:// URL"):
        Client("hdfs://cluster/run")
    assert os.listdir() == []
    with pytest.raises(SaveError, match="is a checkpoint, not a root"):
        Client(save("root", {"x": 1}))

    def no_links(*_):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(os, "link", no_links)
    with pytest.raises(SaveError, match="bucket mounts"):
        Client("mounted")


def test_a_closed_client_says_so(root):
    client = Client(root)
    client.close()
    client.close()
    with pytest.raises(CheckpointError, match="closed"):
        client.save_async(1, {})


DAMAGE = {
    "flipped data": ("model/rank-00000-part-000.safetensors", lambda path: flip(path, -1)),
    "truncated": ("model/rank-00000-part-000.safetensors", lambda path: os.truncate(path, 4200)),
    "removed": ("optimizer/rank-00000-part-000.safetensors", os.unlink),
    "flipped index": ("ranks/00000.index", lambda path: flip(path, 100)),
    "flipped manifest": ("manifest.json", lambda path: flip(path, 200)),
    "no manifest": ("manifest.json", os.unlink),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_load_names_a_damaged_file_and_resume_falls_back(root, damage, caplog):
    state = training_state()
    train(state)
    expected = frozen(state)
    save(root, state, 1)
    train(state)
    latest = save(root, state, 2).path
    name, spoil = DAMAGE[damage]
    spoil(latest / name)
    with pytest.raises(CorruptError, match=name):
        load(root, training_state())
    with Client(root) as client:
        report = client.resume(state)
        assert (report.step, report.skipped) == (1, [latest])
        assert name in caplog.text
        assert_same(frozen(state), expected)
        assert client.save_async(2, state).result().path == latest
        assert client.resume(state).skipped == []


def test_resume_raises_if_every_checkpoint_is_corrupt(root):
    flip(save(root, {"x": 1}).path / "manifest.json", 0)
    with Client(root) as client, pytest.raises(CorruptError, match="Every checkpoint"):
        client.resume({"x": 0})


def test_a_second_client_does_not_outrank_the_first_ones_later_saves(root):
    with Client(root) as main:
        main.save_async(100, {"x": 100}).result()
        save(root, {"x": 150}, 150, name="best")
        for step in (200, 300):
            main.save_async(step, {"x": step}, name="best" if step == 300 else None)
    save(root, {"x": 400}, 400)
    assert steps_in(root) == [100, 150, 200, 300, 400]
    assert read(root / "best") == {"x": 300}


def test_overwriting_a_link_spares_what_it_points_to(root):
    first = save(root, {"x": 1})
    (root / "best").symlink_to(first.path.name)
    save(root, {"x": 2}, 2, name="best", overwrite=True)
    assert [read(checkpoint) for checkpoint in checkpoints(root)] == [{"x": 1}, {"x": 2}]


def test_an_empty_state_and_a_removed_root_fail_at_once(root):
    with Client(root) as client:
        with pytest.raises(SaveError, match="empty on every rank"):
            client.save_async(1, {}).result(30)
        shutil.rmtree(root)
        with pytest.raises(SaveError, match="has been removed"):
            client.save_async(2, {"x": 2}).result(30)


def test_a_client_made_before_its_process_group_is_refused(root, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CheckpointError, match="after init_process_group"):
        Client(root)
    Client(root, distributed=False).close()


def test_a_done_callback_may_wait(root, daemon):
    waited = threading.Event()
    with Client(root, socket=daemon.socket) as client:
        with daemon.paused():
            first, second = (client.save_async(step, {"x": step}) for step in (1, 2))
            first.add_done_callback(lambda _: (client.wait(), second.done() and waited.set()))
        assert waited.wait(30)


def test_a_signal_during_a_save_is_handled_after_it_and_may_save_too(root):
    class Signalling:
        def state_dict(self):
            signal.raise_signal(signal.SIGUSR1)

        def load_state_dict(self, state):
            pass

    with Client(root) as client:
        before = signal.signal(signal.SIGUSR1, lambda *_: client.save_async(2, {"x": 2}))
        try:
            client.save_async(1, {"x": Signalling()})
        finally:
            signal.signal(signal.SIGUSR1, before)
    assert steps_in(root) == [1, 2]


@pytest.mark.parametrize("overlap", [False, True])
def test_interrupts_at_any_moment_of_a_save_do_no_harm(root, overlap):
    script = """
        import random
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        chance, model, interrupts = random.Random(0), torch.nn.Linear(9, 9), 0
        with Client(sys.argv[1], overlap=sys.argv[2] == "True", timeout=20) as client:
            for step in range(100):
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 1e-3))
                    client.save_async(step, {"model": model})
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    interrupts += 1
                client.wait()
            client.save_async(100, {"model": model})
        assert interrupts and checkpoints(sys.argv[1])[-1].step == 100
    """
    result = run_script(script, root, overlap)
    assert result.returncode == 0, result.stderr


def test_ctrl_c_while_waiting_still_commits(root):
    script = """
        import time
        from ckptd_client.staging.snapshot import Snapshot
        finish = Snapshot.finish
        Snapshot.finish = lambda self: (time.sleep(0.5), finish(self))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with Client(sys.argv[1], overlap=True) as client:
            model = torch.nn.ParameterList([torch.ones(9)])
            client.save_async(1, {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            client.wait()
    """
    assert run_script(script, root).stderr.endswith("KeyboardInterrupt\n")
    assert read(root)["model"]["0"].eq(1).all()
