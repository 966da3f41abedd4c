"""The gradient op that `@phi.elementwise(grad=True)` derives: its signature, its shape inference and its math."""

import inspect
from collections.abc import Callable
from typing import Any

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.strides import broadcast_strides, memory_order, packed
from phi.functor import Functor, Value
from phi.kernels.derivative import derivative
from phi.kernels.scalar_function import ScalarFunction
from phi.kernels.strided.family import meta_of, restated
from phi.ops.arithmetic_schema import check_computable, check_tensor
from phi.registry.key import promoted_dtype
from phi.registry.prepared import Binding


class Gradient:
    """It takes the function's inputs, `dout` and its attributes, and gives `dNAME` for each input."""

    def __init__(self, math: ScalarFunction, forward: Callable[..., TensorMeta]) -> None:
        self._math, self._forward = math, forward
        self.outputs = tuple(f"d{name}" for name in math.inputs)
        if taken := math.signature.parameters.keys() & {"dout", *self.outputs}:
            raise InvalidArgumentError(f"grad=True needs the name {min(taken)} for a gradient; rename that parameter")
        parameters = list(math.signature.parameters.values())
        parameters.insert(len(math.inputs), inspect.Parameter("dout", inspect.Parameter.POSITIONAL_OR_KEYWORD))
        self.signature = inspect.Signature(parameters)

    def infer(self, dout: TensorMeta, **arguments: Any) -> tuple[TensorMeta | None, ...]:
        check_tensor(dout=dout)
        check_computable(dout=dout.dtype)
        out = self._forward(**arguments)
        if dout.dims != out.dims or not dout.dtype.is_floating:
            raise InvalidArgumentError(f"dout is {dout.dtype} {dout.dims}; expected floats with dims {out.dims}")
        return tuple(_gradient_of(arguments[name], dout) for name in self._math.inputs)

    def functor(self) -> Functor:
        forward = self._math.body()

        def body(dout: Value, **arguments: Any) -> dict[str, Value | None]:
            out = forward(**arguments)["out"]
            return {
                output: dout * (derivative(out, x) if isinstance(out, Value) else 0) if _varies(x) else None
                for output, x in zip(self.outputs, map(arguments.__getitem__, self._math.inputs), strict=True)
            }

        body.__dict__.update(__signature__=self.signature, __wrapped__=self._math.function)
        return self._math.first_traces.functor(body)

    def over_dout(self, binding: Binding) -> Binding:
        """A loop sums each gradient over the dimensions that its input lacks."""
        dtype = promoted_dtype([meta_of(binding, name) for name in self._math.inputs])
        return restated(binding, meta_of(binding, "dout").dims, dtype, {})


def _varies(x: Value) -> bool:
    return x.instruction.per_element and x.instruction.dtype is not DataType.BOOL


def _gradient_of(x: TensorMeta, dout: TensorMeta) -> TensorMeta | None:
    """In its input's memory order, which autograd would otherwise copy it into; failing that, in dout's."""
    if isinstance(x, NumberMeta) or not x.dtype.is_floating:
        return None
    lacking = len(dout.dims) - len(x.dims)
    order = memory_order(dout.dims, [broadcast_strides(x.dims, x.strides, dout.dims), dout.strides])
    return TensorMeta(x.dims, x.dtype, dout.place, packed((1,) * lacking + x.dims, order)[lacking:])
