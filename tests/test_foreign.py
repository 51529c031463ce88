"""Reading what other programs wrote."""

import json
import os
import pickle
import random
import zipfile
from argparse import Namespace
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckptd_client import CheckpointError, CorruptError, MismatchError, NotFoundError, load, read
from support.pretrained import logits, tiny_gpt
from support.states import assert_same, frozen, train, training_state
from support.worlds import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def odd_tensors():
    grid = torch.randn(1500, 2000)
    return {
        "grid": grid,
        "tied": grid,
        "transposed": grid.t(),
        "stepped": grid[3::2, 5::3],
        "broadcast": torch.arange(3).expand(4, 3),
        "kernel": torch.randn(2, 3, 4, 5).bfloat16().to(memory_format=torch.channels_last),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 3),
        "fp8": torch.randn(5).to(torch.float8_e4m3fn),
    }


@pytest.mark.parametrize("packing", ["as saved", "before 1.6", "compressed"])
def test_a_torch_file_is_read_whatever_its_strides(tmp_path, packing, caplog):
    state = {"model": odd_tensors(), "args": Namespace(lr=0.1), "steps": Counter([2, 5]), "n": 3}
    state["numpy"] = [np.float64(0.5), np.random.get_state(), np.ones((2, 3), "<i2").T]
    if packing == "before 1.6":
        del state["model"]["fp8"]
    torch.save(
        state, path := tmp_path / "any.name", _use_new_zipfile_serialization=packing != "before 1.6"
    )
    if packing == "compressed":
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "new", "w", 8) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        path = tmp_path / "new"
    found = read(path)
    assert_same(found, state)
    assert found["model"]["tied"] is found["model"]["grid"]
    assert caplog.text.count("has no checksums") == 1


def test_training_resumes_from_torch_save_and_from_dcp(tmp_path):
    train(state := training_state(), 3)
    del state["rng"]
    torch.save(frozen(state), tmp_path / "state.pt")
    dcp.save(state, checkpoint_id=tmp_path / "by-position")
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    by_name = {"model": model, "optimizer": optimizer, "scheduler": state["scheduler"]}
    dcp.save(by_name, checkpoint_id=tmp_path / "by-name")
    for name in ("state.pt", "by-position", "by-name"):
        fresh = training_state(1)
        del fresh["rng"]
        load(tmp_path / name, fresh)
        assert_same(frozen(fresh), frozen(state), name)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_a_bare_state_dict_goes_into_the_one_module(tmp_path, prefix):
    model, fresh = nn.Linear(3, 2), nn.Linear(3, 2)
    torch.save({prefix + k: v for k, v in model.state_dict().items()}, tmp_path / "weights.pt")
    load(tmp_path / "weights.pt", {"net": fresh})
    assert_same(fresh.state_dict(), model.state_dict())
    with pytest.raises(MismatchError):
        load(tmp_path / "weights.pt", {"net": fresh, "other": nn.Linear(3, 2)})


@pytest.mark.parametrize("way", ["item", "other name", "dict", "flat", "file", "base"])
def test_a_hugging_face_folder_loads_with_its_ties(tmp_path, way):
    model, fresh = tiny_gpt(), tiny_gpt(1)
    saved = model.transformer if way == "base" else model
    saved.save_pretrained(tmp_path, max_shard_size="1GB" if way == "file" else "2KB")
    states = {"other name": {"net": fresh}, "dict": {"model": fresh.state_dict()}}
    state = fresh.state_dict() if way == "flat" else states.get(way, {"model": fresh})
    load(tmp_path / "model.safetensors" if way == "file" else tmp_path, state)
    assert torch.equal(logits(fresh), logits(model))


def sharded_gpt(seed):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    return fully_shard(tiny_gpt(seed), mesh=mesh)


def _write_sharded(rank, folder):
    weights = {name: value.clone() for name, value in sharded_gpt(0).state_dict().items()}
    dcp.save({"model": weights}, checkpoint_id=folder / "distcp")
    for name, state in [("flat", weights), ("nested", {"model": weights})]:
        writer = dcp.HuggingFaceStorageWriter(str(folder / name), save_distributed=True)
        dcp.save(state, storage_writer=writer)


def _load_sharded(rank, folder):
    for name in ("distcp", "flat", "nested", "whole"):
        load(folder / name, {"model": (model := sharded_gpt(1))})
        found = {key: value.full_tensor() for key, value in model.state_dict().items()}
        assert_same(found, dict(tiny_gpt().state_dict()))


@pytest.fixture
def sharded(tmp_path):
    run_ranks(3, _write_sharded, tmp_path)
    return tmp_path


def test_each_rank_fills_its_shards_from_any_format(sharded):
    tiny_gpt().save_pretrained(sharded / "whole")
    run_ranks(2, _load_sharded, sharded)
    for name in ("distcp", "flat", "nested"):
        assert_same(read(sharded / name), {"model": dict(tiny_gpt().state_dict())})


def test_a_missing_shard_is_noticed(sharded, caplog):
    (sharded / "distcp" / "__1_0.distcp").unlink()
    with pytest.raises(CorruptError, match=r"__1_0\.distcp is missing"):
        read(sharded / "distcp")
    next(sharded.glob("nested/shard-00002*")).unlink()
    with pytest.raises(CorruptError, match="missing shard 2 of 3"):
        read(sharded / "nested")
    next(sharded.glob("flat/shard-00003*")).unlink()
    with pytest.raises(MismatchError):
        load(sharded / "flat", {"model": tiny_gpt()})
    assert "does not record how many saved" in caplog.text
    tiny_gpt().config.save_pretrained(sharded / "flat")
    with pytest.raises(CorruptError, match="missing shards"):
        read(sharded / "flat")


@pytest.mark.parametrize("weights", ["", "model", "model/consolidated"])
def test_nemo_rl_step_folders(tmp_path, weights):
    for step in (9, 10):
        policy = tmp_path / f"step_{step}" / "policy"
        model = tiny_gpt(step)
        if weights:
            model.save_pretrained(policy / "weights" / weights)
        else:
            dcp.save({"model": model}, checkpoint_id=policy / "weights")
        dcp.save({"optim": {"lr": step}}, checkpoint_id=policy / "optimizer")
    for path in (tmp_path, tmp_path / "step_10", policy, policy / "weights"):
        assert load(path, {"model": (fresh := tiny_gpt())}).step == 10
        assert torch.equal(logits(fresh), logits(model))
    assert read(tmp_path, items=["optim"]) == {"optim": {"lr": 10}}


def test_an_optimizer_from_dcp_loads_into_torch(tmp_path):
    train(state := training_state())
    dcp.save({"optimizer": state["optimizer"]}, checkpoint_id=tmp_path)
    assert_same(read(tmp_path)["optimizer"], state["optimizer"].state_dict())


def test_no_file_runs_code(tmp_path):
    torch.save({"objects": np.array([{}])}, tmp_path / "array.pt")
    with pytest.raises(CheckpointError, match="not a plain dtype"):
        read(tmp_path / "array.pt")
    trap = RunsCode(tmp_path / "ran")
    torch.save({"w": torch.ones(1), "trap": trap}, tmp_path / "file.pt")
    with pytest.raises(CheckpointError, match="runs no code"):
        read(tmp_path / "file.pt")
    dcp.save({"w": torch.ones(1), "trap": trap}, checkpoint_id=tmp_path / "dcp")
    assert_same(read(tmp_path / "dcp", items=["w"]), {"w": torch.ones(1)})
    with pytest.raises(MismatchError, match="runs no code"):
        read(tmp_path / "dcp")
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(trap))
    with pytest.raises(CorruptError, match="not on the list"):
        read(tmp_path / "dcp")
    assert not trap.path.exists()


def test_what_is_no_checkpoint_is_described(tmp_path):
    with pytest.raises(NotFoundError, match="is empty"):
        read(tmp_path)
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(NotFoundError, match=r"holds only notes\.txt"):
        read(tmp_path)
    with pytest.raises(CorruptError, match="begins with b'hello'"):
        read(tmp_path / "notes.txt")


def test_a_damaged_hugging_face_folder_is_refused(tmp_path):
    tiny_gpt().save_pretrained(tmp_path, max_shard_size="2KB")
    index, (first, *_, last) = (
        tmp_path / "model.safetensors.index.json",
        sorted(tmp_path.glob("model-*")),
    )
    os.truncate(first, first.stat().st_size - 1)
    with pytest.raises(CorruptError, match=first.name):
        read(tmp_path)
    last.unlink()
    with pytest.raises(CorruptError, match=f"{last.name} is missing"):
        read(tmp_path)
    index.write_text(json.dumps({"weight_map": {"w": "../outside.safetensors"}}))
    with pytest.raises(CorruptError, match="outside its folder"):
        read(tmp_path)
    index.unlink()
    with pytest.raises(CorruptError, match="missing file"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "dcp/.metadata", "dcp/__0_0.distcp"])
def test_damage_to_any_format_gives_only_our_own_errors(tmp_path, name):
    tensors = {"w": torch.ones(2, 3), "b": torch.ones(2)}
    save_file(tensors, tmp_path / "a.safetensors")
    torch.save({"model": tensors, "n": [1]}, tmp_path / "a.pt")
    dcp.save({"model": tensors, "n": [1]}, checkpoint_id=tmp_path / "dcp")
    sound, refused = (tmp_path / name).read_bytes(), 0
    for seed in range(int(os.environ.get("FUZZ", "150"))):
        chance, data = random.Random(seed), bytearray(sound)
        data[chance.randrange(len(data))] = chance.randrange(256)
        (tmp_path / name).write_bytes(
            data[: chance.randrange(len(data))] if seed % 9 == 0 else data
        )
        try:
            read(tmp_path / name.partition("/")[0])
        except CheckpointError:
            refused += 1
    assert refused
