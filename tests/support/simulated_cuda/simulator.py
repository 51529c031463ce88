"""The state of the simulated devices, and the scheduler that runs their streams late."""

import gc
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from .allocator import Allocator

QUEUE_DEPTH = 1021
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
_LAG_SECONDS = 0.02
_RECHECK_SECONDS = 0.05


@dataclass(eq=False)
class Operation:
    run: Callable[["Queue"], object] = lambda queue: None
    is_ready: Callable[[], bool] = lambda: True
    # The slots that it takes in its queue.
    slots: int = 1
    is_done: bool = False
    # Both on the clock of `Simulator.now`.
    queued_at: float = 0.0
    ended_at: float = 0.0


class Queue:
    """What one stream has yet to run."""

    is_private = False

    def __init__(self, index, is_trainers=False):
        self.index = index
        # True of default streams, and of any that has been given a kernel other than a copy.
        self.is_trainers = is_trainers
        self.operations = deque()
        self.slots = 0
        # When its last operation would have ended, had each started as early as it could.
        self.clock = 0.0
        self.capture = None
        self.was_polled = False


class ThreadState(threading.local):
    def __init__(self):
        self.device = 0
        self.queues = {}
        self.last_error = 0
        self.capture_mode = GLOBAL
        # Set while a call that names the CPU is running. See tensors.py.
        self.wants_host = False


class Simulator:
    """Tests set and read the attributes that `reset` lists."""

    def __init__(self):
        self.thread = ThreadState()
        self.allocators, self.default_queues, self.generators = [], [], []
        # The size of each range registered with cudaHostRegister, by address.
        self.pinned = {}
        self.capture = None
        # Blocks whose storage has died. Finalizers run anywhere, so they take no lock.
        self.dropped = deque()
        self._changed = threading.Condition()
        self._busy = {}
        self._hangs = set()
        self._skipped_seconds = self._trainer_queued_at = 0.0

    def add_devices(self, count):
        for index in range(len(self.allocators), count):
            self.allocators.append(Allocator())
            self.default_queues.append(Queue(index, is_trainers=True))
            self.generators.append(torch.Generator())

    def reset(self, seed=0, total_bytes=None):
        """Finish all queued work and start afresh. Live tensors, streams and pins stay valid."""
        self._random = random.Random(seed)
        # How likely the trainer's streams are to go first: always, never, or by turns.
        self._eagerness = (1.0, 0.0, 0.5)[seed % 3]
        self._hangs.clear()
        self.wait(lambda: not self._busy)
        if any(allocator.current["reserved"] for allocator in self.allocators):
            gc.collect()
        with self.locked():
            for allocator in self.allocators:
                allocator.release_cached()
                allocator.reset_peaks()
                allocator.counts.clear()
                allocator.total_bytes = total_bytes or allocator.total_bytes
                allocator.outside_bytes, allocator.fraction = 0, 1.0
        self.thread.__init__()

        self.can_pin = True
        self.pluggable_allocator = False
        self.host_bytes_per_second = None

        # The name of the thread that made each device's context.
        self.contexts = {}
        self.faults = []
        self.pins = 0
        self.largest_copy_to_host = 0
        self.uploaded_pinned_bytes = self.uploaded_pageable_bytes = self.host_casts = 0

    def hang(self):
        """Block the current stream, as a stuck collective does. Return what releases it."""
        self._hangs.add(hang := Operation(is_ready=lambda: hang not in self._hangs))
        hang.run = lambda queue: self.delay(queue, until=self.now())
        self.enqueue(self.current_queue(), hang)

        def release():
            with self.locked():
                self._hangs.discard(hang)
                self._changed.notify_all()

        return release

    def take_outside(self, device, nbytes):
        """Use a device's memory as NCCL or another process would. Less than 0 gives it back."""
        allocator = self.allocators[torch.cuda._get_device_index(device, optional=True)]
        assert nbytes <= allocator.free_bytes, f"only {allocator.free_bytes} bytes are free"
        allocator.outside_bytes += nbytes

    # The rest is for this package.

    @property
    def is_hung(self):
        return bool(self._hangs)

    def now(self):
        """Return wall time, plus the simulated time that the host has waited through."""
        return time.monotonic() + self._skipped_seconds

    def delay(self, queue, until):
        queue.clock = max(queue.clock, until)

    def make_context(self, index):
        if not 0 <= index < len(self.allocators):
            raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
        self.contexts.setdefault(index, threading.current_thread().name)

    def current_queue(self, index=None):
        index = self.thread.device if index is None else index
        return self.thread.queues.get(index) or self.default_queues[index]

    @contextmanager
    def locked(self):
        with self._changed:
            while self.dropped:
                self.dropped.popleft().free()
            yield

    def raise_last_error(self):
        code, self.thread.last_error = self.thread.last_error, 0
        if code:
            raise RuntimeError(f"CUDA error {code}, left by an earlier call on this thread")

    def check_capture(self, call):
        """Invalidate a graph capture that forbids this thread to synchronise, and raise."""
        capture, mode = self.capture, self.thread.capture_mode
        if capture and RELAXED not in (mode, capture.mode):
            is_own = capture.thread is threading.current_thread()
            if is_own or mode == capture.mode == GLOBAL:
                capture.invalidate(call)

    def enqueue(self, queue, operation):
        self.make_context(queue.index)
        if queue.capture:
            queue.capture.operations.append(operation)
            return operation
        self.wait(lambda: queue.slots < QUEUE_DEPTH)
        with self.locked():
            self.append(queue, operation)
        if threading.current_thread() is threading.main_thread():
            self._trainer_queued_at = time.monotonic()
        return operation

    def append(self, queue, operation):
        """Queue an operation without blocking. The caller holds the lock."""
        operation.queued_at = self.now()
        queue.operations.append(operation)
        queue.slots += operation.slots
        self._busy[queue] = None

    def finish(self, *queues):
        """Wait for what is on these queues now."""
        with self.locked():
            last = [queue.operations[-1] for queue in queues if queue.operations]
        for operation in last:
            self.wait_for(operation)

    def finish_device(self, index):
        self.finish(*(queue for queue in list(self._busy) if queue.index == index))

    def wait_for(self, operation):
        self.wait(lambda: operation.is_done)
        self._skipped_seconds += max(0.0, operation.ended_at - self.now())

    def poll(self, subject, condition):
        """Answer a query. The first finds work unfinished, and later ones run all that can run."""
        if subject.was_polled:
            self.wait(condition, block=False)
        is_done = condition()
        subject.was_polled = not is_done
        return is_done

    def wait(self, condition, block=True):
        if condition():
            return
        if threading.current_thread() is not threading.main_thread():
            # Give the trainer time to queue whatever it likes first.
            time.sleep(max(0.0, self._trainer_queued_at + _LAG_SECONDS - time.monotonic()))
        with self.locked():
            while not condition():
                if ready := [queue for queue in self._busy if queue.operations[0].is_ready()]:
                    self._advance(ready)
                elif block:
                    self._changed.wait(_RECHECK_SECONDS)  # `_sleep` ends with no notice.
                else:
                    return

    def _advance(self, ready):
        trainer_first = self._random.random() < self._eagerness
        queue = self._random.choice([q for q in ready if q.is_trainers == trainer_first] or ready)
        operation = queue.operations[0]
        self.delay(queue, until=operation.queued_at)
        try:
            operation.run(queue)
        finally:
            operation.ended_at, operation.is_done, operation.run = queue.clock, True, None
            queue.operations.popleft()
            queue.slots -= operation.slots
            if not queue.operations:
                del self._busy[queue]
            self._changed.notify_all()


sim = Simulator()
