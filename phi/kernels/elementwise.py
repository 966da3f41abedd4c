"""`@phi.elementwise`: a whole op, with all of its kernels, from one function over scalars."""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, overload

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.strides import Dims
from phi.functor import Complex, Functor, Input, Value
from phi.functor.value import UntraceableError
from phi.kernels.elementwise_grad import Gradient
from phi.kernels.functor_call import View
from phi.kernels.scalar_function import ScalarFunction
from phi.kernels.strided.family import register_family, restated
from phi.ops.arithmetic_schema import check_computable, check_integer_fits, in_order_of
from phi.registry.call import naming
from phi.registry.kernel import DataTypes, Kernel, as_dtypes
from phi.registry.key import promoted_dtype
from phi.registry.op import Op
from phi.registry.prepared import Binding
from phi.registry.run import run
from phi.registry.source import name_of
from phi.registry.table import all_or_nothing, register_op, registered, unregister

Function = Callable[..., Any]
Grad = str | Op | bool | None

# For each op, the kernels that were made from its function. Hand-written ones outlive a new definition, as for any op.
_generated: weakref.WeakKeyDictionary[Op, weakref.WeakSet[Kernel]] = weakref.WeakKeyDictionary()
_derived: weakref.WeakSet[Op] = weakref.WeakSet()


@overload
def elementwise(function: Function, /) -> Op: ...
@overload
def elementwise(
    name: str | None = None, *, dtypes: DataTypes = FLOAT_TYPES, grad: Grad = None, replace: bool = False
) -> Callable[[Function], Op]: ...
def elementwise(
    name: Function | str | None = None,
    *,
    dtypes: DataTypes = FLOAT_TYPES,
    grad: Grad = None,
    replace: bool = False,
) -> Op | Callable[[Function], Op]:
    """Register an op that applies a function of `phi.functor`'s language to each element.

    Positional parameters are tensors, which broadcast and promote as in torch. Keyword-only ones are attributes. A
    float attribute may change on every call; any other is a Python value, on which the function may branch.
    Calling the result runs the op, or inside another such function, the math.

        @phi.elementwise(grad=True)
        def swish(x, *, beta=1.0):
            return x * phi.functor.sigmoid(beta * x)

    With `grad=True` the gradient is derived from the function, as the op NAME_grad. `grad` may also name an op.
    """

    def decorate(function: Function) -> Op:
        op_name = name if isinstance(name, str) else name_of(function)
        with naming(f"elementwise {op_name}"):
            if op_name == "<lambda>":
                raise InvalidArgumentError('a lambda has no name; write phi.elementwise("name")(lambda x: ...)')
            served = as_dtypes(dtypes)
            check_computable(**{f"dtypes[{at}]": dtype for at, dtype in enumerate(served)})
            math = ScalarFunction(function)
            _try_tracing(math, served[0])
        with all_or_nothing():
            op = _register_forward(op_name, math, served, grad, replace)
            if grad is True:
                _register_gradient(op, math, served, replace)
            else:
                _forget_derived(_gradient_name(op_name))
            return op

    return decorate(name) if callable(name) else decorate


def _try_tracing(math: ScalarFunction, dtype: DataType) -> None:
    """Any other error may come of these dtypes, or of a name that is defined later. A call will meet it again."""
    arguments = dict.fromkeys(math.inputs, Input(dtype, True)) | math.defaults
    arguments |= dict.fromkeys(math.numbers, Input(DataType.FLOAT64, False))
    try:
        if len(arguments) == len(math.signature.parameters):
            Functor(math.body()).trace(dtype.arithmetic_type, arguments)
    except UntraceableError:
        raise
    except Exception:
        return


def _gradient_name(name: str) -> str:
    return f"{name}_grad"


def _forget_derived(name: str) -> None:
    """It is the gradient of an earlier definition."""
    for op in registered():
        if op.name == name and op in _derived:
            unregister(op)


def _register_forward(name: str, math: ScalarFunction, dtypes: tuple[DataType, ...], grad: Grad, replace: bool) -> Op:
    functor = math.first_traces.functor(math.body())

    def infer(*by_position: TensorMeta, **by_name: Any) -> TensorMeta:
        arguments = math.defaults | dict(zip(math.inputs, by_position, strict=False)) | by_name
        metas = {each: arguments[each] for each in math.inputs}
        check_computable(**{each: meta.dtype for each, meta in metas.items()})
        dims, dtype = _broadcast({each: meta.dims for each, meta in metas.items()}), promoted_dtype([*metas.values()])
        if dtype in dtypes and _gives_a_condition(functor, math, arguments, dtype):
            dtype = DataType.BOOL
        return in_order_of(metas.values(), dims, dtype)

    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Value | Complex) for each in (*args, *kwargs.values())):
            return math.function(*args, **kwargs)
        return run(name, *args, **kwargs)

    grad_name = _gradient_name(name) if grad is True else grad.name if isinstance(grad, Op) else grad or None
    options = {"inplace": {"out": math.inputs[0]}, "pointwise": True, "grad": grad_name, "replace": replace}
    op = _register(name, math, infer, math.signature, functor, dtypes, _over_the_output, options)
    op.on_call = call
    op.__doc__ = f"{name}{inspect.signature(math.function)}\n\n{inspect.getdoc(math.function) or ''}".strip()
    return op


def _register_gradient(forward: Op, math: ScalarFunction, dtypes: tuple[DataType, ...], replace: bool) -> None:
    floats = tuple(dtype for dtype in dtypes if dtype.is_floating)
    with naming(f"elementwise {forward.name}"):
        if not floats or any(dtype.is_complex for dtype in dtypes):
            raise InvalidArgumentError(f"grad=True is for real floats, but its dtypes are {', '.join(dtypes)}")
        gradient = Gradient(math, forward.function)

    def infer(**by_name: Any) -> tuple[TensorMeta | None, ...]:
        return gradient.infer(**by_name)

    name, options = _gradient_name(forward.name), {"outputs": gradient.outputs, "replace": replace}
    _derived.add(
        _register(name, math, infer, gradient.signature, gradient.functor(), floats, gradient.over_dout, options)
    )


def _register(
    name: str,
    math: ScalarFunction,
    infer: Function,
    signature: inspect.Signature,
    functor: Functor,
    dtypes: tuple[DataType, ...],
    view: View,
    options: dict[str, Any],
) -> Op:
    functools.update_wrapper(infer, math.function, updated=())
    infer.__dict__["__signature__"], infer.__annotations__ = signature, math.annotations
    for op, kernels in registered().items():
        if op.name == name:
            for kernel in set(kernels).intersection(_generated.get(op, ())):
                unregister(kernel)
    op = register_op(name, **options, key=math.inputs, check_number=_check_number)(infer)
    earlier = registered()[op]
    register_family(name, functor, dtypes, view)
    _generated[op] = weakref.WeakSet(kernel for kernel in registered()[op] if kernel not in earlier)
    return op


def _broadcast(shapes: Mapping[str, Dims]) -> Dims:
    rank = max(map(len, shapes.values()))
    sizes = [set(each) - {1} for each in zip(*((1,) * (rank - len(d)) + d for d in shapes.values()), strict=True)]
    if any(len(each) > 1 for each in sizes):
        raise InvalidArgumentError(
            f"{' and '.join(f'{name} {dims}' for name, dims in shapes.items())} do not broadcast"
        )
    return tuple(min(each, default=1) for each in sizes)


def _gives_a_condition(functor: Functor, math: ScalarFunction, arguments: dict[str, Any], dtype: DataType) -> bool:
    traced = dict(arguments)
    for name, value in arguments.items():
        if name in math.inputs:
            traced[name] = Input(value.dtype, not isinstance(value, NumberMeta))
        elif name in math.numbers:
            traced[name] = Input(DataType.FLOAT64, False)
        elif not _is_hashable(value):
            raise InvalidArgumentError(f"{name} is a {type(value).__name__}, which can change; annotate it as a tuple")
    program = functor.trace(dtype.arithmetic_type, traced)
    return program.instructions[program.outputs[0][1]].dtype is DataType.BOOL


def _is_hashable(value: object) -> bool:
    return all(map(_is_hashable, value)) if isinstance(value, tuple) else isinstance(value, Hashable)


def _over_the_output(binding: Binding) -> Binding:
    out = binding.outputs.get("out")
    return restated(binding, out.meta.dims, binding.lead.dtype, {}) if out else binding


def _check_number(name: str, number: Any, dtype: DataType) -> None:
    if type(number) is float and not dtype.real_type.is_floating:
        if not number.is_integer():
            raise InvalidArgumentError(f"{name} is {number}, but the call is in {dtype}; expected a whole number")
        number = int(number)
    check_integer_fits(name, number, dtype)
