"""One small model, trained for real under each parallel layout."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptd_client import RNG

WORLD_SIZES = {
    "single": 1,
    "ddp": 3,
    "zero": 2,
    "fsdp": 4,
    "fsdp-3": 3,
    "hsdp": 4,
    "tp": 2,
    "fsdp+tp": 4,
    "pipeline": 2,
}


def layers():
    """Sizes that leave uneven and empty shards, and one weight large enough for replicas to cut."""
    return OrderedDict(
        up=nn.Linear(70, 90),
        relu=nn.ReLU(),
        down=nn.Linear(90, 7),
        drop=nn.Dropout(0.2),
        norm=nn.LayerNorm(7),
        head=nn.Linear(7, 3),
    )


class Run:
    def __init__(self, layout, seed):
        torch.manual_seed(seed)
        self.layout = layout
        self.module, self.replica = _distribute(layout, nn.Sequential(layers()))
        self.model = self.module
        if layout in ("ddp", "zero"):
            # Or DDP reorders its buckets after a process's first step, and so its sums.
            self.model = nn.parallel.DistributedDataParallel(
                self.module, find_unused_parameters=True
            )
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1]},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        if layout == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self.optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01)
        else:
            self.optimizer = torch.optim.AdamW(groups, lr=0.01, foreach=False)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        rows = torch.randn(40, 70, generator=torch.Generator().manual_seed(self.replica))
        self.loader = StatefulDataLoader(rows, batch_size=4, shuffle=True)
        self._batches = None
        self._schedule = _pipeline_schedule(self.model) if layout == "pipeline" else None
        torch.manual_seed(100 * seed + self.replica)

    def shared_state(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def state(self):
        return {**self.shared_state(), "loader": self.loader, "rng": RNG()}

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            rows = self._next_batch()
            if self._schedule is None:
                _loss(self.model(rows), rows[:, :3]).backward()
            elif dist.get_rank() == 0:
                self._schedule.step(rows)
            else:
                self._schedule.step(target=rows[:, :3])
            self.optimizer.step()
            self.scheduler.step()

    def whole(self):
        """Weights, moments and rates by name, put together by torch and not by ckptd."""
        optimizer = getattr(self.optimizer, "optim", self.optimizer)
        found = {}
        for name, parameter in self.module.named_parameters():
            found[name] = _whole(parameter)
            for kind, value in sorted(optimizer.state.get(parameter, {}).items()):
                found[f"{name}/{kind}"] = _whole(value)
            for group in self.optimizer.param_groups:
                if any(parameter is each for each in group["params"]):
                    found[f"{name}/rates"] = (group["lr"], group["weight_decay"])
        return found

    def _next_batch(self):
        batch = self._batches and next(self._batches, None)
        if batch is None:
            self._batches = iter(self.loader)
            batch = next(self._batches)
        return batch


def _distribute(layout, model):
    """Return this rank's model, and which of the data-parallel replicas it belongs to."""
    rank, size = dist.get_rank(), dist.get_world_size()
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if layout == "pipeline":
        return (model[:3], model[3:])[rank], 0
    if layout == "tp":
        return parallelize_module(model, init_device_mesh("cpu", (size,)), plan), 0
    if layout == "fsdp+tp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        return fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"]), rank // 2
    if layout == "hsdp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        return fully_shard(model, mesh=mesh), rank
    if layout.startswith("fsdp"):
        mesh = init_device_mesh("cpu", (size,))
        fully_shard(model.up, mesh=mesh)
        return fully_shard(model, mesh=mesh), rank
    return model, rank


def _pipeline_schedule(model):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank = dist.get_rank()
    # Given the shapes, the stage needs no trial forward pass, which would draw random numbers.
    shapes = [torch.empty(2, width, requires_grad=width != 70) for width in (70, 7, 3)]
    stage = PipelineStage(model, rank, 2, torch.device("cpu"), shapes[rank], shapes[rank + 1])
    return ScheduleGPipe(stage, 2, loss_fn=_loss)


def _loss(output, target):
    return (output - target).square().mean()


def _whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()
