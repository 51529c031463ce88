"""What staging keeps from one save to the next: plans, scratch and the pool."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import torch

from ckptd.errors import SaveError
from ckptd_client.devices import Device, Devices, DeviceTimeoutError
from ckptd_client.staging import steps
from ckptd_client.staging.ownership import deferrable
from ckptd_client.staging.plan import Arrangement, Plan, make_plan
from ckptd_client.staging.pool import Pool
from ckptd_client.staging.scratch import ScratchCache
from ckptd_client.staging.snapshot import Sink, Snapshot
from ckptd_client.state.flatten import Flat

# Two, for those who save weights and optimizer in turn.
_PLANS_KEPT = 2
_LONG_STALL_SECONDS = 0.05

_log = logging.getLogger("ckptd")


class Stager:
    """Stages one snapshot at a time: `begin`, then `finish` if it says that there is more."""

    def __init__(
        self, rank: int, devices: Devices, pool: Pool, max_device_bytes: int | None, overlap: bool
    ) -> None:
        self._rank = rank
        self._devices = devices
        self.pool = pool
        self.arrangement = Arrangement()
        # Whether an optimizer counts as in the state by its state dict, as frameworks pass it.
        self.takes_state_dicts = False
        # Resolves when the last snapshot, of whichever Client shares this, has been handed over.
        self.last_staged: Future[None] | None = None
        self._max_device_bytes = max_device_bytes
        self._overlap = overlap
        self._plans: list[Plan] = []
        self._scratch = ScratchCache()
        self._snapshot: Snapshot | None = None
        self._straight = 0, 0.0
        self._was_warm = self._has_reported_stall = False
        steps.watch_steps()
        if overlap:
            steps.fence_at_steps(self)

    def await_pinned(self, values: Iterable[object]) -> None:
        """Wait until no GPU has yet to write any of these values, which are about to be read."""
        with _as_save_error():
            self._devices.await_pinned(
                v for v in values if isinstance(v, torch.Tensor) and v.is_cpu
            )

    def plan(self, flat: Flat) -> Plan:
        candidates = steps.stepped_optimizers() if self.takes_state_dicts else []
        deferred = deferrable(flat, candidates) if self._overlap else frozenset()
        plan = next(
            (p for p in self._plans if (p.leaves, p.deferred) == (flat.leaves, deferred)), None
        )
        if plan is None or not self.pool.has_room_for(plan):
            plan = make_plan(flat, self._rank, self.pool.budget(), self.arrangement, deferred)
        self._plans = [plan, *(other for other in self._plans if other is not plan)][:_PLANS_KEPT]
        self.pool.expect(self._plans)
        return plan

    def begin(self, plan: Plan, flat: Flat, sink: Sink) -> bool:
        """Return whether `finish` has anything left to do."""
        self._devices.while_waiting, self._was_warm = sink.allow_interrupt, steps.is_warm()
        self._snapshot = Snapshot(plan, flat.tensors, self._devices, self.pool, self._scratch, sink)
        try:
            with torch.inference_mode(), _as_save_error():
                self._snapshot.begin(self._room_on)
        except BaseException:
            self._end()
            raise
        if self._snapshot.is_staged:
            self._end()
        return self._snapshot is not None

    def finish(self) -> None:
        if self._snapshot:
            try:
                with torch.inference_mode():
                    self._snapshot.finish()
            finally:
                self._end()

    def report_stall(self) -> None:
        """Warn, once, if the last snapshot made a GPU wait long for copies to the host."""
        nbytes, seconds = self._straight
        if self._has_reported_stall or seconds <= _LONG_STALL_SECONDS:
            return
        self._has_reported_stall = True
        if self._max_device_bytes is not None:
            cause, remedy = "max_device_bytes is too small for it", "raise max_device_bytes"
        elif self._was_warm:
            cause, remedy = "training may need the room", "free GPU memory, or set max_device_bytes"
        else:
            cause = f"none is taken until an optimizer has stepped {steps.WARM_STEPS} times"
            remedy = "save later, or set max_device_bytes"
        _log.warning(
            "Rank %d's GPU waited %.0f ms for a save: %.1f MB went straight to the host with no "
            "scratch, since %s. To avoid the wait, %s%s.",
            *(self._rank, seconds * 1000, nbytes / 1e6, cause),
            "" if self._overlap else "pass overlap=True, or ",
            remedy,
        )

    def fence(self) -> None:
        if snapshot := self._snapshot:
            snapshot.fence()

    def close(self) -> None:
        self._plans.clear()
        self.pool.close()

    def _room_on(self, device: Device) -> int:
        if self._max_device_bytes is not None and device.is_remote:
            return self._max_device_bytes
        return device.spare_bytes() if self._was_warm else 0

    def _end(self) -> None:
        assert self._snapshot
        self._straight = self._snapshot.straight_bytes, self._snapshot.straight_seconds
        try:
            self._snapshot.close()
        finally:
            self._snapshot, self._devices.while_waiting = None, lambda: None


@contextmanager
def _as_save_error() -> Iterator[None]:
    try:
        yield
    except DeviceTimeoutError as error:
        raise SaveError(f"Cannot take a snapshot: {error}") from None
