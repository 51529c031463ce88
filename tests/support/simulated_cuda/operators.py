"""Decides for each operator whether it is queued, waits for its stream, or just runs."""

import math
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import memory
from .memory import Operand, block_of
from .simulator import Operation, sim

aten = torch.ops.aten
_CPU = torch.device("cpu")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HUGE_BYTES = 1 << 30


class SimulatedDevices(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or the first operator would import torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if any(map(_is_wrapper, types)):
            return NotImplemented  # The subclass unwraps itself, and its contents come back here.
        if _is_composite(func):  # These arrive whole under inference_mode.
            with _entered():
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        return _SPECIAL.get(func, _any_operator)(func, *args, **kwargs)


@contextmanager
def _entered():
    torch._C._push_on_torch_dispatch_stack(SimulatedDevices())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def install():
    """Enter the mode in this thread and in every later one: torch keeps modes for each thread."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_in_mode(thread):
        with _entered():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_in_mode
    torch._C._push_on_torch_dispatch_stack(SimulatedDevices())


def _is_wrapper(kind):
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@cache
def _is_composite(func):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(func.name()) and (
        has_kernel(func.name(), _COMPOSITE) and not has_kernel(func.name(), "CPU")
    )


def _find(kind, value):
    if isinstance(value, list | tuple):
        return [found for item in value for found in _find(kind, item)]
    return [value] if isinstance(value, kind) else []


def _replace(kind, change, value):
    if isinstance(value, list | tuple):
        return [_replace(kind, change, item) for item in value]
    return change(value) if isinstance(value, kind) else value


def _index_of(tensor):
    block = block_of(tensor)
    return block and block.index


def _destination(device, source):
    """Return the index of the device that a result goes to, or None."""
    if device is not None and device.type == "cuda":
        return sim.thread.device if device.index is None else device.index
    # C++ takes device tensors for CPU tensors, so its "cpu" means "where the input is".
    return None if sim.thread.wants_host or device not in (None, _CPU) else source


def _any_operator(func, /, *args, **kwargs):
    tensors = _find(torch.Tensor, [args, *kwargs.values()])
    source = next((block.index for block in map(block_of, tensors) if block), None)
    index = _destination(kwargs.get("device"), source) if "device" in kwargs else source
    pin = kwargs.pop("pin_memory", False)
    if index is None and source is None:
        result = func(*args, **kwargs)
    elif torch.Tag.inplace_view in func.tags:
        result = func(*args, **kwargs)
        memory.follow_growth(args[0].untyped_storage())
    elif _can_be_queued(func) and all(map(block_of, _find(torch.Tensor, args[0]))):
        return _queue_in_place(func, args, kwargs, tensors, source)
    else:
        if index is not None and "device" in kwargs:
            kwargs["device"] = _CPU
        result = _run_now(func, args, kwargs, tensors, source, index)
    if pin:
        result.untyped_storage().simulated_pin = True
    return result


@cache
def _can_be_queued(func):
    name = func._schema.name
    is_in_place = name.startswith("aten::") and name.endswith("_") and func._schema.is_mutable
    return is_in_place and torch.Tag.nondeterministic_seeded not in func.tags


def _queue_in_place(func, args, kwargs, tensors, index):
    is_foreach = "_foreach_" in func.name()
    # Backward formulas make some of their temporaries where this package cannot tag them.
    if (is_foreach or torch.Tag.pointwise in func.tags) and torch._C._current_graph_task_id() < 0:
        for tensor in tensors:
            if tensor.ndim and _index_of(tensor) != index:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {func} found at least"
                    f" two devices, cuda:{index} and {tensor.device}"
                )
    if is_foreach:  # Other operators' versions are bumped above this mode, and fused ones' never.
        torch._C._increment_version(args[0])
    queue = sim.current_queue(index)
    queue.is_trainers = True
    # Arguments on the host are read at the launch.
    args, values = _replace(
        torch.Tensor, lambda t: t if block_of(t) else t.clone(), [args, [*kwargs.values()]]
    )
    _launch(queue, func, args, dict(zip(kwargs, values, strict=True)))
    return args[0] if func._schema.returns else None


def _launch(queue, func, args, kwargs, extra_seconds=0.0):
    sim.raise_last_error()
    names, operands = [*kwargs], _replace(torch.Tensor, Operand, [args, [*kwargs.values()]])

    def run(queue):
        if _has_fault(queue, func, _find(Operand, operands)):
            return
        with memory.unsimulated():
            args, values = _replace(Operand, Operand.tensor, operands)
            start = time.monotonic()
            func(*args, **dict(zip(names, values, strict=True)))
        queue.clock += time.monotonic() - start + extra_seconds

    return sim.enqueue(queue, Operation(run))


def _has_fault(queue, func, operands):
    is_copy = func in (aten.copy_.default, aten._foreach_copy_.default)
    if fault := next(filter(None, (each.fault(queue, is_copy) for each in operands)), None):
        sim.faults.append(f"{func} on cuda:{queue.index} used {fault}")
        print(f"Simulated CUDA fault: {sim.faults[-1]}", file=sys.stderr)
    return bool(fault)


def _run_now(func, args, kwargs, tensors, source, index):
    """Run an operator whose results are needed at once, and put the new ones on device `index`."""
    is_empty = "empty" in func.name()
    queue = sim.current_queue(index if source is None else source)
    if not is_empty:
        sim.raise_last_error()
        queue.is_trainers = True
    if func is aten._local_scalar_dense.default:
        sim.check_capture("a blocking copy")
    if source is not None and not is_empty:
        sim.finish(queue)
        if _has_fault(queue, func, map(Operand, filter(block_of, tensors))):
            raise RuntimeError(f"CUDA error: an illegal memory access: {sim.faults[-1]}")
    is_random = torch.Tag.nondeterministic_seeded in func.tags and index is not None
    with _drawing_from(sim.generators[index]) if is_random else nullcontext():
        result = func(*args, **kwargs)
    if index is None:
        return result
    given = {tensor.untyped_storage()._cdata for tensor in tensors if not block_of(tensor)}
    for tensor in _find(torch.Tensor, result):
        if _is_wrapper(type(tensor)):
            continue
        storage = tensor.untyped_storage()
        if block_of(tensor):
            memory.follow_growth(storage)
        elif storage._cdata not in given:
            memory.place(storage, index)
            if is_empty:
                memory.poison(storage)
    if queue.capture and not is_empty:
        _capture_functional(queue, func, args, kwargs, result)
    return result


def _capture_functional(queue, func, args, kwargs, result):
    def recompute(outputs, *args, **kwargs):
        for output, new in zip(outputs, _find(torch.Tensor, func(*args, **kwargs)), strict=True):
            output.copy_(new)

    _launch(queue, recompute, [_find(torch.Tensor, result), *args], kwargs)


@contextmanager
def _drawing_from(generator):
    """Lend a device's random state to the CPU's generator, which the kernels here draw from."""
    with sim.locked():
        own = torch.default_generator.get_state()
        torch.default_generator.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(own)


def _empty(func, size, **options):
    dtype = options.get("dtype") or torch.get_default_dtype()
    nbytes, index = math.prod(size) * dtype.itemsize, _destination(options.get("device"), None)
    if index is None or nbytes < _HUGE_BYTES:
        return _any_operator(func, size, **options)
    memory.place(storage := memory.untouched(nbytes), index)
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, size)


def _resize(func, tensor, size, **options):
    nbytes = (tensor.storage_offset() + math.prod(size)) * tensor.itemsize
    if (block := block_of(tensor)) and nbytes > block.nbytes:
        memory.resize(tensor.untyped_storage(), nbytes)
    return func(tensor, size, **options)


def _to_copy(func, source, *, non_blocking=False, **options):
    index = _destination(options.get("device"), _index_of(source))
    is_meta = source.is_meta or options.get("device") == torch.device("meta")
    if is_meta or (index is None and not block_of(source)):
        return func(source, **options)
    options["device"] = _CPU
    pin = options.pop("pin_memory", False) or non_blocking
    target = aten.empty_like(source, **options)
    storage = target.untyped_storage()
    memory.poison(storage, limit=math.inf)
    if index is not None:
        memory.place(storage, index)
    elif pin:
        storage.simulated_pin = True
    return _copy(aten.copy_.default, target, source, non_blocking)


def _copy(func, target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        return _any_operator(aten.fill_.Scalar, target, source)
    to, origin = _index_of(target), _index_of(source)
    if (to is None and origin is None) or target.is_meta or source.is_meta:
        return func(target, source)
    source.expand(target.shape)  # A mismatch raises in the call, and not on the stream.
    if to is None or origin is None:
        _copy_across_bus(func, target, source, non_blocking)
    elif to == origin:
        _launch(sim.current_queue(to), func, [target, source], {})
    else:
        sender, receiver = map(torch.cuda.current_stream, (origin, to))
        sender.wait_stream(receiver)
        _launch(sender.queue, func, [target, source], {})
        receiver.wait_stream(sender)
    return target


def _copy_across_bus(func, target, source, non_blocking):
    is_upload = block_of(target) is not None
    host, device = (source, target) if is_upload else (target, source)
    # For these two, torch goes through a temporary in pageable memory.
    casts_on_host = host.dtype != device.dtype and not non_blocking
    is_gathered = not host.is_contiguous() and host.stride() != device.stride()
    is_direct = memory.is_pinned(host) and not (casts_on_host or is_gathered)
    blocks = not (non_blocking and is_direct) and target.numel()
    if blocks:
        sim.check_capture("a blocking copy")
    seconds = 0.0
    with sim.locked():
        if is_upload:
            sim.host_casts += casts_on_host
            sim.uploaded_pinned_bytes += source.nbytes * is_direct
            sim.uploaded_pageable_bytes += source.nbytes * (not is_direct)
        else:
            sim.largest_copy_to_host = max(sim.largest_copy_to_host, target.nbytes)
            seconds = target.nbytes / (sim.host_bytes_per_second or math.inf)
    copy = _launch(sim.current_queue(_index_of(device)), func, [target, source], {}, seconds)
    if blocks:
        sim.wait_for(copy)


def _foreach_copy(func, targets, sources, non_blocking=False):
    torch._C._increment_version(targets)
    places = set(map(_index_of, [*targets, *sources]))
    if places == {None}:
        func(targets, sources)
    elif len(places) == 1 and [t.shape for t in targets] == [s.shape for s in sources]:
        _launch(sim.current_queue(*places), func, [targets, sources], {})
    else:
        for target, source in zip(targets, sources, strict=True):
            _copy(aten.copy_.default, target, source, non_blocking)


_SPECIAL = {
    aten.empty.memory_format: _empty,
    aten.resize_.default: _resize,
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy,
    aten._foreach_copy_.default: _foreach_copy,
}
