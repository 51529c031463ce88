"""Averaging checkpoints."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from ckptd_client import (
    Adapter,
    CheckpointError,
    MismatchError,
    NotFoundError,
    Sharded,
    average,
    convert,
    load,
    read,
)
from support.commands import ckpt
from support.pretrained import tiny_gpt, with_lora
from support.states import assert_same, save
from support.worlds import run_ranks


def save_values(root, values, dtype=torch.float32):
    for step, value in enumerate(values, 1):
        save(root, {"model": {"w": torch.tensor([value], dtype=dtype)}}, step)


def mean_in(path):
    return read(path)["model"]["w"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_ten_identical_checkpoints_average_to_themselves(root, tmp_path, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).to(dtype)
    model = {"every": every[~every.isnan()], "random": torch.randn(100_000).to(dtype)}
    for step in range(10):
        save(root, {"model": model}, step)
    assert_same(read(average(root, tmp_path / "mean")), {"model": model})


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [([256, 1, 1, 0], torch.bfloat16, 64.5), ([60_000] * 2, torch.float16, 60_000)],
)
def test_sums_are_wider_than_their_inputs(root, tmp_path, values, dtype, expected):
    save_values(root, values, dtype)
    assert_same(mean_in(average(root, tmp_path / "mean")), torch.tensor([expected], dtype=dtype))


def test_the_rest_comes_from_the_newest_and_the_optimizer_goes(root, tmp_path):
    def model(n):
        rest = {"count": torch.tensor(n), "mask": torch.tensor(n == 2)}
        return {"w": torch.tensor(float(n)), **rest, "a._extra_state": torch.full((n,), n / 2)}

    inputs = [save(root, {"model": model(n), "optimizer": {"m": torch.ones(1)}}, n) for n in (2, 1)]
    expected = {**model(2), "w": torch.tensor(1.5)}
    assert_same(read(average(inputs, tmp_path / "mean")), {"model": expected})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--last", "2"], 12),
        (["--steps", "1", "3"], 8),
        (["--steps", "3,1", "--weights", "3", "1"], 12),
        (["--ema", "0.5"], 10),
    ],
)
def test_the_command_chooses_and_weighs(root, tmp_path, options, expected):
    save_values(root, [0, 8, 16])
    ckpt("average", root, *options, "--output", tmp_path / "mean")
    assert mean_in(tmp_path / "mean").item() == expected


def test_an_average_in_its_root_is_no_input_of_the_next(root):
    save_values(root, [0, 8])
    for name in ("first", "second"):
        assert mean_in(average(root, root / name)).item() == 4


def _save_fours(rank, root):
    save(root, {"model": {"w": Sharded((2, 2), [((0, rank), torch.full((2, 1), 4.0))])}}, 7)


def test_inputs_may_differ_in_sharding_and_format_and_are_recorded(root, tmp_path):
    run_ranks(2, _save_fours, root)
    torch.save({"w": torch.zeros(2, 2).half()}, zeros := tmp_path / "zeros.pt")
    dest = average([zeros, root], tmp_path / "mean", weights=[0.25, 0.75])
    assert_same(mean_in(dest), torch.full((2, 2), 3.0))
    assert json.loads((dest / "averaged_from.json").read_text()) == [
        {"path": str(zeros), "step": 0, "weight": 0.25},
        {"path": str(root / "step-00000007"), "step": 7, "weight": 0.75},
    ]


def test_a_mean_of_models_is_a_model(root, tmp_path):
    models = [tiny_gpt(seed) for seed in range(2)]
    models[0].save_pretrained(tmp_path / "hf")
    save(root, {"model": models[1]})
    dest = average([tmp_path / "hf", root], tmp_path / "mean")
    exported = AutoModelForCausalLM.from_pretrained(convert(dest, tmp_path / "out", to="hf"))
    load(dest, {"model": (loaded := tiny_gpt(5))})
    a, b = (model.state_dict() for model in models)
    for found in (exported, loaded):
        assert_same(dict(found.state_dict()), {key: (a[key] + b[key]) / 2 for key in a})


@pytest.mark.parametrize(
    ("other", "options", "error", "cause"),
    [
        ({"w": torch.ones(2)}, {}, MismatchError, r"shape \(2,\)"),
        ({"w": torch.ones(1), "b": torch.ones(1)}, {}, MismatchError, "such as b"),
        ({"w": torch.ones(1).long()}, {}, MismatchError, "int64"),
        ({"w": torch.ones(1)}, {"steps": [1, 5]}, NotFoundError, "no step 5"),
        ({"w": torch.ones(1)}, {"last": 3}, NotFoundError, "last 3 of 2"),
        ({"w": torch.ones(1)}, {"weights": [1]}, CheckpointError, "1 weights for 2"),
        ({"w": torch.ones(1)}, {"weights": [1, torch.nan]}, CheckpointError, "finite"),
        ({"w": torch.ones(1)}, {"ema": 1.5}, CheckpointError, "from 0 up to 1"),
    ],
)
def test_what_cannot_be_averaged(root, tmp_path, other, options, error, cause):
    save_values(root, [1])
    save(root, {"model": other}, 2)
    with pytest.raises(error, match=cause):
        average(root, tmp_path / "mean", **options)
    assert not (tmp_path / "mean").exists()


def test_a_trainers_folder_stands_for_its_steps_in_any_order(tmp_path):
    for name, value in [
        ("", 99.0),
        ("checkpoint-4", 0.0),
        ("checkpoint-8", 2.0),
        ("checkpoint-12", 4.0),
    ]:
        (tmp_path / "run" / name).mkdir()
        torch.save({"w": torch.tensor(value)}, tmp_path / "run" / name / "pytorch_model.bin")
    assert mean_in(average(tmp_path / "run", tmp_path / "all")) == 2
    assert mean_in(average(sorted(tmp_path.glob("run/check*")), tmp_path / "last", last=2)) == 3


def test_adapters_of_different_bases_do_not_average(root, tmp_path):
    for step in (0, 1):
        save(root, {"model": Adapter(with_lora(tiny_gpt(step)))}, step)
    with pytest.raises(MismatchError, match="different base models"):
        average(root, tmp_path / "mean")
