"""What a tensor that is yet to be written will be made of, and making any part of it."""

import mmap
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from ckptd import linux
from ckptd.catalog.source import Source, Stored
from ckptd.errors import CheckpointError, CorruptError
from ckptd.format.geometry import Box
from ckptd.format.names import dotted
from ckptd_client.formats.standins import origin_of, stand_in
from ckptd_client.loading.fill import Fill, fills_for, own_devices, plan_runs
from ckptd_client.state.codecs import TORCH_DTYPES
from ckptd_client.state.tensors import view_of

ORDINARY_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Term(NamedTuple):
    """A stand-in's origin is a list of these. One alone is copied, and several are summed."""

    source: Source
    stored: Stored
    weight: float = 1.0


class Portion(NamedTuple):
    """`box` of `tensor`, which may be a stand-in, is wanted in `target`."""

    tensor: torch.Tensor
    box: Box
    target: torch.Tensor


def deferred(source: Source, stored: Stored) -> torch.Tensor:
    return stand_in(stored.shape, TORCH_DTYPES[stored.dtype], [Term(source, stored)])


def terms_of(tensor: torch.Tensor) -> list[Term]:
    return origin_of(tensor) or []


class Maker(threading.local):
    """Each thread that uses it keeps memory of its own from one call to the next."""

    def __init__(self) -> None:
        self._devices = own_devices()
        self._buffer = memoryview(b"")
        self._sums = torch.empty(0, dtype=torch.uint8, device="cpu")

    def make(self, portions: Sequence[Portion]) -> None:
        fills: defaultdict[Source, list[Fill]] = defaultdict(list)
        blends = [each for each in portions if len(terms_of(each.tensor)) > 1]
        sums = self._zeroed_sums(blends)
        for (tensor, box, _), total in zip(blends, sums, strict=True):
            for term in terms_of(tensor):
                fills[term.source] += _fills(term, box, total, term.weight)
        for tensor, box, target in portions:
            match terms_of(tensor):
                case []:
                    target.copy_(view_of(tensor.detach(), box))
                case [term]:
                    fills[term.source] += _fills(term, box, target, None)
        for source, of_source in fills.items():
            self._read(source, of_source)
        for blend, total in zip(blends, sums, strict=True):
            blend.target.copy_(total)
        for portion in portions:
            self._check_range(portion)

    def _read(self, source: Source, fills: list[Fill]) -> None:
        for run in plan_runs(fills, has_neighbours=False):
            if not run.from_memory(source, self._devices):
                if len(self._buffer) < run.buffer_bytes:
                    self._buffer = pages(2 * run.buffer_bytes)
                run.from_storage(source, self._devices, self._buffer)

    def _zeroed_sums(self, blends: list[Portion]) -> list[torch.Tensor]:
        dtypes = [_wider(blend.tensor) for blend in blends]
        sizes = [b.box.volume * dtype.itemsize for b, dtype in zip(blends, dtypes, strict=True)]
        rooms = [size + -size % 16 for size in sizes]
        if len(self._sums) < sum(rooms):
            self._sums = torch.frombuffer(pages(2 * sum(rooms)), dtype=torch.uint8)
        spaces = self._sums[: sum(rooms)].split(rooms) if blends else ()
        # Adding to a negative zero keeps the sign of either zero.
        return [
            space[:size].view(dtype).view(blend.box.size).fill_(-0.0)
            for blend, dtype, size, space in zip(blends, dtypes, sizes, spaces, strict=True)
        ]

    def _check_range(self, portion: Portion) -> None:
        """A cast must not turn a number into an infinity."""
        tensor, box, target = portion
        terms = terms_of(tensor)
        was_cast = any(TORCH_DTYPES[term.stored.dtype] != target.dtype for term in terms)
        if not was_cast or target.dtype == torch.float64 or target.is_complex():
            return
        if not all(bound.isfinite() for bound in target.aminmax()):
            exact = torch.empty(box.size, dtype=torch.float64, device="cpu")
            self.make([Portion(tensor, box, exact)])
            if (target.isinf() & exact.isfinite()).any():
                raise CheckpointError(
                    f"{dotted(terms[0].stored.key)} has values that are too large for "
                    f"{target.dtype}. Spare it with --keep-dtype, or choose a wider dtype."
                )


def pages(nbytes: int) -> memoryview:
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(linux.MADV_HUGEPAGE)  # Direct I/O then has fewer pages to pin.
    return memoryview(memory)


def _wider(tensor: torch.Tensor) -> torch.dtype:
    """Wide enough that an average of equal values rounds back to them."""
    if tensor.is_complex():
        return torch.complex128
    is_narrow = all(TORCH_DTYPES[term.stored.dtype].itemsize == 2 for term in terms_of(tensor))
    return torch.float32 if is_narrow else torch.float64


def _fills(term: Term, box: Box, target: torch.Tensor, weight: float | None) -> list[Fill]:
    overlaps = term.source.overlaps(term.stored, box)
    if sum(common.volume for _, common in overlaps) != box.volume:
        raise CorruptError(f"{term.source.path} lacks pieces of {dotted(term.stored.key)}")
    return fills_for(overlaps, box, target, False, weight)
