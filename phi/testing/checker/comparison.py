"""Tell a wrong result from one that was only rounded in another way."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from phi.core.dtype import DataType, dtype_of
from phi.core.meta import TensorMeta
from phi.core.place import Place
from phi.debug.text import counted
from phi.testing.calls.samples import Arguments, map_tensors, tensors_by_name, tensors_in
from phi.testing.checker.gradients.names import GRAD, SLACK, WANTED
from phi.testing.checker.guarded import Outputs
from phi.testing.checker.references import NoAnswer, Reference

TOLERANCES = {DataType.FLOAT64: 1e-11, DataType.FLOAT32: 1e-5, DataType.FLOAT16: 3e-3, DataType.BFLOAT16: 2.4e-2}
_OF_8_BIT_FLOATS = 0.13
_TOO_MANY_TO_BE_WHOLE_BY_CHANCE = 8
_TIMES_THE_REFERENCE = 4  # by which an error may exceed that of the reference in the same precision
_JUMP = 10  # tolerances, by which no smooth gradient moves when its inputs move by half of one

Array = npt.NDArray[Any]


class Difference(NamedTuple):
    """The first wrong element; or with no `at`, the dims that are `expected`."""

    output: str
    message: str
    expected: Any
    at: tuple[int, ...] | None = None
    allowed: float = 0


def tolerance_of(dtype: torch.dtype) -> float:
    real = dtype_of(dtype).real_type
    return TOLERANCES.get(real, _OF_8_BIT_FLOATS) if real.is_floating else 0.0


def are_equal(first: Outputs, second: Outputs) -> bool:
    return all(np.array_equal(_as_array(first[name]), _as_array(second[name]), equal_nan=True) for name in first)


class Comparison:
    """Of one call's outputs with a reference. It keeps the reference's answers, for other kernels of the op."""

    def __init__(
        self,
        reference: Reference,
        arguments: Arguments,
        place: Place,
        rtol: float | None,
        terms: float = 0,
        is_extreme: bool = False,
    ) -> None:
        """An output may also be off by the rounding of `terms` of this size, which cancel in it."""
        self._terms, self._is_extreme = terms, is_extreme
        self._reference, self._arguments, self._place, self._rtol = reference, arguments, place, rtol
        self._more = reference.answers(arguments, place)
        self._answers = [next(self._more)]
        self._exact = {name: _as_array(tensor) for name, tensor in self._answers[0].items()}
        self._slack = {x.removesuffix(SLACK): self._exact.pop(x) for x in list(self._exact) if x.endswith(SLACK)}
        self.names = self._exact.keys()
        self.is_partial = any((np.isinf(x) & np.isnan(self._exact[name])).any() for name, x in self._slack.items())

    def fits_dims_of(self, metas: Mapping[str, Any]) -> bool:
        shared = (name for name in self.names if isinstance(metas.get(name), TensorMeta))
        return all(self._exact[name].shape == metas[name].dims for name in shared)

    def difference(self, outputs: Outputs, key_dtype: DataType) -> Difference | None:
        found = (self._difference(name, outputs[name], key_dtype) for name in outputs if name in self.names)
        return next(filter(None, found), None)

    def is_exact_in_float64(self, name: str) -> bool:
        return self._answers[0][name].dtype is torch.float64

    def errors(self, name: str, output: torch.Tensor) -> tuple[float, float | None]:
        """That of the output, and that of the reference in the call's own dtypes if it has run in both."""
        own = self._in_own_dtypes(name)
        return _error(output, self._exact[name]), None if own is None else _error(
            own.to(output.dtype), self._exact[name]
        )

    def _in_own_dtypes(self, name: str) -> torch.Tensor | None:
        self._answers += self._more
        own = self._answers[-1].get(name) if len(self._answers) > 1 and not self.is_partial else None
        return own if own is not None and own.shape == self._exact[name].shape else None

    def _difference(self, name: str, output: torch.Tensor, key_dtype: DataType) -> Difference | None:
        got, exact = _as_array(output), self._exact[name]
        if got.shape != exact.shape:
            return Difference(name, f"{name} has dims {got.shape}, and the reference's has {exact.shape}", exact.shape)
        if np.array_equal(got, exact):
            return None
        rtol = tolerance_of(output.dtype)
        if rtol:
            rtol = max(rtol, tolerance_of(key_dtype.torch_dtype)) if self._rtol is None else self._rtol
        elif self._answers[0][name].dtype is torch.float32:  # the reference took integers through floats
            rtol = TOLERANCES[DataType.FLOAT32] if self._rtol is None else self._rtol
        allowed = _allowed(exact, rtol) + self._terms * TOLERANCES.get(key_dtype.compute_type, 0)
        allowed = allowed + self._slack.get(name, 0) + (_underflow(output.dtype) if self._is_extreme else 0)
        wrong = _differs(got, exact, allowed) & self._is_defined(name)
        if wrong.any():  # only now is it worth finding out how much rounding can do here
            if dtype_of(output.dtype).is_integer:  # it may be an index, and any of the tied ones is right
                wrong &= not self._has_ties and self._sensitivity.get(name, 0) == 0
            else:
                allowed = allowed + self._reach_of_rounding(name, rtol)
            self._answers += self._more
            for at, answer in enumerate(each.get(name) for each in self._answers):
                if answer is not None and answer.shape == got.shape:
                    # At the extremes, the reference in a half type may overflow as a careless kernel does.
                    is_lost = self._is_extreme and at > 0 and _differs(_as_array(answer), exact, np.abs(exact) / 4)
                    for form in (answer, answer.to(output.dtype)):  # which may overflow or wrap
                        wrong &= _differs(got, _as_array(form), allowed) | is_lost
            if name.endswith(GRAD):  # near a pole, a factor of a gradient may overflow before the whole does
                wrong &= ~(np.isinf(got) & (np.abs(exact) > torch.finfo(output.dtype).max ** 0.5))
        if not wrong.any():
            return None
        at = tuple(np.argwhere(wrong)[0].tolist())
        expected = (
            _as_array(self._answers[0][name].to(output.dtype))[at] if not tolerance_of(output.dtype) else exact[at]
        )
        values = (f"{each:.9g}" if tolerance_of(output.dtype) else str(each) for each in (got[at], expected))
        message = "{}{} is {}, but {} is expected".format(name, list(at) if at else "", *values)
        share = f"{int(wrong.sum()):,} of {counted(got.size, 'element')} wrong"
        message = "the gradient " * name.endswith(GRAD) + message
        if self.is_partial:
            share = f"{int(wrong.sum())} of {counted(int(self._is_defined(name).sum()), 'probed element')} wrong"
        elif tolerance_of(output.dtype) and (errors := self.errors(name, output))[1] is not None:
            share += f"; its error is {errors[0]:.2g}, and the reference's in {key_dtype} is {errors[1]:.2g}"
        return Difference(name, f"{message}; {share}", expected.item(), at, float(allowed[at]))

    def _is_defined(self, name: str) -> Array:
        """A NaN must pass through a forward pass. One that arises from inf, or in a gradient, could be anything."""
        exact = self._exact[name]
        if name.endswith(GRAD):
            return np.asarray(np.isfinite(exact) & np.isfinite(self._slack.get(name, 0)))
        if self._is_extreme and not any(each.isnan().any() for each in tensors_in(self._arguments)):
            return np.asarray(~np.isnan(exact))
        return np.ones(exact.shape, bool)

    def _reach_of_rounding(self, name: str, rtol: float) -> Array | float:
        exact, is_gradient = self._exact[name], name.endswith(GRAD)
        reach = rtol if self._has_ties and not is_gradient else self._sensitivity.get(name, 0)
        if is_gradient and name in self._sensitivity:
            reach = reach + self._at_kinks(name, rtol)
        rounded = (
            self._answer_in_float32.get(name)
            if self._is_extreme
            else self._in_own_dtypes(name)
            if is_gradient
            else None
        )
        if rounded is not None and rounded.shape == exact.shape:
            with np.errstate(all="ignore"):
                error = np.nan_to_num(np.abs(_as_array(rounded) - exact), posinf=0).max()
            if not self._is_extreme:  # some of torch's own long sums stall in a half type, which excuses nobody else's
                error = min(error, rtol * np.nan_to_num(np.abs(exact), posinf=0).max(initial=1))
            reach = reach + _TIMES_THE_REFERENCE * error
        return reach

    def _at_kinks(self, name: str, rtol: float) -> Array:
        """Where a gradient jumps, any value within the jump is right, as it is for the elements tied with that one."""
        moved, inputs = (
            self._sensitivity[name],
            np.abs(_as_array(tensors_by_name(self._arguments)[name.removesuffix(GRAD)])),
        )
        jumps = moved > _JUMP * _allowed(self._exact[name], rtol)
        return np.asarray(np.isin(inputs, inputs[jumps]) * 2 * moved[jumps].max(initial=0))

    @cached_property
    def _answer_in_float32(self) -> Outputs:
        """The reference's answer, as a kernel that computes half types in float32 could give it."""
        try:
            return list(self._reference.answers(_in_float32(self._arguments), self._place))[-1]
        except NoAnswer:
            return {}

    @cached_property
    def _has_ties(self) -> bool:
        """Whether the floats are all whole numbers. They are then exact, and nudging would hide a fault at a tie."""
        floats = [_as_array(each) for each in tensors_in(self._arguments) if each.is_floating_point()]
        enough = sum(each.size for each in floats) >= _TOO_MANY_TO_BE_WHOLE_BY_CHANCE
        return enough and all(np.array_equal(each, each.round()) for each in floats)

    @cached_property
    def _sensitivity(self) -> dict[str, Array]:
        """How far each element moves when the inputs move by a rounding error: far, if a sum cancels."""
        slack: dict[str, Array] = {}
        for answer in self._nudged_answers():
            for name, exact in self._exact.items():
                if name in answer and answer[name].shape == exact.shape:
                    with np.errstate(all="ignore"):
                        moved = np.nan_to_num(np.abs(_as_array(answer[name]) - exact), posinf=0)
                    slack[name] = np.maximum(slack.get(name, 0), moved)
        return slack

    def _nudged_answers(self) -> Iterator[Outputs]:
        """All up, all down, each element its own way, and each the other way."""
        is_backward = WANTED in self._arguments
        starts = [self._arguments] + [_in_float32(self._arguments)] * is_backward  # a half type would keep its ties
        for start, scattered, direction in itertools.product(starts, (False, True), (1, -1)):
            nudged = partial(_nudged, np.random.default_rng(0) if scattered else None, direction, is_backward)
            try:
                yield next(self._reference.answers(map_tensors(nudged, start), self._place))
            except NoAnswer:
                continue


def _in_float32(arguments: Arguments) -> Arguments:
    return map_tensors(lambda _, x: x.float() if x.is_floating_point() and x.itemsize < 4 else x, arguments)


def _nudged(
    random: np.random.Generator | None, direction: int, moves_zeros: bool, _: str, tensor: torch.Tensor
) -> torch.Tensor:
    if not (amount := tolerance_of(tensor.dtype) / 2 * direction):
        return tensor
    shape = tuple(tensor.shape)
    shares = 1 if random is None else random.choice((1, -1), shape) * random.uniform(0.5, 1, shape)
    values = _as_array(tensor)
    moved = values * (1 + amount * shares)
    return torch.from_numpy(np.asarray(np.where(values == 0, amount * shares, moved) if moves_zeros else moved)).to(
        tensor.dtype
    )


def _underflow(dtype: torch.dtype) -> float:
    """A kernel may flush what is next to nothing, but the denormals of float16 are of an everyday size."""
    return (2.0**-23 if dtype is torch.float16 else 1e-25) if dtype.is_floating_point else 0


def _error(output: torch.Tensor, exact: Array) -> float:
    """The largest, as a share of the largest element. Only those count that the output's dtype can hold."""
    held = np.abs(exact) <= torch.finfo(output.dtype).max
    with np.errstate(all="ignore"):
        distances = np.nan_to_num(np.abs(_as_array(output) - exact)[held], nan=np.inf, posinf=np.inf)
    return float(distances.max(initial=0) / (np.abs(exact[held]).max(initial=0) or 1))


def _allowed(exact: Array, rtol: float) -> Array:
    """An element may be off by `rtol` of its own size and of a typical one's."""
    sizes = np.abs(exact)
    finite = np.isfinite(sizes)
    typical = np.median(sizes[finite]) if finite.any() else 0
    return np.asarray(rtol * (np.where(finite, sizes, 0) + typical))


def _differs(got: Array, wanted: Array, allowed: Array) -> Array:
    with np.errstate(all="ignore"):
        close = (got == wanted) | ((np.abs(got - wanted) <= allowed) & (allowed > 0))
    return np.asarray(~(close | (np.isnan(got) & np.isnan(wanted))))


def _as_array(tensor: torch.Tensor) -> Array:
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else torch.int64
    return tensor.resolve_conj().resolve_neg().to(wide).numpy()
