"""NumPy's scalars and arrays in a pickle. Its own constructors can be made to forge objects, so
these take their place, and make only arrays of plain numbers and text.
"""

from typing import Any

import numpy as np

from ckptd_client.state.codecs import BY_TYPE


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.found = np.dtype(str.__str__(code))
        if self.found.kind not in "biufcSU":
            raise ValueError(f"NumPy's {self.found} is not a plain dtype")

    def __setstate__(self, state: Any) -> None:
        self.found = self.found.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __new__(cls, *_: object) -> Any:
        return super().__new__(cls, (0,))

    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, is_fortran, data = state
        super().__setstate__((version, shape, _plain(dtype), is_fortran, bytes(memoryview(data))))


def _scalar(dtype: Any, data: bytes) -> Any:
    return np.frombuffer(data, _plain(dtype))[0]


def _empty(*_: object) -> Any:
    return _Array()


def _plain(dtype: _Dtype) -> np.dtype[Any]:
    return _Dtype(dtype.found.str).found


BY_TYPE[_Array] = BY_TYPE[np.ndarray]
# As torch.serialization.safe_globals takes them.
STAND_INS: list[Any] = [(_Dtype, "numpy.dtype"), (_Array, "numpy.ndarray")]
for _module in ("numpy.core.multiarray", "numpy._core.multiarray"):
    STAND_INS += [(_scalar, f"{_module}.scalar"), (_empty, f"{_module}._reconstruct")]
