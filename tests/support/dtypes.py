"""Tensors of every dtype, and in every awkward layout."""

import torch

from ckptd_client.state.codecs import TORCH_DTYPES

PLAIN_DTYPES = {name: dtype for name, dtype in TORCH_DTYPES.items() if not name.startswith("q")}


def sample_of_every_dtype(seed, device="cpu"):
    """Random bits, so that NaNs with payloads are among them."""
    generator = torch.Generator().manual_seed(seed)
    samples = {}
    for name, dtype in PLAIN_DTYPES.items():
        top = 2 if dtype is torch.bool else 256
        size = (30, 17 * dtype.itemsize)
        raw = torch.randint(top, size, dtype=torch.uint8, generator=generator).to(device)
        samples[name] = raw.view(dtype)
        samples[f"{name}, transposed"] = raw.clone().view(dtype).t()
        samples[f"{name}, scalar"] = raw.clone().view(dtype)[1, 2]
    return samples


def strided_views(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)

    def random(*size, dtype=torch.float32):
        return torch.randn(size, dtype=dtype, generator=generator).to(device)

    square = random(5, 5)
    return {
        "channels last": random(4, 3, 2, 5).contiguous(memory_format=torch.channels_last),
        "square": square,
        "its transpose": square.t(),
        "stepped": random(20, 6)[1::3, ::2],
        "broadcast": random(1, 4).expand(3, 4),
        "conjugate": random(4, dtype=torch.complex64).conj(),
        "negated": random(4, dtype=torch.complex64).conj().imag,
        "lone element": random(8)[3::7],
        "empty": random(0, 3),
    }
