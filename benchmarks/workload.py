"""The training run that the benchmarks interrupt: GPT-2 with AdamW, on random tokens."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

VOCABULARY = 50257


class Size(NamedTuple):
    layers: int
    width: int
    heads: int


SIZES = {
    "tiny": Size(2, 32, 2),
    "gpt2": Size(12, 768, 12),
    "gpt2-medium": Size(24, 1024, 16),
    "gpt2-large": Size(36, 1280, 20),
    "gpt2-xl": Size(48, 1600, 25),
}


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(size.width), nn.LayerNorm(size.width)
        self.qkv = nn.Linear(size.width, 3 * size.width)
        self.mix = nn.Linear(size.width, size.width)
        self.up = nn.Linear(size.width, 4 * size.width)
        self.down = nn.Linear(4 * size.width, size.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(
            *qkv.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Gpt2(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(VOCABULARY, size.width) * 0.02)
        self.positions = nn.Parameter(torch.randn(1024, size.width) * 0.02)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
        logits = functional.linear(self.norm(self.blocks(x)), self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


class Training:
    def __init__(
        self, model: str, device: torch.device, batch: int, length: int, parallel: str = "ddp"
    ) -> None:
        torch.manual_seed(0)
        self.device = device
        with device:
            self.model: nn.Module = Gpt2(SIZES[model])
            self._tokens = torch.randint(VOCABULARY, (batch, length))
        self.nbytes = 3 * sum(parameter.nbytes for parameter in self.model.parameters())
        self.is_sharded = parallel == "fsdp"
        if self.is_sharded:
            from torch.distributed.fsdp import fully_shard

            mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
            for module in (*self.model.blocks, self.model):
                fully_shard(module, mesh=mesh)
        elif dist.is_initialized() and dist.get_world_size() > 1:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def step(self, guard: Callable[[], AbstractContextManager[Any]] = nullcontext) -> float:
        """`guard` surrounds the optimizer's step, for systems that must be fenced by hand."""
        with (
            torch.autocast("cuda", torch.bfloat16) if self.device.type == "cuda" else nullcontext()
        ):
            loss = self.model(self._tokens)
        loss.backward()
        with guard():
            self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self.device.type == "cuda")
        return loss.item()

    def state_dict(self) -> dict[str, Any]:
        return {name: item.state_dict() for name, item in self.state.items()}

    def own_tensors(self) -> list[torch.Tensor]:
        """This rank's share of one copy of the state."""
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        tensors = [t.detach() for t in (*self.model.parameters(), *moments)]
        if self.is_sharded:
            return [t.to_local() if hasattr(t, "to_local") else t for t in tensors]
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return tensors
        return [t.view(-1).tensor_split(dist.get_world_size())[dist.get_rank()] for t in tensors]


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
