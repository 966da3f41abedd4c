"""Compare a layer's values and gradients with a formula's, on random numbers that are not the user's."""

from collections.abc import Callable, Sequence

import torch

from phi.core.torch_internals import version_of
from phi.nn.arguments import FLOATS
from phi.patching.swap import Refusal

Tensor = torch.Tensor
_TOLERANCE = 3e-6  # some units of float32's rounding, for a whole tensor


class Draws:
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, dims: Sequence[int], scale: float = 1, dtype: torch.dtype = torch.float32) -> Tensor:
        """Their mean is not 0, which tells centred norms from others."""
        values = scale * (torch.randn(tuple(dims), generator=self._generator, dtype=torch.float32) + 0.4)
        return values.to(dtype).requires_grad_()


class Probe:
    """One call of a layer, with its gradients."""

    def __init__(self, draw: Draws, inputs: Sequence[Tensor], results: Sequence[object]) -> None:
        self._inputs, self._results = inputs, [each for each in results if isinstance(each, Tensor)]
        if not results or len(self._results) < len(results):
            raise Refusal("it returns something other than tensors")
        if any(map(version_of, inputs)):
            raise Refusal("it overwrites an input")
        self._upstream = [draw(each.shape, 1, each.dtype).detach() for each in self._results]
        self._has_gradients = all(each.requires_grad for each in self._results)
        self._gradients = self._pulled(self._results, inputs)

    def matches(self, formula: Callable[..., Sequence[Tensor]]) -> bool:
        inputs = [each.detach().double().requires_grad_() for each in self._inputs]
        expected = formula(*inputs)
        if len(expected) != len(self._results) or not all(map(_is_close, self._results, expected)):
            return False
        return all(map(_is_close, self._gradients, self._pulled(expected, inputs)))

    def _pulled(self, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._has_gradients:
            return ()
        # As one number, since a given upstream gradient would make torch import SymPy.
        total = sum((result * upstream).sum() for result, upstream in zip(results, self._upstream, strict=True))
        return torch.autograd.grad(total, inputs, materialize_grads=True)  # type: ignore[arg-type]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool(torch.dist(found.detach().double(), expected.detach()) <= _TOLERANCE * expected.detach().norm())


def has_loops(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype in FLOATS and device.type in ("cpu", "cuda")
