"""DCP's `.metadata` is a pickle. This reads it as plain data, without importing what it names."""

import io
import pickle
import posixpath
from collections import OrderedDict
from typing import Any

import torch

from ckptd_client.state.codecs import TORCH_DTYPES

_DCP = "torch.distributed.checkpoint"
_RECORD_MODULES = {f"{_DCP}.{name}" for name in ("metadata", "filesystem", "planner")}
_PLAIN: dict[tuple[str, str], Any] = {
    ("torch", "Size"): tuple,
    ("torch.serialization", "_get_layout"): str,
    ("collections", "OrderedDict"): OrderedDict,
    **{(module, "PosixPath"): posixpath.join for module in ("pathlib", "pathlib._local")},
    **{("torch", name): dtype for name, dtype in TORCH_DTYPES.items()},
}


def parse_metadata(data: bytes) -> Any:
    """Each of DCP's classes gives an inert object with the same attributes."""
    return _Unpickler(io.BytesIO(data)).load()


def dtype_in(properties: Any) -> torch.dtype:
    dtype = properties.fields[0] if hasattr(properties, "fields") else properties.dtype
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{dtype!r} is no dtype")
    return dtype


class _Record:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {"fields": state})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in _RECORD_MODULES and name.isidentifier():
            return type(name, (_Record,), {})
        if (module, name) not in _PLAIN:
            raise pickle.UnpicklingError(
                f"it names {module}.{name}, which is not on the list of what ckptd will unpickle"
            )
        found = _PLAIN[module, name]
        # Wrapped, since a pickle can set attributes on whatever it is given.
        return (lambda *arguments: found(*arguments)) if callable(found) else found
