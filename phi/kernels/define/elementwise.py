"""`@phi.elementwise`: a whole op, with all of its kernels, from one function over scalars."""

import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, overload

from phi.core.dtype import FLOAT_TYPES, DataType, check_computable
from phi.core.errors import InvalidArgumentError, naming
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.strides import Dims
from phi.functor import Functor, Input
from phi.kernels.define.family import register_family
from phi.kernels.define.gradient import DerivedGradient
from phi.kernels.define.inference import check_integer_fits, declared, in_order_of, restated
from phi.kernels.define.scalar_function import ScalarFunction
from phi.kernels.lowering.functor_call import Align
from phi.registry.define.kernel import DataTypes, Kernel, as_dtypes
from phi.registry.define.key import promoted_dtype
from phi.registry.define.op import Names, Op
from phi.registry.define.prepared import Binding
from phi.registry.define.source import name_of
from phi.registry.define.table import all_or_nothing, register_op, registered, unregister

Function = Callable[..., Any]
Grad = str | Op | bool | None

# For each op, the kernels that were made from its function. Hand-written ones outlive a new definition, as for any op.
_generated: weakref.WeakKeyDictionary[Op, weakref.WeakSet[Kernel]] = weakref.WeakKeyDictionary()
_derived: weakref.WeakSet[Op] = weakref.WeakSet()


@overload
def elementwise(function: Function, /) -> Op: ...
@overload
def elementwise(
    name: str | None = None,
    *,
    dtypes: DataTypes = FLOAT_TYPES,
    grad: Grad = None,
    outputs: Names | None = None,
    replace: bool = False,
) -> Callable[[Function], Op]: ...
def elementwise(
    name: Function | str | None = None,
    *,
    dtypes: DataTypes = FLOAT_TYPES,
    grad: Grad = None,
    outputs: Names | None = None,
    replace: bool = False,
) -> Op | Callable[[Function], Op]:
    """Register an op that applies a function of `phi.functor`'s language to each element.

    Positional parameters are tensors, which broadcast and promote as in torch. One that defaults to None is optional.
    Keyword-only ones are attributes. A float attribute may change on every call; any other is a Python value, on which
    the function may branch. It returns one value, or a dict of named outputs. `outputs` lists those, if they differ
    from call to call. Calling the result runs the op, or inside another such function, the math.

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
            math = ScalarFunction(function, served[0], outputs)
        with all_or_nothing():
            op = _register_forward(op_name, math, served, grad, replace)
            if grad is True:
                _register_gradient(op, math, served, replace)
            else:
                _forget_derived(_gradient_name(op_name))
            return op

    return decorate(name) if callable(name) else decorate


def _gradient_name(name: str) -> str:
    return f"{name}_grad"


def _forget_derived(name: str) -> None:
    """It is the gradient of an earlier definition."""
    for op in registered():
        if op.name == name and op in _derived:
            unregister(op)


def _register_forward(name: str, math: ScalarFunction, dtypes: tuple[DataType, ...], grad: Grad, replace: bool) -> Op:
    def infer(*by_position: TensorMeta, **by_name: Any) -> TensorMeta | tuple[TensorMeta | None, ...] | None:
        arguments = dict.fromkeys(math.optional) | math.defaults | dict(zip(math.inputs, by_position, strict=False))
        arguments |= by_name
        metas: dict[str, Any] = {each: arguments[each] for each in math.inputs if arguments[each] is not None}
        check_computable(**{each: meta.dtype for each, meta in metas.items()})
        dims, dtype = _broadcast({each: meta.dims for each, meta in metas.items()}), promoted_dtype([*metas.values()])
        types = _result_types(math, arguments, dtype) if dtype in dtypes else dict.fromkeys(math.outputs, dtype)
        results = [in_order_of(metas.values(), dims, types[each]) if each in types else None for each in math.outputs]
        return tuple(results) if len(results) > 1 else results[0]

    def inlined(*args: Any, **kwargs: Any) -> Any:
        result = math.function(*args, **kwargs)
        if not isinstance(result, Mapping):
            return result
        return op.result_type._make(map(result.get, op.outputs)) if len(op.outputs) > 1 else result[op.outputs[0]]

    grad_name = _gradient_name(name) if grad is True else grad.name if isinstance(grad, Op) else grad or None
    options: dict[str, Any] = {"inplace": {math.outputs[0]: math.inputs[0]}, "pointwise": True, "grad": grad_name}
    options |= {"outputs": math.outputs, "replace": replace}
    inference = declared(infer, math.function, math.signature, math.annotations)
    op = _register(name, inference, math.functor, dtypes, _over_the_outputs, math.inputs, **options)
    op.inlined = inlined
    op.__doc__ = f"{name}{inspect.signature(math.function)}\n\n{inspect.getdoc(math.function) or ''}".strip()
    return op


def _register_gradient(forward: Op, math: ScalarFunction, dtypes: tuple[DataType, ...], replace: bool) -> None:
    floats = tuple(dtype for dtype in dtypes if dtype.is_floating)
    with naming(f"elementwise {forward.name}"):
        if not floats or any(dtype.is_complex for dtype in dtypes):
            raise InvalidArgumentError(f"grad=True is for real floats, but its dtypes are {', '.join(dtypes)}")
        gradient = DerivedGradient(forward, math.functor, _over_the_outputs, "d")
    name, options = _gradient_name(forward.name), {"outputs": tuple(gradient.outgoing.values()), "replace": replace}
    op = _register(name, gradient.inference(), gradient.functor(), floats, gradient.view, math.inputs, 1, **options)
    _derived.add(op)


def _register(
    name: str,
    inference: Function,
    functor: Functor,
    dtypes: tuple[DataType, ...],
    view: Align,
    key: tuple[str, ...],
    order: int = 0,
    **options: Any,
) -> Op:
    for op, kernels in registered().items():
        if op.name == name:
            for kernel in set(kernels).intersection(_generated.get(op, ())):
                unregister(kernel)
    op = register_op(name, **options, key=key, check_number=_check_number)(inference)
    earlier = registered()[op]
    register_family(name, functor, dtypes, view, order=order)
    _generated[op] = weakref.WeakSet(kernel for kernel in registered()[op] if kernel not in earlier)
    return op


def _broadcast(shapes: Mapping[str, Dims]) -> Dims:
    result = [1] * max(map(len, shapes.values()))
    for dims in shapes.values():
        for axis, size in enumerate(dims, start=-len(dims)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise InvalidArgumentError(
                    f"{' and '.join(f'{name} {dims}' for name, dims in shapes.items())} do not broadcast"
                )
    return tuple(result)


def _result_types(math: ScalarFunction, arguments: dict[str, Any], dtype: DataType) -> dict[str, DataType]:
    """That of the call, but for a condition, and for a result whose last step is `round_to`."""
    traced = dict(arguments)
    for name, value in arguments.items():
        if name in math.inputs:
            traced[name] = value and Input(value.dtype, not isinstance(value, NumberMeta))
        elif name in math.numbers:
            traced[name] = Input(DataType.FLOAT64, False)
        elif not _is_hashable(value):
            raise InvalidArgumentError(f"{name} is a {type(value).__name__}, which can change; annotate it as a tuple")
    graph = math.functor.graph(dtype.arithmetic_type, traced)
    results = {name: graph.instructions[at] for name, at in graph.outputs}
    return {
        name: DataType(node.text) if node.operation == "round" else node.dtype if node.dtype is DataType.BOOL else dtype
        for name, node in results.items()
    }


def _over_the_outputs(binding: Binding) -> Binding:
    out = next(iter(binding.outputs.values()), None)
    return restated(binding, out.meta.dims, binding.lead.dtype, {}) if out else binding


def _is_hashable(value: object) -> bool:
    return all(map(_is_hashable, value)) if isinstance(value, tuple) else isinstance(value, Hashable)


def _check_number(name: str, number: Any, dtype: DataType) -> None:
    if type(number) is float and not dtype.real_type.is_floating:
        if not number.is_integer():
            raise InvalidArgumentError(f"{name} is {number}, but the call is in {dtype}; expected a whole number")
        number = int(number)
    check_integer_fits(name, number, dtype)
