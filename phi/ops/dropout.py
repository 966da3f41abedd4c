"""`fused_dropout_act_bias` and its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field

from phi import functor as fn
from phi.compiler.value import Value
from phi.core.dtensor import replicated_like
from phi.core.dtype import FLOAT_TYPES, HALF_TYPES, DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.core.sizes import per_size
from phi.functor.tracing import Functor
from phi.interop.in_a_graph import own_spellings
from phi.interop.library import LIBRARY
from phi.interop.own_schema import define_schema
from phi.kernels.define.family import meta_of, register_family
from phi.kernels.define.inference import check_dims_like, check_dtype, check_tensor, in_order_of, restated
from phi.kernels.lowering.functor_call import Align, Preparer, prepare_call, write_zeros
from phi.kernels.lowering.philox import Draws
from phi.kernels.lowering.seeds import DRAWN_BELOW, pair_in_torch_ops, prepare_seeder
from phi.kernels.torch_ops import draws_in_torch_ops, prepare_torch_ops
from phi.ops.parts.activations import ACTIVATIONS
from phi.registry.define.prepared import Binding, Launch, Slot
from phi.registry.define.schema import Runtime
from phi.registry.define.table import built_in, register_op
from phi.registry.hooks import MISS
from phi.registry.run import dispatch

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


_DRAW_VALUES = 1 << 16
DROPS_ALL_FROM = 1 - 1e-5


def threshold_and_factor(rate: float, is_upscale_in_train: bool, is_test: bool) -> tuple[int, float]:
    """The lowest draw that is kept, and what a kept value is multiplied by. On the host, to spare each thread."""
    if is_test:
        return 0, 1.0 if is_upscale_in_train else 1 - rate
    return round(rate * _DRAW_VALUES), 1 / (1 - rate) if is_upscale_in_train else 1.0


@fn.functor()
def forward(
    src: Value,
    bias: Value | None,
    dequant_out_scale: Value | None,
    threshold: Value,
    factor: Value,
    act_method: str,
    quant_round_type: int,
    draws: Value | None = None,
    quant_factor: Value | None = None,
    quant_lowest: Value | None = None,
    quant_highest: Value | None = None,
) -> dict[str, Value | None]:
    z = src if dequant_out_scale is None else src * dequant_out_scale
    kept = None if draws is None else draws >= threshold
    coarse = src.stored_as in HALF_TYPES and quant_factor is None
    dst = _times(ACTIVATIONS[act_method].forward(z if bias is None else z + bias, coarse), kept, factor)
    if quant_factor is not None and quant_lowest is not None and quant_highest is not None:
        scaled = dst * quant_factor
        whole = _rounded(fn.where(scaled != scaled, 0, scaled), ties_away=quant_round_type == 1)
        dst = fn.minimum(fn.maximum(whole, quant_lowest), quant_highest)
    return {"dst": dst, "mask": kept}


@fn.functor()
def gradient(
    dout: Value,
    src: Value,
    bias: Value | None,
    mask: Value | None,
    threshold: Value,
    factor: Value,
    act_method: str,
    is_test: bool,
    draws: Value | None = None,
) -> dict[str, Value]:
    kept = None if draws is None else draws >= threshold
    if mask is not None and not is_test:
        kept = mask != 0
    coarse = all(each.stored_as in HALF_TYPES for each in (src, bias) if each is not None)
    dx = ACTIVATIONS[act_method].backward(src if bias is None else src + bias, _times(dout, kept, factor), coarse)
    return {"dx": dx, "dbias": dx}


def _times(value: Value, kept: Value | None, factor: Value) -> Value:
    """A product, as in torch, so that a dropped NaN or inf still shows."""
    return value * (factor if kept is None else fn.where(kept, factor, 0))


def _rounded(value: Value, ties_away: bool) -> Value:
    """Exact well beyond int8's range."""
    rounder = 1.5 * 2 ** (52 if value.instruction.dtype is DataType.FLOAT64 else 23)  # its last place is 1
    even = (value + rounder) - rounder
    if not ties_away:
        return even
    return fn.where(abs(value - even) == 0.5, fn.where(value < 0, value - 0.5, value + 0.5), even)


def _over_columns(binding: Binding) -> Binding:
    src, bias = meta_of(binding, "src"), binding.inputs["bias"]
    dtype = binding.lead.dtype if src.dtype.is_floating else float_type(src, bias and bias.meta)
    return restated(binding, src.dims, dtype, dict.fromkeys(("bias", "dequant_out_scale", "dbias"), src.dims[-1:]))


def _with_loop_numbers(given: Binding) -> tuple[Binding, Callable[[tuple[Any, ...]], tuple[Any, ...] | None]]:
    """Every rate and scale reaches a loop at run time, so that none of them costs a compile.

    The function gives the loop's numbers from the call's, or None if all is dropped.
    """
    attributes, rate_at = given.attributes, given.numbers["dropout_prob"]
    upscales, is_test = attributes["is_upscale_in_train"], attributes["is_test"]
    quantising = _quantising_numbers(**attributes)
    fixed = tuple(quantising.values())

    def loop_numbers(numbers: tuple[Any, ...]) -> tuple[Any, ...] | None:
        rate = numbers[rate_at]
        return None if rate >= DROPS_ALL_FROM and not is_test else threshold_and_factor(rate, upscales, is_test) + fixed

    outputs = {name: slot for name, slot in given.outputs.items() if name != "seed_offset_out"}
    numbers = {name: position for position, name in enumerate(("threshold", "factor", *quantising))}
    return replace(given, outputs=outputs, numbers=numbers), loop_numbers


def _with_draws(binding: Binding, position: int) -> Binding:
    draws = Draws(meta_of(binding, "src").dims, DataType.UINT16, binding.lead.place)
    return replace(binding, inputs={**binding.inputs, "draws": Slot(position, draws)})


def _draws(binding: Binding) -> bool:
    return not binding.attributes["is_test"] and binding.inputs.get("mask") is None


def _prepare(op: str, functor: Functor, prepare: Preparer, view: Align | None, given: Binding) -> Launch:
    (binding, loop_numbers), seeder = _with_loop_numbers(given), None
    if _draws(given):
        seeder, binding = prepare_seeder(op, given, prepare), _with_draws(binding.shifted(1), 0)
    written = [slot.position for slot in binding.outputs.values()]

    def launch(
        loop: Launch, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]
    ) -> None:
        if seeder is not None:
            pair = seeder(tensors, numbers)
            tensors, addresses = (pair, *tensors), (pair.data_ptr(), *addresses)
        if (own := loop_numbers(numbers)) is None:
            write_zeros(written, tensors)
        else:
            loop(tensors, addresses, own)

    return per_size(partial, launch, prepare_call(functor, prepare, view, binding))


def _prepare_in_torch_ops(op: str, functor: Functor, view: Align | None, given: Binding) -> Launch:
    binding, loop_numbers = _with_loop_numbers(given)
    loop = prepare_torch_ops(functor, view, _with_draws(binding, -1) if _draws(given) else binding)
    source, dims = given.inputs["src"], meta_of(given, "src").dims
    assert source is not None

    def launch(tensors: Any, _: object, numbers: tuple[Any, ...]) -> None:
        src = tensors[source.position]
        if _draws(given):
            pair = pair_in_torch_ops(op, given, tensors, numbers, src)
            tensors.append(replicated_like(src, draws_in_torch_ops(pair, dims)))
        own = loop_numbers(numbers)
        loop(tensors, (), own or (0,) * len(binding.numbers))
        for slot in binding.outputs.values() if own is None else ():
            tensors[slot.position] = torch.zeros_like(tensors[slot.position])

    return launch


def _quantising_numbers(
    quant_next_in_scale: float | None = None, quant_min_bound: float = 0, quant_max_bound: float = 0, **_: Any
) -> dict[str, float]:
    if quant_next_in_scale is None:
        return {}
    factor = quant_max_bound * quant_next_in_scale
    return {"quant_factor": factor, "quant_lowest": quant_min_bound, "quant_highest": quant_max_bound}


for _op, _functor, _dtypes in (
    (FORWARD, forward, (*FLOAT_TYPES, DataType.INT32)),
    (GRADIENT, gradient, FLOAT_TYPES),
):
    register_family(
        _op,
        _functor,
        _dtypes,
        _over_columns,
        wrapper=partial(_prepare, _op),
        in_torch_ops=partial(_prepare_in_torch_ops, _op),
        draws=_op == FORWARD,
    )


# Exported programs and checkpointing policies name these torch ops, so their names and schemas must stay.
_GIVEN = "Tensor x, Tensor? bias, Tensor? seed_offset, str activation, float p"
NN_OUTPUTS = "dst", "seed_offset_out"


def _arguments(x: Any, bias: Any, seed_offset: Any, activation: str, p: float) -> dict[str, Any]:
    attributes = {"act_method": activation, "dropout_prob": p, "is_test": seed_offset is None}
    return {"src": x, "bias": bias, "seed_offset": seed_offset, **attributes}


def _in_a_graph(arguments: dict[str, Any]) -> Any:
    """The call that `phi.nn` makes is seen as a draw of the seed, and then the op of this name."""
    if [*arguments] != ["src", "bias", "act_method", "dropout_prob", "is_test", "outputs"]:
        return MISS
    x, bias, activation, p, is_test, outputs = arguments.values()
    if outputs != NN_OUTPUTS:
        return MISS
    # Inductor leaves this overload to torch's generator, so the mask is the eager call's.
    pair = None if is_test else torch.ops.aten.randint.generator(DRAWN_BELOW, (2,), generator=None, device=x.device)
    return forward_op.result_type(torch.ops.phi.fused_dropout_act_bias(x, bias, pair, activation, p), None, pair)


def _gradients(dout: Any, *given: Any) -> list[Any]:
    *forward_arguments, wants_dx, wants_dbias = given
    wanted = {"outputs": ("dx",) * wants_dx + ("dbias",) * wants_dbias}
    results = dispatch(built_in(GRADIENT), (dout,), _arguments(*forward_arguments) | wanted)
    return [each for each in results if each is not None]


own_spellings[forward_op] = _in_a_graph
define_schema(FORWARD, f"({_GIVEN}) -> Tensor", _arguments, "dst", {"seed_offset_out": "seed_offset"})
LIBRARY.define(f"{GRADIENT}(Tensor dout, {_GIVEN}, bool wants_dx, bool wants_dbias) -> Tensor[]")
LIBRARY.impl(GRADIENT, _gradients, "CompositeImplicitAutograd")
