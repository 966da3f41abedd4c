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
    """Register an op, with all of its kernels, from a function of single elements.

        @phi.elementwise(grad=True)
        def swish(x, *, beta=1.0):
            return x * phi.functor.sigmoid(beta * x)

    Positional parameters are tensors, which broadcast and promote as in torch. Keyword-only ones are attributes. The
    function returns one value, or a dict of named outputs. The decorator returns the op, which you call on tensors.

    - `name`: the op's name. By default it is the function's.
    - `dtypes`: the dtypes that get kernels.
    - `grad`: True derives the gradient, as the op `NAME_grad`. It may also name a gradient op of your own. With None,
      an input that requires grad is refused.
    - `outputs`: all names that the dict can have, if they depend on an attribute.
    - `replace`, `yields`: as for `register_op`.
    """
    options = Options(name if isinstance(name, str) else None, dtypes, grad, outputs, replace, yields)
    decorate = partial(register_function, "elementwise", ScalarFunction, options)
    return decorate(name) if callable(name) else decorate
