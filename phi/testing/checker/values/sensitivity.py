"""How far a reference's results move when its inputs move by a rounding error: far, if a sum cancels."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from phi.core.place import Place
from phi.testing.calls.samples import Arguments, map_tensors, tensors_in
from phi.testing.checker.gradients.names import WANTED
from phi.testing.checker.references import NoAnswer, Reference
from phi.testing.checker.values.tolerances import Array, as_array, tolerance_of


class _Nudge(NamedTuple):
    is_rounded: bool  # to the tensor's dtype, in which elements that were tied may stay so
    is_scattered: bool  # each element goes its own way
    direction: int


_ALL = [_Nudge(*each) for each in itertools.product((True, False), (False, True), (1, -1))]


def sensitivity(
    reference: Reference, arguments: Arguments, place: Place, exact: Mapping[str, Array], is_estimate: bool
) -> dict[str, Array]:
    """For each element. An estimate is slow to make, and its own slack covers all but the rounding of half types."""
    is_backward = WANTED in arguments
    nudges = [each for each in _ALL if each.is_rounded or is_backward]
    if is_estimate:
        has_halves = any(each.is_floating_point() and each.itemsize < 4 for each in tensors_in(arguments))
        nudges = [each for each in nudges if has_halves and each.is_rounded and each.is_scattered]
    slack: dict[str, Array] = {}
    for nudge in nudges:
        nudged = map_tensors(partial(_nudged, nudge, np.random.default_rng(0), is_backward), arguments)
        try:
            answer = next(reference.answers(nudged, place))
        except NoAnswer:
            continue
        for name, values in exact.items():
            if name in answer and answer[name].shape == values.shape:
                with np.errstate(all="ignore"):
                    moved = np.nan_to_num(np.abs(as_array(answer[name]) - values), posinf=0)
                slack[name] = np.maximum(slack.get(name, 0), moved)
    return slack


def _nudged(
    nudge: _Nudge, random: np.random.Generator, moves_zeros: bool, _: str, tensor: torch.Tensor
) -> torch.Tensor:
    if not (amount := tolerance_of(tensor.dtype) / 2 * nudge.direction):
        return tensor
    values, shape = as_array(tensor), tuple(tensor.shape)
    shares = random.choice((1, -1), shape) * random.uniform(0.5, 1, shape) if nudge.is_scattered else 1
    moved = np.where((values == 0) & moves_zeros, amount * shares, values * (1 + amount * shares))
    return torch.from_numpy(moved).to(tensor.dtype) if nudge.is_rounded else torch.from_numpy(moved)
