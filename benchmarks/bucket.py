"""How long a save and a load take against one local SeaweedFS, for ckptd, DCP and bare obstore.

python benchmarks/bucket.py

It needs `weed` on PATH, and s3fs for DCP.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp
from obstore.store import S3Store
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from ckptd.storage import open_storage
from ckptd.storage.settings import clear_environment
from ckptd_client import Client, load
from measure import in_ms, machine, print_table, release_memory, warm_pages

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.buckets import BUCKET, Server

Tensors = dict[str, torch.Tensor]
_TENSOR_BYTES = 16 << 20
_BARE_THREADS = 16


class System(Protocol):
    def save(self, folder: str, tensors: Tensors) -> None: ...

    def load(self, folder: str, tensors: Tensors) -> None: ...


class Ckptd:
    def __init__(self, client: Client) -> None:
        self._client = client

    def save(self, folder: str, tensors: Tensors) -> None:
        self._saved = self._client.save_async(0, {"model": tensors}, name=folder).result()

    def load(self, folder: str, tensors: Tensors) -> None:
        # Not `resume`, which may take the bytes from the daemon's memory.
        load(self._saved, {"model": tensors})


class Dcp:
    def __init__(self, threads: int, file_per_tensor: bool, **s3fs_options: Any) -> None:
        self._writing = {"thread_count": threads, "single_file_per_rank": not file_per_tensor}
        self._options = s3fs_options

    def save(self, folder: str, tensors: Tensors) -> None:
        url = f"s3://{BUCKET}/run/{folder}"
        writer = FsspecWriter(url, sync_files=False, **self._writing, **self._options)
        dcp.save({"model": tensors}, storage_writer=writer)

    def load(self, folder: str, tensors: Tensors) -> None:
        reader = FsspecReader(f"s3://{BUCKET}/run/{folder}", **self._options)
        dcp.load({"model": tensors}, storage_reader=reader)


class Bare:
    """The server's limit: the same bytes, neither snapshotted, checked nor copied into place."""

    def __init__(self) -> None:
        self._store = S3Store(BUCKET, unsigned_payload=True, client_options={"allow_http": True})

    def save(self, folder: str, tensors: Tensors) -> None:
        def put(name: str) -> None:
            data = tensors[name].view(torch.uint8).numpy().data
            self._store.put(f"run/{folder}/{name}", data, use_multipart=False)

        with ThreadPoolExecutor(_BARE_THREADS) as threads:
            list(threads.map(put, tensors))

    def load(self, folder: str, tensors: Tensors) -> None:
        def get(name: str) -> int:
            return len(self._store.get(f"run/{folder}/{name}").bytes())

        with ThreadPoolExecutor(_BARE_THREADS) as threads:
            assert sum(threads.map(get, tensors)) == len(tensors) * _TENSOR_BYTES


def systems(client: Client) -> dict[str, System]:
    return {
        "ckptd": Ckptd(client),
        "bare obstore": Bare(),
        "DCP, defaults": Dcp(1, False),
        "DCP, 8 threads": Dcp(8, False, default_block_size=128 << 20),
        "DCP, 8 threads, a file a tensor": Dcp(8, True),
    }


def timed(work: Callable[[str, Tensors], None], folder: str, tensors: Tensors) -> float:
    os.sync()  # Or it would share the disk with what the server has yet to write.
    release_memory()
    warm_pages(2 * len(tensors) * _TENSOR_BYTES)
    start = time.perf_counter()
    work(folder, tensors)
    return time.perf_counter() - start


def trial(system: System, folder: str, tensors: Tensors, targets: Tensors) -> tuple[float, float]:
    for tensor in tensors.values():
        tensor += 1  # ckptd would copy an unchanged one on the server.
    seconds = timed(system.save, folder, tensors), timed(system.load, folder, targets)
    assert isinstance(system, Bare) or all(torch.equal(targets[n], t) for n, t in tensors.items())
    storage = open_storage(f"s3://{BUCKET}/run")
    for name in storage.names(""):
        if name.partition(".")[0] == folder:
            storage.remove_tree(name)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=32, help="of 16 MiB each")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="for the server's data")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch")
    arguments.dir.mkdir(parents=True, exist_ok=True)
    tensors = {f"w{n}": torch.randn(_TENSOR_BYTES // 4) for n in range(arguments.tensors)}
    targets = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    readings: dict[str, list[tuple[float, float]]] = {}
    with ExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.dir))
        stack.callback((server := Server("seaweedfs", Path(data).absolute())).stop)
        clear_environment()
        os.environ.update(server.environment)
        # Like ckptd and the bare transfer, botocore is to send no checksums of its own.
        os.environ["AWS_REQUEST_CHECKSUM_CALCULATION"] = "when_required"
        contenders = systems(stack.enter_context(Client(f"s3://{BUCKET}/run")))
        for number in range(1 + arguments.rounds):
            order = random.Random(number).sample(list(contenders), len(contenders))
            for place, name in enumerate(order):
                seconds = trial(contenders[name], f"trial-{number}-{place}", tensors, targets)
                readings.setdefault(name, []).append(seconds)
    rows = []
    for name in contenders:
        rows.append([name])
        for phase in range(2):
            theirs, ours = ([each[phase] for each in readings[n][1:]] for n in (name, "ckptd"))
            rows[-1] += [in_ms(theirs), f"{median(theirs) / median(ours):.2f}x"]
    print(json.dumps({**machine(torch.device("cpu")), "bytes": len(tensors) * _TENSOR_BYTES}))
    print_table(["System", "Save, ms", "Against ckptd", "Load, ms", "Against ckptd"], rows)


if __name__ == "__main__":
    main()
