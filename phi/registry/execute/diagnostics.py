"""The errors and the warning by which the debugging flags speak. Each names the op, the argument and the line."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from phi.compiler.rows import ROW_VALUES
from phi.core.errors import CopyForbiddenError, FallbackWarning, NonFiniteError, NotFoundError
from phi.core.flags import Flags
from phi.registry.define.op import Op
from phi.registry.define.source import caller
from phi.registry.plan.route import Plan

_MOST_LINES = 12


def check_runnable(name: str, op: Op, plan: Plan, flags: Flags) -> None:
    if plan.kernel is None:
        raise no_kernel_error(name, plan)
    if flags.forbid_copies:
        _refuse_copies(name, plan)
    if plan.fallback:
        _warn_of_fallback(name, op, plan)


def no_kernel_error(name: str, plan: Plan) -> NotFoundError:
    inputs = "".join(
        f"\n  {argument}: {f'a list of {len(meta)}' if isinstance(meta, list) else meta}"
        for argument, meta in plan.inputs.items()
    )
    kernels = plan.rejections() or " the op has none"
    return NotFoundError(f"{name}: no kernel fits {plan.key}:{kernels}\nThe call is at {caller()[0]}, with{inputs}")


def _refuse_copies(name: str, plan: Plan) -> None:
    assert plan.kernel is not None
    if copies := [transform for transform in plan.transforms if transform.target.numel > 1]:
        lines = "".join(
            f"\n  {copy.argument}: {copy.kind}, {copy.nbytes} bytes: {copy.reason}\n    to avoid it, {copy.advice}"
            for copy in copies[:_MOST_LINES]
        )
        more = f"\n  and {len(copies) - _MOST_LINES} more" if len(copies) > _MOST_LINES else ""
        raise CopyForbiddenError(
            f"{name}: forbid_copies is on, but the call at {caller()[0]} needs copies for {plan.kernel.name}:"
            f"{lines}{more}"
        )


def _warn_of_fallback(name: str, op: Op, plan: Plan) -> None:
    assert plan.kernel is not None
    if plan.key.dtype not in op.warned_fallbacks:
        line, level = caller()
        moved = ", ".join(list(dict.fromkeys(each.argument for each in plan.transforms))[:_MOST_LINES])
        warnings.warn(
            f"{name}: no GPU kernel fits {plan.key}, so it falls back to the CPU kernel {plan.kernel.name}, "
            f"with copies both ways ({moved}), in the call at {line}{plan.rejections()}",
            FallbackWarning,
            stacklevel=level,
        )
        op.warned_fallbacks.add(plan.key.dtype)


def check_finite(name: str, plan: Plan, tensors: Sequence[Any]) -> None:
    assert plan.kernel is not None
    route = plan.route
    outputs = {name: at for name, at in route.written.items() if name != ROW_VALUES}
    for output, position in outputs.items():
        if (bad := _non_finite(tensors[position])).any():
            first = tuple(bad.nonzero()[0].tolist())
            read = route.read.items()
            written = set(outputs.values())
            kept = [(each, tensors[at]) for each, at in read if at not in written]
            sources = [each for each, x in kept if isinstance(x, torch.Tensor) and _non_finite(x).any()]
            origin = f"; so does the input {', '.join(sources[:_MOST_LINES])}" if sources else ""
            raise NonFiniteError(
                f"{name}: {output} holds NaN or inf, in the call at {caller()[0]}: {int(bad.sum())} of its "
                f"{bad.numel()} elements from the kernel {plan.kernel.name}, the first at {first}{origin}"
            )


def _non_finite(tensor: torch.Tensor) -> torch.Tensor:
    return ~(tensor.float() if tensor.itemsize == 1 else tensor).isfinite()  # not every 8-bit float has isfinite
