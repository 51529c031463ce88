"""The adapter with DCP's signatures."""

import inspect
import os
import shutil
from concurrent.futures import Future

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncSaveResponse
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckptd_client import CheckpointError, MismatchError, SaveError, read
from ckptd_client.integrations import dcp
from support.daemons import segments
from support.states import assert_same
from support.worlds import run_ranks, run_script

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def closing():
    yield
    dcp.close()


@pytest.mark.parametrize("name", ["async_save", "save", "load"])
def test_the_signatures_are_stock(name):
    ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (dcp, stock))
    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


class App:
    """As in torch's own recipe."""

    def __init__(self, seed, sharded):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 300), nn.Linear(300, 3))
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        wrap = nn.parallel.DistributedDataParallel
        self.model = fully_shard(model, mesh=mesh) if sharded else wrap(model)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def train(self, steps):
        for step in steps:
            self.model(torch.full((2, 64), step + dist.get_rank() / 2)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return [
            p.full_tensor() if hasattr(p, "full_tensor") else p for p in self.model.parameters()
        ]

    def state_dict(self):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **parts)


def _resume(rank, folder, sharded):
    (app := App(0, sharded)).train(range(3))
    stock.save({"app": app, "step": 3}, checkpoint_id=folder / "stock")
    response = dcp.async_save({"app": app, "step": 3}, checkpoint_id=folder / "ours")
    expected = app.train(range(3, 6))
    assert isinstance(response, Future)
    assert isinstance(response, AsyncSaveResponse)
    response.staging_completion.result()
    assert response.upload_completion.result().path == folder / "ours"
    for name in ("ours", "stock"):
        dcp.load(state := {"app": App(1, sharded), "step": 0}, checkpoint_id=folder / name)
        assert_same(state["app"].train(range(state["step"], 6)), expected)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_resumed_run_equals_the_unbroken_one_and_replicas_are_written_once(tmp_path, sharded):
    run_ranks(2, _resume, tmp_path, sharded)
    written = sum(path.stat().st_size for path in tmp_path.glob("ours/app/*"))
    assert written < 1.1 * 3 * 4 * (65 * 300 + 301 * 3)


def _save_stage(rank, path):
    loader = {f"dp_rank_{rank}": bytes([rank]), "ranks": 2}
    dcp.save({f"stage{rank}.w": torch.full((3,), rank), "loader": loader}, checkpoint_id=path)


def test_ranks_may_hold_different_keys(tmp_path):
    run_ranks(2, _save_stage, tmp_path / "ck")
    state = {"stage1.w": torch.zeros(3).long(), "loader": {"dp_rank_1": b"", "ranks": 0}}
    dcp.load(state, checkpoint_id=tmp_path / "ck")
    assert_same(
        state, {"stage1.w": torch.full((3,), 1), "loader": {"dp_rank_1": b"\1", "ranks": 2}}
    )
    state["new"] = torch.zeros(1)
    with pytest.raises(MismatchError):
        dcp.load(state, checkpoint_id=tmp_path / "ck")
    partial = stock.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, storage_reader=stock.FileSystemReader(tmp_path / "ck"), planner=partial)


def _save_as_nemo_does(rank, folder, sockets, temporary):
    os.environ["CKPTD_SOCKET"] = str(sockets[rank])
    held = []
    for step in range(7):
        parent = folder / temporary.format(step)
        saves = [
            dcp.async_save(
                {n: {"w": torch.full((size,), step)}}, checkpoint_id=parent / "policy" / n
            )
            for n, size in [("weights", 100_000), ("optimizer", 200_000)]
        ]
        for save in saves:
            save.upload_completion.result()
        if rank == 0:  # With no barrier, so the other node may not have seen the commit yet.
            parent.rename(folder / f"step_{step}")
        dist.barrier()
        held.append(set(segments()))
    dcp.close()
    return held


@pytest.mark.parametrize("temporary", ["tmp_step_{}", "tmp"])
def test_each_save_may_have_a_new_parent_that_is_renamed_at_once(tmp_path, start_daemon, temporary):
    sockets = [start_daemon().socket for _ in range(2)]
    for held in run_ranks(2, _save_as_nemo_does, tmp_path / "run", sockets, temporary):
        assert len(set.union(*held)) <= 6
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [
        f"step_{n}" for n in range(7)
    ]
    for step in range(7):
        assert read(tmp_path / f"run/step_{step}/policy/weights")["weights"]["w"].eq(step).all()


def test_saves_take_the_place_of_a_checkpoint_and_keep_other_files(tmp_path, shared_daemon):
    stock.save({"w": torch.zeros(1)}, checkpoint_id=(path := tmp_path / "last"))
    mine = ["scheduler.pt", "tensors/config.json"]
    (path / "tensors").mkdir()
    for name in mine:
        (path / name).write_text("mine")
    (tmp_path / "link").symlink_to(path)
    for _ in range(2):
        dcp.save({"w": torch.ones(1)}, storage_writer=stock.FileSystemWriter(tmp_path / "link"))
        with shared_daemon.paused():
            saves = [dcp.async_save({"n": n}, checkpoint_id=path) for n in range(3)]
        assert {save.result().path for save in saves} == {path}
    assert read(path) == {"n": 2}
    files = {str(each.relative_to(path)) for each in path.rglob("*") if each.is_file()}
    assert files == {"manifest.json", "ranks/00000.index", *mine}
    assert sorted(each.name for each in tmp_path.iterdir()) == [".ckptd", "last", "link"]


def test_a_path_that_is_more_than_a_checkpoints_is_refused(tmp_path, shared_daemon, monkeypatch):
    dcp.save({"n": 1}, checkpoint_id=tmp_path / "run" / "first")
    (tmp_path / "work").mkdir()
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path / "work")
    with shared_daemon.paused():
        dcp.async_save({"n": 2}, checkpoint_id=tmp_path / "run" / "next")
        for name in ("run", "work", "file", "run/next/inner"):
            with pytest.raises(SaveError, match=name):
                dcp.async_save({"n": 3}, checkpoint_id=tmp_path / name)


def test_a_parent_may_go_between_saves_and_no_key_goes_unreported(tmp_path):
    for name in "ab":
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        dcp.save({"m": {"x": name}}, checkpoint_id=tmp_path / "run" / name)
    with pytest.raises(MismatchError, match=r"m\.y"):
        dcp.load({"m": {"x": 0, "y": 0}}, checkpoint_id=tmp_path / "run" / "b")


def test_what_cannot_be_honoured_is_refused(tmp_path):
    class Planner(stock.DefaultSavePlanner):
        pass

    (tmp_path / "taken").touch()
    for options in (
        {},
        {"checkpoint_id": tmp_path / "a", "planner": Planner()},
        {"storage_writer": stock.HuggingFaceStorageWriter(str(tmp_path / "a"))},
        {"storage_writer": stock.FileSystemWriter(tmp_path, overwrite=False)},
    ):
        with pytest.raises(CheckpointError):
            dcp.save({"n": 1}, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_a_failure_that_nobody_saw_is_raised_once(tmp_path, start_daemon, monkeypatch):
    daemon = start_daemon("FullDisk")
    monkeypatch.setenv("CKPTD_SOCKET", str(daemon.socket))
    daemon.switch.touch()
    dcp.async_save({"w": torch.ones(1)}, checkpoint_id=tmp_path / "a")
    with pytest.raises(SaveError, match="No space"):
        dcp.close()


def test_a_script_that_just_ends_commits_and_leaves_no_memory(tmp_path, shared_daemon):
    script = """
        from ckptd_client.integrations import dcp
        dcp.async_save({"w": torch.ones(1)}, checkpoint_id=sys.argv[1])
        assert not {"transformers", "lightning", "megatron", "torchtitan"} & set(sys.modules)
    """
    result = run_script(script, tmp_path / "step-5")
    assert (result.returncode, result.stderr) == (0, "")
    assert_same(read(tmp_path / "step-5"), {"w": torch.ones(1)})
    assert str(tmp_path) not in str(shared_daemon.status().kept)
