"""Copies between devices and host memory. No other package calls CUDA."""

from collections.abc import Callable, Iterable

import torch

from ckptd_client.devices import cuda
from ckptd_client.devices.base import Copy, Device, Tensors
from ckptd_client.devices.cpu import Cpu
from ckptd_client.devices.watchdog import DeviceTimeoutError, Watchdog

__all__ = ["Copy", "Device", "DeviceTimeoutError", "Devices", "Tensors"]


class Devices(dict[torch.device, Device]):
    """The `Device` for each `torch.device`, made on first use, for one Client or one load.

    An accelerator other than CUDA's is treated as the CPU is: its tensors are copied at once.
    """

    def __init__(self, cores: int, timeout: float) -> None:
        self.cores = cores
        self._timeout = timeout
        # Called now and then during a wait for a device. It may raise, as for Ctrl-C.
        self.while_waiting: Callable[[], None] = lambda: None

    def __missing__(self, device: torch.device) -> Device:
        if device.type != "cuda":
            return self.setdefault(device, Cpu(device, self.cores))
        watchdog = Watchdog(f"GPU {device.index}", self._timeout, lambda: self.while_waiting())
        return self.setdefault(device, cuda.Gpu(device, self.cores, watchdog))

    def await_pinned(self, tensors: Iterable[torch.Tensor]) -> None:
        """Wait for the GPUs if any of these CPU tensors is pinned.

        After `.to("cpu", non_blocking=True)`, a GPU may have yet to write such a tensor.
        """
        for gpu in cuda.gpus_that_may_use(tensors):
            self[gpu].wait_for_compute()
