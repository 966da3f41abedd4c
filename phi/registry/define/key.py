"""The key that a call is dispatched on."""

import functools
from typing import NamedTuple, cast

import torch

from phi.core.dtype import DataType, dtype_of
from phi.core.errors import InvalidArgumentError
from phi.core.layout import Layout
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.place import Backend

_NUMBER_OF_TYPE = {DataType.BOOL: False, DataType.INT64: 0, DataType.FLOAT64: 0.0, DataType.COMPLEX128: 0j}


class KernelKey(NamedTuple):
    op: str
    backend: Backend
    layout: Layout
    dtype: DataType

    def __str__(self) -> str:
        return f"({', '.join(self)})"


def promoted_dtype(metas: list[TensorMeta]) -> DataType:
    """As in torch: numbers yield to 0-d tensors, and those to the rest, unless they are of a wider kind."""
    if len({meta.dtype for meta in metas}) == 1 and not all(isinstance(meta, NumberMeta) for meta in metas):
        return metas[0].dtype

    def stand_in(dtype: torch.dtype, dims: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(dims, dtype=dtype, device="meta")

    def promote(first: torch.Tensor, second: torch.Tensor | complex) -> torch.Tensor:
        rank = max(first.ndim, getattr(second, "ndim", 0))
        return stand_in(torch.result_type(first, second), (1,) * rank)

    tensors = sorted((meta for meta in metas if not isinstance(meta, NumberMeta)), key=lambda meta: not meta.dims)
    operands: list[torch.Tensor | complex] = [stand_in(meta.dtype.torch_dtype, meta.dims[:1]) for meta in tensors]
    operands += [_NUMBER_OF_TYPE[meta.dtype] for meta in metas if isinstance(meta, NumberMeta)]
    try:
        first = operands.pop(0) if tensors else stand_in(torch.bool, ())
        return dtype_of(functools.reduce(promote, operands, cast(torch.Tensor, first)).dtype)
    except RuntimeError as error:
        raise InvalidArgumentError(f"{' and '.join(meta.dtype for meta in metas)} have no common dtype") from error
