"""Files that have not changed are not written again."""

import shutil

import pytest
import torch
from torch import nn

from ckptd_client import Client, checkpoints, read
from support.commands import ckpt
from support.states import assert_same, flip, save
from support.worlds import run_ranks


def mostly_frozen():
    model = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(10)))
    model.requires_grad_(False)[4].requires_grad_()
    return model


def bytes_not_in(checkpoint, earlier):
    known = {path.stat().st_ino for path in earlier.path.rglob("*")}
    files = [path.stat() for path in checkpoint.path.rglob("*") if path.is_file()]
    return sum(status.st_size for status in files if status.st_ino not in known)


def test_later_saves_write_what_changed_and_each_stands_alone(root, tmp_path):
    model, saved = mostly_frozen(), []
    for steps in ([1, 2], [3]):
        with Client(root) as client:
            for step in steps:
                model[4].weight.data += 1
                saved.append(client.save_async(step, {"model": model}).result())
    assert [4e6 < bytes_not_in(later, saved[0]) < 4.4e6 for later in saved[1:]] == [True, True]
    shutil.copytree(saved[2], tmp_path / "copy")
    for earlier in saved[:2]:
        shutil.rmtree(earlier)
    for path in (root, tmp_path / "copy"):
        assert_same(read(path)["model"], model.state_dict())


@pytest.mark.parametrize("changed_in", ["memory", "storage"])
def test_a_file_that_differs_in_one_bit_is_not_linked_forward(root, changed_in):
    state = {"model": {"w": torch.zeros(1_000_000)}}
    with Client(root) as client:
        first, second = (client.save_async(step, state).result() for step in (1, 2))
        assert bytes_not_in(second, first) < 10_000
        if changed_in == "memory":
            state["model"]["w"][500_000] = 1e-45
        else:
            flip(next(second.path.glob("model/*")), 2_000_000)
        assert bytes_not_in(client.save_async(3, state).result(), second) > 4e6
    assert_same(read(root), state)
    found = ckpt("verify", root, "--json", code=int(changed_in == "storage"))
    assert [bool(each["faults"]) for each in found] == [changed_in == "storage"] * 2 + [False]


def _save_copies(rank, root):
    save(root, {"same": {"w": torch.ones(1_000_000)}, "own": {"w": torch.full((1_000_000,), rank)}})


def test_equal_copies_on_one_node_are_stored_once(root):
    run_ranks(3, _save_copies, root)
    files = {item: {p.stat().st_ino for p in root.glob(f"*/{item}/*")} for item in ("same", "own")}
    assert (len(files["same"]), len(files["own"])) == (1, 3)
    assert [read(root, rank=rank)["own"]["w"][0] for rank in range(3)] == [0, 1, 2]
    assert "sound" in ckpt("verify", root)


def test_a_bucket_copies_on_the_server_but_never_damage(bucket, server):
    model = mostly_frozen()
    with Client(bucket, keep_last=1) as client:
        for step in range(4):
            model[4].weight.data += 1
            checkpoint = client.save_async(step, {"model": model}).result()
            assert_same(read(bucket)["model"], model.state_dict())
            if step == 2:
                server.flip(checkpoint.path / "model/rank-00000-part-000.safetensors", 20_000_000)
    assert len(checkpoints(bucket)) == 1
