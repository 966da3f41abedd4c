"""The argument types and checks that optimizer ops share."""

from typing import Annotated

from pydantic import Field

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta, TensorMeta
from phi.kernels.define.inference import check_dims_like, check_dtype, check_tensor
from phi.registry.define.schema import Runtime

_NOT_NEGATIVE = Field(ge=0, allow_inf_nan=False)
_BELOW_ONE = Field(ge=0, lt=1, allow_inf_nan=False)

Beta = Annotated[Runtime[float], _BELOW_ONE]
NotNegative = Annotated[Runtime[float], _NOT_NEGATIVE]
Rate = Annotated[TensorMeta, _NOT_NEGATIVE]
Power = Annotated[TensorMeta, _BELOW_ONE]
PowerFromOne = Annotated[TensorMeta, Field(ge=0, le=1, allow_inf_nan=False)]
Finite = Annotated[TensorMeta, Field(allow_inf_nan=False)]


def check_step(
    param: TensorMeta,
    grad: TensorMeta,
    learning_rate: TensorMeta,
    master_param: TensorMeta | None,
    multi_precision: bool,
    **moments: TensorMeta | None,
) -> None:
    """The arguments that every optimizer has."""
    check_needed("multi_precision", multi_precision, "master_param", master_param)
    _check_like_param(param, grad=grad, **moments, master_param=master_param)
    check_one_element(learning_rate=learning_rate)
    check_real("learning_rate", learning_rate)
    check_dtype("grad", grad, param.dtype, DataType.FLOAT32)
    check_dtype("master_param", master_param, param.dtype.compute_type)
    _check_moments(param, **moments)


def check_needed(switch: str, is_on: bool, name: str, given: object) -> None:
    if is_on and given is None:
        raise InvalidArgumentError(f"{switch}=True needs {name}")


def scalar_state_out(name: str, state: TensorMeta) -> TensorMeta:
    """A half type cannot tell one step from the next, so such state comes back as float32."""
    check_real(name, state)
    if isinstance(state, NumberMeta):
        return TensorMeta((), DataType.FLOAT64)
    check_dtype(name, state, *FLOAT_TYPES)
    return TensorMeta(state.dims, state.dtype.compute_type, state.place)


def _check_like_param(param: TensorMeta, **others: TensorMeta | None) -> None:
    for name, meta in {"param": param, **others}.items():
        check_tensor(**{name: meta})
        check_dims_like(name, meta, "param", param)


def _check_moments(param: TensorMeta, **moments: TensorMeta | None) -> None:
    given = [(name, meta) for name, meta in moments.items() if meta is not None]
    first_name, first = given[0]
    for name, meta in given:
        check_dtype(name, meta, param.dtype.compute_type, DataType.BFLOAT16, param.dtype)
        if meta.dtype is not first.dtype:
            raise InvalidArgumentError(f"{name} is {meta.dtype}, but {first_name} is {first.dtype}; they must agree")


def check_one_element(**scalars: TensorMeta | None) -> None:
    for name, meta in scalars.items():
        if meta is not None and meta.numel != 1:
            raise InvalidArgumentError(f"{name} has dims {meta.dims}; expected one element")


def check_real(name: str, meta: TensorMeta) -> None:
    if meta.dtype is DataType.BOOL or meta.dtype.torch_dtype.is_complex:
        raise InvalidArgumentError(f"{name} is {meta.dtype}; expected a real number")
