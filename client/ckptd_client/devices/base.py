"""What saving and loading need of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ckptd.format.geometry import Box, split

Tensors = list[torch.Tensor]
# A target, and its source.
Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(eq=False)
class Copy:
    """A copy of tensors into one shared buffer, in batches that one fused call can move."""

    targets: list[Tensors]
    sources: list[Tensors]
    # The buffer's memfd, and its mapping. The targets are views of that, and lie end to end.
    fd: int
    image: torch.Tensor
    # Set by the device while the copy may be unfinished. `Device.wait` clears it.
    pending: Any = None
    # The checksums of the targets in file order, if the device computed them on the way.
    sums: bytes | None = None

    def pairs(self) -> Iterator[Pair]:
        for targets, sources in zip(self.targets, self.sources, strict=True):
            yield from zip(targets, sources, strict=True)


class Device(ABC):
    """A device's copies run in the order that they are asked for.

    *Compute* is what the calling thread queues on its current stream. Any method may raise
    DeviceTimeoutError. Memory that a copy was using must then be freed through `clean_up`.
    """

    # How many reads a load keeps in flight, and of how many bytes at most.
    load_threads: int
    load_bytes: int
    # Whether it has memory of its own, and reaches the host's only where that is pinned.
    is_remote: bool
    # Whether its tensors can be read behind training.
    can_drain: bool

    @abstractmethod
    def follow_compute(self) -> None:
        """Make later copies wait for the compute that is queued so far."""

    @abstractmethod
    def hold_compute(self) -> None:
        """Make later compute wait for the copies that are queued so far."""

    @abstractmethod
    def wait_for_compute(self) -> None:
        """Block until the compute that is queued so far has run."""

    @abstractmethod
    def capture(self, batches: Iterable[tuple[Tensors, Tensors]]) -> None:
        """Start copies within the device, from each batch's sources to its targets."""

    @abstractmethod
    def peek(self, tensors: Tensors) -> Tensors:
        """Start copies of small tensors to the host. They are valid once a later copy has ended."""

    @abstractmethod
    def start(self, copy: Copy) -> None:
        """Start a copy that training waits for, and so runs at full speed."""

    @abstractmethod
    def wait(self, copy: Copy) -> float:
        """Block until a started copy has ended. Return the seconds that it held up a stream."""

    @abstractmethod
    def drain(self, copies: Sequence[Copy], on_done: Callable[[Copy], None]) -> None:
        """Copy contiguous tensors behind training, and report each copy on the calling thread.

        A source that is freed meanwhile gives an error or wrong bytes, but never a crash.
        """

    @abstractmethod
    def upload(self, pairs: Sequence[Pair]) -> None:
        """Copy views of host memory into this device's tensors, with any cast, and wait."""

    @abstractmethod
    def spare_bytes(self) -> int:
        """How much of its memory training has never needed, less a margin."""

    @abstractmethod
    def borrow(self, wanted: Sequence[tuple[torch.UntypedStorage, int]], limit: int) -> None:
        """Grow empty storages to their sizes, up to `limit` bytes in all. The rest stay empty."""

    @abstractmethod
    def give_back(self, storage: torch.UntypedStorage) -> None:
        """Empty a borrowed storage, once no copy is using it."""

    @abstractmethod
    def nearby_cpus(self) -> set[int]:
        """The CPUs whose memory it reaches fastest, of those that this process may use."""

    @abstractmethod
    def pin(self, address: int, nbytes: int) -> None:
        """Register host memory. If that fails, copies are slower but still right."""

    @abstractmethod
    def unpin(self, address: int) -> None:
        """Undo `pin`. Call it through `clean_up`."""

    @abstractmethod
    def clean_up(self, free: Callable[[], None]) -> None:
        """Call `free` once every copy has ended. For a stuck device that is later, or never."""


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its memory holds exactly its values, in row-major order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def in_chunks(pair: Pair, nbytes: int) -> Iterable[Pair]:
    """Cut a target and its source alike, into pieces of at most `nbytes`."""
    target, source = pair
    if target.nbytes <= nbytes:
        return [pair]
    count = nbytes // target.itemsize
    if source.is_contiguous():
        return zip(target.view(-1).split(count), source.view(-1).split(count), strict=True)
    slices = (box.slices for box in split(Box.whole(target.shape), count))
    return [(target[each], source[each]) for each in slices]
