"""Estimate some elements of a gradient from the forward pass alone, and how far each estimate can be trusted."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from phi.core.place import Place
from phi.testing.calls.samples import Arguments, map_items, map_tensors, tensors_by_name, tensors_in
from phi.testing.checker.gradients.names import GRAD, SLACK
from phi.testing.checker.guarded import Outputs
from phi.testing.checker.references import NoAnswer, Reference
from phi.testing.checker.values.tolerances import are_equal

_PROBES = 4  # of each input: its first and last element, and some between
# A step, and the rounding of a result. Float64 gets those of float32, which many a function uses inside.
_FINE, _COARSE = (2.0**-8, 2.0**-23), (2.0**-3, 2.0**-8)
_MOST_DOUBT = 0.25  # of an estimate: more means a kink, a jump or a pole nearby


class IsRandom(NoAnswer):
    """A forward pass that does not repeat itself has no differences to take."""


def finite_differences(
    reference: Reference, forward: Arguments, upstream: Arguments, inputs: Sequence[str], place: Place
) -> Outputs:
    """The outputs, and the gradients of these inputs with their slack. An element that was not probed is NaN."""
    prober = _Prober(reference, forward, upstream, place)
    found = dict(prober.outputs)
    for name in inputs:
        tensor = tensors_by_name(forward)[name]
        count = tensor.numel()
        values, slack = np.full(count, math.nan), np.full(count, math.inf)
        between = np.random.default_rng(count).integers(count or 1, size=_PROBES - 2).tolist()
        for at in range(count) if count <= _PROBES else {0, *between, count - 1}:
            values[at], slack[at] = prober.slope(name, at)
        found[name + GRAD] = torch.from_numpy(values).reshape(tensor.shape)
        found[name + GRAD + SLACK] = torch.from_numpy(slack).reshape(tensor.shape)
    return found


def _at_least(dtype: torch.dtype, _: str, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize < dtype.itemsize else tensor


class _Prober:
    def __init__(self, reference: Reference, forward: Arguments, upstream: Arguments, place: Place) -> None:
        self._reference, self._place = reference, place
        self._arguments, self.outputs = self._most_exact(forward)
        if missing := [name for name in upstream if name not in self.outputs]:
            raise NoAnswer(f"it gave no {missing[0]}")
        if any(self.outputs[name].shape != each.shape for name, each in upstream.items()):
            raise NoAnswer(ValueError("its results have other dims"))
        if not are_equal(self.outputs, self._run(self._arguments)):
            raise IsRandom("its results differ from run to run")
        if not all(self.outputs[name].isfinite().all() for name in upstream):
            raise NoAnswer("its results are not all finite")
        self._upstream = {name: each.double().numpy() for name, each in upstream.items()}
        self._base = {name: self.outputs[name].double().numpy() for name in upstream}
        tensors = *tensors_in(self._arguments), *(self.outputs[name] for name in upstream)
        self._precisions = [_FINE] * all(x.itemsize >= 4 for x in tensors if x.is_floating_point()) + [_COARSE]
        self._size = sum(float(np.linalg.norm(self._base[x] * each)) for x, each in self._upstream.items())
        self._incoming = max(float(np.abs(each).max(initial=0)) for each in self._upstream.values())

    def _run(self, arguments: Arguments) -> Outputs:
        return next(self._reference.answers(arguments, self._place))

    def _most_exact(self, forward: Arguments) -> tuple[Arguments, Outputs]:
        for dtype in (torch.float64, torch.float32):
            wide = map_tensors(partial(_at_least, dtype), forward)
            try:
                return wide, self._run(wide)
            except NoAnswer:
                continue
        return forward, self._run(forward)

    def slope(self, name: str, at: int) -> tuple[float, float]:
        """And its slack. Two steps to each side tell a curve from a kink."""
        tensor = tensors_by_name(self._arguments)[name]
        flat = tensor.double().flatten()
        scale = max(abs(flat[at].item()), flat.square().mean().sqrt().item()) or 1
        if not math.isfinite(scale):
            return math.nan, math.inf
        for share, rounding in self._precisions:
            step = share * 2.0 ** math.floor(math.log2(scale))
            moves = [self._moved(name, at, steps * step) for steps in (-2, -1, 1, 2)]
            noise = 4 * rounding * (self._size + self._incoming * scale) / step
            if any(change for _, change in moves):  # else it is flat, or it rounds the input to a half type
                break
        with np.errstate(all="ignore"):
            far_left, left, right, far_right = (np.float64(change) / distance for distance, change in moves)
            near, far = (left + right) / 2, (far_left + far_right) / 2
            doubt = 2 * (abs(near - far) + abs(2 * (right - left) - (far_right - far_left)))
        if not (np.isfinite(doubt) and doubt <= _MOST_DOUBT * abs(near) + noise):
            return math.nan, math.inf
        may_be_a_staircase = (share, rounding) != self._precisions[0]  # whose slope is 0
        return (near / 2, doubt + noise + abs(near) / 2) if may_be_a_staircase else (near, doubt + noise)

    def _moved(self, name: str, at: int, step: float) -> tuple[float, float]:
        """How far the element did move, and the change in the outputs, weighted by the upstream gradients."""
        tensor = tensors_by_name(self._arguments)[name].clone(memory_format=torch.contiguous_format)
        flat = tensor.view(-1)
        before = flat[at].item()
        flat[at] = before + step
        try:
            outputs = self._run(map_items(lambda each, own: tensor if each == name else own, self._arguments))
        except NoAnswer:
            return step, math.nan
        change = 0.0
        for output, base in self._base.items():
            now = outputs[output].double().numpy()
            if now.shape != base.shape:
                return step, math.nan
            with np.errstate(all="ignore"):
                change += float(np.sum((now - base) * self._upstream[output]))
        return flat[at].item() - before, change
