"""Exporting and averaging checkpoints that four ranks saved, for ckptd and for torch's own tools.

python benchmarks/export.py --gigabytes 1
python benchmarks/export.py --gigabytes 10 --memory-only
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from ckptd_client import Client, average, convert
from measure import (
    evict,
    in_ms,
    keep_heap,
    machine,
    peak_resident_bytes,
    print_table,
    release_memory,
    warm_pages,
)

RANKS, STEPS, WIDTH = 4, 4, 2048
LAYER = {"attention": (3 * WIDTH, WIDTH), "up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}
LAYER["norm"] = (WIDTH,)


class Bench:
    def __init__(self, root: Path, gigabytes: float, dtype: torch.dtype, with_peers: bool) -> None:
        self.root, self.dtype, self.with_peers = root, dtype, with_peers
        layers = max(round(gigabytes * 1e9 / (11 * WIDTH**2 * dtype.itemsize)), 1)
        self.shapes = {
            f"layers.{n}.{k}": shape for n in range(layers) for k, shape in LAYER.items()
        }
        self.nbytes = (
            sum(torch.Size(shape).numel() for shape in self.shapes.values()) * dtype.itemsize
        )
        self.steps = STEPS if with_peers else 2

    def write_inputs(self, rank: int) -> None:
        dist.init_process_group("gloo", f"file://{self.root}/store", world_size=RANKS, rank=rank)
        mesh = init_device_mesh("cpu", (RANKS,))
        # Views of one pool, so that a large model needs no memory.
        pool = torch.randn(WIDTH**2 + len(self.shapes)).to(self.dtype)
        model = {}
        for n, (name, (rows, *rest)) in enumerate(self.shapes.items()):
            local = torch.Size((rows // RANKS, *rest))
            shard = pool[n : n + local.numel()].view(local)
            model[name] = DTensor.from_local(shard, mesh, [Shard(0)])
        with Client(self.root / "ckptd", max_host_bytes=1 << 30) as client:
            for step in range(self.steps):
                client.save_async(step, {"model": model})
        if self.with_peers:
            model = {name: tensor.clone() for name, tensor in model.items()}
            for step in range(self.steps):
                dcp.save({"model": model}, checkpoint_id=self.root / "dcp" / f"step_{step}")
            writer = dcp.HuggingFaceStorageWriter(str(self.root / "hf"), save_distributed=True)
            dcp.save(model, storage_writer=writer)

    def consolidate(self, out: Path) -> None:
        consolidate_safetensors_files(
            str(self.root / "hf"), str(out), dict.fromkeys(self.shapes, 1), 2
        )

    def load_and_sum(self, out: Path) -> None:
        loaded = {name: torch.empty(shape, dtype=self.dtype) for name, shape in self.shapes.items()}
        sums = {name: torch.zeros(shape) for name, shape in self.shapes.items()}
        wide = torch.empty(max(tensor.numel() for tensor in loaded.values()))
        for step in range(self.steps):
            dcp.load({"model": loaded}, checkpoint_id=self.root / "dcp" / f"step_{step}")
            for name, tensor in loaded.items():
                sums[name].add_(wide[: tensor.numel()].view(tensor.shape).copy_(tensor))
        for name, tensor in loaded.items():
            tensor.copy_(sums[name].div_(self.steps))
        save_file(loaded, out / "model.safetensors")

    def ways(self) -> dict[str, dict[str, Callable[[Path], object]]]:
        ours, theirs = self.root / "ckptd", self.root / "dcp"
        return {
            "export": {
                "ckptd": lambda out: convert(ours, out, to="hf"),
                "ckptd, from DCP's format": lambda out: convert(theirs, out, to="hf"),
                "consolidate_safetensors_files": self.consolidate,
                "dcp_to_torch_save": lambda out: dcp_to_torch_save(theirs / "step_0", out / "m.pt"),
                "copying the files": lambda out: shutil.copytree(ours / "step-00000000", out / "c"),
            },
            f"average of {self.steps}": {
                "ckptd": lambda out: average(ours, out, to="hf"),
                "dcp.load and sum": self.load_and_sum,
            },
        }

    def run(self, task: str, name: str) -> float:
        (out := self.root / "out").mkdir()
        start = time.perf_counter()
        self.ways()[task][name](out)
        for path in filter(Path.is_file, out.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        seconds = time.perf_counter() - start
        assert sum(path.stat().st_size for path in out.rglob("*")) > self.nbytes, name
        shutil.rmtree(out)
        return seconds

    def timed(self, task: str, name: str) -> float:
        os.sync()
        evict(self.root)
        release_memory()
        warm_pages(8 * self.nbytes)
        return self.run(task, name)

    def extra_memory(self, task: str, name: str) -> int:
        """In a process of its own, above what its imports take."""
        quiet()
        peak_resident_bytes()
        before = peak_resident_bytes()
        self.run(task, name)
        return peak_resident_bytes() - before


def quiet() -> None:
    warnings.filterwarnings("ignore", module="torch")
    logging.getLogger("ckptd").setLevel(logging.ERROR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory-only", action="store_true", help="one run of ckptd alone")
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="on the disk to measure")
    arguments = parser.parse_args()
    quiet()
    keep_heap()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    spawn = multiprocessing.get_context("spawn")
    rows = []
    with tempfile.TemporaryDirectory(dir=arguments.dir.absolute()) as root:
        dtype = getattr(torch, arguments.dtype)
        bench = Bench(Path(root), arguments.gigabytes, dtype, not arguments.memory_only)
        torch.multiprocessing.spawn(bench.write_inputs, nprocs=RANKS)
        for task, ways in bench.ways().items():
            names = ["ckptd"] if arguments.memory_only else list(ways)
            times: dict[str, list[float]] = {name: [] for name in names}
            for number in range(0 if arguments.memory_only else 1 + arguments.rounds):
                for name in random.Random(number).sample(names, len(names)):
                    times[name].append(bench.timed(task, name))
            for name in names:
                with ProcessPoolExecutor(1, spawn) as process:
                    extra = process.submit(bench.extra_memory, task, name).result()
                seconds, ours = times[name][1:], times["ckptd"][1:]
                speed = (
                    [in_ms(seconds), f"{median(seconds) / median(ours):.2f}x"]
                    if seconds
                    else ["", ""]
                )
                rows.append([task, name, *speed, f"{extra / 1e6:.0f}"])
    print(json.dumps({**machine(torch.device("cpu")), "model bytes": bench.nbytes}))
    print_table(["Task", "Way", "Time, ms", "Against ckptd", "Extra memory, MB"], rows)


if __name__ == "__main__":
    main()
