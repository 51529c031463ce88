"""Which tensors a cast touches, and what else must then change."""

import fnmatch
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ckptd.errors import CheckpointError
from ckptd.format.names import Key, dotted
from ckptd_client.conversion.contents import EXTRA_STATE, Contents
from ckptd_client.conversion.recipes import ORDINARY_FLOATS, terms_of
from ckptd_client.formats.standins import map_tensors, stand_in
from ckptd_client.state.codecs import TORCH_DTYPES, dtype_name
from ckptd_client.state.notes import CONFIG, parse_json, to_json
from ckptd_client.state.optimizers import GROUPS

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_DTYPE_FIELDS = ("dtype", "torch_dtype")


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.").lower()
    found = TORCH_DTYPES.get(_SHORT_NAMES.get(name, name))
    if found is None or found not in ORDINARY_FLOATS:
        names = ", ".join(map(dtype_name, ORDINARY_FLOATS))
        raise CheckpointError(f"Cannot cast to {str(dtype)!r}. Choose one of {names}.")
    return found


def cast(contents: Contents, dtype: torch.dtype, keep: Sequence[str]) -> Contents:
    """Cast ordinary floats, but for those that `keep` matches under any of their names."""
    found: list[tuple[Key, torch.Tensor]] = []
    map_tensors(contents.state, lambda tensor, key: found.append((key, tensor)))
    quantized = {_parent(key) for key, t in found if t.itemsize == 1 or t.dtype == torch.int32}
    spared = {id(t) for key, t in found if _is_exact(key, quantized)}
    for pattern in keep:
        if not (matched := {id(t) for key, t in found if _matches(key, pattern)}):
            raise CheckpointError(
                f"No tensor of {contents.path} matches {pattern!r}. Use a pattern for whole keys, "
                "such as '*norm*'."
            )
        spared |= matched
    made = {
        id(t): stand_in(t.shape, dtype, terms_of(t))
        for _, t in found
        if t.dtype in ORDINARY_FLOATS and id(t) not in spared and terms_of(t)
    }
    state = map_tensors(contents.state, lambda tensor, _: made.get(id(tensor), tensor))
    return _configured_as(replace(contents, state=state), dtype)


def with_own_dtype(contents: Contents) -> Contents:
    """For a config that came from elsewhere."""
    dtypes = (getattr(value, "dtype", None) for value in contents.weights.values())
    dtype = next((each for each in dtypes if each in ORDINARY_FLOATS), None)
    return _configured_as(contents, dtype) if dtype else contents


def _configured_as(contents: Contents, dtype: torch.dtype) -> Contents:
    files = {
        path: to_json(_with_dtype(parse_json(data, f"{path} of {contents.path}"), dtype))
        for path, data in contents.files.items()
        if posixpath.basename(path) == CONFIG and b'"model_type"' in data
    }
    return replace(contents, files=contents.files | files)


def _parent(key: Key) -> str:
    return dotted(key).rpartition(".")[0]


def _is_exact(key: Key, quantized: set[str]) -> bool:
    """Counters, rates, opaque state and the scales of quantized weights must not be rounded."""
    atoms = dotted(key).split(".")
    is_scale = "scale" in atoms[-1] and _parent(key) in quantized
    return is_scale or atoms[-1] == "step" or bool({EXTRA_STATE, GROUPS} & set(atoms))


def _matches(key: Key, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(dotted(each), pattern) for each in (key, key[1:]))


def _with_dtype(config: dict[str, Any], dtype: torch.dtype, is_top: bool = True) -> dict[str, Any]:
    """Transformers loads a model in the dtype that its config gives."""
    fields = [name for name in _DTYPE_FIELDS if name in config] or ["dtype"] * is_top
    parts = {
        name: _with_dtype(part, dtype, is_top=False)
        for name, part in config.items()
        if isinstance(part, dict) and "model_type" in part
    }
    return config | parts | dict.fromkeys(fields, dtype_name(dtype))
