"""A stand-in for a GPU whose streams really run late, and in any order that CUDA would allow.

Nothing queued runs until somebody waits for it. Then a seeded choice picks which stream advances,
so any wait that the code under test leaves out shows up as wrong bytes.
"""

import random
import threading
from collections import deque
from pathlib import Path

import torch

from ckptd_client.staging.cuda import Memory


class Event:
    is_done = False


class LateDevice:
    def __init__(self, seed=0, *, can_pin=True, capacity=1 << 40):
        self._random = random.Random(seed)
        # How likely the compute stream is to go first: always, never, or by turns.
        self._eagerness = (1.0, 0.0, 0.5)[seed % 3]
        self._compute, self._side = deque(), deque()
        self._lock = threading.RLock()
        self._trainer = threading.current_thread()
        self._trainer_is_done = threading.Event()
        self._can_pin = can_pin
        self.capacity = capacity
        self.training_bytes = self.scratch_bytes = self.peak_bytes = self.most_scratch_bytes = 0
        self.pinned, self.pins = set(), 0
        self.most_queued_bytes = 0

    def launch(self, work):
        """Queue training's own work."""
        with self._lock:
            self._trainer_is_done.clear()
            self._compute.append(("run", work))

    def synchronize(self):
        self._trainer_is_done.set()
        self._run_until(lambda: not self._compute and not self._side)

    # The rest is what cuda.Gpu offers.

    def follow_compute(self):
        with self._lock:
            self._compute.append(("record", event := Event()))
            self._side.append(("wait", event))

    def mark(self):
        with self._lock:
            self._side.append(("record", event := Event()))
        return event

    def hold_compute(self, event):
        with self._lock:
            self._compute.append(("wait", event))

    def wait(self, event):
        self._lag()
        self._run_until(lambda: event.is_done)

    def copy(self, targets, sources):
        with self._lock:
            for target, source in zip(targets, sources, strict=True):
                self._side.append(("run", lambda t=target, s=source: _copy(t, s)))

    def copy_in_turn(self, targets, sources):
        self._lag()
        for target, source in zip(targets, sources, strict=True):
            self.most_queued_bytes = max(self.most_queued_bytes, target.nbytes)
            self.copy([target], [source])
            self._run_until(lambda event=self.mark(): event.is_done)  # noqa: B008

    def resize(self, storage, nbytes):
        with self._lock:
            growth = nbytes - storage.nbytes()
            if self.training_bytes + self.scratch_bytes + growth > self.capacity and growth > 0:
                raise torch.OutOfMemoryError
            self.scratch_bytes += growth
            self.most_scratch_bytes = max(self.most_scratch_bytes, self.scratch_bytes)
            self.memory()
            storage.resize_(nbytes)
            storage.fill_(0xAB)

    def memory(self):
        in_use = self.training_bytes + self.scratch_bytes
        self.peak_bytes = max(self.peak_bytes, in_use)
        return Memory(self.capacity, in_use, self.peak_bytes)

    def pin(self, address, nbytes):
        if self._can_pin:
            self.pinned.add(address)
            self.pins += 1
        return self._can_pin

    def unpin(self, address):
        self.pinned.remove(address)

    def sysfs(self):
        return Path("/nonexistent")

    def _lag(self):
        """Background threads give the trainer time to queue whatever it likes first."""
        if threading.current_thread() is not self._trainer:
            self._trainer_is_done.wait(0.02)

    def _run_until(self, condition):
        with self._lock:
            while not condition():
                ready = [
                    stream
                    for stream in (self._compute, self._side)
                    if stream and (stream[0][0] != "wait" or stream[0][1].is_done)
                ]
                assert ready, "the streams wait for each other"
                kind, subject = ready[
                    0 if self._random.random() < self._eagerness else -1
                ].popleft()
                if kind == "run":
                    with torch.inference_mode():
                        subject()
                elif kind == "record":
                    subject.is_done = True


def _copy(target, source):
    for tensor in (target, source):
        assert tensor.untyped_storage().nbytes(), "memory was freed under a copy in flight"
    target.copy_(source)
