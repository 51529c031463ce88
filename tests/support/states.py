"""Small training states, and exact comparison of them."""

import copy

import numpy as np
import torch
from torch import nn

from ckptd_client import RNG, Client


def training_state(seed=0, device="cpu", **adam):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=0.01, **adam)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": RNG()}


def train(state, steps=1):
    weight = next(state["model"].parameters())
    for _ in range(steps):
        state["optimizer"].zero_grad()
        inputs = torch.randn(6, 8, device=weight.device, dtype=weight.dtype)
        state["model"](inputs).square().mean().backward()
        state["optimizer"].step()
        if "scheduler" in state:
            state["scheduler"].step()


def frozen(state):
    """A deep copy of all that a state holds now."""
    return copy.deepcopy(
        {name: v.state_dict() if hasattr(v, "state_dict") else v for name, v in state.items()}
    )


def save(root, state, step=1, **options):
    with Client(root) as client:
        return client.save_async(step, state, **options).result()


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return plain.view(integers.get(plain.itemsize, plain.dtype)).cpu().numpy().tobytes()


def assert_same(found, expected, path="state"):
    """Equal in type and in every bit."""
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        is_equal = bits(found) == bits(expected)  # Apart, or pytest would diff megabytes.
        assert is_equal, path
        return
    assert type(found) is type(expected), path
    if isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        assert found.tobytes() == expected.tobytes(), path
    elif isinstance(expected, dict):
        assert sorted(map(repr, found)) == sorted(map(repr, expected)), path
        for name in expected:
            assert_same(found[name], expected[name], f"{path}.{name}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), path
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}.{number}")
    else:
        assert found == expected or repr(found) == repr(expected), path


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
