"""Arguments for the built-in ops, whose values must be in range and whose options must agree."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from phi.core.dtype import FLOAT8_TYPES, HALF_TYPES, DataType
from phi.core.strides import Dims
from phi.ops import dropout
from phi.ops.parts.activations import ACTIVATIONS
from phi.registry.define.op import Op
from phi.registry.define.schema import REQUIRED
from phi.registry.define.source import is_built_in
from phi.testing.calls.samples import Arguments, Sample

Recipe = Callable[[Dims, DataType], Mapping[str, Arguments]]
"""For a size and a key's dtype, some named sets of row-major arguments. The first is the plain one."""

_RATE = 0.25  # so large that a wrong update shows in bfloat16


def _full(dims: Dims, dtype: DataType) -> Sample:
    return Sample(dims, dtype, -50, 50) if dtype.is_integer else Sample(dims, dtype)


def _scalar(value: float, dtype: DataType = DataType.FLOAT32, dims: Dims = (1,)) -> Sample:
    return Sample(dims, dtype, value, value)


def _varied(plain: Arguments, **changes: Arguments) -> dict[str, Arguments]:
    return {"plain": plain} | {name.replace("_", " "): plain | change for name, change in changes.items()}


def _binary(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    mixed = {"y": _full(dims, DataType.BOOL)}
    return _varied({"x": _full(dims, dtype), "y": _full(dims, dtype)}, a_number={"y": True}, mixed_dtypes=mixed)


def _binary_grad(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    return _varied(
        dict.fromkeys(("x", "y", "dout"), _full(dims, dtype)), an_axis={"y": _full(dims[:1], dtype), "axis": 0}
    )


def _sum(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    return _varied({"x": _full(dims, dtype), "axis": -1}, all_axes={"axis": None}, kept={"axis": 0, "keepdim": True})


def _sum_grad(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    plain = {"x": _full(dims, dtype), "dout": _full(dims[:-1], dtype), "axis": -1}
    return _varied(plain, all_axes={"dout": _full((), dtype), "axis": None})


def _scale(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    return _varied({"x": _full(dims, dtype), "scale": 3, "bias": 2}, bias_first={"bias_after_scale": False})


def _cast_partners(dtype: DataType) -> dict[str, DataType]:
    """A float that does not fit an integer converts differently on each device, so no partner is an integer."""
    plain = (
        DataType.FLOAT64 if dtype is DataType.FLOAT32 else DataType.COMPLEX128 if dtype.is_complex else DataType.FLOAT32
    )
    return {"plain": plain, "its own dtype": dtype} | ({} if dtype.is_complex else {"8 bits": FLOAT8_TYPES[0]})


def _cast(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    return {name: {"x": _full(dims, dtype), "dtype": other} for name, other in _cast_partners(dtype).items()}


def _cast_grad(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    return {
        name: {"x": _full(dims, other), "dout": _full(dims, dtype)} for name, other in _cast_partners(dtype).items()
    }


def _dropout_options(columns: Dims, dtype: DataType) -> tuple[Arguments, dict[str, Arguments]]:
    changes: dict[str, Arguments] = {name: {"act_method": name} for name in ACTIVATIONS if name != "gelu"}
    changes |= {"testing": {"is_test": True, "is_upscale_in_train": False, "bias": None}}
    return {"bias": Sample(columns, dtype), "dropout_prob": 0.25}, changes


def _dropout(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    columns = dims[-1:] or (1,)
    plain, changes = _dropout_options(columns, dtype if dtype.is_floating else DataType.FLOAT32)
    plain |= {"src": _full(dims, dtype), "seed": 7, "offset": 3}
    if dtype.is_integer:
        plain["dequant_out_scale"] = Sample(columns, DataType.FLOAT32, 0.01, 0.05)
    return _varied(plain, **changes, quantised={"quant_next_in_scale": 0.2})


def _dropout_grad(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    plain, changes = _dropout_options(dims[-1:] or (1,), dtype)
    plain |= {"dout": Sample(dims, dtype), "src": Sample(dims, dtype), "seed_offset": Sample((2,), "int64", 0, 999)}
    return _varied(plain, **changes, a_mask={"mask": Sample(dims, "uint8", 0, 1), "seed_offset": None})


def _step(new: Callable[..., object], dtype: DataType) -> tuple[Arguments, dict[str, Arguments]]:
    """What all optimizers take. `new(dtype, low, high)` makes a param-shaped argument."""
    state = dtype.compute_type
    plain = {"param": new(dtype), "grad": new(dtype), "moment1": new(state), "moment2": new(state, 0.1, 2)}
    master = {"master_param": new(state), "multi_precision": True}
    changes = {
        "a_master": master,
        "a_rate_in_memory": {"learning_rate": _scalar(_RATE), "beta1": 0.5, "epsilon": 0.125},
    }
    if dtype in HALF_TYPES:
        changes["half_moments"] = {"moment1": new(dtype), "moment2": new(dtype, 0.1, 2)}
    return plain | {"learning_rate": _RATE}, changes


def _adam(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    plain, changes = _step(partial(Sample, dims), dtype)
    plain |= {"beta1_pow": _scalar(0.9**3), "beta2_pow": _scalar(0.999**3)}
    amsgrad = {"moment2_max": Sample(dims, dtype.compute_type, 0.1, 2), "amsgrad": True}
    return _varied(plain, **changes, amsgrad=amsgrad, skipped={"skip_update": _scalar(1, DataType.BOOL)})


def _radam(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    plain, changes = _step(partial(Sample, dims), dtype)
    plain |= {"beta1_pow": _scalar(0.9**50), "beta2_pow": _scalar(0.999**50), "rho": _scalar(0)}
    return _varied(plain, **changes, unrectified={"beta1_pow": _scalar(1), "beta2_pow": _scalar(1)})


def _items(dims: Dims, dtype: DataType, low: float = -2, high: float = 2) -> list[Sample]:
    return [Sample(each, dtype, low, high) for each in (dims, (5,))]


def _merged(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    plain, changes = _step(partial(_items, dims), dtype)
    plain |= {"step": [_scalar(count, dims=()) for count in (2, 50)], "coeff": 0.125}
    return _varied(plain, **changes, clipped={"max_grad_norm": 1.0, "grad_scale": 2.0, "maximize": True})


def _clip(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    return _varied({"x": _items(dims, dtype), "norm": _scalar(4.0), "max_norm": 1.0}, within_the_norm={"max_norm": 5.0})


def _rule(op: Op, dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    """For any optimizer's. All state is given, and is positive in case it is under a root."""
    rule, state = op.rule, dtype.compute_type
    dims = (*dims, 2, 3)[: max(len(dims), 2)] if rule.on_matrices else dims

    def items(dtype: DataType, low: float = -2, high: float = 2) -> list[Sample]:
        return [Sample(each, dtype, low, high) for each in (dims, (5, 1) if rule.on_matrices else (5,))]

    plain: Arguments = {"param": items(dtype), "grad": items(dtype), "step": [_scalar(x, dims=()) for x in (2, 50)]}
    for key, each in rule.states.items():
        bounds = (1, 2) if key in rule.second_moments else (0.1, 0.9)
        plain[key] = [_scalar(0.5, dims=())] * 2 if each.per_tensor else items(state, *bounds)
    plain |= {name: _RATE for name, number in rule.numbers.items() if name == "lr" or number.default is REQUIRED}
    changes: dict[str, Arguments] = {name: {name: _RATE} for name, x in rule.numbers.items() if not x.default}
    changes |= {name: {name: not x.default} for name, x in rule.options.items() if x.annotation is bool}
    changes["a_master"] = {"master_param": items(state), "multi_precision": True}
    return _varied(plain, **changes, clipped={"max_grad_norm": 1.0, "grad_scale": 2.0})


def _linear_loss(dims: Dims, dtype: DataType) -> dict[str, Arguments]:
    tokens, features, classes = math.prod(dims[:-1]), math.prod(dims[-1:]), 5
    bound, wide = 1 / max(features, 1), dtype.compute_type
    plain = {"x": Sample((tokens, features), dtype), "linear_weight": Sample((classes, features), dtype, -bound, bound)}
    plain |= {"label": Sample((tokens,), "int64", 0, classes - 1), "dloss": Sample((tokens,), wide)}
    extras = {"linear_bias": Sample((classes,), dtype), "weight": Sample((classes,), wide, 0.5, 2), "softcap": 3.0}
    return _varied({**plain, "chunk_size": tokens // 3 + 1}, the_loss_alone={"dloss": None}, extras=extras)


_RECIPES: dict[str, Recipe] = {
    **dict.fromkeys(("add", "subtract", "multiply"), _binary),
    **dict.fromkeys(("add_grad", "subtract_grad", "multiply_grad"), _binary_grad),
    **dict.fromkeys(("adam", "adamw"), _adam),
    **dict.fromkeys(("merged_adam", "merged_adamw", "merged_radam"), _merged),
    "radam": _radam,
    "linear_cross_entropy": _linear_loss,
    "merged_norm": lambda dims, dtype: _varied({"x": _items(dims, dtype)}),
    "merged_clip": _clip,
    "sum": _sum,
    "sum_grad": _sum_grad,
    "scale": _scale,
    "scale_grad": lambda dims, dtype: _varied({"dout": _full(dims, dtype), "scale": 3}),
    "cast": _cast,
    "cast_grad": _cast_grad,
    "contiguous": lambda dims, dtype: _varied({"x": _full(dims, dtype)}),
    dropout.FORWARD: _dropout,
    dropout.GRADIENT: _dropout_grad,
}


def recipe_of(op: Op) -> Recipe | None:
    recipe = _RECIPES.get(op.name) if is_built_in(op.source) else None
    return partial(_rule, op) if recipe is None and op.rule else recipe
