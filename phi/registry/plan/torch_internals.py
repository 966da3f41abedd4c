"""Dynamo's guard of tensors, which finds a call's plan. Without it a key is built in Python, at twice the host time."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from typing import Any

import torch

from phi.core.support.picking import picker
from phi.core.torch_internals import is_recording_a_graph, is_watched, private, sample

Matcher = Callable[..., bool]

with torch.inference_mode(False):
    _PLAIN, _COMPLEX = sample(), sample(strides=(2, 1), dtype=torch.complex64)
    _NEGATED = _COMPLEX.conj().imag  # like _PLAIN in all else
with torch.inference_mode():
    _WITHOUT_AUTOGRAD = sample()


def _guard(guards_type: Any, tensors: Sequence[torch.Tensor], dims: Any = None, strides: Any = None) -> Matcher:
    check: Matcher = guards_type(*tensors, dynamic_dims_sizes=dims, dynamic_dims_strides=strides).check
    return check


def _tells_tensors_apart(guards_type: Any) -> bool:
    with torch.inference_mode(False):
        unlike = sample((2, 1)), sample(strides=(2, 4)), sample(dtype=torch.int32), torch.nn.Parameter(_PLAIN, False)
        matches = _guard(guards_type, [_PLAIN])
        return matches(sample()) is True and not any(map(matches, (*unlike, _NEGATED)))


_guards_type = private("_C._dynamo.guards.TensorGuards", None, _tells_tensors_apart)


def tensor_matcher(tensors: Sequence[torch.Tensor]) -> Matcher | None:
    """A test, in C++, that other tensors have these ones' types, dims, strides, dtypes, devices and dispatch keys.

    It is one of Dynamo's guards. It also fails on a change of `requires_grad`, and of which tensors are given twice,
    and under a transform or `torch.jit.trace`. It passes under some dispatch modes, such as `make_fx`'s, so count those
    first. None if it cannot be had; the caller then compares in Python.

    The test aborts the process on a tensor that has no dims or strides, so rule out nested and sparse ones first.
    """
    make = matcher_maker(tensors)
    return make(tensors) if make else None


def matcher_maker(tensors: Sequence[torch.Tensor]) -> Callable[..., Matcher] | None:
    """Makes the same for these tensors, and for any that differ from them in their sizes alone.

    After the tensors it may be given a list of dims and one of strides for each, with None for those to leave open.
    """
    # The guard leaves out the dispatch keys that the thread has turned off. Within `__torch_dispatch__` those include
    # a lazy negation's and conjugation's, so a test must neither be made there nor pass there.
    if _guards_type is None or is_watched() or is_recording_a_graph():
        return None
    if (is_like_plain := _guard(_guards_type, [_PLAIN]))(_NEGATED):
        return None
    if not all(isinstance(each, torch.Tensor) for each in tensors):  # such as a NumPy array
        return None
    make: Callable[..., Matcher] = partial(_guard, _guards_type)
    if torch.is_inference_mode_enabled() or is_like_plain(_WITHOUT_AUTOGRAD):  # else autograd's keys fail it there
        make = _after_a_negated_one
    first_of: dict[int, int] = {}
    firsts = [first_of.setdefault(identity, index) for index, identity in enumerate(map(id, tensors))]
    if len(first_of) == len(tensors):
        return make
    repeated, distinct = picker(firsts), picker(first_of.values())  # the guard refuses a tensor that comes twice

    def with_repeats(*lists: Sequence[Any]) -> Matcher:
        matches = make(*(list(distinct(tuple(each))) for each in lists))
        return lambda *given: all(map(is_, given, repeated(given))) and matches(*distinct(given))

    return with_repeats


def _after_a_negated_one(tensors: Sequence[torch.Tensor], dims: Any = None, strides: Any = None) -> Matcher:
    dims, strides = dims and [list(_NEGATED.shape), *dims], strides and [list(_NEGATED.stride()), *strides]
    return partial(_guard(_guards_type, [_NEGATED, *tensors], dims, strides), _NEGATED)
