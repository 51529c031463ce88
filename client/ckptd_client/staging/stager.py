"""What staging keeps from one save to the next: plans, scratch and the pool."""

from concurrent.futures import Future
from weakref import WeakKeyDictionary

import torch

from ckptd_client.staging import cuda, steps
from ckptd_client.staging.cuda import Gpu
from ckptd_client.staging.plan import Arrangement, Part, Plan, make_plan
from ckptd_client.staging.pool import Pool
from ckptd_client.staging.scratch import Headroom, Scratch
from ckptd_client.staging.snapshot import Sink, Snapshot
from ckptd_client.state.flatten import Flat

# Two, for those who save weights and optimizer in turn.
_PLANS_KEPT = 2


class Stager:
    """Stages one snapshot at a time: `begin`, then `finish` if it says that there is more."""

    def __init__(self, rank: int, pool: Pool, max_device_bytes: int | None, overlap: bool) -> None:
        self._rank = rank
        self.pool = pool
        self.arrangement = Arrangement()
        # Resolves when the last snapshot, of whichever Client shares this, has been handed over.
        self.last_staged: Future[None] | None = None
        self._max_device_bytes = max_device_bytes
        self._plans: list[Plan] = []
        self._scratch: WeakKeyDictionary[Part, Scratch] = WeakKeyDictionary()
        self._headroom: dict[Gpu, Headroom] = {}
        self._taken: dict[Gpu, int] = {}
        self._snapshot: Snapshot | None = None
        if overlap:
            steps.fence_at_steps(self)
        elif torch.cuda.is_available():
            steps.watch_steps()

    def plan(self, flat: Flat) -> Plan:
        known = next((plan for plan in self._plans if plan.leaves == flat.leaves), None)
        plan = known or make_plan(flat, self._rank, self.pool.budget, self.arrangement)
        self._plans = [plan, *(other for other in self._plans if other is not plan)][:_PLANS_KEPT]
        self.pool.expect(self._plans)
        return plan

    def begin(self, plan: Plan, flat: Flat, sink: Sink) -> bool:
        """Return whether `finish` has anything left to do."""
        snapshot = self._snapshot = Snapshot(plan.parts, flat.tensors, self.pool, sink)
        try:
            with torch.inference_mode():
                self._take_scratch(plan, snapshot)
                snapshot.begin()
        except BaseException:
            self._end(snapshot)
            raise
        if snapshot.is_staged:
            self._end(snapshot)
        return self._snapshot is not None

    def finish(self) -> None:
        if snapshot := self._snapshot:
            try:
                with torch.inference_mode():
                    snapshot.finish()
            finally:
                self._end(snapshot)

    def fence(self) -> None:
        if snapshot := self._snapshot:
            snapshot.fence()

    def close(self) -> None:
        self._plans.clear()
        self.pool.close()

    def _take_scratch(self, plan: Plan, snapshot: Snapshot) -> None:
        room = {gpu: self._room_on(gpu) for gpu in snapshot.gpus}
        # Training would have to wait for the parts that are not deferred, so they choose first.
        for part in sorted(plan.parts, key=lambda part: part.deferred):
            gpu = cuda.gpu_for(part.device)
            if gpu and self._taken.get(gpu, 0) + part.size <= room[gpu]:
                if part not in self._scratch:
                    self._scratch[part] = Scratch(part, gpu)
                if self._scratch[part].take(part):
                    snapshot.scratch[part] = self._scratch[part]
                    self._taken[gpu] = self._taken.get(gpu, 0) + part.size
                else:
                    room[gpu] = 0

    def _room_on(self, gpu: Gpu) -> int:
        if self._max_device_bytes is not None:
            return self._max_device_bytes
        return self._headroom.setdefault(gpu, Headroom(gpu)).measure()

    def _end(self, snapshot: Snapshot) -> None:
        try:
            snapshot.close()
            for gpu in self._taken.keys() & self._headroom.keys():
                self._headroom[gpu].discount(self._taken[gpu])
        finally:
            self._snapshot, self._taken = None, {}
