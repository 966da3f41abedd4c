"""Register the op of a user's function, with its kernels and its gradient."""

import copy
import inspect
import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from phi.compiler.rows import ROW_VALUES, Role
from phi.core.dtype import DataType, check_computable
from phi.core.errors import InvalidArgumentError, naming
from phi.core.meta import TensorMeta
from phi.functor import Functor, Value
from phi.kernels.define.family import register_family
from phi.kernels.define.gradient import DerivedGradient
from phi.kernels.define.inference import check_integer_fits, declared
from phi.kernels.define.row_function import RowFunction
from phi.kernels.define.scalar_function import ScalarFunction
from phi.kernels.lowering.functor_call import Align
from phi.registry.define.kernel import DataTypes, Kernel, as_dtypes
from phi.registry.define.op import Names, Op
from phi.registry.define.source import name_of
from phi.registry.define.table import all_or_nothing, defined_apart, register_op, registered, unregister

Function = Callable[..., Any]
Grad = str | Op | bool | None

# For each op, the kernels that were made from its function. Hand-written ones outlive a new definition, as for any op.
_generated: weakref.WeakKeyDictionary[Op, weakref.WeakSet[Kernel]] = weakref.WeakKeyDictionary()


class Options(NamedTuple):
    """Those of a decorator."""

    name: str | None
    dtypes: DataTypes
    grad: Grad
    outputs: Names | None
    replace: bool
    yields: bool
    saves: Mapping[str, Names] | None = None
    recomputes: bool = False


def register_function(decorator: str, kind: type[ScalarFunction], options: Options, function: Function) -> Op:
    name = name_of(function) if options.name is None else options.name
    with naming(f"{decorator} {name}"):
        if name == "<lambda>":
            raise InvalidArgumentError(f'a lambda has no name; write phi.{decorator}("name")(lambda x: ...)')
        dtypes = as_dtypes(options.dtypes)
        check_computable(**{f"dtypes[{at}]": dtype for at, dtype in enumerate(dtypes)})
        if kind is RowFunction and not all(dtype.is_floating for dtype in dtypes):
            raise InvalidArgumentError(f"it is for real floats, but its dtypes are {', '.join(dtypes)}")
        if options.saves is not None and not (options.grad is True and isinstance(options.saves, Mapping)):
            raise InvalidArgumentError("saves= goes with grad=True, and is a dict such as {'total': ('x', 'residual')}")
        math = kind(function, dtypes[0], options.outputs)
    with all_or_nothing():
        if all(op.name != name for op in registered()):  # one that was unregistered has left its gradient
            _forget_derived(_gradient_name(name))
        op = _register_forward(name, math, dtypes, options, math.outputs)
        if options.grad is True:
            _register_gradient(decorator, op, math, dtypes, options)
        else:
            _forget_derived(_gradient_name(name))
        return op


def _gradient_name(name: str) -> str:
    return f"{name}_grad"


def _forget_derived(name: str) -> None:
    """It is the gradient of an earlier definition."""
    for op in registered():
        if op.name == name and op.gradient_of is not None:
            unregister(op)


def _register_forward(
    name: str, math: ScalarFunction, dtypes: tuple[DataType, ...], given: Options, outputs: tuple[str, ...]
) -> Op:
    def infer(*by_position: TensorMeta, **by_name: Any) -> TensorMeta | tuple[TensorMeta | None, ...] | None:
        arguments = dict.fromkeys(math.optional) | math.defaults | dict(zip(math.inputs, by_position, strict=False))
        arguments |= by_name
        check_computable(**{each: meta.dtype for each in math.inputs if (meta := arguments[each]) is not None})
        results = tuple(map(math.infer(arguments, dtypes.__contains__).get, outputs))
        return results if len(results) > 1 else results[0]

    def inlined(*args: Any, **kwargs: Any) -> Any:
        given = math.signature.bind(*args, **kwargs).arguments
        result = math.function(**{key: _passed_on(each, math.roles.get(key)) for key, each in given.items()})
        if not isinstance(result, Mapping):
            return result
        return op.result_type._make(map(result.get, op.outputs)) if len(op.outputs) > 1 else result[op.outputs[0]]

    grad = given.grad
    grad_name = _gradient_name(name) if grad is True else grad.name if isinstance(grad, Op) else grad or None
    saved = [each for each in outputs if each in (given.saves or ()) or each not in math.outputs]
    options: dict[str, Any] = {"outputs": outputs, "grad": grad_name, "grad_names": {each: each for each in saved}}
    options |= {"inplace": {outputs[0]: math.inputs[0]} if math.may_run_in_place else None}
    options |= {"pointwise": math.functor.roles is None, "replace": given.replace, "yields": given.yields}
    inference = declared(infer, math.function, math.signature, math.annotations)
    op = _register(name, inference, math.functor, dtypes, math.view, math.key, **options)
    op.inlined, op.twins, op.unread_by, op.math = inlined, math.twins, math.unread_by, math
    op.__doc__ = f"{name}{inspect.signature(math.function)}\n\n{inspect.getdoc(math.function) or ''}".strip()
    return op


def _passed_on(argument: Any, role: Role | None) -> Any:
    """The other op may round to its input's dtype, which a computed value does not have."""
    if not isinstance(argument, Value) or argument.is_input:
        return argument
    passed = copy.copy(argument)
    passed.stands_for_input = True
    if role is Role.PER_ROW:  # which lines it up with its row
        passed.last_dim = None
    return passed


def _register_gradient(
    decorator: str, forward: Op, math: ScalarFunction, dtypes: tuple[DataType, ...], given: Options
) -> None:
    """Under autograd a call over rows goes to the op's saving form, which has the rows' reductions as one more output.

    No name reaches that form, so the op that users see, export or write kernels for has no such output. The saved
    values only spare work. Where they are missing, as in a second derivative, they are computed again.
    """
    floats = tuple(dtype for dtype in dtypes if dtype.is_floating)
    if isinstance(math, RowFunction):
        register = partial(_register_forward, forward.name, math, dtypes, given, (*math.outputs, ROW_VALUES))
        forward.saving = cache(partial(defined_apart, forward.name, register))
        forward.recomputes = given.recomputes
    with naming(f"{decorator} {forward.name}"):
        if not floats or any(dtype.is_complex for dtype in dtypes):
            raise InvalidArgumentError(f"grad=True is for real floats, but its dtypes are {', '.join(dtypes)}")
        gradient = DerivedGradient(forward, math.functor, math.view, "d", given.saves)
    name, functor = _gradient_name(forward.name), gradient.functor()
    options: dict[str, Any] = {"outputs": tuple(gradient.outgoing.values()), "meta_only": gradient.unread}
    options |= {"replace": given.replace, "yields": given.yields}
    op = _register(name, gradient.inference(), functor, floats, gradient.view, math.key, 1, **options)
    op.math, op.gradient_of = math, forward
    if isinstance(math, RowFunction):
        math.gradient = functor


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
    add_kernels = partial(register_family, name, functor, dtypes, view, order=order)
    return register_generated(name, inference, add_kernels, **options, key=key, check_number=_check_number)


def register_generated(name: str, inference: Function, add_kernels: Callable[[], None], **options: Any) -> Op:
    """An op with kernels that are made from a function. Those of an earlier definition go."""
    for op, kernels in registered().items():
        if op.name == name:
            for kernel in set(kernels).intersection(_generated.get(op, ())):
                unregister(kernel)
    op = register_op(name, **options)(inference)
    earlier = registered()[op]
    add_kernels()
    _generated[op] = weakref.WeakSet(kernel for kernel in registered()[op] if kernel not in earlier)
    return op


def _check_number(name: str, number: Any, dtype: DataType) -> None:
    if type(number) is float and not dtype.real_type.is_floating:
        if not number.is_integer():
            raise InvalidArgumentError(f"{name} is {number}, but the call is in {dtype}; expected a whole number")
        number = int(number)
    check_integer_fits(name, number, dtype)
