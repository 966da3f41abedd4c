"""The description of a tensor, without its data."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from phi.core.dtype import DataType, DataTypeLike
from phi.core.errors import InvalidArgumentError
from phi.core.layout import Layout, layout_of
from phi.core.place import HOST, Place
from phi.core.sizes import Size, per_size
from phi.core.strides import Dims, row_major

MAX_RANK = 16

_KEPT = Size, torch.SymInt  # so that one plan can serve many sizes


@dataclass(frozen=True, slots=True, init=False, repr=False)
class TensorMeta:
    """An immutable, hashable description of a tensor. Strides and the offset count elements."""

    dims: Dims
    dtype: DataType
    place: Place
    strides: Dims
    offset: int

    def __init__(
        self,
        dims: Iterable[int],
        dtype: DataTypeLike,
        place: str | torch.device = HOST,
        strides: Iterable[int] | None = None,
        offset: int = 0,
    ) -> None:
        dims = _counts("dims", dims)
        check_rank(len(dims))
        strides = row_major(dims) if strides is None else _counts("strides", strides)
        if len(strides) != len(dims):
            raise InvalidArgumentError(f"strides {strides} do not have the rank of dims {dims}")
        assign = object.__setattr__
        assign(self, "dims", dims)
        assign(self, "dtype", DataType(dtype))  # type: ignore[arg-type]
        assign(self, "place", Place(place))
        assign(self, "strides", strides)
        assign(self, "offset", _counts("offset", (offset,))[0])

    @property
    def layout(self) -> Layout:
        return layout_of(self.dims, self.strides)

    @property
    def numel(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return self.layout is Layout.NCHW

    def __repr__(self) -> str:
        strides = "" if self.strides == row_major(self.dims) else f", strides={self.strides}"
        offset = f", offset={self.offset}" if self.offset else ""
        return f"{type(self).__name__}({self.dims}, '{self.dtype}', '{self.place}'{strides}{offset})"


class NumberMeta(TensorMeta):
    """Describes a Python number given in place of a tensor: 0-d, on the host, at Python's precision."""

    __slots__ = ()


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise InvalidArgumentError(f"a tensor has at most {MAX_RANK} dimensions, not {rank}")


def _counts(what: str, values: Iterable[int]) -> Dims:
    try:
        counts = tuple([each if isinstance(each, _KEPT) else operator.index(each) for each in values])
    except TypeError:
        raise InvalidArgumentError(f"{what} must hold whole numbers, not {values!r:.100}") from None
    if any(count < 0 for count in counts):
        raise InvalidArgumentError(f"{what} must not be negative: {counts}")
    return counts


def meta_per_size(meta: TensorMeta) -> TensorMeta:
    """For a launch to keep. See `per_size`."""
    return per_size(TensorMeta, meta.dims, meta.dtype, meta.place, meta.strides)
