"""torch.cuda's Stream, Event and CUDAGraph."""

import threading
import time
import weakref
from dataclasses import replace

import torch

from .simulator import Operation, Queue, sim

_CYCLES_PER_SECOND = 2e9
_CAPTURE_MODES = ("global", "thread_local", "relaxed")


class Stream:
    """A handle. Its `stream_id`, which torch only passes around, is the Queue itself."""

    device_type = 1

    def __init__(self, device=None, priority=0, *, stream_id=None, **_):
        if stream_id is None:
            torch.cuda.init()
            stream_id = Queue(torch.cuda._get_device_index(device, optional=True))
            sim.make_context(stream_id.index)
        self.queue = self.stream_id = stream_id
        self.device_index = stream_id.index
        self.device = torch.device("cuda", stream_id.index)
        self.cuda_stream = 0 if stream_id in sim.default_queues else id(stream_id)
        self.priority = priority

    def __eq__(self, other):
        return isinstance(other, Stream) and self.queue is other.queue

    def __hash__(self):
        return hash(self.queue)

    def __enter__(self):
        self._context = torch.cuda.stream(self)
        self._context.__enter__()
        return self

    def __exit__(self, *error):
        self._context.__exit__(*error)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        sim.check_capture("cudaStreamQuery")
        return sim.poll(self.queue, lambda: not self.queue.slots)

    def synchronize(self):
        sim.check_capture("cudaStreamSynchronize")
        sim.finish(self.queue)

    def is_capturing(self):
        return self.queue.capture is not None


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, **_):
        self._is_timed = enable_timing
        self._record = Operation(is_done=True)
        self._capture = self.device = None
        self.was_polled = False

    def record(self, stream=None):
        stream = stream or torch.cuda.current_stream()
        if self.device not in (None, stream.device):
            raise RuntimeError(f"Event device {self.device} does not match {stream.device}")
        self.device, self._capture, self.was_polled = stream.device, stream.queue.capture, False
        self._record = sim.enqueue(stream.queue, Operation())

    def wait(self, stream=None):
        queue, record = (stream or torch.cuda.current_stream()).queue, self._record
        if self._capture and self._capture is sim.capture:
            self._capture.include(queue)
        elif queue.capture and self.device:
            queue.capture.invalidate("a wait for an event from outside the capture")
        elif not self._capture:
            wait = Operation(lambda _: sim.delay(queue, record.ended_at), lambda: record.is_done)
            sim.enqueue(queue, wait)

    def query(self):
        self._check("cudaEventQuery")
        return sim.poll(self, lambda: self._record.is_done)

    def synchronize(self):
        self._check("cudaEventSynchronize")
        sim.wait_for(self._record)

    def elapsed_time(self, end):
        if not all(event._is_timed and event.device for event in (self, end)):
            raise ValueError("Both events must be recorded, and made with enable_timing=True")
        if not (self._record.is_done and end._record.is_done):
            raise RuntimeError("Both events must be completed before calculating elapsed time")
        return 1000 * (end._record.ended_at - self._record.ended_at)

    def _check(self, call):
        if self._capture:
            self._capture.invalidate(f"{call} on a captured event")
        sim.check_capture(call)


def sleep(cycles):
    """Keep the current stream busy for real, since callers race the host against it."""
    seconds = cycles / _CYCLES_PER_SECOND
    end = time.monotonic() + seconds
    queue = sim.current_queue()
    queue.is_trainers = True
    spin = Operation(
        lambda queue: sim.delay(queue, queue.clock + seconds), lambda: time.monotonic() >= end
    )
    sim.enqueue(queue, spin)


class Capture:
    """What a graph has recorded. It also owns the graph's private pool of memory."""

    def __init__(self, graph, mode):
        self._graph = weakref.ref(graph)
        self.mode = mode
        self.thread = threading.current_thread()
        self.operations, self.queues = [], []
        self.error = None

    @property
    def is_private(self):
        return self._graph() is not None

    def include(self, queue):
        queue.capture = self
        self.queues.append(queue)

    def invalidate(self, cause):
        self.error = f"{cause} on {threading.current_thread().name}"
        raise RuntimeError(f"CUDA error: not permitted when a stream is capturing: {self.error}")


class CUDAGraph:
    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        sim.capture = self._capture = Capture(self, _CAPTURE_MODES.index(capture_error_mode))
        self._capture.include(sim.current_queue())

    def capture_end(self):
        sim.capture = None
        for queue in self._capture.queues:
            queue.capture = None
        if self._capture.error:
            raise RuntimeError(f"CUDA error: the capture was invalidated by {self._capture.error}")

    def replay(self):
        queue = sim.current_queue()
        queue.is_trainers = True
        for operation in self._capture.operations:
            sim.enqueue(queue, replace(operation, slots=0))
        sim.enqueue(queue, Operation())
