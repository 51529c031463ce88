"""Element types, by the name that torch gives them."""

from typing import NamedTuple


class Dtype(NamedTuple):
    width: int
    safetensors: str
    # How many safetensors elements stand for one of ours, along the last dimension.
    packing: int = 1


DTYPES = {
    "bool": Dtype(1, "BOOL"),
    "uint8": Dtype(1, "U8"),
    "uint16": Dtype(2, "U16"),
    "uint32": Dtype(4, "U32"),
    "uint64": Dtype(8, "U64"),
    "int8": Dtype(1, "I8"),
    "int16": Dtype(2, "I16"),
    "int32": Dtype(4, "I32"),
    "int64": Dtype(8, "I64"),
    "float16": Dtype(2, "F16"),
    "bfloat16": Dtype(2, "BF16"),
    "float32": Dtype(4, "F32"),
    "float64": Dtype(8, "F64"),
    "complex64": Dtype(8, "C64"),
    "float8_e4m3fn": Dtype(1, "F8_E4M3"),
    "float8_e4m3fnuz": Dtype(1, "F8_E4M3FNUZ"),
    "float8_e5m2": Dtype(1, "F8_E5M2"),
    "float8_e5m2fnuz": Dtype(1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": Dtype(1, "F8_E8M0"),
    "float4_e2m1fn_x2": Dtype(1, "F4", 2),
    # Safetensors has no name for the rest, and one unknown name makes a whole file unreadable.
    "complex32": Dtype(4, "U8", 4),
    "bcomplex32": Dtype(4, "U8", 4),
    "complex128": Dtype(16, "U8", 16),
    "bits16": Dtype(2, "U16"),
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2"), Dtype(1, "U8")),
    **{f"{sign}int{bits}": Dtype(1, "U8") for sign in ("", "u") for bits in range(1, 8)},
}
