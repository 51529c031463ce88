"""Converting between formats, and what becomes of the destination."""

import json
import os
import shutil
from itertools import product
from math import prod

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from ckptd.format.geometry import Box, stretch
from ckptd_client import (
    RNG,
    CheckpointError,
    Client,
    CorruptError,
    MismatchError,
    PerRank,
    Sharded,
    checkpoints,
    convert,
    diff,
    read,
)
from ckptd_client.state.tensors import view_of
from support.commands import ckpt
from support.states import assert_same, flip, frozen, save, train, training_state
from support.worlds import run_ranks, run_script

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FORMATS = ("hf", "dcp", "torch", "ckptd")


def weights():
    torch.manual_seed(0)
    return {
        "odd": torch.randint(9, (7,), dtype=torch.uint8),
        "large": torch.randn(3, 1001, 1001),
        "half": torch.randn(5, 3).bfloat16(),
        "scalar": torch.tensor(2**40 + 1),
        "empty": torch.empty(0, 2),
        "fp8": torch.randn(3).to(torch.float8_e5m2),
    }


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_stretch_of_a_box_is_those_elements_in_order(size, data):
    first, end = sorted(data.draw(st.integers(0, prod(size))) for _ in range(2))
    values = torch.arange(prod(size)).view(size)
    boxes = stretch(Box.whole(size), first, end)
    assert [n for box in boxes for n in view_of(values, box).flatten().tolist()] == [
        *range(first, end)
    ]


def test_every_format_converts_to_every_other(root, tmp_path):
    save(root, {"model": weights()})
    for first, second in product(FORMATS, FORMATS):
        if not (tmp_path / first).exists():
            convert(root, tmp_path / first, to=first, max_shard_size="5MB")
        dest = convert(tmp_path / first, tmp_path / f"{first}-{second}", to=second)
        assert_same(read(dest), {"model": weights()})
    assert_same(torch.load(tmp_path / "dcp-torch"), {"model": weights()})
    assert "sound" in ckpt("verify", tmp_path / "ckptd")
    assert not list(tmp_path.glob(".*"))


def test_stock_dcp_resumes_from_ours_and_we_from_the_way_back(root, tmp_path):
    train(state := training_state(), 3)
    del state["rng"]
    save(root, state, 3)
    convert(root, tmp_path / "dcp", to="dcp")
    fresh = training_state(1)
    model, optimizer = get_state_dict(fresh["model"], fresh["optimizer"])
    stock = {"model": model, "optimizer": optimizer}
    dcp.load(stock, checkpoint_id=tmp_path / "dcp")
    set_state_dict(
        fresh["model"], fresh["optimizer"], model_state_dict=model, optim_state_dict=optimizer
    )
    for item in stock:
        assert_same(frozen(fresh)[item], frozen(state)[item])

    convert(root, tmp_path / "new" / "first", to="ckptd")
    again = training_state(2)
    del again["rng"]
    with Client(tmp_path / "new", keep_last=1) as client:
        assert client.resume(again).step == 3
        assert_same(frozen(again), frozen(state))
        for step in (4, 5):
            client.save_async(step, again)
    assert [checkpoint.step for checkpoint in checkpoints(tmp_path / "new")] == [3, 5]


@pytest.mark.parametrize("to", ["torch", "ckptd"])
def test_values_and_ties_come_along(root, tmp_path, to):
    tied = torch.randn(4)
    state = {
        "a": {"w": tied, "v": tied, 1: (torch.ones(2), "x")},
        "array": np.arange(20_000),
        "n": 1,
    }
    dest = convert(save(root, state), tmp_path / "out", to=to)
    found = torch.load(dest, weights_only=False) if to == "torch" else read(dest)
    assert_same(found, state)
    assert found["a"]["w"] is found["a"]["v"]


def _save_columns(rank, root):
    columns = torch.arange(3e6).view(1000, 3000)[:, 1000 * rank : 1000 * (rank + 1)]
    model = {"w": Sharded((1000, 3000), [((0, 1000 * rank), columns)])}
    save(root, {"model": model, "cursor": PerRank(rank), "rng": RNG()})


def test_shards_are_joined_and_per_rank_state_needs_a_choice(root, tmp_path):
    run_ranks(3, _save_columns, root)
    with pytest.raises(MismatchError, match="cursor"):
        convert(root, tmp_path / "out", to="torch")
    found = read(convert(root, tmp_path / "out", to="ckptd", rank=2))
    assert_same(found["model"], {"w": torch.arange(3e6).view(1000, 3000)})
    assert found["cursor"] == 2
    assert list(read(convert(root, tmp_path / "one", to="dcp", item="model"))) == ["model"]
    assert list(diff(root, root).skipped) == ["cursor"]


def test_a_cast_touches_only_ordinary_floats(root, tmp_path):
    floats = {name: torch.rand(2) for name in ("norm.weight", "q.weight_scale", "f._extra_state")}
    spared = {**floats, "q.weight": weights()["fp8"], "count": torch.tensor(257)}
    optimizer = {"state": {"w": {"step": torch.tensor(257.0)}}}
    save(root, {"model": {"w": (w := torch.rand(9)), **spared}, "optimizer": optimizer})
    ckpt("convert", root, tmp_path / "out", "--to=dcp", "--dtype=bf16", "--keep-dtype", "norm.*")
    expected = {"model": {"w": w.bfloat16(), **spared}, "optimizer": optimizer}
    assert_same(read(tmp_path / "out"), expected)


def test_a_cast_that_overflows_is_refused(root, tmp_path):
    save(root, {"model": {"mask": torch.tensor([-torch.inf, 0]), "big": torch.tensor([1e5])}})
    with pytest.raises(CheckpointError, match=r"model\.big has values that are too large"):
        convert(root, tmp_path / "out", to="hf", dtype=torch.float16)
    assert os.listdir(tmp_path) == ["root"]
    convert(root, tmp_path / "out", to="hf", dtype=torch.float16, keep_dtype="big")
    assert read(tmp_path / "out")["model"]["mask"].tolist() == [-torch.inf, 0]


@pytest.mark.parametrize("to", FORMATS)
def test_a_destination_is_replaced_only_if_asked_and_only_by_a_whole_one(root, tmp_path, to):
    first, second, third = (save(root, {"model": {"w": torch.full((3,), n)}}, n) for n in (1, 2, 3))
    dest = convert(first, tmp_path / "out", to=to)
    with pytest.raises(CheckpointError, match="already exists"):
        convert(second, dest, to=to)
    flip(next(third.path.glob("model/*")), -1)
    with pytest.raises(CorruptError):
        convert(third, dest, to=to, overwrite=True)
    assert read(dest)["model"]["w"].tolist() == [1] * 3
    convert(second, dest, to=to, overwrite=True)
    assert read(dest)["model"]["w"].tolist() == [2] * 3
    assert sorted(os.listdir(tmp_path)) == ["out", "root"]


def test_overwriting_spares_what_is_more_than_a_model(root, tmp_path):
    checkpoint = save(root, {"model": {"w": torch.ones(3)}})
    run = convert(root, tmp_path / "run", to="hf")
    shutil.copytree(checkpoint, run / "checkpoint-1")
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.txt").write_text("mine")
    (convert(root, tmp_path / "project", to="hf") / "train.py").touch()
    before = sorted(tmp_path.rglob("*"))
    inside = checkpoint.path / "manifest.json"
    for dest in (
        root,
        checkpoint,
        inside,
        tmp_path,
        run,
        tmp_path / "thesis",
        tmp_path / "project",
    ):
        with pytest.raises(CheckpointError, match=r"is being read|more than a model"):
            convert(root, dest, to="hf", overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"to": "onnx"}, "no format"),
        ({"dtype": "int8"}, "Cannot cast"),
        ({"max_shard_size": "big"}, "not a size"),
        ({"item": "critic"}, "has no item 'critic'"),
        ({"item": None}, "Name it with --item"),
        ({"dtype": "bf16", "keep_dtype": ["nrom"]}, "matches 'nrom'"),
        ({"config": "nowhere"}, "not a folder with a config"),
    ],
)
def test_a_mistake_is_explained(root, tmp_path, options, cause):
    save(root, {"actor": torch.nn.Linear(1, 1), "teacher": torch.nn.Linear(1, 1)})
    with pytest.raises(CheckpointError, match=cause):
        convert(root, tmp_path / "out", **{"to": "hf", "item": "actor", **options})
    assert not (tmp_path / "out").exists()


def test_a_model_is_found_inside_an_item(tmp_path):
    tensors = {"w": torch.ones(2)}
    dcp.save({"app": {"model": tensors, "step": 1}}, checkpoint_id=tmp_path / "dcp")
    torch.save({"module._orig_mod.w": tensors["w"]}, tmp_path / "ddp.pt")
    torch.save({"state_dict": {"net.w": tensors["w"]}, "epoch": 1}, tmp_path / "a.ckpt")
    for name, item in [("dcp", None), ("ddp.pt", None), ("a.ckpt", "state_dict.net")]:
        dest = convert(tmp_path / name, tmp_path / f"{name}-hf", to="hf", item=item)
        assert_same(read(dest), {"model": tensors})


def test_memory_does_not_grow_with_the_model(tmp_path):
    tensors = {f"w{n}": torch.full((1 << 20,), float(n)) for n in range(32)}
    dcp.save({"model": {**tensors, "huge": torch.ones(80 << 20)}}, checkpoint_id=tmp_path / "dcp")
    script = """
        import re
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        os.chdir(sys.argv[1])
        before = peak()
        convert("dcp", "ours", to="ckptd")
        convert("ours", "hf", to="hf", max_shard_size="16MiB")
        average(["hf", "dcp"], "mean.pt", to="torch")
        assert not diff("mean.pt", "hf")
        print(peak() - before)
    """
    result = run_script(script, tmp_path)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 300 << 10
    index = json.loads((tmp_path / "hf" / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == 9
    assert_same(read(tmp_path / "hf")["model"]["w31"], tensors["w31"])


def test_diff_gives_the_size_of_each_change(root, tmp_path):
    same = {
        "same": torch.tensor([torch.nan, 1]),
        "cast": torch.ones(2),
        "count": torch.tensor(2**60),
    }
    before = {**same, "gone": torch.ones(1), "w": torch.tensor([3.0, 4]), "grown": torch.ones(2)}
    after = {**same, "new": torch.tensor(torch.inf), "w": torch.tensor([3.0, 5])}
    after.update(grown=torch.ones(3), cast=torch.ones(2).half(), count=torch.tensor(2**60 + 1))
    a = save(root, {"model": before, "lr": 0.1, "tag": "x"}, 1)
    b = save(root, {"model": after, "lr": 0.2, "tag": "x"}, 2)
    found = ckpt("diff", a.path, b.path, "--json", code=1)
    assert (found["added"], found["removed"]) == (["model.new"], ["model.gone"])
    assert found["unchanged"] == ["model.same", "tag"]
    sizes = {c["key"]: (c["elements"], c["largest"], c["relative"]) for c in found["changed"]}
    assert sizes.pop("model.count")[0] == 1
    none = (None, None, None)
    assert sizes == {
        "model.w": (1, 1, 0.2),
        "model.cast": (0, 0, 0),
        "model.grown": none,
        "lr": none,
    }
    assert [tuple(each.values()) for each in found["not_finite"]] == [
        *(("model.same", side, 1, 0) for side in "ab"),
        ("model.new", "b", 0, 1),
    ]
    assert "float32 [2] to float32 [3]" in ckpt("diff", a.path, root, code=1)
    assert "0 changed" in ckpt("diff", root, convert(root, tmp_path / "hf", to="hf"))
    assert "holds none" in ckpt("diff", root, tmp_path / "typo", code=2)
