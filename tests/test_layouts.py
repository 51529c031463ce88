"""Every parallel layout resumes exactly, and loads into every other."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from ckptd_client import Client, MismatchError, checkpoints, load, read
from support.layouts import WORLD_SIZES, Run
from support.states import assert_same, save
from support.worlds import run_ranks


def _train_and_save(rank, layout, root):
    run = Run(layout, seed=1)
    with Client(root) as client:
        run.train(3)
        client.save_async(3, run.state())
        at_save = run.whole()
        run.train(9)  # Into the loader's second epoch.
    return at_save, run.whole()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each layout: its root, and all of its state at the save and at the end."""
    found = {}
    for layout, size in WORLD_SIZES.items():
        root = tmp_path_factory.mktemp("layout")
        ranks = run_ranks(size, _train_and_save, layout, root)
        found[layout] = root, *(union(each) for each in zip(*ranks, strict=True))
    return found


def union(parts):
    merged = {}
    for part in parts:
        for name, value in part.items():
            assert_same(value, merged.setdefault(name, value), name)
    return merged


def _resume(rank, layout, root):
    run = Run(layout, seed=2)
    with Client(root) as client:
        report = client.resume(run.state())
    assert (report.step, report.cast) == (3, [])
    run.train(9)
    return run.whole()


@pytest.mark.parametrize("layout", WORLD_SIZES)
def test_a_resumed_run_equals_the_uninterrupted_one(runs, layout):
    root, _, at_end = runs[layout]
    assert_same(union(run_ranks(WORLD_SIZES[layout], _resume, layout, root)), at_end)


def _load_each(rank, layout, roots):
    found = {}
    for source, root in roots.items():
        run = Run(layout, seed=2)
        load(root, run.shared_state())
        found[source] = run.whole()
        run.train(1)  # The optimizer can use the state that it was given.
    return found


@pytest.mark.parametrize("layout", WORLD_SIZES)
def test_every_layout_loads_into(runs, layout):
    roots = {source: root for source, (root, _, _) in runs.items()}
    ranks = run_ranks(WORLD_SIZES[layout], _load_each, layout, roots)
    for source, (_, at_save, _) in runs.items():
        assert_same(union(found[source] for found in ranks), at_save, source)


@pytest.mark.parametrize("layout", WORLD_SIZES)
def test_read_puts_every_layout_together(runs, layout):
    root, at_save, _ = runs[layout]
    saved = read(root, items=["model", "optimizer"])
    found = dict(saved["model"])
    for name, state in saved["optimizer"]["state"].items():
        found.update({f"{name}/{kind}": value for kind, value in state.items()})
    for group in saved["optimizer"]["param_groups"]:
        found.update({f"{n}/rates": (group["lr"], group["weight_decay"]) for n in group["params"]})
    assert_same(found, at_save)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("layout", WORLD_SIZES)
def test_stock_dcp_reads_the_model_folder(runs, layout):
    root, at_save, _ = runs[layout]
    expected = {name: value for name, value in at_save.items() if "/" not in name}
    found = {name: torch.zeros_like(value) for name, value in expected.items()}
    folder = checkpoints(root)[0].path / "model"
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    assert_same(found, expected)


def _another_world(rank, root):
    run = Run("fsdp", seed=2)
    before, generator = run.whole(), torch.get_rng_state()
    with pytest.raises(MismatchError, match=r"'loader': each rank saved its own"):
        load(root, run.state())
    assert_same(run.whole(), before)
    report = load(root, run.state(), strict={"loader": False})
    assert report.mismatched == ["loader"]
    assert_same(torch.get_rng_state(), generator)
    return run.whole()


@pytest.mark.parametrize("size", [1, 2])
def test_per_rank_state_is_refused_or_skipped_on_another_world(runs, size):
    root, at_save, _ = runs["fsdp-3"]
    assert_same(run_ranks(size, _another_world, root)[0], at_save)


def _after_a_forward_alone(rank, root):
    run = Run("fsdp", seed=1)
    run.train(1)
    expected = run.whole()
    run.model(torch.randn(2, 70))  # Leaves the root module's parameters unsharded.
    save(root, run.shared_state())
    fresh = Run("fsdp", seed=2)
    fresh.model(torch.randn(2, 70))
    load(root, fresh.shared_state())
    assert_same(fresh.whole(), expected)


def test_fsdp_saves_and_loads_after_an_evaluation(root):
    run_ranks(2, _after_a_forward_alone, root)
