"""Copying CPU tensors into a part. On hosts with few cores it also spares the daemon work, which
would take them from training.

The copy mostly waits for memory, so hashing each block while it is in the cache is close to free,
and huge pages make the daemon's write cheaper. With more cores, torch's own copy is the faster, and
the daemon has cores to spare.
"""

import ctypes

import torch

from ckptd.format.checksums import BLOCK_BYTES, block_sums
from ckptd.host import has_few_cores
from ckptd.threads import map_in_threads
from ckptd_client.staging.buffer import Buffer
from ckptd_client.staging.plan import Part

Tensors = list[torch.Tensor]

_TASK_BYTES = 8 * BLOCK_BYTES
_SMALLEST_PART_BYTES = 4 << 20


def competes_for_cores(part: Part) -> bool:
    return part.device.type == "cpu" and part.size >= _SMALLEST_PART_BYTES and has_few_cores()


def copy_part(
    part: Part, buffer: Buffer, views: list[Tensors], sources: list[Tensors]
) -> bytes | None:
    """Return the part's checksums, if it paid to compute them on the way."""
    # Behind training, a second thread would only take a second core from it.
    threads = 1 if part.deferred and competes_for_cores(part) else torch.get_num_threads()
    if _pays_to_hash(part, sources):
        return _copy_and_hash(part, buffer, views, sources, threads)
    for batch, targets, tensors in zip(part.batches, views, sources, strict=True):
        _copy_in_shares(targets, tensors, min(threads, batch.threads))
    return None


def _copy(targets: Tensors, sources: Tensors) -> None:
    with torch.inference_mode():  # It holds for one thread.
        torch._foreach_copy_(targets, sources)


def _copy_in_shares(targets: Tensors, sources: Tensors, threads: int) -> None:
    step = -(-len(targets) // threads)
    shares = [slice(at, at + step) for at in range(0, len(targets), step)]
    map_in_threads(
        lambda share: _copy(targets[share], sources[share]), shares, threads, join_in=True
    )


def _pays_to_hash(part: Part, sources: list[Tensors]) -> bool:
    return (
        competes_for_cores(part)
        and part.size >= BLOCK_BYTES * sum(map(len, sources))
        and all(t.is_contiguous() and not (t.is_conj() or t.is_neg()) for b in sources for t in b)
    )


def _copy_and_hash(
    part: Part, buffer: Buffer, views: list[Tensors], sources: list[Tensors], threads: int
) -> bytes:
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

    sums = map_in_threads(run, tasks, threads, join_in=True)
    return b"".join([block_sums(memoryview(part.header), BLOCK_BYTES), *sums])
