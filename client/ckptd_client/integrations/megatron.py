"""`save` and `load` for Megatron-Core's sharded state dicts, as in its `dist_checkpointing`.

from ckptd_client.integrations import megatron as dist_checkpointing
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing as stock
from megatron.core.dist_checkpointing import dict_utils, mapping, state_dict_utils, utils

from ckptd.catalog.source import Source
from ckptd.errors import CheckpointError, SaveError
from ckptd.format.geometry import Box
from ckptd_client.formats.recognition import open_latest
from ckptd_client.integrations import places
from ckptd_client.integrations.destinations import (
    AnyPath,
    Destinations,
    await_saves,
    place_of,
    step_in,
)
from ckptd_client.integrations.groups import ByGroup
from ckptd_client.integrations.portable import from_plain, to_plain
from ckptd_client.loading.load import load as load_any
from ckptd_client.loading.read import read
from ckptd_client.ranks import is_in_world
from ckptd_client.saving.save import Save
from ckptd_client.state.declarations import Replicated, Sharded
from ckptd_client.state.tensors import view_of

_TENSORS, _OBJECTS, _COMMON = "sharded", "objects", "common"
_STOCK = places.Stock(r"\.metadata|__\d+_\d+\.distcp|common\.pt|metadata\.json")
_destinations = ByGroup(partial(Destinations, stock=_STOCK))
configure = _destinations.configure


def save(
    sharded_state_dict: dict[str, Any],
    checkpoint_dir: AnyPath,
    sharded_strategy: Any = None,
    *,
    validate_access_integrity: bool = True,
    async_sharded_save: bool = False,
    content_metadata: dict[str, Any] | None = None,
    **unused: Any,
) -> Save | None:
    """With `async_sharded_save`, returns a future. It needs no scheduling and no finalizing."""
    check_common = unused.pop("preprocess_common_before_consistancy_check", None)
    _check_unused({**unused, "sharded_strategy": sharded_strategy})
    extra = {} if content_metadata is None else {"content_metadata": content_metadata}
    destinations, state, common = _convert(
        sharded_state_dict | extra, validate_access_integrity, check_common
    )
    path = place_of(checkpoint_dir)
    step = common["iteration"] if type(common.get("iteration")) is int else step_in(path)
    saving: Save = destinations.save(path, step, state)
    if async_sharded_save:
        return saving
    saving.result()
    return None


def prepare(
    sharded_state_dict: dict[str, Any],
    checkpoint_dir: AnyPath,
    *,
    validate_access_integrity: bool = True,
) -> None:
    """Allocate and pin what `save` would need for the same arguments, and save nothing."""
    destinations, state, _ = _convert(sharded_state_dict, validate_access_integrity, None)
    destinations.prepare(checkpoint_dir, state)


def load(
    sharded_state_dict: dict[str, Any],
    checkpoint_dir: AnyPath,
    sharded_strategy: Any = None,
    *,
    strict: Any = "assume_ok_unexpected",
    **unused: Any,
) -> Any:
    """`strict` is a value of `dist_ckpt_load_strictness`. Stock checkpoints go to stock code."""
    if not _is_ours(checkpoint_dir):
        return stock.load(
            sharded_state_dict, str(checkpoint_dir), sharded_strategy, strict=strict, **unused
        )
    _check_unused({**unused, "sharded_strategy": sharded_strategy}, "validate_access_integrity")
    mode = getattr(strict, "value", strict)
    utils.force_all_tensors_to_non_fp8(sharded_state_dict)
    wanted, kept, factories = state_dict_utils.load_preprocess(sharded_state_dict)
    wanted, _ = utils.extract_sharded_base(wanted)
    shards = list(_shards(wanted))
    padding: list[torch.Tensor] = []
    source = open_latest(checkpoint_dir)
    tensors = _by_key([each for each in shards if _is_tensor(each)])
    for key in {each.key for each in shards if _is_tensor(each) and each.allow_shape_mismatch}:
        tensors[key] = _clipped(tensors[key], key, source, padding)
    # The wrapper makes each object a key of its own, to be matched by itself.
    objects = {each.unique_key: Replicated(None) for each in shards if not _is_tensor(each)}
    state = {name: item for name, item in [(_TENSORS, tensors), (_OBJECTS, objects)] if item}
    report = load_any(checkpoint_dir, state, strict=mode)
    with torch.no_grad():
        for view in padding:
            view.zero_()

    absent, unwanted = (
        {key.partition(".")[2] for key in keys} for keys in (report.missing, report.unexpected)
    )
    _, found = dict_utils.extract_matching_values(wanted, lambda each: _name(each) in absent)
    dict_utils.dict_list_map_inplace(
        lambda each: each.data if _is_tensor(each) else from_plain(objects[each.unique_key].value),
        found,
    )
    result = dict_utils.merge(dict_utils.merge(load_common_state_dict(checkpoint_dir), kept), found)
    factories, _ = dict_utils.extract_matching_values(
        factories, lambda each: each.key not in absent, return_lists_as_dicts=True
    )
    result = mapping.apply_factory_merges(result, factories)
    # Megatron calls missing what the model lacks, and unexpected what the checkpoint does.
    if str(mode).startswith("return"):
        return result, unwanted if mode == "return_all" else set(), absent
    return result


def load_common_state_dict(checkpoint_dir: AnyPath) -> dict[str, Any]:
    if not _is_ours(checkpoint_dir):
        return dict(stock.load_common_state_dict(str(checkpoint_dir)))
    return dict(from_plain(read(checkpoint_dir, rank=0, items=[_COMMON])[_COMMON]))


def load_content_metadata(
    checkpoint_dir: AnyPath | None = None, *, preloaded_state_dict: Any = None
) -> Any:
    common = preloaded_state_dict or load_common_state_dict(checkpoint_dir or "")
    return common.get("content_metadata")


def check_is_distributed_checkpoint(checkpoint_dir: AnyPath) -> bool:
    return _is_ours(checkpoint_dir) or bool(stock.check_is_distributed_checkpoint(checkpoint_dir))


def __getattr__(name: str) -> Any:
    """The rest of Megatron's module, such as ShardedTensor."""
    return getattr(stock, name)


def _convert(
    sharded_state_dict: dict[str, Any], validate: bool, check_common: Any
) -> tuple[Destinations, dict[str, Any], dict[str, Any]]:
    """Return what saves for the world, this rank's state to give it, and the common state."""
    world = dist.group.WORLD if is_in_world() else None
    # Megatron's own check gathers every rank's keys, so it is for the first call alone.
    validate = validate and world is not None and world not in _destinations
    copy, _ = dict_utils.extract_matching_values(sharded_state_dict, lambda _: True)
    utils.force_all_tensors_to_non_fp8(copy)
    sharded, common = state_dict_utils.save_preprocess(copy, validate, check_common)
    mine = [each for each in _shards(sharded) if mapping.is_main_replica(each.replica_id)]
    state: dict[str, Any] = {
        _TENSORS: _by_key([each for each in mine if _is_tensor(each)]),
        _OBJECTS: {
            each.unique_key: to_plain(each.data, each.key) for each in mine if not _is_tensor(each)
        },
    }
    if _destinations[world].ranks.rank == 0:
        state[_COMMON] = to_plain(common, _COMMON)
    return _destinations[world], state, common


def _is_ours(path: AnyPath) -> bool:
    await_saves()
    return places.is_ours(place_of(path))


def _shards(state: Any) -> Iterator[Any]:
    for each in dict_utils.nested_values(state):
        if getattr(each, "flattened_range", None) is not None:
            raise CheckpointError(
                f"{each.key} is a flattened range, which is no box of its tensor. Choose a format "
                "of the distributed optimizer that has none, such as fully_reshardable."
            )
        yield each


def _is_tensor(shard: Any) -> bool:
    return isinstance(shard, mapping.ShardedTensor)


def _name(shard: Any) -> str:
    return str(shard.key if _is_tensor(shard) else shard.unique_key)


def _by_key(shards: list[Any]) -> dict[str, Sharded]:
    """Layers share a key, and are stacked along axes that their own tensors lack."""
    tensors: dict[str, Sharded] = {}
    for shard in shards:
        if shard.data is None:
            shard.init_data(device="cpu")
        whole = tensors.setdefault(shard.key, Sharded(shard.global_shape, []))
        if whole.global_shape != tuple(shard.global_shape):
            raise SaveError(f"The shards of {shard.key} disagree on its global shape.")
        piece = shard.data.detach()[(None,) * shard.prepend_axis_num]
        whole.pieces.append((tuple(map(int, shard.global_offset)), piece))
    return tensors


def _clipped(tensor: Sharded, key: str, source: Source, padding: list[torch.Tensor]) -> Sharded:
    """A vocabulary is padded to suit its split. What the checkpoint lacks of it becomes zero."""
    stored = source.tensor((_TENSORS, key))
    if stored is None or len(stored.shape) != len(tensor.global_shape):
        return tensor
    pieces = []
    for offset, piece in tensor.pieces:
        box = Box(offset, tuple(piece.shape))
        if common := box.intersect(Box.whole(stored.shape)):
            pieces.append((offset, view_of(piece, common.relative_to(offset))))
        for dim, length in enumerate(box.size):
            saved = common.size[dim] if common else 0
            padding.append(piece.narrow(dim, saved, length - saved))
    return Sharded(stored.shape, pieces)


def _check_unused(arguments: dict[str, Any], *harmless: str) -> None:
    """Strategies choose a format that is not ours."""
    for name, value in arguments.items():
        if value is not None and name not in harmless:
            raise CheckpointError(f"ckptd cannot honour {name}. Leave it out.")
