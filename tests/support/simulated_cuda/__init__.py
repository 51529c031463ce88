"""A simulated CUDA for machines with no GPU, at the level of torch.cuda's own functions.

Device tensors are plain tensors in CPU memory, whose storage is tagged with a device. Nothing
queued on a stream runs until somebody waits. A seeded choice then picks which stream advances, so
a wait that the code under test leaves out shows up as wrong bytes, or in `sim.faults`.

    simulator.py   settings, counters, contexts, and the scheduler
    streams.py     Stream, Event and CUDAGraph
    allocator.py   the caching allocator's accounts
    memory.py      which storage is on which device, and which host memory is pinned
    operators.py   what each operator does: queue, wait or run at once
    tensors.py     the methods of Tensor and UntypedStorage that depend on the device
    bindings.py    stands in for torch._C's CUDA functions, cudart, libcuda and NCCL
"""

import json
import os
from functools import cache
from pathlib import Path

_TOTAL_BYTES = 2 << 30


def install(devices=1, total_bytes=_TOTAL_BYTES, seed=0):
    """Turn the simulation on for good, in this thread and all later ones. Return the Simulator."""
    import torch  # Under `environment`, this import installs the simulation.

    sim = _patch_torch()
    sim.add_devices(devices)
    torch.cuda._cached_device_count = len(sim.allocators)
    torch.cuda.default_generators = sim.generators
    sim.reset(seed=seed, total_bytes=total_bytes)
    return sim


def environment(devices=1, total_bytes=_TOTAL_BYTES, seed=0):
    """Return the variables under which each Python that imports torch installs the simulation."""
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "SIMULATED_CUDA": json.dumps([devices, total_bytes, seed]),
    }


@cache
def _patch_torch():
    from . import bindings, operators, simulator, tensors

    bindings.install()
    tensors.install()
    operators.install()
    return simulator.sim
