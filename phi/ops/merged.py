"""`merged_adam`, `merged_adamw`, `merged_radam` and `merged_norm`: a whole model's tensors in one call."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from phi.core.distinct import distinct, distinct_rows
from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.ops.arithmetic_schema import check_dims_like, check_dtype
from phi.ops.optimizer_schema import Beta, NotNegative, Power, Rate, check_needed, check_one_element, check_real
from phi.registry.call import item_name
from phi.registry.op import UNCHANGED, Inferred
from phi.registry.schema import Runtime
from phi.registry.table import register_op

Tensors = list[TensorMeta]
Norm = Annotated[TensorMeta, Field(ge=0)]
Scale = Annotated[TensorMeta, Field(gt=0, allow_inf_nan=False)]
Decay = Annotated[Runtime[float], Field(allow_inf_nan=False)]  # a schedule may run past 0
Seeds = tuple[Annotated[int, Field(ge=0, lt=2**63)], ...] | None

_ADAM_STATE = ("param", "moment1", "moment2", "moment2_max", "step", "master_param")
_ADAM = {f"{name}_out": name for name in _ADAM_STATE}
_RADAM = {output: name for output, name in _ADAM.items() if name != "moment2_max"}
STEP_TYPES = DataType.FLOAT32, DataType.FLOAT64, DataType.INT32, DataType.INT64


@register_op("merged_norm", grad=False, yields=True)
def merged_norm(x: Tensors) -> TensorMeta:
    """The 2-norm of all the elements in a list of tensors."""
    for first, *_ in distinct_rows(x):
        check_dtype(item_name("x", first), x[first], *FLOAT_TYPES)
    return norm_meta(x, x[0])


@register_op("merged_adam", outputs=(*_ADAM, "grad_norm_out"), inplace=_ADAM, grad=False, yields=True)
def merged_adam(
    param: Tensors,
    grad: Tensors,
    learning_rate: Rate,
    moment1: Tensors,
    moment2: Tensors,
    moment2_max: Tensors | None,
    step: Tensors,
    master_param: Tensors | None,
    skip_update: TensorMeta | None,
    grad_scale: Scale | None,
    max_grad_norm: Norm | None,
    grad_norm: TensorMeta | None,
    beta1_tensor: Power | None,
    beta2_tensor: Power | None,
    *,
    beta1: Beta = 0.9,
    beta2: Beta = 0.999,
    epsilon: NotNegative = 1e-8,
    coeff: Decay = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    multi_precision: bool = False,
    follow_param: bool = False,
    skip_nonfinite: bool = False,
    stochastic_rounding: bool = False,
    seeds: Seeds = None,
) -> tuple[Inferred, ...]:
    """One Adam step on lists of tensors, with weight decay added to the grads."""
    check_needed("amsgrad", amsgrad, "moment2_max", moment2_max)
    check_needed("multi_precision", multi_precision, "master_param", master_param)
    if seeds is not None and len(seeds) != len(param):
        raise InvalidArgumentError(f"seeds has {len(seeds)} items, but param has {len(param)}")
    state = {"moment1": moment1, "moment2": moment2, "moment2_max": moment2_max, "master_param": master_param}
    _check_lists({"param": param, "grad": grad, "step": step, **state})
    _check_scalars(learning_rate=learning_rate, grad_scale=grad_scale, max_grad_norm=max_grad_norm, grad_norm=grad_norm)
    _check_scalars(beta1_tensor=beta1_tensor, beta2_tensor=beta2_tensor)
    check_one_element(skip_update=skip_update)
    check_dtype("skip_update", skip_update, DataType.BOOL, *STEP_TYPES)
    takes_norm = grad_norm is None and (skip_nonfinite or max_grad_norm is not None)
    return (
        param,
        moment1,
        moment2,
        moment2_max if amsgrad else UNCHANGED,
        step,
        master_param if multi_precision else UNCHANGED,
        norm_meta(grad, param[0]) if takes_norm else None,
    )


@register_op("merged_adamw", outputs=(*_ADAM, "grad_norm_out"), inplace=_ADAM, grad=False, yields=True)
def merged_adamw(
    param: Tensors,
    grad: Tensors,
    learning_rate: Rate,
    moment1: Tensors,
    moment2: Tensors,
    moment2_max: Tensors | None,
    step: Tensors,
    master_param: Tensors | None,
    skip_update: TensorMeta | None,
    grad_scale: Scale | None,
    max_grad_norm: Norm | None,
    grad_norm: TensorMeta | None,
    beta1_tensor: Power | None,
    beta2_tensor: Power | None,
    *,
    beta1: Beta = 0.9,
    beta2: Beta = 0.999,
    epsilon: NotNegative = 1e-8,
    lr_ratio: NotNegative = 1.0,
    coeff: Decay = 0.01,
    with_decay: bool = True,
    amsgrad: bool = False,
    maximize: bool = False,
    multi_precision: bool = False,
    follow_param: bool = False,
    skip_nonfinite: bool = False,
    stochastic_rounding: bool = False,
    seeds: Seeds = None,
) -> tuple[Inferred, ...]:
    """One Adam step on lists of tensors, with decoupled weight decay."""
    lists = param, grad, learning_rate, moment1, moment2, moment2_max, step, master_param
    scalars = skip_update, grad_scale, max_grad_norm, grad_norm, beta1_tensor, beta2_tensor
    outputs: tuple[Inferred, ...] = merged_adam(
        *lists, *scalars, amsgrad=amsgrad, multi_precision=multi_precision, skip_nonfinite=skip_nonfinite, seeds=seeds
    )
    return outputs


@register_op("merged_radam", outputs=(*_RADAM, "grad_norm_out"), inplace=_RADAM, grad=False, yields=True)
def merged_radam(
    param: Tensors,
    grad: Tensors,
    learning_rate: Rate,
    moment1: Tensors,
    moment2: Tensors,
    step: Tensors,
    master_param: Tensors | None,
    skip_update: TensorMeta | None,
    grad_scale: Scale | None,
    max_grad_norm: Norm | None,
    grad_norm: TensorMeta | None,
    beta1_tensor: Power | None,
    beta2_tensor: Power | None,
    *,
    beta1: Beta = 0.9,
    beta2: Beta = 0.999,
    epsilon: NotNegative = 1e-8,
    coeff: Decay = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    multi_precision: bool = False,
    follow_param: bool = False,
    skip_nonfinite: bool = False,
    stochastic_rounding: bool = False,
    seeds: Seeds = None,
) -> tuple[Inferred, ...]:
    """One step of rectified Adam on lists of tensors, with either kind of weight decay."""
    lists = param, grad, learning_rate, moment1, moment2, None, step, master_param
    scalars = skip_update, grad_scale, max_grad_norm, grad_norm, beta1_tensor, beta2_tensor
    outputs = merged_adam(*lists, *scalars, multi_precision=multi_precision, skip_nonfinite=skip_nonfinite, seeds=seeds)
    return *outputs[:3], *outputs[4:]


def norm_meta(tensors: Sequence[TensorMeta], beside: TensorMeta) -> TensorMeta:
    is_double = any(meta.dtype is DataType.FLOAT64 for meta in distinct(tensors))
    return TensorMeta((), DataType.FLOAT64 if is_double else DataType.FLOAT32, beside.place)


def _check_scalars(**scalars: TensorMeta | None) -> None:
    check_one_element(**scalars)
    for name, meta in scalars.items():
        if meta is not None:
            check_real(name, meta)


def _check_lists(optional: dict[str, Tensors | None]) -> None:
    lists = {name: metas for name, metas in optional.items() if metas is not None}
    params = lists["param"]
    for name, metas in lists.items():
        if len(metas) != len(params):
            raise InvalidArgumentError(f"{name} has {len(metas)} tensors, but param has {len(params)}")
    for index, *_ in distinct_rows(*lists.values()):
        param = params[index]
        for name, metas in lists.items():
            label, meta = item_name(name, index), metas[index]
            if name == "step":
                check_one_element(**{label: meta})
                check_dtype(label, meta, *STEP_TYPES)
            else:
                check_dims_like(label, meta, item_name("param", index), param)
                check_dtype(label, meta, *((param.dtype.compute_type,) if name == "master_param" else FLOAT_TYPES))
