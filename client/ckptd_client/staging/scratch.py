"""Device memory that holds a part between its capture and its drain, and how much may be taken."""

import torch

from ckptd_client.staging import steps
from ckptd_client.staging.cuda import Gpu
from ckptd_client.staging.plan import Part

_MARGIN_BYTES = 1 << 30
_MARGIN_FRACTION = 0.1


class Scratch:
    """The memory goes back to torch's allocator between saves. The views of it are kept."""

    def __init__(self, part: Part, gpu: Gpu) -> None:
        self.gpu = gpu
        self._size = part.size
        self.image = torch.empty(0, dtype=torch.uint8, device=part.device)
        self.views: list[list[torch.Tensor]] | None = None

    def take(self, part: Part) -> bool:
        """Return False if the device has no room after all."""
        storage = self.image.untyped_storage()
        try:
            self.gpu.resize(storage, self._size)
        except torch.OutOfMemoryError:
            return False
        if self.views is None:
            self.image.set_(storage, 0, (self._size,), (1,))
            self.views = part.views(self.image)
        return True

    def give_back(self) -> None:
        """Only once no copy is in flight."""
        self.gpu.resize(self.image.untyped_storage(), 0)


class Headroom:
    """What training leaves free on a device, even at its peak."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._peak = 0
        self._in_use = 0
        # The allocator's peak as it was last seen. It may include our own scratch.
        self._seen_peak = 0

    def measure(self) -> int:
        memory = self._gpu.memory()
        if memory.peak != self._seen_peak and memory.peak > self._peak:
            self._peak, self._in_use = memory.peak, memory.in_use
        self._seen_peak = memory.peak
        # Our scratch can hide a new peak, but not memory that training has taken for good.
        peak = self._peak + max(0, memory.in_use - self._in_use)
        margin = max(_MARGIN_BYTES, int(memory.capacity * _MARGIN_FRACTION))
        return max(0, memory.capacity - peak - margin) if steps.is_warm() else 0

    def discount(self, scratch_bytes: int) -> None:
        """Keep scratch that has just been given back from passing for training's own peak."""
        self._seen_peak = self._gpu.memory().peak
        self._peak = max(self._peak, self._seen_peak - scratch_bytes)
