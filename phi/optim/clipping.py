"""The norm of a model's grads and their clipping, apart from any optimizer."""

import warnings
from collections import Counter
from collections.abc import Iterable
from types import GeneratorType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from phi.core.dtensor import whole_of
from phi.core.errors import NonFiniteError, PhiError, UnsupportedError
from phi.core.memory.selected_rows import SelectedRows
from phi.core.support.grouping import grouped
from phi.core.tensor_list import unchecked_list
from phi.core.torch_internals import graph_break, increment_versions
from phi.ops.parts.optimizer_math import NORM_EPSILON
from phi.optim.ranks import IN_DOUBT, NormGroup, Spread, checked_norm_group, has_ranks
from phi.optim.step.batches import grad_of
from phi.optim.step.guards import beside
from phi.optim.step.inspection import check_steppable
from phi.optim.step.norm import GradNorm, Home
from phi.optim.views import identity_of, reachable, reachable_grads, sharding_of
from phi.registry.define.source import caller
from phi.registry.define.table import built_in
from phi.registry.run import stage

Params = torch.Tensor | Iterable[torch.Tensor]

# By the first param. Finding out about FSDP1 searches all of Python's objects.
_spreads: Any = WeakIdKeyDictionary()


class NonFiniteNormError(NonFiniteError, RuntimeError):
    """A `RuntimeError`, as in torch."""


@graph_break
def grad_norm(params: Params, *, norm_group: NormGroup = None) -> torch.Tensor:
    """The 2-norm of all the parameters' gradients, as a 0-d tensor. You can pass it to `step(grad_norm=...)`.

    It is float32, or float64 if any gradient is. It is summed across ranks in the same way as an optimizer's norm.
    """
    return _norm(_listed(params), checked_norm_group(norm_group), warns=True)


@graph_break
def clip_grad_norm_(
    parameters: Params,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    norm_group: NormGroup = None,
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` on phi's kernels, for use with any optimizer.

    It writes the gradients only if their norm is too large. The 2-norm is summed across ranks in the same way as an
    optimizer's norm.
    """
    params, max_norm, norm_group = _listed(parameters), float(max_norm), checked_norm_group(norm_group)
    if isinstance(parameters, GeneratorType) and not params:
        warnings.warn("`parameters` is an empty generator, so nothing is clipped", stacklevel=caller()[1])
    grads = [grad for grad in map(grad_of, params) if grad is not None]
    if float(norm_type) == 2:
        norm = _norm(params, norm_group, warns=False)
    elif norm_group:
        raise UnsupportedError(f"clip_grad_norm_: norm_group is for the 2-norm, but norm_type is {norm_type}")
    else:
        norm = torch.nn.utils.get_total_norm([_other_norm(grad, float(norm_type)) for grad in grads], norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise NonFiniteNormError(f"clip_grad_norm_: the grads' norm of order {norm_type} is non-finite: {norm.item()}")
    seen: Counter[int] = Counter()

    def call_of(grad: torch.Tensor) -> tuple[Any, ...]:
        """As in torch, a grad that is there twice is scaled twice."""
        identity = identity_of(grad)
        seen[identity] += 1
        return grad.device, grad.is_complex(), sharding_of(grad), seen[identity]

    with torch.no_grad():
        sparse = [grad for grad in grads if grad.is_sparse]
        dense = [grad.conj() if grad.is_conj() else grad for grad in grads if not grad.is_sparse]
        calls = [
            stage(built_in("merged_clip_"), {"x": reachable(each), "norm": beside(norm, key[0]), "max_norm": max_norm})
            for key, each in grouped(dense, call_of).items()
        ]
        # autograd lets a sparse grad share its values, even with a dense one. So it gets new ones, first.
        for grad in sparse:
            grad.data = grad * (max_norm / (norm.to(grad.device) + NORM_EPSILON)).clamp(max=1)
        increment_versions(sparse)
        for call in calls:
            call.run()
    return norm


def _other_norm(grad: torch.Tensor, order: float) -> torch.Tensor:
    values = SelectedRows(grad).summed()[1] if grad.is_sparse else grad.detach()
    values = values if values.numel() else values.new_zeros(1)
    return whole_of(torch.linalg.vector_norm(values, order, dtype=torch.promote_types(values.dtype, torch.float32)))


def _listed(params: Params) -> list[torch.Tensor]:
    return [params] if isinstance(params, torch.Tensor) else list(params)


@torch.no_grad()
def _norm(params: list[torch.Tensor], norm_group: Any, warns: bool) -> torch.Tensor:
    spread = _spread(params, norm_group, warns)
    having = [param for param in params if param.grad is not None]
    norm = GradNorm(any(param.dtype.to_real() is torch.float64 for param in having), spread)

    def home_of(param: torch.Tensor) -> tuple[Home, bool]:
        return Home(param.device, sharding_of(param), spread.fsdp_groups.get(id(param))), param.is_complex()

    try:
        for (home, _), each in grouped(params, home_of).items():
            each = [param for param in each if param.grad is not None]
            listed = (
                reachable_grads(list(map(grad_of, each)), each, [False] * len(each)) if each else unchecked_list([])
            )
            norm.include(home, listed, None)
        return norm.measure()
    except (PhiError, RuntimeError):
        for index, param in enumerate(params):
            try:
                if param.grad is not None:
                    check_steppable(param, param.grad)
            except PhiError as error:
                raise type(error)(f"param {index}: {error}") from None
        raise


def _spread(params: list[torch.Tensor], norm_group: Any, warns: bool) -> Spread:
    if norm_group is not None or not params or not has_ranks():
        return Spread(params, norm_group)
    spread: Spread | None = _spreads.get(params[0])
    if spread is None or not spread.serves(params):
        spread = _spreads[params[0]] = Spread(params, None)
    if warns and spread.is_in_doubt:
        warnings.warn(f"grad_norm {IN_DOUBT}", stacklevel=caller()[1])
        spread.is_in_doubt = False
    return spread
