"""The cross-entropy of a matrix product and its gradients, a chunk of tokens at a time."""

from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field

from phi import functor as fn
from phi.core.dense_tensor import DenseTensor
from phi.core.dtype import FLOAT_TYPES
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.functor import Value
from phi.kernels.define.elementwise import elementwise
from phi.kernels.define.inference import DataTypeName, check_dtype, check_tensor
from phi.registry.define.table import register_kernel, register_op
from phi.registry.execute.output import OutputTensor
from phi.registry.run import run

Tensor = torch.Tensor
GRADIENTS = "dx", "dlinear_weight", "dlinear_bias"
_ALIGNED = 64  # elements. A GPU's fastest products need rows that start at aligned addresses


@register_op("linear_cross_entropy", outputs=("loss", *GRADIENTS), yields=True)
def linear_cross_entropy(
    x: TensorMeta,
    linear_weight: TensorMeta,
    label: TensorMeta,
    linear_bias: TensorMeta | None = None,
    weight: TensorMeta | None = None,
    dloss: TensorMeta | None = None,
    *,
    label_smoothing: float | None = None,
    softcap: float | None = None,
    z_loss: float | None = None,
    ignore_index: int = -100,
    chunk_size: Annotated[int, Field(gt=0)] = 1024,
) -> tuple[TensorMeta | None, ...]:
    """Each row's `cross_entropy` of `x @ linear_weight.T + linear_bias`; and given `dloss`, the gradients of those."""
    check_tensor(x=x, linear_weight=linear_weight, label=label, linear_bias=linear_bias, weight=weight, dloss=dloss)
    if len(x.dims) != 2 or len(linear_weight.dims) != 2 or x.dims[1] != linear_weight.dims[1]:
        found = f"x has dims {x.dims} and linear_weight has {linear_weight.dims}"
        raise InvalidArgumentError(f"{found}; expected (tokens, features) and (classes, features)")
    tokens, classes = x.dims[:1], linear_weight.dims[:1]
    vectors = {"label": label, "dloss": dloss, "linear_bias": linear_bias, "weight": weight}
    for (name, meta), dims in zip(vectors.items(), (tokens, tokens, classes, classes), strict=True):
        if meta is not None and meta.dims != dims:
            raise InvalidArgumentError(f"{name} has dims {meta.dims}; expected {dims}")
    check_dtype("linear_weight", linear_weight, x.dtype)
    check_dtype("linear_bias", linear_bias, x.dtype)

    wide, place = x.dtype.compute_type, x.place
    loss = TensorMeta(tokens, wide, place)
    if dloss is None:
        return loss, None, None, None
    dbias = linear_bias and TensorMeta(classes, wide, place)
    return loss, TensorMeta(x.dims, x.dtype, place), TensorMeta(linear_weight.dims, wide, place), dbias


def linear_cross_entropy_in_chunks(
    x: DenseTensor,
    linear_weight: DenseTensor,
    label: DenseTensor,
    linear_bias: DenseTensor | None,
    weight: DenseTensor | None,
    dloss: DenseTensor | None,
    *,
    label_smoothing: float | None,
    softcap: float | None,
    z_loss: float | None,
    ignore_index: int,
    chunk_size: int,
    loss: OutputTensor | None,
    dx: OutputTensor | None,
    dlinear_weight: OutputTensor | None,
    dlinear_bias: OutputTensor | None,
) -> None:
    """One buffer holds a chunk's logits, and then their gradient."""
    tokens, classes, matrix = x.dims[0], linear_weight.dims[0], linear_weight.data
    options: dict[str, Any] = {"label_smoothing": label_smoothing, "softcap": softcap, "z_loss": z_loss}
    options |= {"weight": None if weight is None else weight.data, "ignore_index": ignore_index}
    wants_gradients = any(each is not None for each in (dx, dlinear_weight, dlinear_bias))
    buffer = matrix.new_empty(min(chunk_size, tokens), classes + -classes % _ALIGNED)

    for start in range(0, max(tokens, 1), chunk_size):
        chunk = slice(start, start + chunk_size)
        rows, labels = x.data[chunk], label.data[chunk]
        logits = buffer[: len(rows), :classes]
        if linear_bias is None:
            torch.mm(rows, matrix.T, out=logits)
        else:
            torch.addmm(linear_bias.data, rows, matrix.T, out=logits)
        if dloss is not None and wants_gradients:
            losses = run("phi::cross_entropy_both_ways_", logits, labels, dloss.data[chunk], **options).loss
        else:
            losses = run("phi::cross_entropy", logits, labels, **options, outputs=("loss",)).loss
        if loss is not None:
            loss.data[chunk] = losses
        if dx is not None:
            torch.mm(logits, matrix, out=dx.data[chunk])
        if dlinear_weight is not None:
            _accumulate(dlinear_weight.data, logits.T, rows, start > 0)
        if dlinear_bias is not None:
            _accumulate(dlinear_bias.data[None], rows.new_ones(1, len(rows)), logits, start > 0)


def _accumulate(total: Tensor, left: Tensor, right: Tensor, has_begun: bool) -> None:
    """The product reaches `total` without being rounded to a half type."""
    if left.dtype is not total.dtype and total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(has_begun), out=total)
        return
    if left.dtype is not total.dtype:  # a CPU has no such product
        left, right = (run("phi::cast", each, dtype=total.dtype) for each in (left, right))
    total.addmm_(left, right, beta=int(has_begun))


def _has_plain_matrices(x: TensorMeta, linear_weight: TensorMeta, linear_bias: TensorMeta | None) -> bool | str:
    """torch's products would copy some others, where no trace sees it."""
    are_plain = all(each is None or each.is_contiguous for each in (x, linear_weight, linear_bias))
    return are_plain or "the terms of its products must be contiguous"


for _backend in ("GPU", "CPU"):
    _register = partial(register_kernel, "linear_cross_entropy", backend=_backend, dtypes=FLOAT_TYPES, priority=-10)
    _register(layout="STRIDED", when=_has_plain_matrices)(linear_cross_entropy_in_chunks)
    _register(layout="ALL_LAYOUT")(linear_cross_entropy_in_chunks)


@elementwise(yields=True)
def scale_and_cast(x: Value, factor: Value, *, dtype: DataTypeName | None = None) -> Value:
    """`x * factor`, in `x`'s dtype or the given one."""
    return fn.round_to(x * factor, dtype or x)
