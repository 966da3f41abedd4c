"""Element types, and their torch and NumPy equivalents."""

import contextlib
import functools
from enum import StrEnum
from typing import Any

import numpy as np
import torch

from phi.core.errors import InvalidArgumentError, unknown


class DataType(StrEnum):
    """An element type. `DataType(x)` takes a name in any letter case, or a torch or NumPy dtype."""

    BOOL = "bool"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX32 = "complex32"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"

    @classmethod
    def _missing_(cls, value: object) -> "DataType":
        name = str(value).strip().lower()
        for library in ("torch.", "numpy.", "np.", "paddle."):
            name = name.removeprefix(library)
        # An older NumPy takes an abstract type, such as np.floating, for its widest member.
        is_abstract = isinstance(value, type) and issubclass(value, np.generic) and value not in np.sctypeDict.values()
        if isinstance(value, np.dtype | type) and not is_abstract:
            with contextlib.suppress(TypeError):
                name = np.dtype(value).name
        found = cls.__members__.get(_SHORT_NAMES.get(name, name).upper())
        if found is None:
            raise InvalidArgumentError(unknown("dtype", name, map(str, cls)))
        return found

    @property
    def torch_dtype(self) -> torch.dtype:
        return _TO_TORCH[self]

    @property
    def itemsize(self) -> int:
        return _TO_TORCH[self].itemsize

    @property
    def has_numpy_dtype(self) -> bool:
        return self not in (DataType.BFLOAT16, *FLOAT8_TYPES, DataType.COMPLEX32)

    @property
    def compute_type(self) -> "DataType":
        """The type that arithmetic on real floating data of this type is done in."""
        return DataType.FLOAT64 if self is DataType.FLOAT64 else DataType.FLOAT32

    @property
    def arithmetic_type(self) -> "DataType":
        """The same for every type: integers stay integers, and complex numbers complex."""
        return _ARITHMETIC_TYPES.get(self, DataType.INT32 if self.is_integer else DataType.FLOAT32)

    @property
    def real_type(self) -> "DataType":
        """The type of each part of a complex number. Any other type is its own."""
        return dtype_of(_TO_TORCH[self].to_real())

    @property
    def is_floating(self) -> bool:
        return _TO_TORCH[self].is_floating_point

    @property
    def is_complex(self) -> bool:
        return _TO_TORCH[self].is_complex

    @property
    def is_integer(self) -> bool:
        return "int" in self.value


DataTypeLike = DataType | str | torch.dtype | np.dtype[Any] | type


@functools.lru_cache(maxsize=256)
def dtype_of(dtype: torch.dtype | np.dtype[Any]) -> DataType:
    """`DataType(dtype)`, fast enough for every call."""
    return DataType(dtype)  # type: ignore[arg-type]


HALF_TYPES = (DataType.FLOAT16, DataType.BFLOAT16)
FLOAT_TYPES = (DataType.FLOAT32, DataType.FLOAT64, *HALF_TYPES)
FLOAT8_TYPES = (DataType.FLOAT8_E4M3FN, DataType.FLOAT8_E5M2)

_ARITHMETIC_TYPES = {
    **{DataType(name): DataType(name) for name in ("bool", "int64", "uint64", "float64", "complex64", "complex128")},
    DataType.UINT32: DataType.INT64,
    DataType.COMPLEX32: DataType.COMPLEX64,
}
_TO_TORCH: dict[DataType, torch.dtype] = {dtype: getattr(torch, dtype.value) for dtype in DataType}

# Where torch and NumPy disagree ("float", "int"), the word has torch's meaning.
_SHORT_NAMES = {
    **dict.fromkeys(("f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("f32", "fp32", "float", "single"), "float32"),
    **dict.fromkeys(("f64", "fp64", "double"), "float64"),
    **dict.fromkeys(("i16", "short"), "int16"),
    **dict.fromkeys(("i32", "int"), "int32"),
    **dict.fromkeys(("i64", "long"), "int64"),
    **dict.fromkeys(("c64", "cfloat"), "complex64"),
    **dict.fromkeys(("c128", "cdouble"), "complex128"),
    "bf16": "bfloat16",
}


def check_computable(**dtypes: DataType) -> None:
    for name, dtype in dtypes.items():
        if dtype in FLOAT8_TYPES:
            raise InvalidArgumentError(f"{name} is {dtype}, which has no arithmetic; cast it first")
