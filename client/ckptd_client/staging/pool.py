"""The pool of host buffers: one snapshot's worth, or two if saves overlap, within a budget."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ckptd.errors import SaveError
from ckptd.format.image import aligned
from ckptd.host import snapshot_budget
from ckptd_client.devices import Devices
from ckptd_client.staging.buffer import Buffer
from ckptd_client.staging.plan import Part, Plan

SMALLEST_BUDGET = 1 << 20

_log = logging.getLogger("ckptd")


@dataclass(eq=False)
class Slot:
    """A buffer, laid out for one part. It stays so, since its views are slow to make."""

    buffer: Buffer
    # What it is pinned for.
    device: torch.device
    part: Part | None = None
    views: list[list[torch.Tensor]] = field(default_factory=list)

    def lay_out(self, part: Part) -> None:
        if self.part is not part:
            self.part = None
            self.buffer.bytes[: len(part.header)] = part.header
            self.views = part.views(self.buffer.tensor)
            self.part = part


class Pool:
    """One thread at a time acquires. Any thread may release."""

    def __init__(self, devices: Devices, max_bytes: int | None, ranks_on_node: int) -> None:
        self._devices = devices
        self._max_bytes = max_bytes
        self._ranks_on_node = ranks_on_node
        # Each is told the id of every buffer that goes.
        self.on_drop: list[Callable[[int], None]] = []
        self._changed = threading.Condition()
        self._slots: list[Slot] = []
        self._free: list[Slot] = []
        self._inherited: list[Buffer] = []
        # Two snapshots' worth, and that within the budget as it was last read.
        self._most_useful = self._limit = 0
        self._current: set[Part] = set()
        self._wanted: set[Part] = set()
        self._warned = False

    def budget(self) -> int:
        """How much it may hold. By default that follows the memory that is available just now."""
        if self._max_bytes:
            return self._max_bytes
        held = self._held() + sum(buffer.capacity for buffer in self._inherited)
        return max(snapshot_budget(self._ranks_on_node, held), SMALLEST_BUDGET)

    def has_room_for(self, plan: Plan) -> bool:
        """Whether each part that lacks a buffer would fit the budget, if only by itself."""
        lacking = self._without_buffers(plan.parts)
        return not lacking or max(part.size for part in lacking) <= self.budget()

    def inherit(self, buffers: list[Buffer]) -> None:
        """Take over a dead trainer's buffers, to use in place of new ones."""
        self._inherited += buffers

    def expect(self, plans: list[Plan]) -> None:
        """Say which plans are in use, the one about to be staged first."""
        self._current = set(plans[0].parts)
        self._wanted = {part for plan in plans for part in plan.parts}
        sizes = [sum(_capacity(part.size) for part in plan.parts) for plan in plans]
        self._most_useful = 2 * max(sizes)
        self._sift_inherited(plans[0].parts)
        may_lack_room = not self._warned and self._without_buffers(plans[0].parts)
        if may_lack_room and sizes[0] > (budget := self.budget()):
            self._warned = True
            _log.warning(
                "This rank's state (%.1f MB) is over its host memory budget (%.1f MB), so saves "
                "block while most of it is written. If memory allows, raise max_host_bytes.",
                sizes[0] / 1e6,
                budget / 1e6,
            )

    def acquire(self, part: Part, before_waiting: Callable[[], None]) -> Slot:
        """Wait for room. `before_waiting` is called now and then, and raises to end the wait."""
        while (slot := self.try_acquire(part)) is None:
            before_waiting()
            with self._changed:
                if not self._can_make_room(part):
                    self._changed.wait(0.1)
        return slot

    def try_acquire(self, part: Part) -> Slot | None:
        """As `acquire`, but None if there is no room now."""
        if slot := self._take_own(part) or self._find_or_allocate(part):
            try:
                slot.lay_out(part)
            except BaseException:
                self.release(slot)
                raise
        return slot

    def release(self, slot: Slot) -> None:
        with self._changed:
            if slot in self._slots:
                self._free.append(slot)
                self._changed.notify()

    def close(self) -> None:
        """A daemon that still reads a buffer has a mapping of its own."""
        with self._changed:
            slots, self._slots, self._free = self._slots, [], []
        self._sift_inherited([])
        self._drop([slot.buffer for slot in slots])

    def _take_own(self, part: Part) -> Slot | None:
        with self._changed:
            if own := next((slot for slot in self._free if slot.part is part), None):
                self._free.remove(own)
            return own

    def _find_or_allocate(self, part: Part) -> Slot | None:
        capacity = _capacity(part.size)
        self._limit = min(self.budget(), self._most_useful)
        with self._changed:
            is_full = self._held() + capacity > self._limit
            if slot := self._best_free(part, is_full):
                self._free.remove(slot)
                return slot
            if not self._can_make_room(part):
                return None
            dropped = []
            for slot in sorted(self._free, key=lambda slot: slot.part in self._wanted):
                # Unused buffers go even when there is room, unless this plan may yet want them.
                is_unused = slot.part not in self._wanted and not any(
                    _fits(slot, other) for other in self._current
                )
                if is_unused or self._held() + capacity > self._limit:
                    self._free.remove(slot)
                    self._slots.remove(slot)
                    dropped.append(slot.buffer)
        self._drop(dropped)
        try:
            buffer = _take(self._inherited, capacity) or Buffer.allocate(capacity)
            slot = Slot(
                buffer.made_ready(self._devices[part.device], self._devices.cores), part.device
            )
        except OSError as error:
            raise SaveError(
                f"Cannot allocate {capacity} bytes of shared memory: {error}. Lower "
                "max_host_bytes, or raise the limits on memory, file size and open files."
            ) from error
        with self._changed:
            self._slots.append(slot)
        return slot

    def _drop(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            for tell in list(self.on_drop):
                tell(buffer.id)
            buffer.close()

    def _sift_inherited(self, parts: list[Part]) -> None:
        """Keep only what these parts would otherwise have to allocate."""
        if offered := self._inherited:
            lacking = self._without_buffers(parts)
            self._inherited = [b for p in lacking if (b := _take(offered, _capacity(p.size)))]
            self._drop(offered)

    def _best_free(self, part: Part, is_full: bool) -> Slot | None:
        """One that fits, but that of another part of the plan only as a last resort."""
        fitting = [
            slot
            for slot in self._free
            if _fits(slot, part)
            and (is_full or slot.part is part or slot.part not in self._current)
        ]
        return min(
            fitting, key=lambda s: (s.part in self._current, s.buffer.capacity), default=None
        )

    def _can_make_room(self, part: Part) -> bool:
        busy = self._held() - sum(slot.buffer.capacity for slot in self._free)
        return (
            busy == 0
            or busy + _capacity(part.size) <= self._limit
            or any(_fits(slot, part) for slot in self._free)
        )

    def _without_buffers(self, parts: list[Part]) -> set[Part]:
        return set(parts).difference(slot.part for slot in self._slots)

    def _held(self) -> int:
        return sum(slot.buffer.capacity for slot in self._slots)


def _capacity(size: int) -> int:
    """Rounded up by a percent or two, so that a state that grows a little keeps its buffers."""
    grain = 1 << max(size.bit_length() - 7, 0)
    return aligned(size + -size % grain)


def _take(buffers: list[Buffer], capacity: int) -> Buffer | None:
    found = next((buffer for buffer in buffers if buffer.capacity == capacity), None)
    if found:
        buffers.remove(found)
    return found


def _fits(slot: Slot, part: Part) -> bool:
    snug = part.size <= slot.buffer.capacity <= _capacity(part.size + part.size // 16)
    return snug and slot.device == part.device
