"""Tell a wrong result from one that was only rounded in another way."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.core.dtype import DataType, dtype_of
from phi.core.meta import TensorMeta
from phi.core.place import Place
from phi.debug.text import counted
from phi.testing.calls.samples import Arguments, map_tensors, tensors_by_name, tensors_in
from phi.testing.checker.gradients.names import GRAD, SLACK
from phi.testing.checker.guarded import Outputs
from phi.testing.checker.references import NoAnswer, Reference
from phi.testing.checker.values.sensitivity import sensitivity
from phi.testing.checker.values.tolerances import (
    TOLERANCES,
    Array,
    allowed_around,
    as_array,
    differs,
    error_of,
    tolerance_of,
    underflow,
)

_TOO_MANY_TO_BE_WHOLE_BY_CHANCE = 8
_TIMES_THE_REFERENCE = 4  # by which an error may exceed that of the reference in the same precision
_JUMP = 10  # tolerances, by which no smooth gradient moves when its inputs move by half of one


class Difference(NamedTuple):
    """The first wrong element; or with no `at`, the dims that are `expected`."""

    output: str
    message: str
    expected: Any
    at: tuple[int, ...] | None = None
    allowed: float = 0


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
        self._exact = {name: as_array(tensor) for name, tensor in self._answers[0].items()}
        self._slack = {x.removesuffix(SLACK): self._exact.pop(x) for x in list(self._exact) if x.endswith(SLACK)}
        self._kinks: dict[str, Array] = {}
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
        own, exact = self._in_own_dtypes(name), np.where(self._kinks.get(name, False), np.nan, self._exact[name])
        return error_of(output, exact), None if own is None else error_of(own.to(output.dtype), exact)

    def _in_own_dtypes(self, name: str) -> torch.Tensor | None:
        self._answers += self._more
        own = self._answers[-1].get(name) if len(self._answers) > 1 and not self.is_partial else None
        return own if own is not None and own.shape == self._exact[name].shape else None

    def _difference(self, name: str, output: torch.Tensor, key_dtype: DataType) -> Difference | None:
        got, exact = as_array(output), self._exact[name]
        if got.shape != exact.shape:
            return Difference(name, f"{name} has dims {got.shape}, and the reference's has {exact.shape}", exact.shape)
        if np.array_equal(got, exact):
            return None
        rtol = tolerance_of(output.dtype)
        if rtol:
            rtol = max(rtol, tolerance_of(key_dtype.torch_dtype)) if self._rtol is None else self._rtol
        elif self._answers[0][name].dtype is torch.float32:  # the reference took integers through floats
            rtol = TOLERANCES[DataType.FLOAT32] if self._rtol is None else self._rtol
        allowed = allowed_around(exact, rtol) + self._terms * TOLERANCES.get(key_dtype.compute_type, 0)
        allowed = allowed + self._slack.get(name, 0) + (underflow(output.dtype) if self._is_extreme else 0)
        wrong = differs(got, exact, allowed) & self._is_defined(name)
        if wrong.any():  # only now is it worth finding out how much rounding can do here
            if dtype_of(output.dtype).is_integer:  # it may be an index, and any of the tied ones is right
                wrong &= not self._has_ties and self._sensitivity.get(name, 0) == 0
            else:
                allowed = allowed + self._reach_of_rounding(name, rtol)
            self._answers += self._more
            for turn, answer in enumerate(each.get(name) for each in self._answers):
                if answer is not None and answer.shape == got.shape:
                    # At the extremes, the reference in a half type may overflow as a careless kernel does.
                    is_lost = self._is_extreme and turn > 0 and differs(as_array(answer), exact, np.abs(exact) / 4)
                    for form in (answer, answer.to(output.dtype)):  # which may overflow or wrap
                        wrong &= differs(got, as_array(form), allowed) | is_lost
            if name.endswith(GRAD):  # near a pole, a factor of a gradient may overflow before the whole does
                wrong &= ~(np.isinf(got) & (np.abs(exact) > torch.finfo(output.dtype).max ** 0.5))
        if not wrong.any():
            return None
        at = tuple(np.argwhere(wrong)[0].tolist())
        expected = (
            as_array(self._answers[0][name].to(output.dtype))[at] if not tolerance_of(output.dtype) else exact[at]
        )
        values = (f"{each:.9g}" if tolerance_of(output.dtype) else str(each) for each in (got[at], expected))
        message = "{}{} is {}, but {} is expected".format(name, list(at) if at else "", *values)
        share = f"{int(wrong.sum()):,} of {counted(got.size, 'element')} wrong"
        message = "the gradient " * name.endswith(GRAD) + message
        if self.is_partial:
            share = f"{int(wrong.sum())} of {counted(int(self._is_defined(name).sum()), 'probed element')} wrong"
        elif output.is_floating_point() and (errors := self.errors(name, output))[1] is not None:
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
        rounded = self._in_own_dtypes(name) if is_gradient else None
        if self._is_extreme:
            rounded = self._answer_in_float32.get(name)
        if rounded is not None and rounded.shape == exact.shape:
            with np.errstate(all="ignore"):
                error = np.nan_to_num(np.abs(as_array(rounded) - exact), posinf=0).max()
            if not self._is_extreme:  # some of torch's own long sums stall in a half type, which excuses nobody else's
                error = min(error, rtol * np.nan_to_num(np.abs(exact), posinf=0).max(initial=1))
            reach = reach + _TIMES_THE_REFERENCE * error
        return reach

    def _at_kinks(self, name: str, rtol: float) -> Array:
        """Where a gradient jumps, any value within the jump is right, as it is for the elements tied with that one."""
        moved = self._sensitivity[name]
        inputs = np.abs(as_array(tensors_by_name(self._arguments)[name.removesuffix(GRAD)]))
        jumps = moved > _JUMP * allowed_around(self._exact[name], rtol)
        self._kinks[name] = np.isin(inputs, inputs[jumps])
        return np.asarray(self._kinks[name] * 2 * moved[jumps].max(initial=0))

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
        floats = [as_array(each) for each in tensors_in(self._arguments) if each.is_floating_point()]
        enough = sum(each.size for each in floats) >= _TOO_MANY_TO_BE_WHOLE_BY_CHANCE
        return enough and all(np.array_equal(each, each.round()) for each in floats)

    @cached_property
    def _sensitivity(self) -> dict[str, Array]:
        return sensitivity(self._reference, self._arguments, self._place, self._exact, self.is_partial)


def _in_float32(arguments: Arguments) -> Arguments:
    return map_tensors(lambda _, x: x.float() if x.is_floating_point() and x.itemsize < 4 else x, arguments)
