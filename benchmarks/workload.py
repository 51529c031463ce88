"""The training run that the benchmarks interrupt, and the options that choose it."""

import argparse
import os
import pickle
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from shutil import rmtree
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gpt2 import VOCABULARY
from measure import keep_heap, over_ranks
from shapes import SHAPES, with_values

State = dict[str, Any]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GPU_TOKENS = 8192
_CONTEXT = 1024


class Training:
    """A shape that is too large to train here does fixed arithmetic in place of forward and
    backward, and its step changes one element of each tensor, so that no save repeats another.

    `tokens` is the size of a batch on a GPU.
    """

    def __init__(
        self,
        shape: str,
        device: torch.device,
        parallel: str = "ddp",
        plain: bool = False,
        tokens: int = _GPU_TOKENS,
    ) -> None:
        torch.manual_seed(0)
        self.device = device
        self._shape = SHAPES[shape]
        on_gpu = device.type == "cuda"
        batch = (max(tokens // _CONTEXT, 1), min(tokens, _CONTEXT)) if on_gpu else (1, 32)
        self._batches = 1
        with device:
            self._module = self._model = self._shape.model()
            self._tokens = torch.randint(VOCABULARY, batch)
            self._matrix = torch.randn((tokens, tokens) if on_gpu else (1024, 1024))
        self._product = torch.empty_like(self._matrix)
        self.is_sharded = parallel == "fsdp"
        self._world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.is_replicated = self._world_size > 1 and not self.is_sharded
        if self.is_sharded:
            from torch.distributed.fsdp import fully_shard

            mesh = dist.device_mesh.init_device_mesh(device.type, (self._world_size,))
            for module in (*getattr(self._model, "blocks", ()), self._model):
                fully_shard(module, mesh=mesh)
        elif self.is_replicated:
            self._model = nn.parallel.DistributedDataParallel(self._module)
        self.state: State = {"model": self._model}
        trained = [p for p in self._model.parameters() if p.requires_grad]
        if self._shape.has_optimizer:
            self._optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
            self.state["optimizer"] = self._optimizer
            for parameter in trained:
                self._optimizer.state[parameter] = _adam_state(parameter)
        elif on_gpu:
            self._optimizer = torch.optim.SGD([nn.Parameter(torch.zeros((), device=device))])
        if plain:
            self.state = self.state_dict()
        self.state |= self._shape.values()
        tensors = tensors_in(self.state_dict())
        self.count, self.nbytes = len(tensors), sum(t.numel() * t.itemsize for t in tensors)
        self.page_cache_bytes = (int(1.1 * self.nbytes) + (128 << 20)) // self._world_size
        self._corners = [
            t.view(_INTEGERS[t.itemsize])[(-1,) * t.ndim] for t in map(local, tensors) if t.numel()
        ]

    def step(self, guard: Callable[[], AbstractContextManager[Any]] = nullcontext) -> float:
        """`guard` surrounds the optimizer's step, for systems that must be fenced by hand."""
        on_gpu = self.device.type == "cuda"
        if not self._shape.trains:
            for _ in range(4 * self._batches):
                torch.mm(self._matrix, self._matrix, out=self._product)
            with guard():
                if on_gpu:
                    # With no gradients this changes nothing, but ckptd takes scratch only once
                    # it has seen an optimizer step.
                    self._optimizer.step()
                torch._foreach_add_(self._corners, 1)
            return self._product[0, 0].item()
        for _ in range(self._batches):
            with torch.autocast("cuda", torch.bfloat16) if on_gpu else nullcontext():
                loss = self._model(self._tokens)
            loss.backward()
        with guard():
            self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=on_gpu)
        return loss.item()

    def lengthen_step(self, seconds: float) -> None:
        """Accumulate gradients over as many batches as make a step about that long."""
        for _ in range(3):  # The first steps allocate memory and load kernels.
            start = time.perf_counter()
            self.step()
        self._batches = max(round(seconds / over_ranks(time.perf_counter() - start)), 1)

    def describe(self) -> dict[str, Any]:
        return {"bytes": self.nbytes, "tensors": self.count, "ranks": self._world_size}

    def state_dict(self, pickled: State | None = None) -> State:
        """For the peers. Other values go as one pickle, which is the fastest way for them all."""
        found = {}
        for name, item in self.state.items():
            if name == "values" and pickled:
                found[name] = pickled
            elif name == "values":
                data = bytearray(pickle.dumps(item, protocol=5))
                found[name] = {"pickle": torch.frombuffer(data, dtype=torch.uint8)}
            elif isinstance(item, dict):
                found[name] = item
            else:
                found[name] = (self._module if name == "model" else item).state_dict()
        return found

    def own_tensors(self) -> list[torch.Tensor]:
        """This rank's share of one copy of the state."""
        tensors = [local(tensor) for tensor in tensors_in(self.state_dict())]
        if not self.is_replicated:
            return tensors
        return [t.reshape(-1).tensor_split(self._world_size)[dist.get_rank()] for t in tensors]


def _adam_state(parameter: torch.Tensor) -> State:
    moments = {
        n: torch.empty_like(parameter, dtype=torch.float32) for n in ("exp_avg", "exp_avg_sq")
    }
    for moment in moments.values():
        with_values(local(moment))
    return {"step": torch.ones((), device=parameter.device), **moments}


def local(tensor: Any) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor).detach()


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict):
        return [tensor for child in value.values() for tensor in tensors_in(child)]
    return [value] if isinstance(value, torch.Tensor) else []


def parser_for(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device)
    shapes = "\n".join(f"{name}: {shape.about}" for name, shape in SHAPES.items())
    parser.add_argument("--shape", choices=SHAPES, default="gpt2", metavar="NAME", help=shapes)
    parser.add_argument("--parallel", choices=("ddp", "fsdp"), default="ddp")
    parser.add_argument("--plain", action="store_true", help="dicts in place of live objects")
    parser.add_argument("--tokens", type=int, default=_GPU_TOKENS, help="in a batch on a GPU")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="on the disk to measure")
    parser.add_argument("--json", type=Path, help="also write every reading to this file")
    return parser


@contextmanager
def arena(arguments: argparse.Namespace) -> Iterator[tuple[torch.device, Path]]:
    """A world of ranks, and a new folder that they share."""
    warnings.simplefilter("ignore")
    keep_heap()
    device = join_world(arguments.device)
    arguments.dir.mkdir(parents=True, exist_ok=True)
    folder = [tempfile.mkdtemp(dir=arguments.dir) if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(folder, device=torch.device("cpu"))
    try:
        yield device, Path(folder[0]).absolute()
    finally:
        if dist.get_rank() == 0:
            rmtree(folder[0])
        dist.destroy_process_group()


def join_world(device_type: str) -> torch.device:
    """Join torchrun's world, or make a world of one: some of DCP's modes need a process group."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        store = dist.TCPStore("127.0.0.1", 0, 1, is_master=True)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    return device
