"""Readings and summaries that the benchmarks share."""

import ctypes
import gc
import mmap
import os
import platform
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ckptd import linux


def family() -> list[psutil.Process]:
    """This process and all that it started."""
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def memory_bytes(processes: list[psutil.Process]) -> int:
    """Pages that they share are counted once."""
    return sum(process.memory_full_info().pss for process in processes)


def keep_heap() -> None:
    """Stop malloc from returning large blocks. Faulting them in again at each step is noisy."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def touched(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(linux.MADV_HUGEPAGE)  # The page cache takes large blocks too.
    memory[:: mmap.PAGESIZE] = bytes(len(range(0, nbytes, mmap.PAGESIZE)))
    return memory


def warm_pages(nbytes: int) -> None:
    """Touch and free some memory. In a VM a page's first touch can be ten times as slow, which
    would count against every system that allocates, or writes through the page cache.
    """
    touched(nbytes).close()


class WarmPages:
    """As `warm_pages`, for many trials. Free pages go cold in seconds, so it holds them between."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._held = touched(nbytes)

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._held.close()
        yield
        self._held = touched(self._nbytes)


def release_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def evict(root: Path) -> None:
    for path in filter(Path.is_file, root.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_resident_bytes() -> int:
    """The peak since the last call."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    Path("/proc/self/clear_refs").write_text("5")
    return int(fields["VmHWM"].split()[0]) * 1024


def sync_files(path: Path) -> None:
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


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


def with_quartiles(values: Sequence[float], digits: int) -> str:
    """The median, with the quartiles in brackets."""
    low, median, high = quartiles(values)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def in_ms(seconds: Sequence[float]) -> str:
    values = [value * 1000 for value in seconds]
    return with_quartiles(values, 1 if abs(statistics.median(values)) < 100 else 0)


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


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(table(headings, rows), end="\n\n")
