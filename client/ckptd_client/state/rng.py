"""The process's global random generators, as one item of state."""

import random
from array import array
from typing import Any

import numpy as np
import torch

from ckptd_client.devices.generators import accelerator_states, restore_accelerator


class RNG:
    """The global generators of Python, NumPy and torch, and that of the current accelerator."""

    def state_dict(self) -> dict[str, Any]:
        version, words, gaussian = random.getstate()
        by_device = {"torch": torch.get_rng_state(), **accelerator_states()}
        return {
            "python": [version, array("I", words).tobytes(), gaussian],
            "numpy": np.random.get_state(legacy=False),
            **{name: _to_bytes(state) for name, state in by_device.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(array("I", words)), gaussian))
        np.random.set_state(state["numpy"])
        by_device = {n: _from_bytes(data) for n, data in state.items() if isinstance(data, bytes)}
        torch.set_rng_state(by_device["torch"])
        restore_accelerator(by_device)


# As bytes, these stay in the rank's index and cost no file of their own.
def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
