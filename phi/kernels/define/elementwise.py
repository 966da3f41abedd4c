"""`@phi.elementwise`: a whole op, with all of its kernels, from one function over scalars."""

from collections.abc import Callable
from functools import partial
from typing import overload

from phi.core.dtype import FLOAT_TYPES
from phi.kernels.define.from_function import Function, Grad, Options, register_function
from phi.kernels.define.scalar_function import ScalarFunction
from phi.registry.define.kernel import DataTypes
from phi.registry.define.op import Names, Op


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
    yields: bool = False,
) -> Callable[[Function], Op]: ...
def elementwise(
    name: Function | str | None = None,
    *,
    dtypes: DataTypes = FLOAT_TYPES,
    grad: Grad = None,
    outputs: Names | None = None,
    replace: bool = False,
    yields: bool = False,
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
    options = Options(name if isinstance(name, str) else None, dtypes, grad, outputs, replace, yields)
    decorate = partial(register_function, "elementwise", ScalarFunction, options)
    return decorate(name) if callable(name) else decorate
