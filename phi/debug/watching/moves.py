"""Which ops only move data, and in what way."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from phi.core.meta import TensorMeta
from phi.core.place import HOST, Place, place_of
from phi.core.strides import same_walk
from phi.debug.watching.ops import VIEW_OR_COPY, Part, tensors_in

LAYOUT, CAST, TRANSFER, CAT = "layout", "cast", "transfer", "cat"
CLONE, EXPAND, ZEROS, PAD = "clone", "expand", "zeros", "pad"


class Move(NamedTuple):
    op: str
    source: Any
    target: torch.Tensor
    kind: str = ""  # unless it follows from the two ends
    sets_order: bool = False


Finder = Callable[[str, Any, dict[str, Any], Any, str | None], Iterable[Move]]
"""From an op's name, its arguments, its result, and the node of the backward pass that it ran in."""


def _cloned(name: str, args: Any, kwargs: dict[str, Any], result: Any, node: str | None) -> Iterable[Move]:
    sets_order = kwargs.get("memory_format") not in (None, torch.preserve_format)
    op = "to" if name == "_to_copy" else "contiguous" if sets_order else "clone"
    return (Move(op, args[0], result, sets_order=sets_order),)


def _unless_a_view(name: str, args: Any, kwargs: dict[str, Any], result: Any, node: str | None) -> Iterable[Move]:
    return (Move(name, args[0], result, sets_order=True),)


def _assigned(name: str, args: Any, kwargs: dict[str, Any], result: Any, node: str | None) -> Iterable[Move]:
    if node == "AccumulateGrad":
        return (Move("accumulate_grad", args[1], args[0], sets_order=True),)
    pairs = zip(*args[:2], strict=True) if name == "_foreach_copy_" else (args[:2],)
    return [Move(name.lstrip("_"), source, target) for target, source in pairs]


def _joined(name: str, args: Any, kwargs: dict[str, Any], result: Any, node: str | None) -> Iterable[Move]:
    return (Move(name.lstrip("_"), max(args[0], key=torch.numel), result, CAT),)


def _split(name: str, args: Any, kwargs: dict[str, Any], result: Any, node: str | None) -> Iterable[Move]:
    return [Move(name, args[0], each, CLONE) for each in tensors_in((kwargs.get("out", result),))]


def _zeroed(name: str, args: Any, kwargs: dict[str, Any], result: Any, node: str | None) -> Iterable[Move]:
    """Only in torch's own nodes, whose names end in a digit, are zeros sure to stand for a missing gradient."""
    return (Move(name, result, result, ZEROS),) if node and node[-1].isdigit() else ()


def _uploaded(name: str, args: Any, kwargs: dict[str, Any], result: Any, node: str | None) -> Iterable[Move]:
    """`torch.tensor` hides its own transfer from every mode."""
    return (Move("tensor", None, result, TRANSFER),) if result.is_cuda else ()


def _raised(name: str, args: Any, kwargs: dict[str, Any], result: Any, node: str | None) -> Iterable[Move]:
    """The gradient of a square takes a first power."""
    return (Move("pow(1)", args[0], result),) if type(args[1]) in (int, float) and args[1] == 1 else ()


def _always(kind: str) -> Finder:
    return lambda name, args, kwargs, result, node: (Move(name.lstrip("_"), args[0], result, kind),)


def _for(names: str, finder: Finder) -> dict[str, Finder]:
    return dict.fromkeys(names.split(), finder)


FINDERS: dict[str, Finder] = {
    **_for("clone _to_copy", _cloned),
    **dict.fromkeys(VIEW_OR_COPY, _unless_a_view),
    **_for("copy_ _foreach_copy_", _assigned),
    **_for("cat stack _chunk_cat block_diag", _joined),
    **_for("split_with_sizes_copy split_copy unbind_copy", _split),
    **_for("zeros new_zeros zeros_like", _zeroed),
    "lift_fresh": _uploaded,
    "pow": _raised,
    **_for("slice_backward select_backward diagonal_backward", _always(ZEROS)),
    **_for("flip roll rot90 pixel_shuffle pixel_unshuffle channel_shuffle im2col", _always(LAYOUT)),
    **_for("permute_copy transpose_copy t_copy", _always(LAYOUT)),
    **_for(
        "slice_scatter select_scatter diagonal_scatter narrow_copy slice_copy view_copy _pin_memory", _always(CLONE)
    ),
    **_for("repeat expand_copy", _always(EXPAND)),
    **_for("constant_pad_nd", _always(PAD)),
    **{f"{way}_pad{rank}d": _always(PAD) for way in ("reflection", "replication") for rank in (1, 2, 3)},
}


class Described(NamedTuple):
    op: str
    kind: str
    source: TensorMeta
    target: TensorMeta


def described(move: Move) -> Described | None:
    """None if no data has moved. Raises for a tensor that phi cannot describe."""
    op, source, target, kind, sets_order = move
    if target.is_meta or not target.numel():
        return None
    if source is None:
        return Described(op, kind, _meta(target.shape, target.dtype, HOST), _meta_of(target))
    if not isinstance(source, torch.Tensor) or (not kind and _is_the_same(source, target)):
        return None
    given = _meta_of(source)
    is_reshaped = op in VIEW_OR_COPY and target.shape != source.shape
    made = _meta(source.shape, target.dtype, place_of(target)) if is_reshaped else _meta_of(target)
    kind = kind or _kind_of(given, made, sets_order)
    return Described("clone" if (op, kind) == ("contiguous", CLONE) else op, kind, given, made)


def is_arithmetic(copy: Described, part: Part | None) -> bool:
    """Whether a copy within a kernel is a step of its math: a scalar, a sum's first zeros, or a product's bias."""
    is_a_bias = part is Part.PRODUCTS and (copy.op, copy.kind) == ("copy_", EXPAND)
    return copy.target.numel == 1 or copy.kind == ZEROS or is_a_bias


def _is_the_same(source: torch.Tensor, target: torch.Tensor) -> bool:
    return source.data_ptr() == target.data_ptr() and (source.dtype, source.device) == (target.dtype, target.device)


def _kind_of(given: TensorMeta, made: TensorMeta, sets_order: bool) -> str:
    if given.place != made.place:
        return TRANSFER
    if given.dtype is not made.dtype:
        return CAST
    is_broadcast = any(size > 1 and not stride for size, stride in zip(given.dims, given.strides, strict=True))
    if is_broadcast or given.numel < made.numel:
        return EXPAND
    return LAYOUT if sets_order and not same_walk(given.dims, given.strides, made.strides) else CLONE


def _meta_of(tensor: torch.Tensor) -> TensorMeta:
    return _meta(tensor.shape, tensor.dtype, place_of(tensor), tensor.stride())


@lru_cache(maxsize=4096)
def _meta(dims: Any, dtype: torch.dtype, place: Place, strides: Any = None) -> TensorMeta:
    return TensorMeta(dims, dtype, place, strides)
