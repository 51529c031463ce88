"""Stands in for what torch.cuda's Python calls: torch._C's CUDA functions, cudart and libcuda."""

import ctypes
from types import SimpleNamespace

import torch
from torch.distributed import distributed_c10d

from . import memory, streams
from .simulator import sim


def _set_device(index):
    torch.cuda.init()
    sim.make_context(index)
    sim.thread.device = index


def _exchange_device(index):
    if index >= 0:
        sim.make_context(index)
    return _maybe_exchange_device(index)


def _maybe_exchange_device(index):
    if index < 0:
        return -1
    before, sim.thread.device = sim.thread.device, index
    return before


def _set_stream(stream_id, device_index, device_type):
    if device_index != sim.thread.device:
        _set_device(device_index)
    sim.thread.queues[device_index] = stream_id


def _synchronize():
    sim.check_capture("cudaDeviceSynchronize")
    sim.finish_device(sim.thread.device)


def _allocator(index):
    with sim.locked():  # Which settles the accounts of storages that have died.
        return sim.allocators[index]


def _native_allocator(index):
    if sim.pluggable_allocator:
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")
    return _allocator(index)


def _empty_cache():
    for index in range(len(sim.allocators)):
        memory.release_cached(index)


def _memory_info(index):
    sim.make_context(index)
    return _allocator(index).free_bytes, _allocator(index).total_bytes


def _properties(index):
    return SimpleNamespace(
        name="Simulated GPU",
        total_memory=sim.allocators[index].total_bytes,
        major=9,
        minor=0,
        multi_processor_count=132,
        # No real machine has this domain, so nothing is found under /sys.
        pci_domain_id=0xFFFF,
        pci_bus_id=index,
        pci_device_id=0,
    )


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))
def _exchange_capture_mode(mode):
    mode[0], sim.thread.capture_mode = sim.thread.capture_mode, mode[0]
    return 0


_TORCH_C = {
    "_cuda_init": lambda: None,
    "_cuda_getDeviceCount": lambda: len(sim.allocators),
    "_cuda_getDevice": lambda: sim.thread.device,
    "_cuda_setDevice": _set_device,
    "_cuda_hasPrimaryContext": lambda index: index in sim.contexts,
    "_cuda_getCurrentStream": lambda index: (sim.current_queue(index), index, 1),
    "_cuda_getDefaultStream": lambda index: (sim.default_queues[index], index, 1),
    "_cuda_getCurrentRawStream": lambda index: torch.cuda.current_stream(index).cuda_stream,
    "_cuda_setStream": _set_stream,
    "_cuda_synchronize": _synchronize,
    "_cuda_sleep": streams.sleep,
    "_cuda_emptyCache": _empty_cache,
    "_host_emptyCache": lambda: None,
    "_cuda_memoryStats": lambda index: _native_allocator(index).statistics(),
    "_cuda_resetPeakMemoryStats": lambda index: _native_allocator(index).reset_peaks(),
    "_cuda_getMemoryFraction": lambda index: _allocator(index).fraction,
    "_cuda_setMemoryFraction": lambda value, index: setattr(_allocator(index), "fraction", value),
    "_cuda_getAllocatorBackend": lambda: "pluggable" if sim.pluggable_allocator else "native",
    "_get_accelerator": lambda *_: torch.device("cuda"),
    "_accelerator_getAccelerator": lambda: torch.device("cuda"),
    "_accelerator_getDeviceIndex": torch.cuda.current_device,
    "_accelerator_setDeviceIndex": torch.cuda.set_device,
    "_accelerator_exchangeDevice": _exchange_device,
    "_accelerator_maybeExchangeDevice": _maybe_exchange_device,
    "_accelerator_getStream": torch.cuda.current_stream,
    "_accelerator_setStream": torch.cuda.set_stream,
    "_accelerator_synchronizeDevice": torch.cuda.synchronize,
}
_TORCH_CUDA = {
    "Stream": streams.Stream,
    "Event": streams.Event,
    "CUDAGraph": streams.CUDAGraph,
    "is_current_stream_capturing": lambda: torch.cuda.current_stream().is_capturing(),
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": _maybe_exchange_device,
    "_get_device_properties": _properties,
    "_cudart": SimpleNamespace(
        cudaHostRegister=memory.register,
        cudaHostUnregister=memory.unregister,
        cudaMemGetInfo=_memory_info,
        cudaError=SimpleNamespace(success=0),
    ),
}


def install():
    vars(torch._C).update(_TORCH_C)
    vars(torch.cuda).update(_TORCH_CUDA)
    torch.Stream, torch.Event = streams.Stream, streams.Event
    torch.get_device_module.cache_clear()
    _provide_libcuda()
    _replace_nccl_with_gloo()


def _provide_libcuda():
    load = ctypes.CDLL.__init__

    def load_or_simulate(library, name, *args, **kwargs):
        load(library, None if name == "libcuda.so.1" else name, *args, **kwargs)
        if name == "libcuda.so.1":
            library.cuThreadExchangeStreamCaptureMode = _exchange_capture_mode

    ctypes.CDLL.__init__ = load_or_simulate


def _replace_nccl_with_gloo():
    create = distributed_c10d._new_process_group_helper

    def create_with_gloo(size, rank, ranks, backend, *args, **kwargs):
        if "nccl" in backend or backend == "undefined":
            backend, kwargs["device_id"] = distributed_c10d.Backend("gloo"), None
        return create(size, rank, ranks, backend, *args, **kwargs)

    distributed_c10d._new_process_group_helper = create_with_gloo
