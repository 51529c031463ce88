"""How much of a GPU's memory training has never needed.

That is what the driver has free, plus our own scratch, at the moment when training had reserved the
most. The rest of the allocator's cache does not count: it belongs to other streams or to CUDA
graphs. Nor is the allocator's peak enough, since loops reset it, so it is sampled at every step.
"""

import os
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
    # The part of `reserved` that emptying the cache would leave.
    in_use: int
    # All that the allocator has ever returned to the driver. Resetting the peak leaves it alone.
    released: int


class Headroom:
    """Keeps ckptd's scratch apart from training's memory, for all Clients in the process."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.RLock()
        self._last: _Statistics | None = None
        # The most that training has had reserved.
        self._needed = 0
        # What the allocator has reserved for our scratch, and how much of that is in use.
        self._ours = self._borrowed = 0

    def sample(self) -> _Statistics | None:
        """Note what training has reserved. Return None if the allocator does not say."""
        with self._lock:
            if now := self._read():
                self._needed = max(self._needed, self._peak_since(self._last, now))
                released = now.released - (self._last or now).released
                self._ours = max(self._ours - max(released, 0), self._borrowed)
                self._needed = max(self._needed, now.reserved - self._ours)
            self._last = now
            return now

    def spare_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        with self._lock:
            if not (now := self.sample()):
                return 0
            allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._device))
            capacity = min(free + now.reserved, allowed)
            margin = max(_MARGIN_BYTES, int(capacity * _MARGIN_FRACTION))
            return max(0, capacity - self._needed - self._borrowed - margin)

    def borrow(self, wanted: Iterable[tuple[torch.UntypedStorage, int]], limit: int) -> None:
        """Grow storages on the current stream, up to `limit` bytes in all."""
        self.sample()
        ceiling = self._borrowed + limit
        for storage, nbytes in wanted:
            if self._borrowed + nbytes <= ceiling:
                try:
                    # Getting a block may wait for the device, and resize_ would keep the GIL.
                    torch.empty(nbytes, dtype=torch.uint8, device=self._device)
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

    def _peak_since(self, last: _Statistics | None, now: _Statistics) -> int:
        """The most that training may have had reserved between two samples."""
        if last is None or now.released < last.released:
            return now.peak
        # The allocator's peak is news unless it has been seen, or was made by a reset.
        seen = 0 if now.peak in (last.peak, last.reserved) else now.peak
        # A peak that was emptied and then reset shows only in what was released.
        emptied = now.in_use + now.released - last.released
        total = torch.cuda.get_device_properties(self._device).total_memory
        if emptied > total and now.peak >= last.peak:  # The cache was emptied many times over.
            return seen
        return max(seen, emptied) - self._ours

    def _count(self, nbytes: int) -> bool:
        """Count an allocation as ours. Return whether it took memory from the driver."""
        with self._lock:
            last, self._last = self._last, self._read()
            growth = self._last.reserved - last.reserved if last and self._last else 0
            self._borrowed += nbytes
            self._ours = max(self._ours + growth, self._borrowed)
            return growth > 0

    def _read(self) -> _Statistics | None:
        # Only torch's own allocator keeps these figures, and a cache for each stream.
        if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
            return None
        found = torch.cuda.memory_stats_as_nested_dict(self._device)
        reserved, active, split = (
            found[f"{name}_bytes"]["all"] for name in ("reserved", "active", "inactive_split")
        )
        in_use = active["current"] + split["current"]
        return _Statistics(reserved["current"], reserved["peak"], in_use, reserved["freed"])


_headrooms: dict[torch.device, Headroom] = {}
os.register_at_fork(after_in_child=_headrooms.clear)


def headroom_of(device: torch.device) -> Headroom:
    return _headrooms.setdefault(device, Headroom(device))


def sample_gpus(devices: Iterable[torch.device]) -> None:
    """Sample the GPUs among `devices`, and every GPU that has been asked about before."""
    for device in {*_headrooms, *devices}:
        if device.type == "cuda":
            headroom_of(device).sample()
