"""What people save: the states that the benchmarks measure."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from gpt2 import SIZES, Gpt2, Size


class Shape(NamedTuple):
    about: str
    # Its layers, if it is to be sharded, are in `blocks`.
    model: Callable[[], nn.Module]
    trains: bool = False
    has_optimizer: bool = True
    values: Callable[[], dict[str, Any]] = dict


def with_values(tensor: torch.Tensor) -> torch.Tensor:
    """One random row throughout, since gigabytes of random numbers are slow to draw."""
    return tensor.copy_(torch.rand(tensor.shape[-1:], device=tensor.device) * 0.01)


def _filled(make: Callable[[], nn.Module], dtype: torch.dtype) -> nn.Module:
    with torch.device("meta"):
        model = make().to(dtype)
    model.to_empty(device=torch.get_default_device())
    for parameter in model.parameters():
        with_values(parameter.detach())
    return model


def _of_blocks(blocks: list[nn.Module]) -> nn.Module:
    model = nn.Module()
    model.blocks = nn.Sequential(*blocks)
    return model


def _small() -> nn.Module:
    return Gpt2(Size(4, 128, 4), vocabulary=2560)


def _experts() -> nn.Module:
    def expert() -> nn.Module:
        return nn.Sequential(nn.Linear(32, 64, bias=False), nn.Linear(64, 32, bias=False))

    return _of_blocks([nn.Sequential(*(expert() for _ in range(100))) for _ in range(25)])


class _Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, rank, bias=False)
        self.b = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.b(self.a(x))


def _lora() -> nn.Module:
    model = _filled(partial(Gpt2, SIZES["gpt2-medium"]), torch.float32).requires_grad_(False)
    for block in model.blocks:
        block.qkv, block.mix = _Adapted(block.qkv), _Adapted(block.mix)
    return model


def _strided() -> nn.Module:
    """A third each of channels-last kernels, transposed matrices and slices of fused ones."""

    def new(*shape: int) -> torch.Tensor:
        return with_values(torch.empty(shape))

    views = [
        *(new(512, 512, 3, 3).contiguous(memory_format=torch.channels_last) for _ in range(36)),
        *(new(1024, 4096).T for _ in range(21)),
        *(third for _ in range(7) for third in new(2048, 6144).chunk(3, dim=1)),
    ]
    return nn.ParameterList(views)


def _convnet() -> nn.Module:
    """With the widths and depths of ResNet-152's bottlenecks."""
    layers: list[nn.Module] = []
    for width, depth in ((64, 3), (128, 8), (256, 36), (512, 3)):
        for sizes in [(4 * width, width, 1), (width, width, 3), (width, 4 * width, 1)] * depth:
            layers += [nn.Conv2d(*sizes, bias=False), nn.BatchNorm2d(sizes[1])]
    return _of_blocks(layers)


def _quantized() -> nn.Module:
    def layer() -> nn.Module:
        module = nn.Module()
        module.register_buffer("weight", torch.arange(1024).char().repeat(1024, 1))
        module.register_buffer("scales", torch.rand(1024, 8).bfloat16())
        module.register_buffer("zeros", torch.ones(1024, 4, dtype=torch.uint8))
        return module

    return _of_blocks([layer() for _ in range(1000)])


def _bookkeeping() -> dict[str, Any]:
    draw = random.Random(0)
    return {
        "values": {
            "order": draw.sample(range(1_000_000), 1_000_000),
            "difficulty": {f"document-{n}": draw.random() for n in range(200_000)},
            "history": [{"step": n, "loss": draw.random(), "note": "ok"} for n in range(50_000)],
        }
    }


SHAPES = {
    "small": Shape("A 5 MB model with AdamW", _small, trains=True),
    **{
        name: Shape("GPT-2 with AdamW", partial(Gpt2, size), trains=True)
        for name, size in SIZES.items()
    },
    "mixed": Shape(
        "bf16 weights with fp32 Adam state",
        partial(_filled, partial(Gpt2, Size(27, 1280, 20)), torch.bfloat16),
    ),
    "experts": Shape("5,000 weights of 8 KB with AdamW, or 20,000 tensors", _experts),
    "one-tensor": Shape(
        "One table of embeddings",
        partial(_filled, partial(nn.Embedding, 1_000_000, 1000), torch.float32),
        has_optimizer=False,
    ),
    "lora": Shape("LoRA with AdamW, and its frozen GPT-2 medium", _lora, trains=True),
    "strided": Shape("Channels-last, transposed and sliced tensors", _strided, has_optimizer=False),
    "values": Shape(
        "`small`, a million indices, 200,000 scores and 50,000 records",
        _small,
        trains=True,
        values=_bookkeeping,
    ),
    "convnet": Shape("Convolutions and batch norms, with AdamW", _convnet),
    "quantized": Shape("1,000 int8 weights with their scales", _quantized, has_optimizer=False),
}
