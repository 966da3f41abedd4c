"""Tell a wrong result from one that was only rounded in another way."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from phi.core.dtype import DataType, dtype_of
from phi.core.place import Place
from phi.debug.text import counted
from phi.testing.guarded import Outputs
from phi.testing.references import NoAnswer, Reference
from phi.testing.samples import Arguments, map_tensors

TOLERANCES = {DataType.FLOAT64: 1e-11, DataType.FLOAT32: 1e-5, DataType.FLOAT16: 3e-3, DataType.BFLOAT16: 2.4e-2}
_OF_8_BIT_FLOATS = 0.13
_NUDGES = 4

Array = npt.NDArray[Any]


def tolerance_of(dtype: DataType) -> float:
    real = dtype.real_type
    return TOLERANCES.get(real, _OF_8_BIT_FLOATS) if real.is_floating else 0.0


class Comparison:
    """Of one call's outputs with a reference. It keeps the reference's answers, for other kernels of the op."""

    def __init__(self, reference: Reference, arguments: Arguments, place: Place, rtol: float | None) -> None:
        self._reference, self._arguments, self._place, self._rtol = reference, arguments, place, rtol
        self._more = reference.answers(arguments, place)
        self.expected = next(self._more)
        self._answers = [_as_arrays(self.expected)]
        self._slack: dict[str, Array] | None = None

    def fits_dims_of(self, outputs: Mapping[str, Any]) -> bool:
        return all(tuple(self.expected[name].shape) == dims for name, dims in outputs.items() if name in self.expected)

    def difference(self, outputs: Outputs, key_dtype: DataType) -> str | None:
        """The first output that is wrong, in words."""
        for name, output in outputs.items():
            if name not in self.expected:
                continue
            got, wanted = _as_array(output), self._answers[0][name]
            if got.shape != wanted.shape:
                return f"{name} has dims {got.shape}, and the reference's has {wanted.shape}"
            own = tolerance_of(dtype_of(output.dtype))
            rtol = own and (max(own, tolerance_of(key_dtype)) if self._rtol is None else self._rtol)
            wrong = _differs(got, wanted, rtol, 0)
            if wrong.any():  # only now is it worth finding out how much rounding can do here
                self._answers += map(_as_arrays, self._more)
                slack = self._sensitivity().get(name, 0)
                fitting = (
                    answer[name] for answer in self._answers if name in answer and answer[name].shape == got.shape
                )
                wrong = np.logical_and.reduce([_differs(got, each, rtol, slack) for each in fitting])
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                share = f"{int(wrong.sum()):,} of {counted(got.size, 'element')}"
                return (
                    f"{name}{list(at) if at else ''} is {got[at]:.9g}, but {wanted[at]:.9g} is expected; {share} wrong"
                )
        return None

    def _sensitivity(self) -> dict[str, Array]:
        """How far each element moves when the inputs move by a rounding error: far, if a sum cancels."""
        if self._slack is None:
            self._slack = {}
            for answer in self._nudged_answers():
                for name, exact in self._answers[0].items():
                    if name in answer and answer[name].shape == exact.shape:
                        with np.errstate(all="ignore"):
                            moved = np.nan_to_num(np.abs(answer[name] - exact), posinf=0)
                        self._slack[name] = np.maximum(self._slack.get(name, 0), moved)
        return self._slack

    def _nudged_answers(self) -> Iterator[dict[str, Array]]:
        random = np.random.default_rng(0)
        for turn in range(_NUDGES):

            def nudged(_: str, tensor: torch.Tensor, turn: int = turn) -> torch.Tensor:
                if not (amount := tolerance_of(dtype_of(tensor.dtype))):
                    return tensor
                signs = (1.0, -1.0)[turn] if turn < 2 else random.choice((1.0, -1.0), tuple(tensor.shape))
                return torch.from_numpy(np.asarray(_as_array(tensor) * (1 + amount / 2 * signs))).to(tensor.dtype)

            try:
                yield _as_arrays(next(self._reference.answers(map_tensors(nudged, self._arguments), self._place)))
            except NoAnswer:
                continue


def _differs(got: Array, wanted: Array, rtol: float, slack: Array | float) -> Array:
    """An element may be off by `rtol` of its own size and of a typical one's."""
    same = np.asarray(got == wanted)
    if same.all():
        return np.asarray(~same)
    with np.errstate(all="ignore"):
        sizes = np.abs(wanted)
        finite = np.isfinite(sizes)
        typical = np.median(sizes[finite]) if finite.any() else 0
        close = finite & (np.abs(got - wanted) <= rtol * (sizes + typical) + slack)
    return np.asarray(~(same | close | (np.isnan(got) & np.isnan(wanted))))


def _as_arrays(outputs: Outputs) -> dict[str, Array]:
    return {name: _as_array(tensor) for name, tensor in outputs.items()}


def _as_array(tensor: torch.Tensor) -> Array:
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else torch.int64
    return tensor.resolve_conj().resolve_neg().to(wide).numpy()
