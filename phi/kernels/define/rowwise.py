"""`@phi.rowwise`: a whole op, with all of its kernels, from one function over a row."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import overload

from phi.core.dtype import FLOAT_TYPES
from phi.kernels.define.from_function import Function, Grad, Options, register_function
from phi.kernels.define.row_function import RowFunction
from phi.registry.define.kernel import DataTypes
from phi.registry.define.op import Names, Op


@overload
def rowwise(function: Function, /) -> Op: ...


@overload
def rowwise(
    name: str | None = None,
    *,
    dtypes: DataTypes = FLOAT_TYPES,
    grad: Grad = None,
    outputs: Names | None = None,
    replace: bool = False,
    yields: bool = False,
    saves: Mapping[str, Names] | None = None,
    recomputes: bool = False,
) -> Callable[[Function], Op]: ...


def rowwise(
    name: Function | str | None = None,
    *,
    dtypes: DataTypes = FLOAT_TYPES,
    grad: Grad = None,
    outputs: Names | None = None,
    replace: bool = False,
    yields: bool = False,
    saves: Mapping[str, Names] | None = None,
    recomputes: bool = False,
) -> Op | Callable[[Function], Op]:
    """Register an op, with all of its kernels, from a function of one row. A row is the inputs' last dimension.

        @phi.rowwise(grad=True)
        def my_norm(x, weight, *, epsilon=1e-6):
            return x * phi.functor.rsqrt(phi.functor.mean(x * x) + epsilon) * weight

    The function may reduce along the row with `phi.functor.sum`, `mean`, `amax`, `amin` and `logsumexp`. The backward
    pass keeps the inputs and each row's reductions. The options are those of `elementwise`, and two more:

    - `saves`: `{"total": ("x", "residual")}` keeps the output `total` for the backward pass, in place of those inputs.
    - `recomputes`: the backward pass computes the reductions again, and does not keep them.
    """
    given = name if isinstance(name, str) else None
    options = Options(given, dtypes, grad, outputs, replace, yields, saves, recomputes)
    decorate = partial(register_function, "rowwise", RowFunction, options)
    return decorate(name) if callable(name) else decorate
