"""`fused_dropout_act_bias` and its gradient: their signatures and shape inference."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.ops.activations import ACTIVATIONS
from phi.ops.arithmetic_schema import check_dims_like, check_dtype, check_tensor, in_order_of
from phi.registry.schema import Runtime
from phi.registry.table import register_op

FORWARD, GRADIENT = "fused_dropout_act_bias", "fused_dropout_act_bias_grad"


def activation_named(name: object) -> str:
    found = name.strip().lower() if isinstance(name, str) else None
    if found not in ACTIVATIONS:
        raise InvalidArgumentError(f"unknown activation {name!r:.100}; expected one of: {', '.join(ACTIVATIONS)}")
    return found


ActivationName = Annotated[str, BeforeValidator(activation_named)]
Probability = Annotated[Runtime[float], Field(ge=0, le=1, allow_inf_nan=False)]
Word = Annotated[Runtime[int], Field(ge=-(2**63), lt=2**64)]  # signed or not, as torch takes a seed
Scale = Annotated[float, Field(allow_inf_nan=False)]
Bound = Annotated[float, Field(ge=-128, le=127)]


def _is_differentiable(src: TensorMeta, quant_next_in_scale: float | None, **_: Any) -> bool | str:
    return (src.dtype.is_floating and quant_next_in_scale is None) or "a quantised call has no gradient"


@register_op(
    FORWARD,
    outputs=("dst", "mask", "seed_offset_out"),
    grad=GRADIENT,
    grad_names={"dout": "ddst", "dx": "dsrc", "seed_offset": "seed_offset_out", "mask": None},
    grad_when=_is_differentiable,
    yields=True,
)
def forward_op(
    src: TensorMeta,
    bias: TensorMeta | None = None,
    dequant_out_scale: TensorMeta | None = None,
    seed_offset: TensorMeta | None = None,
    *,
    act_method: ActivationName = "gelu",
    dropout_prob: Probability = 0.5,
    is_upscale_in_train: bool = True,
    is_test: bool = False,
    seed: Word | None = None,
    offset: Word = 0,
    quant_last_in_scale: Scale = 1.0,
    quant_next_in_scale: Scale | None = None,
    quant_round_type: Annotated[int, Field(ge=0, le=1)] = 1,
    quant_max_bound: Bound = 127.0,
    quant_min_bound: Bound = -127.0,
) -> tuple[TensorMeta, TensorMeta | None, TensorMeta | None]:
    """`dropout(activation(src + bias))`. `act_method` is "gelu", "fast_gelu", "relu" or "identity"."""
    check_tensor(src=src, bias=bias, dequant_out_scale=dequant_out_scale, seed_offset=seed_offset)
    check_dtype("src", src, *FLOAT_TYPES, DataType.INT32)
    _check_columns("bias", bias, src, *FLOAT_TYPES)
    _check_columns("dequant_out_scale", dequant_out_scale, src, DataType.FLOAT32)
    _check_pair(seed_offset)
    if src.dtype is DataType.INT32 and dequant_out_scale is None:
        raise InvalidArgumentError("src is int32, so it needs dequant_out_scale: one float32 for each column")
    if src.dtype is not DataType.INT32 and dequant_out_scale is not None:
        raise InvalidArgumentError(f"dequant_out_scale is for an int32 src, but src is {src.dtype}")
    if quant_min_bound > quant_max_bound:
        raise InvalidArgumentError(f"quant_min_bound is {quant_min_bound}, above quant_max_bound {quant_max_bound}")

    dst = in_order_of([src], src.dims, float_type(src, bias) if quant_next_in_scale is None else DataType.INT8)
    if is_test:
        return dst, None, None
    return dst, in_order_of([src], src.dims, DataType.UINT8), TensorMeta((2,), DataType.INT64, src.place)


@register_op(GRADIENT, outputs=("dx", "dbias"), key=("dout", "src"), yields=True)
def gradient_op(
    dout: TensorMeta,
    src: TensorMeta,
    bias: TensorMeta | None = None,
    mask: TensorMeta | None = None,
    seed_offset: TensorMeta | None = None,
    *,
    act_method: ActivationName = "gelu",
    dropout_prob: Probability = 0.5,
    is_upscale_in_train: bool = True,
    is_test: bool = False,
) -> tuple[TensorMeta, TensorMeta | None]:
    """The gradients of `src` and `bias`. In training it needs the mask, or the pair from which to draw it again."""
    check_tensor(dout=dout, src=src, bias=bias, mask=mask, seed_offset=seed_offset)
    check_dtype("src", src, *FLOAT_TYPES)
    _check_like_src("dout", dout, src, *FLOAT_TYPES)
    _check_columns("bias", bias, src, *FLOAT_TYPES)
    _check_like_src("mask", mask, src, DataType.UINT8, DataType.BOOL)
    _check_pair(seed_offset)
    if not is_test and mask is None and seed_offset is None:
        raise InvalidArgumentError(
            "in training it needs the forward call's mask, or its seed_offset_out as seed_offset"
        )
    return in_order_of([src], src.dims, src.dtype), bias and TensorMeta(bias.dims, bias.dtype, src.place)


def float_type(src: TensorMeta, bias: TensorMeta | None) -> DataType:
    """That of `dst`, unless it is quantised."""
    if src.dtype is not DataType.INT32:
        return src.dtype
    return bias.dtype if bias else DataType.FLOAT32


def _check_columns(name: str, meta: TensorMeta | None, src: TensorMeta, *dtypes: DataType) -> None:
    if meta is not None:
        check_dtype(name, meta, *dtypes)
        columns = src.dims[-1] if src.dims else 1
        if meta.dims not in ((columns,), (1, columns)):
            raise InvalidArgumentError(
                f"{name} has dims {meta.dims}; for an input of dims {src.dims} expected ({columns},) or (1, {columns})"
            )


def _check_like_src(name: str, meta: TensorMeta | None, src: TensorMeta, *dtypes: DataType) -> None:
    check_dtype(name, meta, *dtypes)
    check_dims_like(name, meta, "src", src)


def _check_pair(meta: TensorMeta | None) -> None:
    if meta is not None and (meta.dims, meta.dtype) != ((2,), DataType.INT64):
        raise InvalidArgumentError(f"seed_offset is {meta.dtype} of dims {meta.dims}; expected int64 of dims (2,)")
