"""The CPU as a device: every copy ends before its call returns, and nothing is pinned."""

import os
from collections.abc import Callable, Iterable, Sequence

import torch

from ckptd.threads import map_in_threads
from ckptd_client.devices.base import Copy, Device, Pair, Tensors
from ckptd_client.devices.host_copy import copy_at_once, copy_safely

# More add no bandwidth, and queue for the GIL.
_MOST_THREADS = 8


class Cpu(Device):
    load_bytes = 8 << 20
    is_remote = False

    def __init__(self, device: torch.device, cores: int) -> None:
        self.can_drain = device.type == "cpu"
        self._threads = min(cores, _MOST_THREADS)
        self.load_threads = min(2 * cores, _MOST_THREADS)

    def follow_compute(self) -> None:
        pass

    def hold_compute(self) -> None:
        pass

    def wait_for_compute(self) -> None:
        pass

    def capture(self, batches: Iterable[tuple[Tensors, Tensors]]) -> None:
        for batch in batches:
            torch._foreach_copy_(*batch)

    def peek(self, tensors: Tensors) -> Tensors:
        return [tensor.clone() for tensor in tensors]

    def start(self, copy: Copy) -> None:
        copy_at_once(copy, self._threads)

    def wait(self, copy: Copy) -> float:
        return 0.0

    def drain(self, copies: Sequence[Copy], on_done: Callable[[Copy], None]) -> None:
        # Half of the cores are left to training. The kernel writes each memfd on one thread.
        threads = max(self._threads // 2, 1)
        for first in range(0, len(copies), threads):
            group = copies[first : first + threads]
            map_in_threads(copy_safely, group, threads, join_in=True)
            for copy in group:
                on_done(copy)

    def upload(self, pairs: Sequence[Pair]) -> None:
        with torch.inference_mode():
            for target, source in pairs:
                if target.is_cpu and target.ndim == 2 and target.stride(0) == 1:
                    target.T.copy_(source.T.contiguous())  # torch transposes quickly only so.
                else:
                    target.copy_(source)

    def spare_bytes(self) -> int:
        return 0

    def borrow(self, wanted: Sequence[tuple[torch.UntypedStorage, int]], limit: int) -> None:
        pass

    def give_back(self, storage: torch.UntypedStorage) -> None:
        storage.resize_(0)

    def nearby_cpus(self) -> set[int]:
        return os.sched_getaffinity(0)

    def pin(self, address: int, nbytes: int) -> None:
        pass

    def unpin(self, address: int) -> None:
        pass

    def clean_up(self, free: Callable[[], None]) -> None:
        free()
