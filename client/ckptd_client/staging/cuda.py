"""Every call that staging makes into CUDA. The order of those calls is decided in snapshot.py."""

import logging
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckptd.threads import map_in_threads

_log = logging.getLogger("ckptd")
_PORTABLE = 1


class Memory(NamedTuple):
    # What torch's allocator holds, plus what the device has free.
    capacity: int
    in_use: int
    # The most that has been in use, with the gaps in partly used blocks.
    peak: int


class Gpu:
    """A device, and the side stream on which all of ckptd's work on it is queued."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side = torch.cuda.Stream(device)

    def follow_compute(self) -> None:
        """Make the side stream wait for all that the calling thread has queued."""
        self._side.wait_stream(torch.cuda.current_stream(self._device))

    def mark(self) -> torch.cuda.Event:
        """An event for all that is queued on the side stream so far."""
        event = torch.cuda.Event(blocking=True)
        event.record(self._side)
        return event

    def hold_compute(self, event: torch.cuda.Event) -> None:
        torch.cuda.current_stream(self._device).wait_event(event)

    def wait(self, event: torch.cuda.Event) -> None:
        event.synchronize()

    def copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        """Queue copies on the side stream."""
        with torch.cuda.stream(self._side):
            torch._foreach_copy_(targets, sources, non_blocking=True)

    def copy_in_turn(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        """Copy to the host, queueing each copy only when the last has ended, without the GIL.

        The copy engine runs one stream's queue back to back, so anything more would hold up the
        trainer's `loss.item()` until the end.
        """
        with torch.cuda.stream(self._side):
            torch._foreach_copy_(targets, sources, non_blocking=False)

    def resize(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        # Blocks belong to the stream that took them, so training never fragments the scratch.
        with torch.cuda.stream(self._side):
            storage.resize_(nbytes)

    def memory(self) -> Memory:
        free, _ = torch.cuda.mem_get_info(self._device)
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        active, gaps, reserved = (
            stats[f"{name}_bytes"]["all"] for name in ("active", "inactive_split", "reserved")
        )
        total = torch.cuda.get_device_properties(self._device).total_memory
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._device))
        capacity = min(free + reserved["current"], allowed)
        return Memory(capacity, active["current"], active["peak"] + gaps["peak"])

    def pin(self, address: int, nbytes: int) -> bool:
        """Register host memory. If that fails, copies into it are slower but no less right."""

        def register(flags: int) -> int:
            torch.cuda.set_device(self._device)
            return int(torch.cuda.cudart().cudaHostRegister(address, nbytes, flags))

        # A failure stays as its thread's last error, for that thread's next kernel to raise.
        [code] = map_in_threads(register, [_PORTABLE], threads=1)
        if code:
            _log.warning(
                "Could not pin %d bytes (CUDA error %d), so saves are slower.", nbytes, code
            )
        return not code

    def unpin(self, address: int) -> None:
        with torch.cuda.device(self._device):
            torch.cuda.cudart().cudaHostUnregister(address)

    def sysfs(self) -> Path:
        found: Any = torch.cuda.get_device_properties(self._device)
        address = f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"
        return Path("/sys/bus/pci/devices", address)


@cache
def gpu_for(device: torch.device) -> Gpu | None:
    """None for any other device, whose tensors are copied as the CPU's are: at once."""
    return Gpu(device) if device.type == "cuda" else None
