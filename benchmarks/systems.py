"""Every system that `stall.py` can measure, by name."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import torch.distributed as dist

import adapters
import peers
from ours import Ckptd
from system import BareCopy, BareDisk, System
from workload import Training

SYSTEMS: dict[str, Callable[[Training, Path], System]] = {
    "ckptd": Ckptd,
    "ckptd-overlap": partial(Ckptd, overlap=True),
    "torch.save": peers.TorchSave,
    "safetensors": peers.Safetensors,
    "dcp-default": peers.Dcp,
    "dcp-sync": peers.DcpSync,
    "dcp-thread": partial(peers.DcpTuned, mode="thread", overlap=False),
    "dcp-thread-overlap": partial(peers.DcpTuned, mode="thread", overlap=True),
    "dcp-process": partial(peers.DcpTuned, mode="process", overlap=False),
    "dcp-process-overlap": partial(peers.DcpTuned, mode="process", overlap=True),
    "torch_checkpointing": peers.TorchCheckpointing,
    "torch_checkpointing-overlap": partial(peers.TorchCheckpointing, overlap=True),
    "torchsnapshot": peers.TorchSnapshot,
    "bare-copy": BareCopy,
    "bare-disk": BareDisk,
}
DEFAULT_SYSTEMS = list(SYSTEMS)
SYSTEMS |= {
    "ckptd-dcp-api": adapters.AsDcp,
    "ckptd-megatron": adapters.AsMegatron,
    "ckptd-torchtitan": adapters.AsTitan,
    "torchtitan-async": adapters.StockTitan,
}
# A system whose name has one of these needs that package.
_OPTIONAL_PACKAGES = ("torch_checkpointing", "torchsnapshot", "megatron", "torchtitan")


def installed(names: list[str]) -> list[str]:
    """Return the systems that can run here, and print a line for each of the others."""
    found = []
    for name in names:
        try:
            for package in _OPTIONAL_PACKAGES:
                if package in name:
                    import_module(package)
            found.append(name)
        except ModuleNotFoundError as error:
            if dist.get_rank() == 0:
                print(f"Skipping {name}, since {error.name} is not installed.")
    return found
