"""Writing a `torch.save` file, and DCP's format, which is many of them end to end."""

import logging
import pickle
from collections import deque
from types import SimpleNamespace
from typing import Any

import torch

from ckptd.errors import CheckpointError
from ckptd.format.names import dotted
from ckptd_client.conversion.contents import Contents, leaves
from ckptd_client.conversion.output import Output
from ckptd_client.conversion.stream import Segment, Values, size_of

_log = logging.getLogger("ckptd")
# torch aligns a tensor's bytes to this within an archive.
_ARCHIVE_ALIGNMENT = 64


def write_torch(contents: Contents, output: Output, max_shard_bytes: int) -> None:
    if contents.files:
        names = ", ".join(sorted(contents.files)[:5])
        _log.warning("A torch file has no place for other files, so these are left out: %s.", names)
    output.write({"": _archive(contents.state)})


def write_dcp(contents: Contents, output: Output, max_shard_bytes: int) -> None:
    from torch.distributed.checkpoint import filesystem, metadata

    described: dict[str, Any] = {}
    places, paths = {}, {}
    files: list[list[Segment]] = [[]]
    filled = 0
    for key, value in leaves(contents.state):
        if (name := dotted(key)) in paths:
            raise CheckpointError(f"Two entries would both be called {name} in DCP's format.")
        paths[name], origin = key, None
        described[name] = metadata.BytesStorageMetadata()
        if isinstance(value, torch.Tensor):
            origin = torch.Size([0] * value.ndim)
            chunk = metadata.ChunkStorageMetadata(origin, value.shape)
            properties = metadata.TensorProperties(value.dtype)
            described[name] = metadata.TensorStorageMetadata(properties, value.shape, [chunk])
        segments = _archive(value)
        length = sum(map(size_of, segments))
        if filled and filled + length > max_shard_bytes:
            files.append([])
            filled = 0
        index = metadata.MetadataIndex(name, origin, None if origin is None else 0)
        places[index] = filesystem._StorageInfo(_data_file(len(files) - 1), filled, length)
        padding = -length % _ARCHIVE_ALIGNMENT
        files[-1] += [*segments, bytes(padding)]
        filled += length + padding
    output.write({_data_file(number): segments for number, segments in enumerate(files)})
    whole = metadata.Metadata(described, paths, places, version=filesystem.CURRENT_DCP_VERSION)
    output.write_small({**contents.files, ".metadata": pickle.dumps(whole)})


def _data_file(number: int) -> str:
    return f"__0_{number}.distcp"


def _archive(value: Any) -> list[Segment]:
    """torch lays the archive out, and is told to skip the tensors' bytes. We supply those."""
    tensors: deque[torch.Tensor] = deque()
    segments: list[Segment] = []

    class Pickler(pickle.Pickler):
        def reducer_override(self, found: Any) -> Any:
            if not isinstance(found, torch.Tensor):
                return NotImplemented
            if found.numel():
                tensors.append(found)
            # Never touched, so it takes no memory.
            return torch.empty(found.shape, dtype=found.dtype, device="cpu").__reduce_ex__(2)

    def skip(nbytes: int, whence: int) -> None:
        segments.append(Values.of(tensors.popleft()))
        assert size_of(segments[-1]) == nbytes, "torch wrote tensors out of order"

    def write(data: Any) -> int:
        segments.append(bytes(data))
        return len(data)

    file: Any = SimpleNamespace(write=write, seek=skip, flush=lambda: None)
    with torch.serialization.skip_data():
        torch.save(value, file, pickle_module=SimpleNamespace(Pickler=Pickler, __name__="pickle"))
    assert not tensors, "torch left no room for some tensors"
    return segments
