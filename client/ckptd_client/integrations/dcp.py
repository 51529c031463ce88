"""`async_save`, `save` and `load`, with the signatures of `torch.distributed.checkpoint`'s.

from ckptd_client.integrations import dcp
"""

import re
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse

from ckptd.catalog.listing import Checkpoint
from ckptd.errors import CheckpointError, MismatchError
from ckptd.format.checksums import digest
from ckptd.format.names import BARE
from ckptd.storage import Place, open_storage
from ckptd_client.integrations.destinations import (
    AnyPath,
    Destinations,
    await_saves,
    place_of,
    step_in,
)
from ckptd_client.integrations.groups import ByGroup
from ckptd_client.integrations.places import Stock
from ckptd_client.loading.load import load as load_any
from ckptd_client.ranks import Group, is_in_world
from ckptd_client.saving.save import Save
from ckptd_client.state.declarations import Replicated
from ckptd_client.state.tensors import PLAIN

__all__ = [
    "AsyncCheckpointerType",
    "Response",
    "async_save",
    "close",
    "configure",
    "load",
    "prepare",
    "save",
]

STOCK = Stock(r"(__\d+)?\.metadata|__\d+_\d+\.distcp")


class Response(Save, AsyncSaveResponse):
    """Both of the things that DCP may return: a future, and the pair of them."""

    __eq__ = Save.__eq__
    __hash__ = Save.__hash__
    __repr__ = Save.__repr__

    @property
    def staging_completion(self) -> Future[None]:  # type: ignore[override]
        return self.staged

    @property
    def upload_completion(self) -> Future[Checkpoint]:  # type: ignore[override]
        return self


class Writer(Destinations):
    """Saves as DCP does: stateful objects by their state dicts, and plain tensors once."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options, STOCK)
        # For each kind of path, the items whose plain tensors every rank has, with their digests.
        self._common: dict[str, set[tuple[str, str]]] = {}

    def save_state_dict(self, state_dict: Mapping[str, Any], path: Place, step: int) -> Response:
        return cast(Response, self.save(path, step, self._state(state_dict, path), result=Response))

    def prepare_state_dict(self, state_dict: Mapping[str, Any], path: Place) -> None:
        self.prepare(path, self._state(state_dict, path))

    def _state(self, state_dict: Mapping[str, Any], path: Place) -> dict[str, Any]:
        state = _state_dicts(state_dict)
        if self.ranks.size == 1:
            return state
        common = self._common_items(state, re.sub(r"\d+", "", path.name))
        return {n: Replicated(v) if _item(n, v) in common else v for n, v in state.items()}

    def _common_items(self, state: dict[str, Any], kind: str) -> set[str]:
        """Asked once. A rank writes its own of any other item, or of one changed since."""
        listings: dict[str, list[object]] = {}
        for name, value in state.items():
            found = [(key, t.dtype, t.shape) for key, t in _leaves(value, name) if type(t) in PLAIN]
            listings.setdefault(_item(name, value), []).extend(found)
        mine = {(n, digest(repr(sorted(map(repr, x))).encode())) for n, x in listings.items()}
        if kind not in self._common:
            self._common[kind] = set.intersection(*self.ranks.each(lambda: mine))
        return {item for item, _ in mine & self._common[kind]}


_writers = ByGroup(Writer)
configure, close = _writers.configure, _writers.close


def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: AnyPath | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Group = None,
    async_checkpointer_type: AsyncCheckpointerType = AsyncCheckpointerType.THREAD,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Response:
    """Stock stagers, planners and checkpointer types choose only how DCP works, and are let be."""
    _check_stock("planner", planner, DefaultSavePlanner)
    _check_stock("async_stager", async_stager, DefaultStager, BlockingAsyncStager)
    _check_stock("storage_writer", storage_writer, FileSystemWriter)
    path = _path(checkpoint_id, storage_writer)
    if storage_writer and storage_writer.transforms.extensions:
        raise CheckpointError("ckptd cannot apply a storage_writer's extensions. Leave them out.")
    if storage_writer and not storage_writer.overwrite and open_storage(path).names(""):
        raise CheckpointError(f"{path} exists, and the storage_writer has overwrite=False.")
    return _writer(process_group, no_dist).save_state_dict(state_dict, path, step_in(path))


def prepare(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: AnyPath,
    process_group: Group = None,
    no_dist: bool = False,
) -> None:
    """Allocate and pin what `async_save` would need for the same arguments, and save nothing."""
    _writer(process_group, no_dist).prepare_state_dict(state_dict, place_of(checkpoint_id))


def save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: AnyPath | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Group = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Checkpoint:
    return async_save(**locals()).result()


def load(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: AnyPath | None = None,
    storage_reader: Any = None,
    planner: Any = None,
    process_group: Group = None,
    no_dist: bool = False,
) -> None:
    """Reads stock DCP's checkpoints too. As there, keys that are not asked for are passed over."""
    _check_stock("planner", planner, DefaultLoadPlanner)
    readers = FileSystemReader, HuggingFaceStorageReader
    _check_stock("storage_reader", storage_reader, *readers)
    state = _state_dicts(state_dict)
    wanted = {key for key, _ in _leaves(state, "")}
    is_partial = planner and planner.allow_partial_load
    await_saves()
    load_any(
        _path(checkpoint_id, storage_reader),
        state,
        strict="ignore_all" if is_partial else "raise_unexpected",
        group=process_group,
        distributed=not no_dist,
    )
    # A container of plain values comes back as it was saved, which may be with less than is wanted.
    found = {key for key, _ in _leaves(state, "")}
    lost = [key[1:] for key in sorted(wanted - found) if not any(f.startswith(key) for f in found)]
    if lost and not is_partial:
        raise MismatchError(f"This rank did not save {lost[0]}. The rest has been loaded.")
    for name in sorted(state_dict):
        if _is_stateful(state_dict[name]):
            state_dict[name].load_state_dict(state[name])
        else:
            state_dict[name] = state[name]


def _writer(group: Group, no_dist: bool) -> Writer:
    return _writers[None if no_dist or not is_in_world() else group or dist.group.WORLD]


def _state_dicts(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.state_dict() if _is_stateful(value) else value
        for name, value in state_dict.items()
    }


def _is_stateful(value: object) -> bool:
    """As isinstance(value, Stateful), which takes longer than saving a tensor does."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _item(name: str, value: Any) -> str:
    return BARE if isinstance(value, torch.Tensor) else name


def _leaves(value: Any, key: str) -> list[tuple[str, Any]]:
    is_nested = isinstance(value, list) and any(
        isinstance(v, Mapping | torch.Tensor) for v in value
    )
    if not (is_nested or isinstance(value, Mapping)):
        return [(key, value)]
    children = value.items() if isinstance(value, Mapping) else enumerate(value)
    return [each for name, child in children for each in _leaves(child, f"{key}.{name}")]


def _check_stock(argument: str, value: object, *kinds: type) -> None:
    if value is not None and type(value) not in kinds:
        raise CheckpointError(
            f"ckptd cannot honour {argument}={type(value).__name__}, only "
            f"{' or '.join(kind.__name__ for kind in kinds)}. Leave it out, or use "
            "torch.distributed.checkpoint for this call."
        )


def _path(checkpoint_id: AnyPath | None, storage: Any) -> Place:
    if not (checkpoint_id or storage):
        raise CheckpointError("Pass checkpoint_id, the path of the checkpoint.")
    return place_of(checkpoint_id or storage.path)
