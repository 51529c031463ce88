"""Lightning, with ckptd and without, must end up the same."""

import enum
import os
import time
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from ckptd_client import CheckpointError, NotFoundError, SaveError, read
from ckptd_client.integrations.lightning import (
    CkptdCheckpointIO,
    CkptdModelParallelStrategy,
    load_from_checkpoint,
)
from ckptd_client.staging.snapshot import Snapshot
from support.states import assert_same
from support.worlds import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
SCORES = [0.5, 0.2, 0.7, 0.1, 0.9, 0.3]


class Size(enum.Enum):
    SMALL = 1


@dataclass(frozen=True)
class Shape:
    size: Size


class Model(lightning.LightningModule):
    def __init__(self, width=8, extra=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 1))

    def configure_model(self):
        if getattr(self, "_device_mesh", None) and not hasattr(self.net, "reshard"):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def test_step(self, batch):
        pass

    def on_train_epoch_end(self):
        self.log("val/score", SCORES[self.current_epoch])

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(32.0).view(8, 4) / 32, batch_size=2)

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])]


def trainer_for(folder, ours, layout="one", epochs=6, callbacks=(), options=None, **saving):
    saving = {"monitor": "val/score", "save_top_k": 2, "save_last": True, **saving}
    plugins = [CkptdCheckpointIO(**options or {})] if ours and layout != "sharded" else []
    sharded = (CkptdModelParallelStrategy if ours else ModelParallelStrategy)(2, 1)
    return lightning.Trainer(
        accelerator="cpu",
        devices=1 if layout == "one" else 2,
        strategy={"one": "auto", "ddp": "ddp", "sharded": sharded}[layout],
        plugins=plugins + [TorchElasticEnvironment()] * (layout != "one"),
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(folder, **saving), *callbacks],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def weights(model):
    found = model.state_dict().items()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in found}


def fit(trainer, seed=0, **options):
    torch.manual_seed(seed)
    trainer.fit(model := Model(), **options)
    return model


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("?*.ckpt*"))


def compare(folder, layout="one", **saving):
    outcomes = []
    for name in ("stock", "ours"):
        make = partial(trainer_for, folder / name, name == "ours", layout, **saving)
        fit(make(epochs=4))
        model = fit(trainer := make(), seed=1, ckpt_path="last")
        final = weights(model)
        trainer.test(model, ckpt_path="best", verbose=False)
        outcomes.append((final, weights(model), names_in(folder / name)))
    assert_same(*outcomes)
    assert_same(outcomes[1][0], weights(fit(trainer_for(folder / "unbroken", False, layout))))
    return outcomes[1][2]


@pytest.mark.parametrize(
    ("saving", "count"),
    [
        ({}, 3),
        ({"filename": "best"}, 3),
        ({"save_last": "link", "monitor": None, "save_top_k": 1}, None),
        ({"filename": "{epoch}-{val/score:.1f}"}, 3),
    ],
)
def test_one_device_equals_stock(tmp_path, saving, count):
    assert len(compare(tmp_path, **saving)) == count or count is None


def _as_under_torchrun(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GROUP_RANK="0")


def _compare(rank, folder, layout):
    _as_under_torchrun(rank)
    compare(folder, layout)


@pytest.mark.parametrize("layout", ["ddp", "sharded"])
def test_two_ranks_equal_stock_and_load_on_one(tmp_path, layout):
    run_ranks(2, _compare, tmp_path, layout)
    last = tmp_path / "ours" / "last.ckpt"
    assert len(list(last.glob("state_dict/*"))) == (2 if layout == "sharded" else 1)
    trainer = trainer_for(tmp_path / "again", True)
    assert_same(weights(fit(trainer, ckpt_path=last)), dict(read(last, rank=0)["state_dict"]))
    assert len(trainer.optimizers[0].state) == 4


def _fit_with_the_writer_held(rank, folder, daemon_socket, switch):
    _as_under_torchrun(rank)
    seen = {}

    def at_epoch(trainer, model):
        seen[trainer.current_epoch] = weights(model)
        if trainer.current_epoch == 2 and rank == 0:
            assert not list(folder.glob("*/manifest.json"))
            switch.unlink()

    watcher = LambdaCallback(on_train_epoch_end=at_epoch)
    saving = {"save_top_k": -1, "save_last": False, "filename": "{epoch}"}
    fit(trainer_for(folder, True, "ddp", 3, [watcher], {"socket": daemon_socket}, **saving))
    dist.barrier()
    for epoch, expected in seen.items():
        assert_same(dict(read(folder / f"epoch={epoch}.ckpt")["state_dict"]), expected)


def test_training_goes_on_while_the_writer_is_held_and_each_snapshot_is_its_own(root, start_daemon):
    daemon = start_daemon("HeldOptimizer")
    daemon.switch.touch()
    run_ranks(2, _fit_with_the_writer_held, root, daemon.socket, daemon.switch)
    assert daemon.fired.exists()


def test_a_load_waits_for_a_slow_writer_and_nothing_removed_comes_back(root, start_daemon):
    daemon = start_daemon("SlowDisk")
    daemon.switch.touch()
    loaded = []

    def load_best(trainer, model):
        if trainer.current_epoch == 1:
            loaded.append(
                trainer.strategy.load_checkpoint(trainer.checkpoint_callback.best_model_path)
            )
        elif trainer.current_epoch == 0:
            return
        daemon.switch.unlink(missing_ok=True)

    watcher = LambdaCallback(on_train_epoch_start=load_best)
    make = partial(trainer_for, root, True, options={"socket": daemon.socket}, save_top_k=1)
    model = fit(trainer := make(epochs=2, callbacks=[watcher]))
    trainer.test(model, ckpt_path="best", verbose=False)
    model = fit(make(epochs=4), ckpt_path="last")
    assert (loaded[0]["epoch"], daemon.fired.exists()) == (0, True)
    assert names_in(root) == ["epoch=3-step=16.ckpt", "last.ckpt"]
    assert_same(weights(load_from_checkpoint(Model, root / "last.ckpt")), weights(model))


def test_a_run_that_stock_began_goes_on_over_its_files(root, tmp_path):
    fit(trainer_for(root, False, epochs=3))
    model = fit(trainer_for(root, True), ckpt_path="last")
    assert_same(weights(model), weights(fit(trainer_for(tmp_path / "stock", False))))
    assert (root / "last.ckpt" / "manifest.json").exists()
    assert names_in(root) == names_in(tmp_path / "stock")


def test_a_failed_save_removes_nothing_and_ends_the_fit(root, start_daemon):
    daemon = start_daemon("FullDisk")

    def fill_disk(trainer, model):
        if trainer.current_epoch == 1:
            trainer.strategy.checkpoint_io.wait()
            daemon.switch.touch()

    watcher = LambdaCallback(on_train_epoch_start=fill_disk)
    options = {"socket": daemon.socket}
    with pytest.raises(SaveError, match="No space"):
        fit(trainer_for(root, True, "one", 2, [watcher], options, save_top_k=1))
    assert names_in(root) == ["epoch=0-step=4.ckpt", "last.ckpt"]


def saved_with(extra, path):
    trainer = trainer_for(path.parent / "unused", True, epochs=1, save_top_k=0, save_last=False)
    trainer.fit(Model(3, extra))
    trainer.save_checkpoint(path)
    return trainer


def test_ordinary_hyperparameters_need_no_codec(tmp_path):
    extra = {
        "plain": [Path("data"), torch.bfloat16, Namespace(size=Size.SMALL)],
        "named": (nn.ReLU, torch.optim.SGD, nn.functional.gelu, torch.relu, Shape(Size.SMALL)),
    }
    saved_with({**extra, "call": partial(nn.Dropout, p=0.3)}, path := tmp_path / "a.ckpt")
    found = load_from_checkpoint(Model, path).hparams
    assert (found.width, found.extra.pop("call")().p, found.extra) == (3, 0.3, extra)
    assert load_from_checkpoint(Model, path, extra=5).hparams.extra == 5
    with pytest.raises(CheckpointError, match="weights_only=True"):
        load_from_checkpoint(Model, path, weights_only=True)


@pytest.mark.parametrize(("extra", "cause"), [(object(), "no codec"), (nn.ReLU(), "is a module")])
def test_other_hyperparameters_are_refused_by_name(tmp_path, extra, cause):
    with pytest.raises(SaveError, match=rf"hyper_parameters\.extra: .*{cause}"):
        saved_with(extra, tmp_path / "a.ckpt")
    assert not (tmp_path / "a.ckpt").exists()


def test_the_place_of_a_save_that_never_finished_is_no_checkpoint(tmp_path):
    (tmp_path / "last.ckpt").mkdir()
    with pytest.raises(NotFoundError, match="never finished"):
        fit(trainer_for(tmp_path, True), ckpt_path="last")


def test_the_tuners_hidden_files_and_a_save_after_the_fit_are_there_at_once(tmp_path):
    trainer = trainer_for(tmp_path, True, epochs=1)
    fit(trainer)
    for name in (".temp.ckpt", "final.ckpt", "copy.ckpt"):
        trainer.save_checkpoint(tmp_path / name)
        assert (tmp_path / name).is_file() or (tmp_path / name / "manifest.json").exists()
    trainer.strategy.remove_checkpoint(tmp_path / ".temp.ckpt")
    assert not (tmp_path / ".temp.ckpt").exists()


@pytest.mark.parametrize("kind", ["ema", "swa"])
def test_overlap_is_safe_with_callbacks_that_swap_in_averaged_weights(tmp_path, monkeypatch, kind):
    finish = Snapshot.finish
    monkeypatch.setattr(Snapshot, "finish", lambda self: (time.sleep(0.2), finish(self)))
    averaging = EMAWeightAveraging() if kind == "ema" else StochasticWeightAveraging(0.01, 1)
    fit(trainer_for(tmp_path, True, epochs=2, callbacks=[averaging], options={"overlap": True}))
    assert read(tmp_path / "last.ckpt")["global_step"] == 8
