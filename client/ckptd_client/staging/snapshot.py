"""One snapshot on its way into shared memory: every copy, and what waits for what.

Training must not change a tensor until it has been read. Each part takes one of three routes:

    route      it is read                          training waits
    scratch    into device memory, then drained    at the call, for the copy within the device
    straight   into the host buffer                at the call, for the whole copy
    deferred   into the host buffer, afterwards    at `fence`, if it has not ended by then

On a GPU, it is the compute stream that waits at the call, and not the caller.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Protocol

from ckptd.format.checksums import BLOCK_BYTES, block_sums
from ckptd_client.devices import Copy, Device, Devices, Tensors
from ckptd_client.staging.deferred import Deferred
from ckptd_client.staging.plan import Part, Plan
from ckptd_client.staging.pool import Pool, Slot
from ckptd_client.staging.scratch import Scratch, ScratchCache


@dataclass(eq=False)
class Staged:
    part: Part
    slot: Slot
    copy: Copy

    @property
    def sums(self) -> bytes | None:
        """The part's checksums, if they were computed during its copy."""
        return (
            self.copy.sums
            and block_sums(memoryview(self.part.header), BLOCK_BYTES) + self.copy.sums
        )


class Sink(Protocol):
    def hand_over(self, staged: Staged, release: Callable[[], None]) -> None:
        """Take a part, and call `release` when its memory may be used again."""

    def check(self) -> None:
        """Raise if the save has failed."""

    def allow_interrupt(self) -> None:
        """Raise if the user has pressed Ctrl-C."""


class Snapshot:
    def __init__(
        self,
        plan: Plan,
        tensors: Tensors,
        devices: Devices,
        pool: Pool,
        scratch: ScratchCache,
        sink: Sink,
    ) -> None:
        self._plan = plan
        self._tensors = tensors
        self._devices = devices
        self._pool = pool
        self._idle_scratch = scratch
        self._sink = sink
        self._parts_on = self._by_device(plan.parts)
        self._scratch: dict[Part, Scratch] = {}
        self._deferred: dict[Part, Deferred] = {}
        self._deferred_read = threading.Event()
        # Parts that have a buffer, and have not been handed over.
        self._held: list[Staged] = []
        # What went straight from a GPU, and for how long compute waited for that.
        self.straight_bytes, self.straight_seconds = 0, 0.0

    @property
    def is_staged(self) -> bool:
        return not (self._held or self._deferred or self._scratch)

    def begin(self, room_on: Callable[[Device], int]) -> None:
        """On the trainer's thread: all that must happen before training goes on."""
        self._devices.await_pinned(
            self._tensors[leaf]
            for part in self._plan.parts
            if part.device.type == "cpu"
            for batch in part.batches
            for leaf in batch.leaves
        )
        # GPUs first, so that their copies run while the CPU's are made.
        for device in sorted(self._parts_on, key=lambda device: not device.is_remote):
            parts = self._parts_on[device]
            device.follow_compute()
            if room := room_on(device):
                self._capture(device, parts, room)
            if device.can_drain:
                self._defer(device, [p for p in parts if p.deferred and p not in self._scratch])
            for part in parts:
                if part not in self._scratch and part not in self._deferred:
                    staged = self._hold(part, self._acquire(part), part.sources(self._tensors))
                    device.start(staged.copy)
                    self._hand_over(wait=False)  # The disk can then work while the rest is copied.
            device.hold_compute()
        if not self._deferred:
            self._deferred_read.set()

    def finish(self) -> None:
        """On any thread: the rest, until every part has been handed over."""
        self._hand_over()
        try:
            self._drain(self._deferred)
        except (OSError, RuntimeError):
            for deferred in self._deferred.values():
                deferred.check_tensors()  # Reading freed memory fails, and this says whose it was.
            raise
        self._deferred_read.set()
        self._drain(self._scratch)

    def fence(self) -> None:
        """Block until no tensor is yet to be read."""
        self._deferred_read.wait()

    def close(self) -> None:
        """Let go of everything, whether or not staging got to its end."""
        try:
            for device in self._parts_on:
                held = [each for each in self._held if each.part in self._parts_on[device]]
                scratch = [self._scratch[p] for p in self._parts_on[device] if p in self._scratch]
                device.clean_up(partial(self._free, device, held, scratch, self._tensors))
        finally:
            self._held, self._tensors, self._deferred, self._scratch = [], [], {}, {}
            self._deferred_read.set()

    def _free(self, device: Device, held: list[Staged], scratch: list[Scratch], _: Tensors) -> None:
        """The tensors are passed to keep them alive until the device has stopped reading them."""
        for each in scratch:
            device.give_back(each.storage)
        for staged in held:
            self._pool.release(staged.slot)

    def _capture(self, device: Device, parts: list[Part], room: int) -> None:
        # Training would have to wait for the parts that cannot be deferred, so they choose first.
        wanted = {p: self._idle_scratch.take(p) for p in sorted(parts, key=lambda p: p.deferred)}
        self._scratch |= wanted
        device.borrow([(scratch.storage, part.size) for part, scratch in wanted.items()], room)
        for part in parts:
            if not wanted[part].storage.nbytes():
                del self._scratch[part]
                self._idle_scratch.put(part, wanted.pop(part))
        tensors = self._tensors
        # A generator, so that the device starts on one part while the next one's views are made.
        device.capture(
            batch
            for part, scratch in wanted.items()
            for batch in zip(scratch.views(part), part.sources(tensors), strict=True)
        )

    def _defer(self, device: Device, parts: list[Part]) -> None:
        found = {part: Deferred(part, self._tensors, self._plan.leaves) for part in parts}
        if safe := {part: each for part, each in found.items() if each.is_safe}:
            copies = iter(device.peek([view for each in safe.values() for view in each.samples]))
            for each in safe.values():
                each.samples = list(islice(copies, len(each.samples)))
            self._deferred |= safe

    def _drain(self, parts: Iterable[Part]) -> None:
        """Copy behind training, at each turn as many parts as there are buffers for."""
        for device, waiting in self._by_device(parts).items():
            while waiting:
                slot: Slot | None = self._acquire(waiting[0])
                while slot:
                    self._hold_for_drain(waiting.pop(0), slot)
                    slot = self._pool.try_acquire(waiting[0]) if waiting else None
                device.drain([staged.copy for staged in self._held], self._drained)

    def _hold_for_drain(self, part: Part, slot: Slot) -> None:
        if part in self._deferred:
            self._hold(part, slot, self._deferred[part].sources)
        else:
            data = slice(len(part.header), part.size)
            staged = self._hold(part, slot, [[self._scratch[part].image[data]]])
            staged.copy.targets = [[staged.copy.image[data]]]

    def _drained(self, copy: Copy) -> None:
        staged = next(each for each in self._held if each.copy is copy)
        if (part := staged.part) in self._deferred:
            self._deferred[part].check_copy(copy)
            del self._deferred[part]
        else:
            self._devices[part.device].give_back(self._scratch[part].storage)
            self._idle_scratch.put(part, self._scratch.pop(part))
        self._pass_on(staged)

    def _acquire(self, part: Part) -> Slot:
        self._sink.check()
        return self._pool.acquire(part, before_waiting=self._hand_over)

    def _hold(self, part: Part, slot: Slot, sources: list[Tensors]) -> Staged:
        copy = Copy(slot.views, sources, slot.buffer.fd, slot.buffer.tensor[: part.size])
        self._held.append(Staged(part, slot, copy))
        return self._held[-1]

    def _hand_over(self, *, wait: bool = True) -> None:
        """Hand over the straight parts, or without `wait` only those whose copies have ended."""
        self._sink.check()
        for staged in [each for each in self._held if wait or not each.copy.pending]:
            if staged.copy.pending:
                self.straight_seconds += self._devices[staged.part.device].wait(staged.copy)
                self.straight_bytes += staged.part.size
            self._pass_on(staged)

    def _pass_on(self, staged: Staged) -> None:
        self._held.remove(staged)
        self._sink.hand_over(staged, partial(self._pool.release, staged.slot))

    def _by_device(self, parts: Iterable[Part]) -> dict[Device, list[Part]]:
        found: defaultdict[Device, list[Part]] = defaultdict(list)
        for part in parts:
            found[self._devices[part.device]].append(part)
        return dict(found)
