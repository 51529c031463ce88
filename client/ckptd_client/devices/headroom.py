"""How much of a GPU's memory training has never needed.

That is what the driver has free, plus our own scratch, at the moment when training had reserved the
most. The rest of the allocator's cache does not count: it belongs to other streams or to CUDA
graphs. Nor is the allocator's peak enough, since loops reset it, so it is sampled at every step.
"""

import threading
from collections.abc import Iterable
from typing import NamedTuple

import torch

# For a peak that is yet to come, and for what NCCL and cuBLAS allocate outside torch.
_MARGIN_BYTES = 1 << 30
_MARGIN_FRACTION = 0.05


class _Statistics(NamedTuple):
    reserved: int
    peak: int
    # How often the allocator has returned memory to the driver.
    releases: int


class Headroom:
    """Keeps ckptd's scratch apart from training's memory, for all Clients in the process."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.RLock()
        self._last = _Statistics(0, 0, -1)
        # The most that training has had reserved.
        self._needed = 0
        # What the allocator has reserved for our scratch, and how much of that is in use.
        self._ours = self._borrowed = 0

    def sample(self) -> bool:
        """Note what training has reserved. Return False if the allocator does not say."""
        with self._lock:
            if (now := self._read()) is None:
                return False
            if now.releases != self._last.releases:
                self._ours = min(self._ours, self._borrowed)  # The cache has been emptied.
                # Any other peak has been seen already, or was made by a reset.
                if now.peak not in (self._last.peak, self._last.reserved):
                    self._needed = max(self._needed, now.peak)
            self._needed = max(self._needed, now.reserved - self._ours)
            self._last = now
            return True

    def spare_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        with self._lock:
            if not self.sample():
                return 0
            allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._device))
            capacity = min(free + self._last.reserved, allowed)
            margin = max(_MARGIN_BYTES, int(capacity * _MARGIN_FRACTION))
            return max(0, capacity - self._needed - self._borrowed - margin)

    def borrow(self, wanted: Iterable[tuple[torch.UntypedStorage, int]], limit: int) -> None:
        """Grow storages on the current stream, up to `limit` bytes in all."""
        self.sample()
        ceiling = self._borrowed + limit
        for storage, nbytes in wanted:
            if self._borrowed + nbytes <= ceiling:
                try:
                    storage.resize_(nbytes)
                except torch.OutOfMemoryError:
                    return
                if self._count(nbytes) and self._ours > ceiling:
                    return  # Our cached blocks are of other sizes, and have used up the room.

    def give_back(self, storage: torch.UntypedStorage) -> None:
        with self._lock:
            self.sample()  # A cache that was emptied before this did not hold the storage.
            self._borrowed -= storage.nbytes()
            storage.resize_(0)

    def _count(self, nbytes: int) -> bool:
        """Count an allocation as ours. Return whether it took memory from the driver."""
        with self._lock:
            self._borrowed += nbytes
            now = self._read()
            # Other allocators share their cache among streams, so none of it stays ours.
            if now is None or torch.cuda.get_allocator_backend() != "native":
                return False
            growth = now.reserved - self._last.reserved
            self._ours, self._last = max(self._ours + growth, self._borrowed), now
            return growth > 0

    def _read(self) -> _Statistics | None:
        try:
            found = torch.cuda.memory_stats_as_nested_dict(self._device)
        except RuntimeError:  # A pluggable allocator.
            return None
        reserved = found["reserved_bytes"]["all"]
        return _Statistics(reserved["current"], reserved["peak"], found["num_device_free"])


_headrooms: dict[torch.device, Headroom] = {}


def headroom_of(device: torch.device) -> Headroom:
    return _headrooms.setdefault(device, Headroom(device))


def sample_gpus(devices: Iterable[torch.device]) -> None:
    """Sample the GPUs among `devices`, and every GPU that has been asked about before."""
    for device in {*_headrooms, *devices}:
        if device.type == "cuda":
            headroom_of(device).sample()
