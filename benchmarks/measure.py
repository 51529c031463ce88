"""Readings and summaries that the benchmarks share."""

import ctypes
import gc
import mmap
import platform
import statistics
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from rich import box
from rich.console import Console
from rich.table import Table


def family() -> list[psutil.Process]:
    """This process and all that it started."""
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def memory_bytes(processes: list[psutil.Process], measure: str = "pss") -> int:
    """With PSS, pages that processes share are counted once. With USS, not at all."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += getattr(process.memory_full_info(), measure)
    return total


def keep_heap() -> None:
    """Stop malloc from returning large blocks. Faulting them in again at each step is noisy."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def warm_pages(nbytes: int) -> None:
    """Touch and free some memory. In a VM a page's first touch can be ten times as slow, which
    would count against every system that allocates, or writes through the page cache.
    """
    with mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # The page cache takes large blocks too.
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, nbytes, mmap.PAGESIZE)))


def release_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def sampling_memory(processes: list[psutil.Process]) -> Iterator[list[int]]:
    """Sampling slows the processes down, so nothing should be timed meanwhile."""
    samples: list[int] = []
    stop = threading.Event()

    def sample() -> None:
        samples.append(memory_bytes(processes))
        while not stop.wait(0.02):
            samples.append(memory_bytes(processes))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()


def over_ranks(value: float, operation: Any = dist.ReduceOp.MAX) -> float:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return value
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return tensor.item()


def quartiles(values: Sequence[float]) -> tuple[float, float, float]:
    low, median, high = statistics.quantiles(
        [*values] * (1 + (len(values) == 1)), method="inclusive"
    )
    return low, median, high


def in_ms(seconds: Sequence[float]) -> str:
    """The median, with the quartiles in brackets."""
    low, median, high = (value * 1000 for value in quartiles(seconds))
    digits = 1 if abs(median) < 100 else 0
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def machine(device: torch.device) -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "cores": psutil.cpu_count(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*headings, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=220).print(table)
