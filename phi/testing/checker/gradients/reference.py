"""The gradients that a forward reference implies."""

import math
from collections.abc import Callable, Iterator

import torch

from phi.core.dtype import dtype_of
from phi.core.place import Place
from phi.testing.calls.samples import Arguments, tensors_by_name, tensors_in
from phi.testing.checker.gradients.differences import IsRandom, finite_differences
from phi.testing.checker.gradients.names import GRAD, SLACK, parts_of
from phi.testing.checker.guarded import Outputs
from phi.testing.checker.references import NoAnswer, Reference, TorchReference, in_both_precisions
from phi.testing.checker.values.tolerances import TOLERANCES, tolerance_of

_NARROW = 3  # a norm of a row this short hardly depends on it
_ROUNDING = 1 / 3  # of a half type's tolerance: about one unit in its last place


class GradientReference:
    """Autograd of the forward reference; or finite differences, for the inputs that autograd does not reach.

    An answer also has the forward pass's outputs.
    """

    def __init__(
        self, forward: Reference, uses_autograd: bool = True, stops_gradients: Callable[[], bool] = bool
    ) -> None:
        """`stops_gradients` tells, once the forward pass has run, whether its slope is not meant to be its gradient."""
        self._forward, self._stops_gradients = forward, stops_gradients
        self._differentiable = forward if uses_autograd and isinstance(forward, TorchReference) else None
        self._methods: dict[str, None] = {}
        self._randomness: str | None = None

    @property
    def name(self) -> str:
        return f"{' and '.join(sorted(self._methods)) or 'the gradient'} of {self._forward.name}"

    def answers(self, arguments: Arguments, place: Place) -> Iterator[Outputs]:
        forward, upstream, wanted = parts_of(arguments)
        others = in_both_precisions(self._by_autograd, arguments, place) if self._differentiable else iter(())
        try:
            first = next(others, {})
        except NoAnswer:  # as with NumPy inside, which refuses a tensor that requires grad
            first = {}
        unreached = [name for name in wanted if name + GRAD not in first]
        if len(unreached) < len(wanted):
            self._methods["autograd"] = None
        estimates = self._by_differences(forward, upstream, unreached, place) if unreached else {}
        yield _with_slack(estimates | first, arguments)
        if first and unreached:  # the reference may have detached them on purpose
            inputs = tensors_by_name(forward)
            yield {name + GRAD: torch.zeros_like(inputs[name]) for name in unreached}
        yield from others

    def _by_differences(self, forward: Arguments, upstream: Arguments, inputs: list[str], place: Place) -> Outputs:
        if self._randomness is not None:  # once seen, since a small call may repeat itself by chance
            raise NoAnswer(self._randomness)
        try:
            estimates = finite_differences(self._forward, forward, upstream, inputs, place)
        except IsRandom as reason:
            self._randomness = str(reason)
            raise
        if self._stops_gradients():
            raise NoAnswer("its function has a stop_gradient, which finite differences cannot follow")
        self._methods["finite differences"] = None
        return estimates

    def _by_autograd(self, arguments: Arguments) -> Outputs:
        """Nothing, if an output that has an upstream gradient has no history."""
        assert self._differentiable is not None
        forward, upstream, wanted = parts_of(arguments)
        leaves = [tensors_by_name(forward)[name].requires_grad_() for name in wanted]
        with torch.enable_grad():
            outputs = self._differentiable.results(forward)
            # An output that no wanted input bears on has no history either.
            traced = [name for name in upstream if name in outputs and outputs[name].requires_grad]
            if not traced or any(name not in outputs or outputs[name].shape != x.shape for name, x in upstream.items()):
                return {}
            if len(traced) < len(upstream) and self._is_detached(forward, upstream):
                return {}
            total = sum((outputs[name] * upstream[name].to(outputs[name].device)).sum() for name in traced)
            found = torch.autograd.grad(total, leaves, allow_unused=True)  # type: ignore[arg-type]
        return outputs | {name + GRAD: each for name, each in zip(wanted, found, strict=True) if each is not None}

    def _is_detached(self, forward: Arguments, upstream: Arguments) -> bool:
        """Whether an output has no history even when all inputs require grad."""
        assert self._differentiable is not None
        for tensor in tensors_in(forward):
            tensor.requires_grad_(tensor.is_floating_point())
        outputs = self._differentiable.results(forward)
        return not all(outputs[name].requires_grad for name in upstream)


def _with_slack(answer: Outputs, arguments: Arguments) -> Outputs:
    """A gradient is a sum of terms that may cancel, and a kernel may work from outputs that it has rounded."""
    forward, upstream, wanted = parts_of(arguments)
    floats = [each for each in tensors_in(forward) if each.is_floating_point()]
    coarsest = max((each.dtype for each in (*floats, *upstream.values())), key=tolerance_of)
    rounding = tolerance_of(coarsest) * _ROUNDING
    incoming = max(map(_largest, upstream.values()))
    everywhere = incoming * (TOLERANCES[dtype_of(coarsest).compute_type] + rounding * _gain_of_narrow_rows(floats[0]))
    for name in (name + GRAD for name in wanted):
        slack = answer.get(name + SLACK, torch.zeros(answer[name].shape, dtype=torch.float64))
        slack = slack + everywhere + rounding * _largest(answer[name])
        for output, gradient in upstream.items():
            size = answer[output].double().abs()
            overflows = size.isfinite() & (size > torch.finfo(gradient.dtype).max)
            if gradient.shape == slack.shape:
                slack += rounding * size.nan_to_num(0).clamp(max=1) * gradient.double().abs()
            slack.masked_fill_(overflows if gradient.shape == slack.shape else overflows.any(), math.inf)
        answer[name + SLACK] = slack
    return answer


def _largest(tensor: torch.Tensor) -> float:
    return tensor.double().abs().nan_to_num(0, 0, 0).max().item() if tensor.numel() else 0


def _gain_of_narrow_rows(x: torch.Tensor) -> float:
    """By which a norm would scale the terms that cancel in its gradient; 0 if the rows are wider."""
    if not x.numel() or math.prod(x.shape[-1:]) > _NARROW:
        return 0
    rows = torch.atleast_1d(x).double()
    spread = rows.std(-1, correction=0) if rows.shape[-1] > 1 else rows.abs()
    return float((1 / spread.nan_to_num(1).min()).clamp(1, 1000))
