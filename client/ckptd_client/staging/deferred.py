"""A part that is read after `save_async` has returned, and the checks that it was left alone.

Three signs show a change. A tensor that was swapped or freed has another address. Most in-place
operations raise its version. Those that do not, such as fused kernels and writes through `.data`,
usually reach every tensor, so a few values taken at the call are compared with what was copied.
"""

from operator import attrgetter

import torch

from ckptd.errors import SaveError
from ckptd.format.names import dotted
from ckptd_client.devices import Copy, Tensors
from ckptd_client.devices.base import is_dense
from ckptd_client.staging.plan import Part
from ckptd_client.state.leaves import Leaf

_SAMPLED_TENSORS = 4
_SAMPLED_ELEMENTS = 64


class Deferred:
    def __init__(self, part: Part, tensors: Tensors, leaves: list[Leaf]) -> None:
        self._leaves = leaves
        self._numbers = [number for batch in part.batches for number in batch.leaves]
        self._live = [tensors[number] for number in self._numbers]
        # These keep the memory alive, even if the live tensors are given other memory.
        aliases = dict(zip(self._numbers, map(attrgetter("data"), self._live), strict=True))
        self.sources = part.sources(aliases)
        sources = [source for batch in self.sources for source in batch]
        # A kernel that gathers from freed memory would crash. Inference tensors have no version.
        self.is_safe = (
            bool(sources)
            and all(map(is_dense, sources))
            and not any(map(torch.Tensor.is_inference, self._live))
        )
        if self.is_safe:
            self._signs = _signs(self._live)
            # Counted from the end, which is read last and so has the longest to change.
            self._sampled = range(len(sources) - 1, -1, -max(len(sources) // _SAMPLED_TENSORS, 1))
            # Views at first. The snapshot replaces them with copies.
            self.samples = [_sample(sources[position]) for position in self._sampled]

    def check_tensors(self) -> None:
        """Raise if a tensor is known to have changed since the call."""
        if (signs := _signs(self._live)) != self._signs:
            position = next(n for n, sign in enumerate(signs) if sign != self._signs[n])
            has_moved = signs[position][0] != self._signs[position][0]
            raise self._error(position, "swapped or freed" if has_moved else "changed")

    def check_copy(self, copy: Copy) -> None:
        """Raise unless a copy that has ended holds the tensors as they were at the call."""
        self.check_tensors()
        targets = [target for batch in copy.targets for target in batch]
        for position, sample in zip(self._sampled, self.samples, strict=True):
            if _sample(targets[position]).numpy().tobytes() != sample.numpy().tobytes():
                raise self._error(position, "changed")

    def _error(self, position: int, what: str) -> SaveError:
        return SaveError(
            f"{dotted(self._leaves[self._numbers[position]][0])} was {what} before it had been "
            "copied. With overlap=True, call ckptd_client.fence() before anything but "
            "optimizer.step() changes or moves parameters or optimizer state."
        )


def _signs(tensors: Tensors) -> list[tuple[int, int]]:
    addresses, versions = map(torch.Tensor.data_ptr, tensors), map(attrgetter("_version"), tensors)
    return list(zip(addresses, versions, strict=True))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1)[-_SAMPLED_ELEMENTS:]
