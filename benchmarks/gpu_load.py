"""On a GPU: how fast a state loads from the daemon's memory after a crash, and from storage.

    python benchmarks/gpu_load.py --shape gpt2-large

One is set beside a bare pinned copy, and the other, with a cold cache, beside `dcp.load`.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch

import gpu_report
from ckptd_client import Client
from gpu_measure import add_options, pinned_copies, record, rounds_until
from measure import evict
from ours import Ckptd
from peers import DcpSync
from restart import resume_from_memory, save_and_crash, timed
from workload import Training, arena, local, parser_for, tensors_in


def on_device(training: Training) -> list[torch.Tensor]:
    tensors = map(local, tensors_in(training.state_dict()))
    return [tensor for tensor in tensors if tensor.device == training.device]


def sums(training: Training) -> torch.Tensor:
    return torch.stack([tensor.sum(dtype=torch.float64) for tensor in on_device(training)])


def checked_load(name: str, load: Callable[[], object], training: Training) -> float:
    """Zero the state, time the load, and check that it brought every tensor back."""
    expected = sums(training)
    for tensor in on_device(training):
        tensor.zero_()
    torch.cuda.synchronize()
    seconds = timed(load, training.device)
    if not torch.equal(sums(training), expected):
        raise AssertionError(f"{name} did not load what was saved")
    return seconds


def main() -> None:
    parser = parser_for(__doc__, rounds=5)
    add_options(parser)
    arguments = parser.parse_args()
    if arguments.device != "cuda":
        parser.error("this needs a GPU")
    deadline = time.monotonic() + arguments.seconds
    with arena(arguments) as (device, folder):
        training = Training(
            arguments.shape, device, arguments.parallel, arguments.plain, arguments.tokens
        )
        results = defaultdict(lambda: {"seconds": []})
        results["bare pinned copy"]["seconds"] = pinned_copies(training, False, arguments.rounds)

        def measure(name: str, load: Callable[[], object]) -> None:
            evict(folder)
            seconds = checked_load(name, load, training)
            results[name]["seconds"].append(seconds)
            record(arguments, training, results)

        with closing(Ckptd(training, folder / "ckptd")) as ours:
            save_and_crash(ours.client, training)
            for _ in rounds_until(deadline, arguments.rounds, least=3):
                # Each new Client has to map the memory anew, as a new process would.
                with Client(ours.root, socket=ours.address) as client:
                    measure(gpu_report.FROM_MEMORY, partial(resume_from_memory, client, training))
        dcp = DcpSync(training, folder / "dcp")
        dcp.save(dcp.root)
        dcp.begin_loading()
        for _ in rounds_until(deadline, arguments.rounds):
            measure(gpu_report.FROM_STORAGE, partial(ours.load, ours.root, training))
            measure(gpu_report.DCP_LOAD, partial(dcp.load, dcp.root, training))
        print(gpu_report.load(record(arguments, training, results)))


if __name__ == "__main__":
    main()
