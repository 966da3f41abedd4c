"""Muon's iteration, which brings the singular values of each matrix in a stack near 1."""

import functools
from typing import Annotated

import torch
from pydantic import Field

from phi import functor as fn
from phi.core.flags import current_flags
from phi.kernels.define.elementwise import elementwise
from phi.registry.define.definition import Definition
from phi.registry.define.table import defined_apart
from phi.registry.run import dispatch

Coefficients = tuple[float, float, float]

_GRAM_FROM = 1.5  # the ratio of the sides from which steps on the Gram matrix take fewer operations
_FIRST_RUN, _LATER_RUNS = 2, 3  # steps between products with the stack. In longer runs, rounding errors would explode


def newton_schulz(
    stack: torch.Tensor, *, ns_coefficients: Coefficients, eps: float, ns_steps: Annotated[int, Field(lt=100)]
) -> torch.Tensor:
    """A CPU, and the compatible mode, keep torch's roundings. A tall matrix is never transposed."""
    norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp_(min=eps)
    if stack.is_cpu or current_flags().use_accuracy_compatible_kernel:
        return _as_in_torch(stack.div_(norms), ns_coefficients, ns_steps)
    return in_runs(dispatch(_divide_to_half(), (stack, norms), {}), ns_coefficients, ns_steps)


@functools.cache
def _divide_to_half() -> Definition:
    """torch's division takes three times as long when it converts."""

    def divide_to_half(x: fn.Value, y: fn.Value) -> fn.Value:
        return fn.round_to(x / y, "float16")

    return defined_apart("divide_to_half", lambda: elementwise(divide_to_half))


def _polynomial(gram: torch.Tensor, b: float, c: float) -> torch.Tensor:
    """With an `alpha` of 0, oneDNN's batched product forgets `beta`."""
    return torch.baddbmm(gram, gram, gram, beta=b, alpha=c) if c else gram * b


def _as_in_torch(stack: torch.Tensor, coefficients: Coefficients, steps: int) -> torch.Tensor:
    (a, b, c), is_tall = coefficients, stack.shape[1] > stack.shape[2]
    for _ in range(steps):
        gram = stack.mT @ stack if is_tall else stack @ stack.mT
        polynomial = _polynomial(gram, b, c)
        stack = torch.baddbmm(stack, *((stack, polynomial) if is_tall else (polynomial, stack)), beta=a)
    return stack


def in_runs(stack: torch.Tensor, coefficients: Coefficients, steps: int) -> torch.Tensor:
    """The same steps. Within a run they multiply only small squares, which takes the digits of float16."""
    (a, b, c), (_, rows, columns) = coefficients, stack.shape
    is_oblong, run = max(rows, columns) > _GRAM_FROM * min(rows, columns), _FIRST_RUN
    while steps > 0:
        length = min(run, steps) if is_oblong else 1
        gram, product = stack.mT @ stack if rows > columns else stack @ stack.mT, None
        for left in reversed(range(length)):
            factor = _polynomial(gram, b, c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor if product is None else factor @ product
            gram = factor @ gram @ factor.mT if left else gram
        assert product is not None
        stack = stack @ product.mT if rows > columns else product @ stack
        steps, run = steps - length, _LATER_RUNS
    return stack
