"""Copying CPU tensors into a shared buffer.

A copy mostly waits for memory, so large tensors are hashed on the way, block by block while they
are in the cache. The daemon then need not read them again.
"""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ckptd import linux
from ckptd.format.checksums import BLOCK_BYTES, block_sums
from ckptd.threads import map_in_threads
from ckptd_client.devices.base import Copy, Tensors, in_chunks, is_dense

_TASK_BYTES = 8 * BLOCK_BYTES
# Copying a tensor costs as much as this many more bytes, and starting a thread pays from this many.
_CALL_BYTES, _THREAD_BYTES = 8 << 10, 8 << 20
# torch copies a tensor of up to this many elements on one thread.
_TORCH_GRAIN = 32768


class _Span(NamedTuple):
    """Bytes of one tensor: where they go in the buffer, and the address that they come from."""

    offset: int
    address: int
    nbytes: int


def copy_at_once(copy: Copy, threads: int) -> None:
    """Copy while the caller waits, so that nothing can change or free the sources."""
    if _pays_to_hash(copy) and all(t.is_cpu and is_dense(t) for b in copy.sources for t in b):
        _copy_and_hash(copy, threads)
    else:
        for targets, sources in zip(copy.targets, copy.sources, strict=True):
            _copy_with_torch(targets, sources, threads)


def copy_safely(copy: Copy) -> None:
    """Copy dense tensors through the kernel, which reports freed memory instead of crashing."""
    if _pays_to_hash(copy):
        image, sums = copy.image.numpy().data, []
        for offset, address, nbytes in _spans(copy, BLOCK_BYTES):
            linux.write_from(copy.fd, [(address, nbytes)], offset)
            sums.append(block_sums(image[offset : offset + nbytes], BLOCK_BYTES))
        copy.sums = b"".join(sums)
    elif spans := _spans(copy, _THREAD_BYTES):
        linux.write_from(copy.fd, [span[1:] for span in spans], spans[0].offset)


def _pays_to_hash(copy: Copy) -> bool:
    """Hashing many small tensors would hold the GIL, so the daemon does that."""
    return len(copy.image) >= max(_TASK_BYTES, BLOCK_BYTES * sum(map(len, copy.sources)))


def _spans(copy: Copy, limit: int) -> list[_Span]:
    base = copy.image.data_ptr()
    return sorted(
        _Span(target.data_ptr() - base + at, source.data_ptr() + at, min(limit, target.nbytes - at))
        for target, source in copy.pairs()
        for at in range(0, target.nbytes, limit)
    )


def _copy_and_hash(copy: Copy, threads: int) -> None:
    image, base = copy.image.numpy().data, copy.image.data_ptr()

    def run(span: _Span) -> bytes:
        offset, address, nbytes = span
        sums = []
        for at in range(0, nbytes, BLOCK_BYTES):
            block = image[offset + at : offset + min(at + BLOCK_BYTES, nbytes)]
            ctypes.memmove(base + offset + at, address + at, len(block))
            sums.append(block_sums(block, BLOCK_BYTES))
        return b"".join(sums)

    threads = min(threads, 1 + len(image) // _THREAD_BYTES)
    copy.sums = b"".join(map_in_threads(run, _spans(copy, _TASK_BYTES), threads, join_in=True))


def _copy_with_torch(targets: Tensors, sources: Tensors, threads: int) -> None:
    """Copy one batch, adding the threads that torch does not use. Under torchrun it uses one."""

    def run(share: tuple[Tensors, Tensors]) -> None:
        with torch.inference_mode():  # It holds for one thread.
            torch._foreach_copy_(*share)

    if not is_copied_serially(sources[0]):
        threads //= torch.get_num_threads()
        if threads > 1:
            pairs = zip(targets, sources, strict=True)
            chunks = [chunk for pair in pairs for chunk in in_chunks(pair, _THREAD_BYTES)]
            targets, sources = map(list, zip(*chunks, strict=True))
    work = len(targets) * (targets[len(targets) // 2].nbytes + _CALL_BYTES)  # An estimate.
    threads = max(min(threads, 1 + work // _THREAD_BYTES), 1)
    map_in_threads(run, list(_shares(targets, sources, threads)), threads, join_in=True)


def _shares(targets: Tensors, sources: Tensors, count: int) -> Iterator[tuple[Tensors, Tensors]]:
    step = -(-len(targets) // count)
    for at in range(0, len(targets), step):
        yield targets[at : at + step], sources[at : at + step]


def is_copied_serially(tensor: torch.Tensor) -> bool:
    """Whether torch copies it on one thread, as it does on the CPU if it is small or transposed."""
    is_transposed = tensor.ndim == 2 and tensor.stride(0) == 1
    return tensor.is_cpu and (tensor.numel() <= _TORCH_GRAIN or is_transposed)
