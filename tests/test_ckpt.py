"""The ckpt command, run as people and scripts run it."""

import math
import random
import shutil
from pathlib import Path

import pytest
import torch

from ckptd.catalog.listing import find
from ckptd.catalog.runs import claim_run
from ckptd.catalog.verify import verify
from ckptd.format.names import SaveId
from ckptd.storage import PosixStorage
from ckptd_client import Client, checkpoints
from support.commands import ckpt
from support.daemons import wait_until
from support.simulation import hand_over
from support.states import flip, save


@pytest.fixture
def run(root):
    for step, loss in [(1, 0.5), (2, 0.1), (3, math.nan), (4, 0.7)]:
        state = {"model": {"w": torch.ones(3_000_000) * step, "b": torch.ones(2)}, "epoch": 1}
        save(root, state, step, metrics={"loss": loss}, files={"notes.txt": b"hi"})
    return root


def test_ls_and_show(run):
    assert [each["metrics"]["loss"] for each in ckpt("ls", run, "--json")] == [0.5, 0.1, "nan", 0.7]
    assert "loss=0.1" in ckpt("ls", run)
    shown = ckpt("show", run, "--tensors", "--json")
    assert (shown["step"], shown["items"]["model"]) == (4, {"tensors": 2, "bytes": 12_000_008})
    text = ckpt("show", run / "step-00000002", "--tensors")
    assert all(part in text for part in ("step 2", "12.0 MB", "model.w", "notes.txt"))


def test_text_from_a_checkpoint_stays_text(root):
    save(root, {"x": 1}, name="[bold]:smile:", metrics={"\x1b[2J": 1})
    assert all(part in ckpt("ls", root) for part in ("[bold]:smile:", r"\x1b[2J=1"))


def test_verify_names_the_file_and_the_tensor(run):
    assert ckpt("verify", run).count(": sound") == 4
    [shard] = run.glob("step-00000002/model/*")
    flip(shard, 11_000_000)
    assert f"model.w in {shard}" in ckpt("verify", shard.parent.parent, code=1)
    assert [bool(each["faults"]) for each in ckpt("verify", run, "--json", code=1)] == [0, 1, 0, 0]


def test_verify_catches_any_flip_or_change_of_length(tmp_path):
    copy = shutil.copytree(Path(__file__).parent / "golden" / "version-1", tmp_path / "copy")
    files, chance = sorted(filter(Path.is_file, copy.rglob("*"))), random.Random(0)
    for _ in range(1000):
        path = chance.choice(files)
        sound = path.read_bytes()
        # A manifest's last byte is a newline, whose loss is harmless.
        at = chance.randrange(len(sound) - (path.name == "manifest.json"))
        flipped = sound[:at] + bytes([sound[at] ^ (1 << chance.randrange(8))]) + sound[at + 1 :]
        path.write_bytes(chance.choice([flipped, flipped, sound[:at], sound + b"x"]))
        [fault] = verify(find(PosixStorage(copy)), lambda *_: None)
        assert str(path) in fault
        path.write_bytes(sound)


def test_prune_gives_reasons_and_respects_pins(run):
    ckpt("pin", run / "step-00000001")
    rules = ["prune", run, "--keep-last", 1, "--keep-best", "loss"]
    reasons = [each["reasons"] for each in ckpt(*rules, "--dry-run", "--json")]
    assert reasons == [["pinned"], ["best 1 by loss"], [], ["last 1"]]
    assert len(checkpoints(run)) == 4
    ckpt("pin", run / "step-00000001", "--remove")
    assert ckpt(*rules).count("removed") == 2
    assert [checkpoint.step for checkpoint in checkpoints(run)] == [2, 4]


def test_mistakes_are_explained_and_delete_nothing(run):
    assert "say what to keep" in ckpt("prune", run, code=2)
    assert "no checkpoint has the metric" in ckpt("prune", run, "--keep-best", "los", code=2)
    assert "not a checkpoint" in ckpt("pin", run, code=1)
    assert "holds none" in ckpt("verify", run / ".ckptd", code=1)
    assert "does not exist" in ckpt("ls", run / "typo", code=2)
    assert len(checkpoints(run)) == 4


def test_recover_commits_what_has_all_its_votes(root):
    claim_run(PosixStorage(root))
    for rank in (0, 1):
        hand_over(root, SaveId(1, 0), rank)
    assert ckpt("recover", root, "--json") == {
        "committed": [str(root / "step-10")],
        "unfinished": [],
    }


def test_status_shows_saves_in_flight(root, start_daemon):
    daemon = start_daemon("HeldOptimizer")
    daemon.switch.touch()
    with Client(root, socket=daemon.socket) as client:
        client.save_async(1, {"optimizer": {"w": torch.ones(1)}})
        wait_until(daemon.fired.exists)
        text = ckpt("status", "--socket", daemon.socket)
        daemon.switch.unlink()
    assert all(part in text for part in (f"pid {daemon.pid}", str(root), "writing"))
    daemon.kill()
    assert ckpt("status", "--socket", daemon.socket, "--json", code=1) == []
