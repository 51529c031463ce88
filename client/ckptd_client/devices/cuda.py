"""A CUDA device. The order of a snapshot's calls is decided in staging/snapshot.py."""

import ctypes
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from ckptd.format.geometry import extent
from ckptd.host import cpus_near
from ckptd_client.devices.base import Copy, Device, Pair, Tensors, in_chunks, is_dense
from ckptd_client.devices.headroom import headroom_of
from ckptd_client.devices.watchdog import Watchdog

T = TypeVar("T")

# The most that a trainer's own copy to the host can find ahead of it: about 0.6 ms of PCIe 5.
CHUNK_BYTES = 32 << 20
_PORTABLE = 1
_RELAXED_CAPTURE = 2

_log = logging.getLogger("ckptd")


class Gpu(Device):
    """All of ckptd's work is queued on one side stream, from the watchdog's threads."""

    load_bytes = 16 << 20
    is_remote = can_drain = True

    def __init__(self, device: torch.device, cores: int, watchdog: Watchdog) -> None:
        self.load_threads = min(max(2 * cores, 8), 32)
        self._device = device
        self._watchdog = watchdog
        self._side = _side_stream(device)
        self._headroom = headroom_of(device)
        self._pinned: set[int] = set()

    def follow_compute(self) -> None:
        compute = torch.cuda.current_stream(self._device)
        self._call(lambda: self._side.wait_stream(compute))

    def hold_compute(self) -> None:
        compute = torch.cuda.current_stream(self._device)
        self._call(lambda: compute.wait_stream(self._side))

    def wait_for_compute(self) -> None:
        compute = torch.cuda.current_stream(self._device)
        self._call(lambda: _mark(compute).synchronize())

    def capture(self, batches: Iterable[tuple[Tensors, Tensors]]) -> None:
        def queue() -> None:
            for batch in batches:
                torch._foreach_copy_(*batch)

        self._call(queue)

    def peek(self, tensors: Tensors) -> Tensors:
        return self._call(lambda: [tensor.to("cpu", non_blocking=True) for tensor in tensors])

    def start(self, copy: Copy) -> None:
        def queue() -> None:
            # torch gathers a strided source into a temporary, for which there may be no room.
            pairs = [
                each
                for pair in copy.pairs()
                for each in ([pair] if is_dense(pair[1]) else in_chunks(pair, CHUNK_BYTES))
            ]
            began = _mark(self._side, timed=True)
            _copy(pairs, non_blocking=True)
            copy.pending = began, _mark(self._side, timed=True)

        self._call(queue)

    def wait(self, copy: Copy) -> float:
        began, ended = copy.pending

        def measure() -> float:
            ended.synchronize()
            return float(began.elapsed_time(ended)) / 1000

        seconds, copy.pending = self._call(measure), None
        return seconds

    def drain(self, copies: Sequence[Copy], on_done: Callable[[Copy], None]) -> None:
        """One call makes every copy, so a busy trainer's hold on the GIL cannot slow it.

        Each chunk is queued only when the last has ended. The copy engine runs a stream's queue
        back to back, so anything more would hold up the trainer's `loss.item()` until the end.
        """
        flags = torch.zeros(len(copies), dtype=torch.bool, device="cpu")
        is_done, reported = flags.numpy(), 0

        def run() -> None:
            pairs, true = [], torch.tensor(True, device="cpu")
            for copy, flag in zip(copies, flags, strict=True):
                pairs += [chunk for pair in copy.pairs() for chunk in in_chunks(pair, CHUNK_BYTES)]
                pairs.append((flag, true))  # Tells the waiting thread, from inside the call.
            _mark(self._side).synchronize()  # Asleep, where a blocking copy would spin.
            _copy(pairs, non_blocking=False)

        def report() -> bool:
            nonlocal reported
            before = reported
            while reported < len(copies) and is_done[reported]:
                reported += 1
                on_done(copies[reported - 1])
            return reported > before

        self._call(run, report)
        report()

    def upload(self, pairs: Sequence[Pair]) -> None:
        def run() -> None:
            direct = []
            for target, source in pairs:
                if target.dtype == source.dtype and is_dense(target) and is_dense(source):
                    direct.append((target, source))
                else:
                    # torch would gather or cast on the host, into pageable memory.
                    span = source.as_strided((extent(source.shape, source.stride()),), (1,))
                    span = span.to(self._device, non_blocking=True)
                    target.copy_(span.as_strided(source.shape, source.stride()))
            _copy(direct, non_blocking=True)
            _mark(self._side).synchronize()

        self._call(run)

    def spare_bytes(self) -> int:
        return self._call(self._headroom.spare_bytes)

    def borrow(self, wanted: Sequence[tuple[torch.UntypedStorage, int]], limit: int) -> None:
        # Blocks belong to the stream that took them, so training never fragments the scratch.
        self._call(lambda: self._headroom.borrow(wanted, limit))

    def give_back(self, storage: torch.UntypedStorage) -> None:
        self._headroom.give_back(storage)

    def nearby_cpus(self) -> set[int]:
        found: Any = torch.cuda.get_device_properties(self._device)
        address = f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"
        return cpus_near(Path("/sys/bus/pci/devices", address))

    def pin(self, address: int, nbytes: int) -> None:
        # A failure stays as the last error of a thread that ends here, so no kernel raises it.
        def register() -> None:
            if code := int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE)):
                _log.warning(
                    "Could not pin %d bytes (CUDA error %d), so copies are slower.", nbytes, code
                )
            else:
                self._pinned.add(address)

        self._call(register)

    def unpin(self, address: int) -> None:
        if address in self._pinned:
            self._pinned.remove(address)
            torch.cuda.cudart().cudaHostUnregister(address)

    def clean_up(self, free: Callable[[], None]) -> None:
        def run() -> None:
            with self._as_current():
                with suppress(RuntimeError):  # After a fatal error, nothing runs any more.
                    _mark(self._side).synchronize()
                free()

        self._watchdog.call_eventually(run)

    def _call(self, work: Callable[[], T], has_progressed: Callable[[], bool] = bool) -> T:
        return self._watchdog.call(self._as_current()(work), has_progressed)

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        """Set up a new thread. It starts on device 0, where CUDA would make a context of 0.5 GB."""
        torch.cuda.set_device(self._device)
        _ignore_graph_captures()
        with torch.cuda.stream(self._side), torch.inference_mode():
            yield


def gpus_that_may_use(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """The GPUs that may have copies in flight to or from any of these CPU tensors."""
    if not (torch.cuda.is_initialized() and any(map(torch.Tensor.is_pinned, tensors))):
        return []
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined, unused-ignore]
    return [torch.device("cuda", n) for n in range(torch.cuda.device_count()) if has_context(n)]


def gpu_or_cpu() -> str:
    """The current GPU if there is one, as a `device` argument."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since torch deals them from a small pool."""
    return torch.cuda.Stream(device)


def _ignore_graph_captures() -> None:
    """Keep this thread's waits from invalidating a `torch.cuda.graph` capture on another."""
    if not torch.version.hip:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


@cache
def _driver() -> ctypes.PyDLL:
    return ctypes.PyDLL("libcuda.so.1")  # Unlike CDLL, it keeps the GIL.


def _mark(stream: torch.cuda.Stream, *, timed: bool = False) -> torch.cuda.Event:
    """Record an event for all that is queued so far. A wait for it sleeps, and does not spin."""
    event = torch.cuda.Event(enable_timing=timed, blocking=True)
    event.record(stream)
    return event


def _copy(pairs: Sequence[Pair], *, non_blocking: bool) -> None:
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources, non_blocking=non_blocking)
