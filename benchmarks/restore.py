"""How long a load takes from a cold cache, into tensors that exist, for ckptd and its peers.

python benchmarks/restore.py --shape experts
torchrun --standalone --nproc-per-node 2 benchmarks/restore.py --parallel fsdp --into ddp
"""

import json
import os
import random
import time
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field

import torch
import torch.distributed as dist

import peers
from measure import (
    WarmPages,
    evict,
    in_ms,
    machine,
    over_ranks,
    peak_resident_bytes,
    print_table,
    release_memory,
)
from ours import Ckptd
from system import BareDisk, System
from systems import installed
from workload import Training, arena, local, parser_for, tensors_in

LOADERS = {
    "ckptd": Ckptd,
    "torch.load": peers.TorchSave,
    "safetensors": peers.Safetensors,
    "dcp.load": peers.DcpSync,
    "torch_checkpointing": peers.TorchCheckpointing,
    "torchsnapshot": peers.TorchSnapshot,
    "bare-disk": BareDisk,
}


@dataclass
class Result:
    kind: str
    reshards: bool
    seconds: list[float] = field(default_factory=list)
    # From the first load, which is not timed.
    extra_bytes: int | None = None


def trial(system: System, training: Training, result: Result) -> None:
    tensors = tensors_in({n: item for n, item in training.state_dict().items() if n != "values"})
    ends = [local(tensors[0]), local(tensors[-1])]
    corners = [tensor[(-1,) * tensor.ndim] for tensor in ends]
    expected = [corner.clone() for corner in corners]
    for corner in corners if system.kind != "limit" else ():
        corner.fill_(-1)
    peak_resident_bytes()
    resident = peak_resident_bytes()
    over_ranks(0)
    start = time.perf_counter()
    system.load(system.root / "0", training)
    if system.on_gpu:
        torch.cuda.synchronize()
    seconds = over_ranks(time.perf_counter() - start)
    if result.extra_bytes is None:
        result.extra_bytes = int(over_ranks(peak_resident_bytes() - resident))
    else:
        result.seconds.append(seconds)
    evict(system.root)
    # What was in another layout at first need not be what was saved.
    if result.seconds and not all(map(torch.equal, corners, expected)):
        raise AssertionError(f"{type(system).__name__} did not load what it saved")


def is_far_behind(result: Result, results: list[Result]) -> bool:
    """After its first timed load, a peer that takes twice as long as a rival is left out."""
    rivals = [r for r in results if r.kind == "peer" and r.reshards and r.seconds]
    return (
        result.kind == "peer"
        and bool(result.seconds)
        and any(min(result.seconds) > 2 * max(rival.seconds) for rival in rivals)
    )


def main() -> None:
    parser = parser_for(__doc__, rounds=7)
    parser.add_argument("--into", choices=("ddp", "fsdp"), help="load into another layout")
    parser.add_argument("--systems", nargs="+", choices=LOADERS, default=list(LOADERS))
    arguments = parser.parse_args()
    with arena(arguments) as (device, folder), ExitStack() as stack:
        training = target = Training(
            arguments.shape, device, arguments.parallel, arguments.plain, arguments.tokens
        )
        makers = {name: LOADERS[name] for name in installed(arguments.systems)}
        if arguments.into:
            makers = {name: make for name, make in makers.items() if make.reshards}
            makers.pop("torchsnapshot", None)  # It loads a DTensor only into another.
            target = Training(
                arguments.shape, device, arguments.into, arguments.plain, arguments.tokens
            )
        if arguments.into or training.is_replicated:
            makers.pop("torch_checkpointing", None)  # It takes its resharder, which needs a GPU.
        systems: dict[str, System] = {}
        for name, make in makers.items():
            system = systems[name] = make(training, folder / name)
            if future := system.save(system.root / "0"):
                future.result()
            system.begin_loading()
            stack.callback(system.close)
            release_memory()
        os.sync()
        evict(folder)
        pages = WarmPages(training.page_cache_bytes)
        results = {name: Result(s.kind, s.reshards) for name, s in systems.items()}
        for number in range(1 + arguments.rounds):
            for name in random.Random(number).sample(list(systems), len(systems)):
                if is_far_behind(results[name], list(results.values())):
                    continue
                if not number:
                    release_memory()  # Or what one system has freed would hide the next one's use.
                with pages.lent() if systems[name].kind != "limit" else nullcontext():
                    trial(systems[name], target, results[name])
        if dist.get_rank() == 0:
            setting = machine(device) | training.describe()
            print(json.dumps(setting))
            print_table(
                ["System", "Load, ms", "Extra memory, MB"],
                [
                    [name, in_ms(r.seconds), f"{r.extra_bytes / 1e6:.0f}"]
                    for name, r in results.items()
                ],
            )
            if arguments.json:
                readings = {name: asdict(result) for name, result in results.items()}
                arguments.json.write_text(json.dumps({"setting": setting, "systems": readings}))


if __name__ == "__main__":
    main()
