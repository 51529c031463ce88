"""GPT-2, in its published sizes."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 50257


class Size(NamedTuple):
    layers: int
    width: int
    heads: int


SIZES = {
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
    def __init__(self, size: Size, vocabulary: int = VOCABULARY) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(vocabulary, size.width) * 0.02)
        self.positions = nn.Parameter(torch.randn(1024, size.width) * 0.02)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens % len(self.tokens)
        x = functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
        logits = functional.linear(self.norm(self.blocks(x)), self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())
