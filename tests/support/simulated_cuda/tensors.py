"""The methods of Tensor and UntypedStorage whose answer depends on the device.

Operators that name a CUDA device reach operators.py by themselves. Those that name the CPU need
help from here, because C++ believes that every tensor is there already.
"""

from functools import wraps

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import _device_constructors

from . import memory
from .memory import block_of, block_of_storage
from .simulator import sim

_Base, _StorageBase = torch._C.TensorBase, torch._C.StorageBase
_plain_repr, _plain_parse_to = Tensor.__repr__, torch._C._nn._parse_to


def _with_index(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    is_current = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device


def _honouring_cpu(function):
    @wraps(function)
    def call(*args, **kwargs):
        device, before = kwargs.get("device"), sim.thread.wants_host
        sim.thread.wants_host = device is not None and torch.device(device).type == "cpu"
        try:
            return function(*args, **kwargs)
        finally:
            sim.thread.wants_host = before

    return call


def _from_data(function):
    """Wrap `torch.tensor` or its like, which move their result with no operator that we see."""

    @wraps(function)
    def call(data, *args, device=None, pin_memory=False, **kwargs):
        if device is None:
            defaults = [
                m.device for m in _get_current_function_mode_stack() if hasattr(m, "device")
            ]
            device = defaults[0] if defaults else data.device if torch.is_tensor(data) else "cpu"
        requires_grad = kwargs.pop("requires_grad", False)
        is_cuda = _with_index(device).type == "cuda"
        made = function(data, *args, device="cpu" if is_cuda else device, **kwargs).to(device)
        made = made.pin_memory() if pin_memory else made
        return made.requires_grad_() if requires_grad else made

    return call


def _parse_to(*args, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and isinstance(args[0], int):
        args = (_with_index(args[0]), *args[1:])
    return _plain_parse_to(*args, **kwargs)


def _to(self, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = _parse_to(*args, **kwargs)
    options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": layout}
    if device is None or _with_index(device) == self.device:
        return _Base.to(self, copy=copy, **options)
    return _honouring_cpu(_Base.to)(self, device=_with_index(device), copy=True, **options)


def _cuda(self, device=None, non_blocking=False, **options):
    return self.to("cuda" if device is None else device, non_blocking=non_blocking, **options)


def _numpy(self, *, force=False):
    if self.is_cuda and not force:
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use .cpu()")
    return _Base.numpy(self.cpu() if force else self, force=force)


def _repr(self, **options):
    return f"{self.detach().cpu()!r} on {self.device}" if self.is_cuda else _plain_repr(self)


def _pin_memory(self, device=None):
    if self.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return self if self.is_pinned() else torch.empty_like(self, pin_memory=True).copy_(self)


def _make_wrapper(cls, *args, device=None, **kwargs):
    """C++ has to see a subclass on the CPU too. `block_of` finds its device from its contents."""
    is_cuda = device is not None and torch.device(device).type == "cuda"
    return _Base._make_wrapper_subclass(cls, *args, device="cpu" if is_cuda else device, **kwargs)


def _new_storage(cls, *args, device=None, **kwargs):
    if device is None or torch.device(device).type != "cuda":
        return _StorageBase.__new__(cls, *args, **kwargs, **({"device": device} if device else {}))
    memory.place(storage := _StorageBase.__new__(cls, *args), _with_index(device).index)
    return storage


def _resize_storage(self, nbytes):
    return (memory.resize if block_of_storage(self) else _StorageBase.resize_)(self, nbytes)


def _drop_storage(self):
    if block := self.__dict__.pop("simulated_block", None):
        block.drop(self)


def _device_property(find_block, base):
    def device(self):
        block = find_block(self)
        return torch.device("cuda", block.index) if block else base.device.__get__(self)

    return property(device)


def install():
    Tensor.device = _device_property(block_of, _Base)
    Tensor.is_cuda = property(lambda self: self.device.type == "cuda")
    Tensor.is_cpu = property(lambda self: self.device.type == "cpu")
    Tensor.get_device = lambda self: self.device.index if self.is_cuda else -1
    Tensor.to, Tensor.cuda, Tensor.numpy, Tensor.__repr__ = _to, _cuda, _numpy, _repr
    Tensor.cpu = lambda self, **options: self.to("cpu", **options)
    Tensor.type_as = lambda self, other: self.to(other)
    Tensor.tolist = lambda self: _Base.tolist(self.cpu())
    Tensor._make_wrapper_subclass = staticmethod(_make_wrapper)
    Tensor.pin_memory = _pin_memory
    Tensor.is_pinned = lambda self, device=None: memory.is_pinned(self)
    Tensor.record_stream = lambda self, stream: block_of(self).shared_with.add(stream.queue)
    for name in ("empty", "empty_strided", "full", "ones", "zeros"):
        setattr(Tensor, f"new_{name}", _honouring_cpu(getattr(_Base, f"new_{name}")))
    for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros"):
        setattr(torch, f"{name}_like", _honouring_cpu(getattr(torch, f"{name}_like")))
    _device_constructors()  # `with torch.device(...)` must cache the originals.
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)
    Tensor.new_tensor = lambda self, data, **options: torch.tensor(
        data, **{"dtype": self.dtype, "device": self.device} | options
    )
    torch._C._nn._parse_to = _parse_to

    UntypedStorage.device = _device_property(block_of_storage, _StorageBase)
    UntypedStorage.__new__ = _new_storage
    UntypedStorage.resize_ = _resize_storage
    UntypedStorage.__del__ = _drop_storage
