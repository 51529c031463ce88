"""Test and measure ckptd on this node's GPUs in under ten minutes, and write one report.

    make gpu
    make gpu OPTIONS="stall drain --dir /scratch --minutes 20"

It needs only torch, pytest and ckptd's own dependencies. Each step runs in a process of its own,
and one that fails or hangs does not stop the rest. docs/benchmarks.md explains the method.
"""

import argparse
import json
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

import gpu_report
from gpu_report import Outcome
from isolation import run_isolated
from measure import machine
from shapes import SHAPES

HERE = Path(__file__).absolute().parent
CHECKOUT = HERE.parent
_MINUTES = 7.5
# What a script takes to import torch and to exit, which its own clock does not see.
_START_AND_EXIT_SECONDS = 8
# A step that overruns its share of the time by this much is taken to hang.
_GRACE_SECONDS = 100


class Step(NamedTuple):
    # Its share of the default time.
    seconds: int
    script: str
    options: str = ""


_DCP = "dcp-thread dcp-thread-overlap dcp-process dcp-process-overlap"
_OTHER_PEERS = "torch_checkpointing-overlap torchsnapshot"
STEPS = {
    "tests": Step(45, "../tests/test_gpu.py"),
    "stall": Step(150, "stall.py", f"--systems ckptd ckptd-overlap {_DCP} {_OTHER_PEERS}"),
    "full": Step(60, "stall.py", "--full-device --systems ckptd ckptd-overlap"),
    "fsdp": Step(
        65, "stall.py", "--parallel fsdp --systems ckptd dcp-thread-overlap dcp-process-overlap"
    ),
    "drain": Step(50, "drain.py"),
    "load": Step(80, "gpu_load.py"),
}


def launcher(ranks: int) -> list[str]:
    if ranks == 1:
        return [sys.executable]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # Not --standalone, which needs the host's name to resolve.
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]


def command_for(
    name: str, seconds: float, folder: Path, arguments: argparse.Namespace
) -> list[str]:
    script = str((HERE / STEPS[name].script).resolve())
    if name == "tests":
        return [sys.executable, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", script]
    options = {
        "--shape": arguments.shape,
        "--tokens": arguments.tokens,
        "--step-ms": arguments.step_ms,
        "--rounds": arguments.rounds,
        "--seconds": max(round(seconds - _START_AND_EXIT_SECONDS), 0),
        "--dir": folder,
        "--json": folder / "readings.json",
    }
    return [
        *launcher(torch.cuda.device_count() if name == "fsdp" else 1),
        script,
        *(f"{option}={value}" for option, value in options.items()),
        *STEPS[name].options.split(),
    ]


def environment_for(temporary: str) -> dict[str, str]:
    paths = [str(CHECKOUT), str(CHECKOUT / "client"), os.environ.get("PYTHONPATH")]
    return {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TMPDIR": temporary,
    }


def run_step(name: str, seconds: float, arguments: argparse.Namespace) -> Outcome:
    start = time.monotonic()
    limit = max(seconds, STEPS[name].seconds) + _GRACE_SECONDS
    with (
        tempfile.TemporaryDirectory(dir=arguments.dir.absolute()) as folder,
        # Apart from the folder, since the path of a socket has to be short.
        tempfile.TemporaryDirectory() as temporary,
        arguments.out.with_suffix(".log").open("a+", errors="replace") as log,
    ):
        command = command_for(name, seconds, Path(folder), arguments)
        print(f"\n$ {' '.join(command)}", file=log, flush=True)
        begins = log.tell()
        failure = run_isolated(command, environment_for(temporary), log.fileno(), limit)
        log.seek(begins)
        output, kept = log.read(), Path(folder, "readings.json")
        readings = json.loads(kept.read_text()) if kept.exists() else None
    return Outcome(failure, time.monotonic() - start, output, readings)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--shape", choices=SHAPES, default="gpt2-large", metavar="NAME")
    parser.add_argument("--tokens", type=int, default=8192, help="in a batch")
    parser.add_argument("--step-ms", type=int, default=400, help="by gradient accumulation")
    parser.add_argument("--rounds", type=int, default=5, help="at most, for each system")
    parser.add_argument("--minutes", type=float, default=_MINUTES, help="for the chosen steps")
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="on the disk to measure")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/gpu.md"), help="the report; a .log goes beside it"
    )
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)!r}; choose from {', '.join(STEPS)}")
    if arguments.out.suffix == ".log":
        parser.error("--out names the Markdown report, so give it another suffix than .log")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device; `make bench` needs none")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.minutes * 60
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the step is cleaned up.
    for folder in (arguments.dir, arguments.out.parent):
        folder.mkdir(parents=True, exist_ok=True)
    arguments.out.with_suffix(".log").write_text("")
    hardware = machine(torch.device("cuda", 0)) | {"gpus": torch.cuda.device_count()}
    outcomes: dict[str, Outcome | None] = dict.fromkeys(arguments.steps or STEPS)
    arguments.out.write_text(gpu_report.page(hardware, outcomes))
    for name in outcomes:
        # What an earlier step has saved or overrun is shared among the rest.
        waiting = sum(STEPS[other].seconds for other in outcomes if not outcomes[other])
        seconds = (deadline - time.monotonic()) * STEPS[name].seconds / waiting
        print(f"{name}:", end=" ", flush=True)
        outcome = outcomes[name] = run_step(name, seconds, arguments)
        print(f"{outcome.failure or 'passed'}, {outcome.seconds:.0f} s", flush=True)
        arguments.out.write_text(gpu_report.page(hardware, outcomes))
    print(f"\n{arguments.out.read_text()}\nThis report is in {arguments.out}.")
    sys.exit(1 if any(outcome.failure for outcome in outcomes.values()) else 0)


if __name__ == "__main__":
    main()
