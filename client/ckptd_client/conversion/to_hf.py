"""Writing a folder that `from_pretrained` loads: a whole model's, or a PEFT adapter's."""

import logging

import torch

from ckptd.errors import CheckpointError
from ckptd.format.dtypes import DTYPES
from ckptd.format.geometry import Box
from ckptd.format.image import lay_out
from ckptd.format.index import Piece
from ckptd_client.conversion.contents import Contents
from ckptd_client.conversion.output import Output
from ckptd_client.conversion.publishing import companion_files, is_adapter, model_weights
from ckptd_client.conversion.stream import Segment, Values
from ckptd_client.state.codecs import dtype_name
from ckptd_client.state.notes import CONFIG, to_json

_log = logging.getLogger("ckptd")
Tensors = dict[str, torch.Tensor]


def write_hf(contents: Contents, output: Output, max_shard_bytes: int) -> None:
    weights, files = model_weights(contents), companion_files(contents)
    tensors = {name: value for name, value in weights.items() if isinstance(value, torch.Tensor)}
    if not tensors:
        raise CheckpointError(f"{contents.item} in {contents.path} has no tensors. Use --item.")
    if values := [name for name in weights if name not in tensors]:
        _log.warning("These are not tensors, and are left out: %s.", ", ".join(values[:5]))
    if is_adapter(contents):
        files.pop(CONFIG, None)  # Transformers would take the folder for a whole model.
        shards = {"adapter_model.safetensors": tensors}  # PEFT reads no index.
    else:
        shards = _named(_cut(tensors, max_shard_bytes))
        if not files.get(CONFIG):
            _log.warning(
                "%s has no %s, which from_pretrained needs. Supply one with --config.",
                *(contents.path, CONFIG),
            )
    # Readers look for the weights or their index, so those come last.
    output.write_small({name: data for name, data in files.items() if name not in shards})
    output.write({path: _segments(shard) for path, shard in shards.items()})
    if len(shards) > 1:
        homes = {name: path for path, shard in shards.items() for name in shard}
        sizes = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        index = to_json({"metadata": sizes, "weight_map": homes})
        output.write_small({"model.safetensors.index.json": index})


def _cut(tensors: Tensors, max_shard_bytes: int) -> list[Tensors]:
    shards: list[Tensors] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if shards[-1] and filled + tensor.nbytes > max_shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += tensor.nbytes
    return shards


def _named(shards: list[Tensors]) -> dict[str, Tensors]:
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": s for n, s in enumerate(shards, 1)}


def _segments(tensors: Tensors) -> list[Segment]:
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    pieces = []
    for name in names:
        dtype, box = dtype_name(tensors[name].dtype), Box.whole(tensors[name].shape)
        if DTYPES[dtype].safetensors[0] == "U" and not dtype.startswith("uint"):
            raise CheckpointError(f"Safetensors has no {dtype}, for {name}. Choose another format.")
        pieces.append(Piece((name,), dtype, box.size, "copy", *box, 0))
    return [lay_out(pieces, names, sharded=False), *(Values.of(tensors[name]) for name in names)]
