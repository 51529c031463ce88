"""Sparing the daemon work on hosts with few cores, where it would take them from training.

The copy mostly waits for memory, so hashing each block while it is in the cache is close to free,
and huge pages make the daemon's write cheaper. With more cores, torch's own copy is the faster, and
the daemon has cores to spare.
"""

import ctypes
import os

import torch

from ckptd.format.checksums import BLOCK_BYTES, block_sums
from ckptd.threads import map_in_threads
from ckptd_client.staging.buffer import Buffer
from ckptd_client.staging.plan import Part

_FEW_CORES = 4
_TASK_BYTES = 8 * BLOCK_BYTES
_SMALLEST_PART_BYTES = 16 << 20


def competes_for_cores(part: Part) -> bool:
    return (
        part.device.type == "cpu"
        and not part.deferred
        and part.size >= _SMALLEST_PART_BYTES
        and len(os.sched_getaffinity(0)) <= _FEW_CORES
    )


def pays_to_hash(part: Part, sources: list[list[torch.Tensor]]) -> bool:
    return (
        competes_for_cores(part)
        and part.size >= BLOCK_BYTES * sum(map(len, sources))
        and all(t.is_contiguous() and not (t.is_conj() or t.is_neg()) for b in sources for t in b)
    )


def copy_and_hash(
    part: Part, buffer: Buffer, views: list[list[torch.Tensor]], sources: list[list[torch.Tensor]]
) -> bytes:
    """Return the part's checksums, just as the daemon would compute them."""
    image, base = buffer.bytes, buffer.tensor.data_ptr()
    tasks = sorted(
        (
            target.data_ptr() - base + at,
            source.data_ptr() + at,
            min(_TASK_BYTES, target.nbytes - at),
        )
        for targets, batch in zip(views, sources, strict=True)
        for target, source in zip(targets, batch, strict=True)
        for at in range(0, target.nbytes, _TASK_BYTES)
    )

    def run(task: tuple[int, int, int]) -> bytes:
        start, source, nbytes = task
        sums = []
        for at in range(0, nbytes, BLOCK_BYTES):
            block = image[start + at : start + min(at + BLOCK_BYTES, nbytes)]
            ctypes.memmove(base + start + at, source + at, len(block))
            sums.append(block_sums(block, BLOCK_BYTES))
        return b"".join(sums)

    sums = map_in_threads(run, tasks, torch.get_num_threads(), join_in=True)
    return b"".join([block_sums(memoryview(part.header), BLOCK_BYTES), *sums])
