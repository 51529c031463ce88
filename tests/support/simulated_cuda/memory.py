"""Device memory as tags on CPU storages, and pinned host memory."""

import ctypes
import mmap
from contextlib import contextmanager

import torch

from .simulator import Operation, sim

_CPU = torch.device("cpu")
_POISON = 0xAB
_POISONED_BYTES = 16 << 20
_MAP_NORESERVE = 0x4000
_storage_of = torch._C.TensorBase.untyped_storage


@contextmanager
def unsimulated():
    """Run operators on the CPU at once, whatever the calling thread has turned on."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


class Block:
    """One allocation. Queued operations hold the Block, so that its storage can still die."""

    def __init__(self, index, nbytes):
        sim.make_context(index)
        self.index = index
        self.nbytes = nbytes
        self._rounded = nbytes + -nbytes % 512
        self._queue = sim.current_queue(index)
        self._is_in_graph = self._queue.capture is not None
        self._segment = nbytes and _allocate(self._queue, self._rounded)
        self.is_freed = False
        # Queues named to `record_stream`, which may use the memory after it is freed.
        self.shared_with = set()
        self.address = self._kept = None

    def attach(self, storage):
        self.address = storage.data_ptr()
        storage.simulated_block = self

    def drop(self, storage):
        """Free the block, and keep `storage` with its bytes for operations that are queued."""
        self.address, self._kept = storage.data_ptr(), storage
        sim.dropped.append(self)

    def free(self):
        """The block's own stream may use the memory again, once it has got this far."""
        if self._segment:
            sim.allocators[self.index].give_back(self._segment, self._rounded)
        if self._is_in_graph:
            return
        if self._queue.operations:
            reuse = Operation(lambda _: setattr(self, "is_freed", True), slots=0)
            sim.append(self._queue, reuse)
        else:
            self.is_freed = True


def _allocate(queue, nbytes):
    allocator, owner = sim.allocators[queue.index], queue.capture or queue
    with sim.locked():
        if segment := allocator.take_cached(owner, nbytes):
            return segment
        if not queue.capture:
            sim.check_capture("cudaMalloc")
        if segment := allocator.take_new(owner, nbytes):
            return segment
        allocator.counts["num_alloc_retries"] += 1
        release_cached(queue.index)
        if segment := allocator.take_new(owner, nbytes):
            return segment
        allocator.counts["num_ooms"] += 1
    raise torch.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {nbytes} bytes."
        f" GPU {queue.index} has {allocator.free_bytes} free."
    )


def release_cached(index):
    with sim.locked():
        if not sim.capture and sim.allocators[index].release_cached():
            sim.finish_device(index)  # As cudaFree does.


def block_of_storage(storage):
    return storage.__dict__.get("simulated_block")


def block_of(tensor):
    """Return None for a host tensor. A wrapper such as DTensor is where its contents are."""
    if hasattr(tensor, "__tensor_flatten__"):
        return block_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    with torch._C.DisableTorchFunction():
        return block_of_storage(_storage_of(tensor)) if torch._C._has_storage(tensor) else None


def place(storage, index):
    """Put a new storage on a device."""
    Block(index, storage.nbytes()).attach(storage)


def poison(storage, limit=_POISONED_BYTES):
    if storage.nbytes() <= limit:
        ctypes.memset(storage.data_ptr(), _POISON, storage.nbytes())


def untouched(nbytes):
    """Return a storage that costs nothing until it is written, and may exceed the host's memory."""
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def resize(storage, nbytes):
    """Give a device storage a new block on the current stream, and free its old one."""
    old = block_of_storage(storage)
    new = Block(old.index, nbytes)
    if nbytes and old.nbytes:
        sim.finish(sim.current_queue(old.index))  # The contents carry over.
    with sim.locked(), unsimulated():
        kept = torch.UntypedStorage(old.nbytes)
        ctypes.memmove(kept.data_ptr(), old.address, old.nbytes)
        old.drop(kept)
        torch._C.StorageBase.resize_(storage, nbytes)
        if not old.nbytes:
            poison(storage)
        new.attach(storage)
    return storage


def follow_growth(storage):
    """Give a device storage a new block if C++ has enlarged it, as `set_` and `out=` may."""
    if (old := block_of_storage(storage)) and old.nbytes != storage.nbytes():
        old.drop(torch.UntypedStorage(old.nbytes))
        place(storage, old.index)


def is_pinned(tensor):
    storage = _storage_of(tensor)
    return "simulated_pin" in storage.__dict__ or _is_registered(tensor.data_ptr())


def _is_registered(address):
    return any(0 <= address - start < size for start, size in list(sim.pinned.items()))


class Operand:
    """Where a tensor's memory was when an operation on it was queued."""

    def __init__(self, tensor):
        storage = _storage_of(tensor)
        self._block = block_of_storage(storage)
        self._host = None if self._block else storage
        self._address, self._nbytes = storage.data_ptr(), storage.nbytes()
        self._registered_at = _is_registered(tensor.data_ptr()) and tensor.data_ptr()
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._dtype, self._is_conj, self._is_neg = tensor.dtype, tensor.is_conj(), tensor.is_neg()

    def fault(self, queue, is_copy):
        """Return why `queue` may not touch the memory now, or None."""
        offset, shape, strides = self._view
        if not shape.numel():
            return None
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if (last + 1) * self._dtype.itemsize > self._nbytes:
            return "a tensor whose storage had been resized"
        if self._block:
            # Only for copies: FSDP2 frees gradients under the optimizer, and orders their reuse.
            is_lost = is_copy and self._block.is_freed and queue not in self._block.shared_with
            return "device memory that was freed or resized" if is_lost else None
        if self._host.data_ptr() != self._address:
            return "host memory that was resized"
        if self._registered_at and not _is_registered(self._registered_at):
            return "host memory that was unpinned"
        return None

    def tensor(self):
        address = self._block.address if self._block else self._address
        storage = torch._C._construct_storage_from_data_pointer(address, _CPU, self._nbytes)
        tensor = torch.empty(0, dtype=self._dtype).set_(storage, *self._view)
        torch._C._set_conj(tensor, self._is_conj)
        torch._C._set_neg(tensor, self._is_neg)
        return tensor


def register(address, nbytes, flags):
    """cudaHostRegister."""
    sim.make_context(sim.thread.device)
    sim.check_capture("cudaHostRegister")
    with sim.locked():
        if not nbytes:
            return _failed(1)
        if any(-nbytes < address - start < size for start, size in sim.pinned.items()):
            return _failed(712)
        if not sim.can_pin:
            return _failed(2)
        sim.pinned[address] = nbytes
        sim.pins += 1
    return 0


def unregister(address):
    """cudaHostUnregister. It waits only behind a hang, so a copy left in flight is a fault."""
    sim.make_context(sim.thread.device)
    sim.check_capture("cudaHostUnregister")
    if sim.is_hung:
        for index in range(len(sim.allocators)):
            sim.finish_device(index)
    with sim.locked():
        return 0 if sim.pinned.pop(address, None) else _failed(713)


def _failed(code):
    sim.thread.last_error = code
    return code
