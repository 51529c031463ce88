"""Which devices this process tests, and the calls that differ between a GPU and the CPU."""

import os
from collections.abc import Iterator

import torch

from ckptd_cli.doctor.findings import Finding, ok, warning
from ckptd_cli.doctor.world import World

# About 0.1 s, which is far longer than it takes to call save_async.
_BUSY_CYCLES = 200_000_000
CPU = torch.device("cpu")
# For `max_device_bytes`: more than any state needs.
AMPLE_SCRATCH_BYTES = 1 << 50


def own_devices(world: World) -> list[torch.device]:
    """Return every visible GPU, or under a launcher only this rank's. Without one, the CPU."""
    if not torch.cuda.is_available():
        return [CPU]
    indexes = list(range(torch.cuda.device_count()))
    if world.size > 1 or "LOCAL_RANK" in os.environ:
        local_rank = int(os.environ.get("LOCAL_RANK", sorted(world.neighbours).index(world.rank)))
        indexes = [local_rank % len(indexes)]
    return [torch.device("cuda", index) for index in indexes]


def select(device: torch.device) -> None:
    """Make `device` current. Each check has a new thread, which would otherwise use GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def check_device(device: torch.device) -> Iterator[Finding]:
    if device.type != "cuda":
        why = "sees no GPU" if torch.version.cuda else "is built without CUDA"
        yield warning(
            f"This torch {why}, so only the CPU is tested.",
            "To test GPUs, use a CUDA build of torch, and check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES.",
        )
        return
    select(device)
    torch.ones(1, device=device).item()  # Listing a GPU does not show that it runs kernels.
    name = torch.cuda.get_device_properties(device).name
    free, _ = torch.cuda.mem_get_info(device)
    yield ok(f"{name}, with {{free_bytes}} free.", free_bytes=free)


def keep_busy(device: torch.device) -> None:
    """Occupy the current stream, so that what is queued next runs well after the host's calls."""
    if device.type == "cuda":
        torch.cuda._sleep(_BUSY_CYCLES)
