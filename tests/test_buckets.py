"""A root in an object store, through the library and the commands."""

import os
import time

import pytest
import torch

from ckptd.storage import open_storage
from ckptd_client import (
    CheckpointError,
    Client,
    NotFoundError,
    SaveError,
    Sharded,
    average,
    checkpoints,
    convert,
    diff,
    follow,
    load,
    read,
)
from ckptd_client.integrations import dcp
from support.buckets import KEY_ID, SECRET
from support.commands import ckpt
from support.states import assert_same, frozen, save, train, training_state
from support.worlds import run_ranks, run_script


def steps_in(root):
    return [checkpoint.step for checkpoint in checkpoints(root)]


def test_a_run_saves_resumes_and_keeps_the_last(bucket, server, daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = training_state()
    with Client(bucket, keep_last=2, socket=daemon.socket) as client:
        assert client.resume(state) is None
        for step in range(1, 5):
            train(state)
            client.save_async(step, state, files={"notes.txt": b"hi"})
    expected = frozen(state)
    with Client(bucket, socket=daemon.socket) as client:
        fresh = training_state(1)
        assert client.resume(fresh).step == 4
    assert_same(frozen(fresh), expected)
    assert steps_in(bucket) == [c.step for c in follow(bucket, timeout=0)] == [3, 4]
    keys = server.keys(bucket)
    assert {key.partition(".0")[0] for key in keys if key[0] != "."} == {
        "step-00000003",
        "step-00000004",
    }
    assert not [key for key in keys if key.startswith(".ckptd/saves")]
    assert not list(tmp_path.glob("s3*"))
    stored = b"".join(open_storage(bucket).read(key) for key in keys)
    for secret in (KEY_ID, SECRET):
        assert secret.encode() not in stored + daemon.log().encode()


GRID = torch.arange(12e6).view(3000, 4000)


def _save_rows(rank, bucket, sockets):
    rows = Sharded(GRID.shape, [((1500 * rank, 0), GRID[1500 * rank : 1500 * (rank + 1)])])
    with Client(bucket, socket=sockets[rank]) as client:
        client.save_async(1, {"grid": rows}).result()
        with pytest.raises(SaveError, match="disagree on the name"):
            client.save_async(2, {"grid": rows}, name=f"rank-{rank}").result()


def _load_columns(rank, bucket):
    mine = torch.zeros(3000, 1000)
    load(bucket, {"grid": Sharded(GRID.shape, [((0, 1000 * rank), mine)])})
    assert_same(mine, GRID[:, 1000 * rank : 1000 * (rank + 1)])


def test_two_nodes_commit_together_and_load_on_another_layout(bucket, server, start_daemon):
    run_ranks(2, _save_rows, bucket, [start_daemon().socket for _ in range(2)])
    run_ranks(3, _load_columns, bucket)
    assert not [key for key in server.keys(bucket) if key.startswith("rank-")]


def test_names_overwriting_and_removal(bucket):
    with Client(bucket) as client:
        for step, overwrite in [(1, False), (2, False), (3, True)]:
            client.save_async(step, {"x": step}, name="last", overwrite=overwrite)
        client.wait()
        assert (steps_in(bucket), read(f"{bucket}/last")) == ([1, 3], {"x": 3})
        client.remove("last")
    assert steps_in(bucket) == [1]


def test_resume_passes_over_damage_and_the_commands_work(bucket, server):
    saved = [save(bucket, {"model": {"w": torch.full((9,), n)}}, n) for n in (1, 2, 3)]
    server.flip(saved[2].path / "model/rank-00000-part-000.safetensors", -1)
    with Client(bucket) as client:
        report = client.resume({"model": {"w": torch.zeros(9).long()}})
    assert (report.step, report.skipped) == (2, [saved[2].path])
    assert "model.w in s3://" in ckpt("verify", bucket, code=1)
    assert ckpt("show", f"{bucket}/step-00000002", "--json")["path"] == str(saved[1].path)
    ckpt("pin", f"{bucket}/step-00000001")
    ckpt("prune", bucket, "--keep-last", 1)
    assert [(e["step"], e["pinned"]) for e in ckpt("ls", bucket, "--json")] == [
        (1, True),
        (3, False),
    ]
    assert "Nothing to recover" in ckpt("recover", bucket)
    assert "holds none" in ckpt("ls", f"{bucket}-typo", code=1)
    with pytest.raises(NotFoundError):
        read(saved[1])


@pytest.mark.parametrize("to", ["hf", "dcp", "torch", "ckptd"])
def test_conversions_read_and_write_buckets(bucket, tmp_path, to):
    for step in (1, 3):
        save(bucket, {"model": {"w": torch.full((5_000_000,), float(step))}}, step)
    dest = average(bucket, f"{bucket}-mean", to=to)
    assert read(convert(dest, tmp_path / "back", to="hf"))["model"]["w"].eq(2).all()
    assert not diff(dest, tmp_path / "back")
    with pytest.raises(CheckpointError, match="already exists"):
        convert(bucket, dest, to=to)
    with pytest.raises(CheckpointError, match="cannot replace"):
        convert(bucket, dest, to="hf", overwrite=True)


def test_two_conversions_cannot_mix_their_files(bucket, server):
    save(bucket, {"model": {"w": torch.ones(3)}})
    dest, refusals = f"{bucket}/models/out", []

    def write_too(*_):
        refusals.append(ckpt("convert", bucket, dest, "--to", "dcp", code=1))

    convert(bucket, dest, to="hf", progress=write_too)
    assert "is being written" in refusals[0]
    assert server.keys(f"{bucket}/models") == ["out/model.safetensors"]


def test_a_copy_under_a_removed_name_is_not_deleted(bucket, server):
    state = {"w": torch.ones(3)}
    with Client(bucket, keep_last=1) as client:
        removed, _ = (client.save_async(step, state).result().path for step in (1, 2))
    with pytest.raises(CheckpointError, match="Choose another name"):
        convert(bucket, removed, to="ckptd")
    time.sleep(1.1)  # A store's times are in whole seconds.
    open_storage(removed).put("manifest.json", b"from a backup", via="")
    with Client(bucket) as client:
        assert client.resume(state).step == 2
    assert server.keys(removed) == ["manifest.json"]


@pytest.mark.parametrize("name", ["what?", "back\\slash"])
def test_a_name_that_no_url_can_hold_is_refused(bucket, name):
    with Client(bucket) as client, pytest.raises(SaveError, match="a bucket cannot take"):
        client.save_async(1, {"w": torch.ones(3)}, name=name).result()


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:9"),
        ("AWS_ENDPOINT_URL", "http://me:hunter2@127.0.0.1:9"),
        ("AWS_SESSION_TOKEN", "hunter2\nmore"),
        ("CKPTD_REQUEST_SECONDS", "inf"),
        ("CKPTD_REQUEST_SECONDS", "0"),
    ],
)
def test_a_bad_setting_is_named_but_not_shown(bucket, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(CheckpointError, match=variable) as raised:
        checkpoints(bucket)
    assert "hunter2" not in str(raised.value)


def test_dcps_api_takes_a_url(bucket):
    for value in (1, 2):
        dcp.save({"x": value}, checkpoint_id=f"{bucket}/latest")
    dcp.load(state := {"x": 0}, checkpoint_id=f"{bucket}/latest")
    dcp.close()
    assert (state, len(checkpoints(bucket))) == ({"x": 2}, 1)


@pytest.mark.parametrize("server", ["moto"], indirect=True)  # SeaweedFS would create it.
def test_a_bucket_that_does_not_exist_is_explained(bucket):
    with pytest.raises(SaveError, match="Check the bucket's name"):
        Client("s3://no-such-bucket/run")


@pytest.mark.parametrize(
    "url", ["s3://me:hunter2@bucket/run", "https://host/hunter2", "s3://b/r?k=hunter2"]
)
def test_other_urls_are_refused_without_being_shown(url):
    with pytest.raises(CheckpointError) as raised:
        Client(url)
    assert "hunter2" not in str(raised.value)


def test_without_the_extra_a_url_is_an_error_that_names_it(tmp_path):
    result = run_script('sys.modules["obstore"] = None; Client("s3://bucket/run")', cwd=tmp_path)
    assert "extra `s3`" in result.stderr
    assert os.listdir(tmp_path) == []
