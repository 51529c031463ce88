"""Pairing saved tensors with the memory they will be read into. Nothing live is changed here."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ckptd.catalog.source import Source, Stored
from ckptd.errors import CorruptError
from ckptd.format import tree
from ckptd.format.geometry import Box
from ckptd.format.names import Key, dotted
from ckptd.format.tree import Node
from ckptd_client.devices.cuda import gpu_or_cpu
from ckptd_client.formats.foreign import Foreign
from ckptd_client.loading.fill import Fill, fills_for, run_fills
from ckptd_client.loading.report import Finding, Kind, MisfitError
from ckptd_client.loading.saved import DIFFERS, Saved, Version
from ckptd_client.loading.values import Build, build, conform, stored_key, tensor_nodes
from ckptd_client.state.codecs import TORCH_DTYPES
from ckptd_client.state.declarations import PerRank, Replicated, Sharded
from ckptd_client.state.flatten import label_of
from ckptd_client.state.tensors import PLAIN, Local, UnsupportedError, localize, same_view, view_of

T = TypeVar("T")
# Makes the tensor that a saved one is read into, when no live one will do.
Allocate = Callable[[Stored, Node, Key], Any]

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Targets:
    def __init__(self, reader: Source) -> None:
        self.reader = reader
        self.fills: list[Fill] = []
        self.findings: list[Finding] = []
        self.wanted: set[Key] = set()
        self.matched = 0
        self._is_flattened = isinstance(reader, Foreign) and reader.is_flattened
        self._claims: dict[int, list[tuple[torch.Tensor, Stored, Box]]] = {}

    def report(self, kind: Kind, key: Key, detail: str = "") -> None:
        self.findings.append(Finding(kind, str(key[0]), dotted(key), detail))

    def attempt(self, key: Key, match: Callable[..., T], *args: Any) -> T | None:
        """Report a misfit at `key` in place of raising it."""
        try:
            return match(*args)
        except (MisfitError, UnsupportedError) as error:
            self.report("mismatched", key, str(error))
            return None

    def compare_class(self, saved: Saved, role: str, live: object, key: Key) -> None:
        """Only a warning, since subclasses and stand-ins often share a state."""
        node = tree.wrapper(saved.versions()[0].node, role) if saved.versions() else None
        if node and node[2] != type(live).__name__:
            self.report(
                "note", key, f"was saved from {node[2]}, and is loaded into {type(live).__name__}"
            )

    def stored(self, version: Version, *, any_rank: bool = False) -> Stored:
        """The tensor that a version stands for. `any_rank` lets the lowest rank's do for all."""
        node = tree.peel(version.node)
        if tree.tag_of(node) not in (tree.TENSOR, tree.TIE):
            raise MisfitError("it is a tensor here, but was not saved as one")
        found = self.reader.tensor(stored_key(node, version.key), version.own_rank)
        if found is None:
            raise MisfitError("no rank that saved held any of it")
        if found.per_rank and version.own_rank is None and not any_rank:
            raise MisfitError(DIFFERS)
        if found.dtype not in TORCH_DTYPES:
            raise MisfitError(f"this version of torch has no {found.dtype}")
        return found

    def is_filled(self, live: Any) -> bool:
        """Whether it is a tensor that will be filled under another name, to which it is tied."""
        try:
            local = localize(live)
        except UnsupportedError:
            return False
        return all(
            any(same_view(other, piece) for other, _, _ in self._claims.get(piece.data_ptr(), ()))
            or (local.is_sharded and not piece.numel() and 0 not in local.shape)
            for _, piece in local.pieces
        )

    def fill(self, live: Any, stored: Stored, key: Key) -> None:
        """Plan to read into a live tensor, DTensor or Sharded."""
        if not self._fill_whole(live, stored):
            self._fill_by_boxes(live, stored, key)
        self.matched += 1

    def _fill_whole(self, live: Any, stored: Stored) -> bool:
        """The short way for the usual case: one piece, into a plain tensor that is just like it."""
        if len(stored.boxes) != 1 or not _is_whole(live) or not self._is_reusable(live, stored):
            return False
        rank, offset, size = stored.boxes[0]
        source = self.reader.locate(stored, rank, offset, size)
        if size != stored.shape or 0 in size:
            return False
        box = Box(offset, size)
        self._claims[live.data_ptr()] = [(live, stored, box)]
        self.fills.append(Fill(source, box, live, not stored.per_rank))
        return True

    def _fill_by_boxes(self, live: Any, stored: Stored, key: Key) -> None:
        try:
            local = localize(live)
        except UnsupportedError as error:
            raise MisfitError(str(error)) from None
        if local.shape != stored.shape:
            if not (stored.per_rank and [p.shape for _, p in local.pieces] == [stored.shape]):
                raise MisfitError(f"its shape is {local.shape} here, and {stored.shape} as saved")
            local = localize(local.pieces[0][1])  # A PerRank shard, saved as a plain tensor.
        dtype = TORCH_DTYPES[stored.dtype]
        is_cast = bool(local.pieces) and local.pieces[0][1].dtype != dtype
        if is_cast and not _can_cast(dtype, wanted := local.pieces[0][1].dtype):
            raise MisfitError(f"it was saved as {dtype}, which does not convert to {wanted}")
        fills = [
            fill for at, tensor in local.pieces for fill in self._plan(local, at, tensor, stored)
        ]
        self.fills += fills
        if is_cast:
            self.report("cast", key)

    def rebuild(
        self, version: Version, template: Any = None, allocate: Allocate | None = None
    ) -> Build:
        """Plan a value as it was saved, and return what builds it once its tensors are read.

        A tensor at the same path in `template` is filled in place, if it can be.
        """
        tensors: dict[Key, Any] = {}
        made: dict[Key, Any] = {}
        live: dict[Key, Any] | None = None
        before = len(self.fills), len(self.findings), self.matched
        try:
            for key, node in tensor_nodes(version.node, version.key):
                stored = self.stored(Version(node, key, version.own_rank, False))
                if stored.key not in made:
                    live = _tensors_in(template, version.key) if live is None else live
                    made[stored.key] = self._target(live.get(key), stored, node, key, allocate)
                tensors[key] = made[stored.key]
        except MisfitError:
            del self.fills[before[0] :], self.findings[before[1] :]
            self.matched = before[2]
            raise
        self.matched += 1
        like = template if self._is_flattened else None
        return lambda: conform(build(version.node, version.key, tensors), like)

    def _target(
        self, live: Any, stored: Stored, node: Node, key: Key, allocate: Allocate | None
    ) -> Any:
        claims = self._claims.get(live.data_ptr(), ()) if type(live) in PLAIN else ()
        if any(tensor is live and other.key == stored.key for tensor, other, _ in claims):
            return live
        if live is None or (_is_whole(live) and not self._is_reusable(live, stored)):
            if allocate:
                live = allocate(stored, node, key)
            else:
                live = new_tensor(stored, device_of(node) if live is None else live.device)
        self.fill(live, stored, key)
        return live

    def _is_reusable(self, live: torch.Tensor, stored: Stored) -> bool:
        return (
            type(live) in PLAIN
            and (live.shape, live.dtype) == (stored.shape, TORCH_DTYPES[stored.dtype])
            and live.layout is torch.strided
            and not (live.is_meta or _is_broadcast(live) or live.data_ptr() in self._claims)
        )

    def _plan(
        self, local: Local, at: tuple[int, ...], tensor: torch.Tensor, stored: Stored
    ) -> list[Fill]:
        box = Box(at, tuple(tensor.shape))
        if not box.volume:
            return []
        claims = self._claims.setdefault(tensor.data_ptr(), [])
        for other, its_stored, its_box in claims:
            if same_view(other, tensor):
                same_source = (its_stored.key, its_box) == (stored.key, box)
                if not (
                    same_source or _equal(self._peek(stored, box), self._peek(its_stored, its_box))
                ):
                    raise MisfitError(
                        f"it is tied to {dotted(its_stored.key)} here, but they were saved unequal"
                    )
                return []
        claim = (tensor, stored, box)
        if _is_broadcast(tensor):
            core = Box.whole(
                [n if step else 1 for n, step in zip(box.size, tensor.stride(), strict=True)]
            )
            values = self._peek(stored, box)
            if not _equal(values, view_of(values, core).expand(box.size)):
                raise MisfitError("it is a broadcast view here, but was saved with distinct values")
            tensor, box = view_of(tensor, core), Box(at, core.size)
        fills = self._fills(stored, box, tensor, not local.is_sharded or len(local.replicas) > 1)
        claims.append(claim)
        return fills

    def _fills(self, stored: Stored, box: Box, tensor: torch.Tensor, is_common: bool) -> list[Fill]:
        overlaps = self.reader.overlaps(stored, box)
        if sum(common.volume for _, common in overlaps) != box.volume:
            if stored.per_rank:
                raise MisfitError(DIFFERS)
            raise CorruptError(f"{self.reader.path} lacks pieces of {dotted(stored.key)}")
        return fills_for(overlaps, box, tensor, is_common and not stored.per_rank)

    def _peek(self, stored: Stored, box: Box) -> torch.Tensor:
        values = torch.empty(box.size, dtype=TORCH_DTYPES[stored.dtype], device="cpu")
        run_fills(self.reader, self._fills(stored, box, values, False), has_neighbours=False)
        return values


def new_tensor(stored: Stored, device: torch.device | str) -> torch.Tensor:
    try:
        return torch.empty(stored.shape, dtype=TORCH_DTYPES[stored.dtype], device=device)
    except RuntimeError as error:
        raise MisfitError(f"there is no room on {device} for its shape {stored.shape}") from error


def device_of(node: Node) -> str:
    """Where a tensor was when it was saved, if that can be had here."""
    return gpu_or_cpu() if node[1:] else "cpu"


def _tensors_in(value: Any, key: Key) -> dict[Key, Any]:
    if isinstance(value, torch.Tensor | Sharded):
        return {key: value}
    if isinstance(value, PerRank | Replicated):
        return _tensors_in(value.value, key)
    if isinstance(value, Mapping):
        children = [(label_of(name, key), child) for name, child in value.items()]
    else:
        children = list(enumerate(value)) if isinstance(value, list | tuple) else []
    return {k: t for label, child in children for k, t in _tensors_in(child, (*key, label)).items()}


def _is_whole(live: Any) -> bool:
    is_plain = type(live) in PLAIN or torch.nn.parameter.is_lazy(live)
    return is_plain and not hasattr(live, "global_offsets")


def _is_broadcast(tensor: torch.Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(n > 1 and not s for n, s in zip(tensor.shape, strides, strict=True))


def _can_cast(saved: torch.dtype, wanted: torch.dtype) -> bool:
    """Floats may round, but no cast may wrap or change the kind of number."""
    if saved in _INTEGERS and wanted in _INTEGERS:
        return torch.promote_types(saved, wanted) == wanted
    both = (saved, wanted)
    are_floats = all(d.is_floating_point and d != torch.float4_e2m1fn_x2 for d in both)
    return are_floats or all(dtype.is_complex for dtype in both)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    a, b = (torch.empty_like(t, memory_format=torch.contiguous_format).copy_(t) for t in (a, b))
    return a.dtype == b.dtype and torch.equal(*(t.view(-1).view(torch.uint8) for t in (a, b)))
