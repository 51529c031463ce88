"""The process's global random generators, as one item of state."""

import random
from array import array
from typing import Any

import numpy as np
import torch


class RNG:
    """The global generators of Python, NumPy and torch, and that of the current CUDA device."""

    def state_dict(self) -> dict[str, Any]:
        version, words, gaussian = random.getstate()
        state = {
            "python": [version, array("I", words).tobytes(), gaussian],
            "numpy": np.random.get_state(legacy=False),
            "torch": _to_bytes(torch.get_rng_state()),
        }
        if torch.cuda.is_initialized():
            state["cuda"] = _to_bytes(torch.cuda.get_rng_state())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(array("I", words)), gaussian))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(_from_bytes(state["torch"]))
        if "cuda" in state and torch.cuda.is_available():
            # Left to be lazy, this would be overruled by any seed that was set before it.
            torch.cuda.init()
            torch.cuda.set_rng_state(_from_bytes(state["cuda"]))


# As bytes, these stay in the rank's index and cost no file of their own.
def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
