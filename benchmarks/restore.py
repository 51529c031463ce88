"""How long a load takes from a cold cache, into tensors that exist, for ckptd and its peers.

python benchmarks/restore.py
"""

import argparse
import json
import mmap
import os
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ckptd_client import Client, load
from measure import in_ms, machine, print_table, release_memory, warm_pages
from workload import Training

State = dict[str, Any]
_READ_BYTES, _READ_THREADS = 8 << 20, 4


def gpt2(device: torch.device) -> State:
    training = Training("gpt2", device, batch=1, length=8)
    training.step()
    return training.state


def small_tensors(device: torch.device) -> State:
    tensors = {f"experts.{n}.weight": torch.randn(32, 32, device=device) for n in range(10_000)}
    return {"model": tensors}


SHAPES = {"gpt2": gpt2, "10000-tensors": small_tensors}


def state_dicts(state: State) -> State:
    return {n: item if isinstance(item, dict) else item.state_dict() for n, item in state.items()}


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict):
        return [tensor for child in value.values() for tensor in tensors_in(child)]
    return [value] if isinstance(value, torch.Tensor) else []


def load_with_torch(folder: Path, state: State) -> None:
    saved = torch.load(folder / "state.pt", mmap=True, map_location="cpu")
    torch._foreach_copy_(tensors_in(state_dicts(state)), tensors_in(saved))


def load_with_dcp(folder: Path, state: State) -> None:
    dcp.load(state_dicts(state), checkpoint_id=folder)


def read_directly(folder: Path, state: State) -> None:
    """The disk's limit: the same bytes, neither checked nor copied."""
    fd = os.open(folder / "state.pt", os.O_RDONLY | os.O_DIRECT)

    def read(first: int) -> None:
        with mmap.mmap(-1, _READ_BYTES) as buffer:
            for at in range(first * _READ_BYTES, os.fstat(fd).st_size, _READ_THREADS * _READ_BYTES):
                os.preadv(fd, [buffer], at)

    with ThreadPoolExecutor(_READ_THREADS) as threads:
        list(threads.map(read, range(_READ_THREADS)))
    os.close(fd)


LOADERS: dict[str, tuple[str, Callable[[Path, State], object]]] = {
    "ckptd": ("ckptd", load),
    "dcp.load": ("dcp", load_with_dcp),
    "torch.load(mmap=True)": ("torch", load_with_torch),
    "bare-read": ("torch", read_directly),
}


def write_all(root: Path, state: State) -> None:
    with Client(root / "ckptd") as client:
        client.save_async(0, state)
    dcp.save(state_dicts(state), checkpoint_id=root / "dcp")
    (root / "torch").mkdir()
    torch.save(state_dicts(state), root / "torch" / "state.pt")
    os.sync()


def evict(root: Path) -> None:
    for path in filter(Path.is_file, root.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_resident_bytes() -> int:
    """The peak since the last call."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    Path("/proc/self/clear_refs").write_text("5")
    return int(fields["VmHWM"].split()[0]) * 1024


def trial(name: str, root: Path, state: State, device: torch.device) -> tuple[float, int]:
    """Return the seconds that a load takes, and the host memory it needs beyond its targets."""
    folder, loader = LOADERS[name]
    tensors = tensors_in(state_dicts(state))
    expected = tensors[-1].clone()
    if name != "bare-read":
        tensors[-1].zero_()
    evict(root)
    release_memory()
    warm_pages(2 * sum(tensor.nbytes for tensor in tensors))
    peak_resident_bytes()
    resident = peak_resident_bytes()
    start = time.perf_counter()
    loader(root / folder, state)
    if device.type == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    assert torch.equal(tensors_in(state_dicts(state))[-1], expected), f"{name} loaded nothing"
    return seconds, peak_resident_bytes() - resident


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="on the disk to measure")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments(__doc__)
    warnings.filterwarnings("ignore", module="torch")
    arguments.dir.mkdir(parents=True, exist_ok=True)
    rows = []
    for shape in arguments.shapes:
        state = SHAPES[shape](arguments.device)
        readings: dict[str, list[tuple[float, int]]] = {name: [] for name in LOADERS}
        with tempfile.TemporaryDirectory(dir=arguments.dir) as root:
            write_all(Path(root), state)
            for number in range(1 + arguments.rounds):
                for name in random.Random(number).sample(list(LOADERS), len(LOADERS)):
                    readings[name].append(trial(name, Path(root), state, arguments.device))
        ours = median(seconds for seconds, _ in readings["ckptd"][1:])
        for name, (_warm_up, *rounds) in readings.items():
            seconds, extra = zip(*rounds, strict=True)
            ratio = f"{median(seconds) / ours:.2f}x"
            rows.append([shape, name, in_ms(seconds), ratio, f"{max(extra) / 1e6:.0f}"])
    print(json.dumps(machine(arguments.device)))
    print_table(["State", "System", "Load, ms", "Against ckptd", "Extra memory, MB"], rows)


if __name__ == "__main__":
    main()
