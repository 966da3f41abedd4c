"""Several plain `Linear`s as one node of autograd: those of one input, or all three of a gated MLP.

A small model's step is bound by the host, where a node costs as much as a kernel's launch.
torch makes four nodes for each, and then adds up their gradients of the input. Here the products themselves do that.
Each function gives None, with nothing done, unless nobody can tell that the modules are not called.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from phi.core.torch_internals import autocast_is_on
from phi.interop.autograd import without_functorch
from phi.patching.internals import is_plain_call, plain_weights
from phi.registry.run import run

Tensor = torch.Tensor
Gate = tuple[str, dict[str, str]]  # an op and its attributes


def project(x: Any, *linears: Any) -> tuple[Tensor, ...] | None:
    tensors = _weights_and_biases(x, linears)
    return tensors and _project(x, *tensors)  # type: ignore[no-any-return]


def project_gate_and_project(x: Any, op: Gate, linears: Sequence[Any]) -> Tensor | None:
    """`down(op(gate(x), up(x)))`, for those three in this order, if all are trained and none has a bias."""
    match _weights_and_biases(x, linears):
        case [gate, None, up, None, down, None] if gate.requires_grad and up.requires_grad and down.requires_grad:
            return _gate(op, x, gate, up, down)  # type: ignore[no-any-return]
    return None


def _weights_and_biases(x: Any, linears: Sequence[Any]) -> Any:
    is_wanted = is_plain_call(x) and x.requires_grad and torch.is_grad_enabled() and not autocast_is_on()
    return plain_weights(linears) if is_wanted else None


def _plus_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """A backward pass may run under autocast, which skips ops in place."""
    return total.addmm(left, right) if autocast_is_on() else total.addmm_(left, right)


class _Projections(torch.autograd.Function):
    """It takes the input, and then each weight with its bias."""

    @staticmethod
    def forward(context: Any, x: Tensor, *tensors: Any) -> Any:
        weights, context.dims = tensors[::2], x.shape
        context.save_for_backward(x if any(context.needs_input_grad[1::2]) else None, *weights)
        context.set_materialize_grads(False)
        # With a bias the result is a view, which nobody could change in place.
        return tuple(
            functional.linear(x, weight) if bias is None else functional.linear(x, weight, bias).detach()
            for weight, bias in zip(weights, tensors[1::2])  # noqa: B905  (strict= costs time)
        )

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        (x, *weights), needs, dx, found = context.saved_tensors, context.needs_input_grad, None, list[Any]()
        rows = None if x is None else x.flatten(0, -2)
        for at, (weight, dout) in enumerate(zip(weights, gradients)):  # noqa: B905
            if dout is None:
                found += None, None
                continue
            dout = dout.flatten(0, -2)
            dx = dout.mm(weight) if dx is None else _plus_product(dx, dout, weight)
            found += dout.t().mm(rows) if needs[2 * at + 1] else None, dout.sum(0) if needs[2 * at + 2] else None
        return None if dx is None else dx.view(context.dims), *found


class _GatedProjections(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, op: Gate, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Any:
        context.op, hidden = op, _hidden(op, x.flatten(0, -2), gate, up)
        context.save_for_backward(x, gate, up, down, *hidden)
        return functional.linear(hidden[-1].view(*x.shape[:-1], down.shape[1]), down)

    @staticmethod
    def backward(context: Any, dout: Tensor) -> Any:
        (x, gate, up, down, *hidden), (op, options) = context.saved_tensors, context.op
        rows, dout = x.flatten(0, -2), dout.flatten(0, -2)
        # For a second derivative they need their history.
        *terms, product = _hidden(context.op, rows, gate, up) if torch.is_grad_enabled() else hidden
        dgate, dup = run(f"{op}_grad", *terms, dout.mm(down), **options)
        dx = _plus_product(dgate.mm(gate), dup, up)
        return None, dx.view(x.shape), dgate.t().mm(rows), dup.t().mm(rows), dout.t().mm(product)


def _hidden(op: Gate, rows: Tensor, gate: Tensor, up: Tensor) -> list[Tensor]:
    terms = functional.linear(rows, gate), functional.linear(rows, up)
    return [*terms, run(op[0], *terms, **op[1])]


_project, _gate = without_functorch(_Projections), without_functorch(_GatedProjections)
