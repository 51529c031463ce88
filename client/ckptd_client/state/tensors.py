"""What a tensor object stands for: which memory is local, and where that lies in the whole."""

import sys
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from ckptd.format.geometry import Box, Shape
from ckptd_client.state.declarations import Sharded

PLAIN = (torch.Tensor, torch.nn.Parameter)
TENSORS = (torch.Tensor, Sharded)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OWN_CARRIERS = {torch.bool, torch.float32, torch.float64, torch.complex64, torch.complex128}


class UnsupportedError(Exception):
    """Says why a value cannot be saved or loaded. Whoever catches it adds the key."""


class Local(NamedTuple):
    """This rank's boxes of a tensor of `shape`. `replicas` are world ranks with the same."""

    shape: Shape
    pieces: list[tuple[Shape, torch.Tensor]]
    replicas: tuple[int, ...] = ()
    is_sharded: bool = True


def dtensor_type() -> type | None:
    # Importing the module is slow, and no DTensor exists until somebody has.
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: object) -> bool:
    return isinstance(value, dtensor_type() or ())


def localize(value: Any) -> Local:
    if is_dtensor(value):
        return _localize_dtensor(value)
    if isinstance(value, Sharded):
        return _checked(value.global_shape, [(at, _plain(piece)) for at, piece in value.pieces])
    if hasattr(value, "global_offsets"):  # torch's CheckpointableTensor protocol
        boxes = zip(value.global_offsets, value.local_offsets, value.local_sizes, strict=True)
        pieces = [(tuple(at), view_of(_plain(value), Box(*box))) for at, *box in boxes]
        return _checked(tuple(value.global_shape), pieces)
    tensor = _plain(value)
    return Local(tuple(tensor.shape), [((0,) * tensor.ndim, tensor)], is_sharded=False)


def view_of(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    return tensor[box.slices]


def carrier(dtype: torch.dtype) -> torch.dtype:
    """A dtype to move these bits as. Some narrow ones lack copy kernels, and a kernel that widens
    16-bit floats on the way would change the bits of NaNs, which may be packed data.
    """
    return dtype if dtype in _OWN_CARRIERS else _INTEGERS[dtype.itemsize]


def same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors that start at one address are the same values."""
    return a is b or view_traits(a) == view_traits(b)


def view_traits(t: torch.Tensor) -> tuple[object, ...]:
    return t.device, t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg()


def _plain(tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(f"a {type(tensor).__name__} is not a tensor")
    if torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError("it is lazy and has no values yet. Run a forward pass first")
    if type(tensor).__name__ == "FlatParameter":
        raise UnsupportedError("it is an FSDP1 flat shard. Use fully_shard (FSDP2)")
    # Subclasses of Parameter that only carry attributes detach to plain tensors.
    if type(tensor) not in PLAIN and not (
        isinstance(tensor, torch.nn.Parameter) and type(tensor.detach()) is torch.Tensor
    ):
        raise UnsupportedError(
            f"ckptd does not know the tensor subclass {type(tensor).__name__}. Convert it to plain "
            "tensors, or describe it with register_codec"
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedError("it is sparse, nested or quantized. Convert it to dense tensors")
    if tensor.is_meta:
        raise UnsupportedError("it is on the meta device and has no memory. Call to_empty() first")
    return tensor


def _checked(shape: Shape, pieces: list[tuple[Shape, torch.Tensor]]) -> Local:
    for offset, piece in pieces:
        if not Box(offset, tuple(piece.shape)).fits_in(shape):
            raise UnsupportedError(
                f"a piece of size {tuple(piece.shape)} at {offset} lies outside its shape {shape}"
            )
        if piece.dtype != pieces[0][1].dtype:
            raise UnsupportedError("its pieces have different dtypes")
    return Local(shape, pieces)


def _localize_dtensor(tensor: Any) -> Local:
    shape = tuple(tensor.shape)
    if tensor.device_mesh.get_coordinate() is None:
        return Local(shape, [])
    box, replicas = _place(tensor.device_mesh, tensor.placements, shape)
    # to_local() of a parameter is a new view each time, which the structure cache would not know.
    local = tensor._local_tensor
    if type(local).__name__ == "AsyncCollectiveTensor":
        local = local.wait()
    local = _plain(local)
    if local.shape != box.size:
        if local.numel() or box.volume:
            raise UnsupportedError(
                f"its placements {tensor.placements} give this rank a shard of size {box.size}, "
                f"but it holds {tuple(local.shape)}. Declare the true pieces with Sharded"
            )
        local = local.new_empty(box.size)
    return Local(shape, [(box.offset, local)], replicas)


@lru_cache(maxsize=4096)
def _place(mesh: Any, placements: tuple[Any, ...], shape: Shape) -> tuple[Box, tuple[int, ...]]:
    """This rank's box, and the ranks that hold the same one.

    torch's own helper is wrong for some uneven FSDP-over-TP layouts, so the cuts are replayed
    here in the order they were made: a strided shard cuts what later mesh dimensions left.
    """
    coordinate = mesh.get_coordinate()
    box = Box.whole(shape)
    cuts: dict[int, list[int]] = {}
    for axis, placement in reversed(list(enumerate(placements))):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise UnsupportedError(
                f"its placement {placement} is not a box of values. Redistribute it to Shard or "
                "Replicate"
            )
        order = cuts.setdefault(placement.dim % len(shape), [])
        before = int(getattr(placement, "split_factor", 1))
        positions = range(len(order) + 1)
        at = next((n for n in positions if prod(map(mesh.size, order[:n])) == before), None)
        if at is None:
            raise UnsupportedError(
                f"its placement {placement} interleaves rows across ranks. Declare the pieces with "
                "Sharded"
            )
        order.insert(at, axis)
    for dim, order in cuts.items():
        for axis in order:
            chunk = -(-box.size[dim] // mesh.size(axis))
            start = min(box.size[dim], chunk * coordinate[axis])
            box = box.narrow(dim, start, min(chunk, box.size[dim] - start))
    mine = (
        slice(None) if p.is_replicate() else c for p, c in zip(placements, coordinate, strict=True)
    )
    return box, tuple(mesh.mesh[tuple(mine)].flatten().tolist())
