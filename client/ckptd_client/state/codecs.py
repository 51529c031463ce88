"""How each type of value is turned into simpler ones, and back. No class is ever looked up by a
name from a checkpoint, so loading one runs no code but the codecs registered here.
"""

import argparse
import collections
import datetime
import decimal
import fractions
import io
import pathlib
import types
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ckptd.format.dtypes import DTYPES
from ckptd.format.tree import ROLES, STRUCTURAL
from ckptd_client.devices.cuda import gpus_that_may_use

T = TypeVar("T")

# Larger arrays are staged and written like tensors, not kept in the index.
_INLINE_ARRAY_BYTES = 64 << 10
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple)}


class Codec(NamedTuple):
    tag: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


@dataclass(frozen=True)
class Unreadable:
    """Takes the place of a value in another format, so that the others can still be read."""

    reason: str


UNREADABLE = "unreadable"
BY_TYPE: dict[type, Codec] = {}
BY_TAG: dict[str, Codec] = {}


def register_codec(
    kind: type[T],
    encode: Callable[[T], Any],
    decode: Callable[[Any], T],
    *,
    name: str | None = None,
) -> None:
    """Make values of exactly this type savable. Call it before saving, and before loading.

    `encode` returns anything that can already be saved, tensors included, and `decode` gets that
    back. `name` is what checkpoints know the codec by; the default is the class's own name.
    """
    _add(f"codec:{name or kind.__qualname__}", [kind], encode, decode)


def _add(
    tag: str, kinds: list[type], encode: Callable[[Any], Any], decode: Callable[[Any], Any]
) -> None:
    assert tag not in STRUCTURAL | ROLES
    for kind, codec in BY_TYPE.items():
        # The same class defined again, as in a notebook, may take its own name over.
        if codec.tag == tag and repr(kind) != repr(kinds[0]):
            raise ValueError(f"{kind} already has the codec {tag!r}. Pass another name=.")
    BY_TAG[tag] = Codec(tag, encode, decode)
    BY_TYPE.update(dict.fromkeys(kinds, BY_TAG[tag]))


def _encode_defaultdict(value: collections.defaultdict[Any, Any]) -> list[Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise TypeError(f"its default_factory must be one of {', '.join(_FACTORIES)}")
    return [factory and factory.__name__, dict(value)]


def _encode_array(value: Any) -> Any:
    array = np.asarray(value)
    dtype = _encode_numpy_dtype(array.dtype)
    if array.dtype.name in DTYPES and array.dtype.isnative:
        # A GPU may have yet to write it, which is waited for only where tensors are copied.
        if _is_pinned(array) and array.flags.writeable and min(array.strides, default=0) >= 0:
            return torch.from_numpy(array)
        if array.nbytes > _INLINE_ARRAY_BYTES:
            return torch.from_numpy(np.require(array, requirements=("C", "W")))
    return [dtype, list(array.shape), array.tobytes()]


def _is_pinned(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, torch.Tensor) and bool(gpus_that_may_use([array]))


def _decode_array(saved: Any) -> Any:
    if isinstance(saved, torch.Tensor):
        return saved.numpy()
    dtype, shape, data = saved
    return np.ndarray(shape, _encode_numpy_dtype(np.dtype(dtype)), _decode_bytes(data))


def _encode_numpy_dtype(dtype: np.dtype[Any]) -> str:
    if dtype.kind not in "biufcmMSU":
        raise TypeError(f"NumPy's {dtype} is not a plain dtype")
    return dtype.str


def _encode_time(value: datetime.datetime) -> str:
    if value.tzinfo is not None and type(value.tzinfo) is not datetime.timezone:
        raise TypeError("its time zone is not a fixed offset")
    return value.isoformat()


def _decode_stream(saved: list[Any]) -> io.BytesIO:
    stream = io.BytesIO(saved[0])
    stream.seek(saved[1])
    return stream


def _in_order(values: set[Any]) -> list[Any]:
    """Equal sets must encode alike in every process, whatever its hash seed."""
    return sorted(values, key=repr)


def _fields(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _from_fields(kind: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    return lambda fields: kind(*fields)


# A few hostile bytes can describe a vast range or size, so these take only what was spelled out.
def _from_list(kind: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    return lambda elements: kind(list.copy(elements))


def _decode_deque(saved: list[Any]) -> collections.deque[Any]:
    return collections.deque(list.copy(saved[0]), saved[1])


def _decode_bytes(data: bytes) -> bytearray:
    return bytearray(memoryview(data))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


TORCH_DTYPES = {dtype_name(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}

# Only for those that MessagePack cannot hold: beyond 64 bits, or with lone surrogates.
_add("int", [int], hex, lambda text: int(text, 16))
_add(
    "str",
    [str],
    lambda text: text.encode(errors="surrogatepass"),
    lambda data: data.decode(errors="surrogatepass"),
)
_add(UNREADABLE, [Unreadable], lambda value: value.reason, Unreadable)
_add("complex", [complex], _fields("real", "imag"), _from_fields(complex))
_add("bytearray", [bytearray], bytes, _decode_bytes)
_add("range", [range], _fields("start", "stop", "step"), _from_fields(range))
_add("slice", [slice], _fields("start", "stop", "step"), _from_fields(slice))
_add("tuple", [tuple], list, _from_list(tuple))
_add("set", [set], _in_order, _from_list(set))
_add("frozenset", [frozenset], _in_order, _from_list(frozenset))
_add("OrderedDict", [collections.OrderedDict], dict, collections.OrderedDict)
_add("Counter", [collections.Counter], dict, lambda saved: collections.Counter(dict(saved)))
_add(
    "defaultdict",
    [collections.defaultdict],
    _encode_defaultdict,
    lambda saved: collections.defaultdict(saved[0] and _FACTORIES[saved[0]], saved[1]),
)
_add("deque", [collections.deque], lambda q: [list(q), q.maxlen], _decode_deque)
_add("Namespace", [argparse.Namespace], vars, lambda saved: argparse.Namespace(**saved))
_add("SimpleNamespace", [types.SimpleNamespace], vars, lambda saved: types.SimpleNamespace(**saved))
_add("BytesIO", [io.BytesIO], lambda stream: [stream.getvalue(), stream.tell()], _decode_stream)
_add("Path", [pathlib.PosixPath], str, pathlib.PosixPath)
_add("PurePosixPath", [pathlib.PurePosixPath], str, pathlib.PurePosixPath)
_add("Decimal", [decimal.Decimal], str, decimal.Decimal)
_add(
    "Fraction",
    [fractions.Fraction],
    str,
    lambda text: fractions.Fraction(*map(int, text.split("/"))),
)
_add("UUID", [uuid.UUID], str, uuid.UUID)
_add("date", [datetime.date], str, datetime.date.fromisoformat)
_add("datetime", [datetime.datetime], _encode_time, datetime.datetime.fromisoformat)
_add(
    "timedelta",
    [datetime.timedelta],
    _fields("days", "seconds", "microseconds"),
    _from_fields(datetime.timedelta),
)
_add("torch.Size", [torch.Size], list, _from_list(torch.Size))
_add("torch.dtype", [torch.dtype], dtype_name, TORCH_DTYPES.__getitem__)
_add("torch.device", [torch.device], str, torch.device)
_add("torch.version", [type(torch.__version__)], str, type(torch.__version__))
_add("numpy.ndarray", [np.ndarray], _encode_array, _decode_array)
_add(
    "numpy.scalar", list(set(np.sctypeDict.values())), _encode_array, lambda s: _decode_array(s)[()]
)
_add("numpy.dtype", [type(np.dtype(c)) for c in np.typecodes["All"]], _encode_numpy_dtype, np.dtype)
