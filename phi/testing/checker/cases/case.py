"""One call of a check: a size, a view or other values, laid over a recipe's arguments."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from phi.core.dtype import DataType
from phi.core.place import HOST
from phi.core.strides import Dims, channels_last, packed, row_major
from phi.testing.calls.recipes import Recipe
from phi.testing.calls.samples import Arguments, Sample, laid_out, map_tensors, meta_of, tensors_in, with_own_seeds
from phi.testing.checker.cases.extremes import with_extreme_values

TAILS, EMPTIES, SCALARS, VIEWS, OFFSETS, BROADCASTS = "tails", "empties", "0-d", "views", "offsets", "broadcasts"
IN_PLACE, OPTIONS, SOME_OUTPUTS = "in-place calls", "other arguments", "calls for some of the outputs"
MIXED, LONG_SUMS, EXTREMES = "mixed dtypes", "long sums", "extreme values"
UPSTREAM, SOME_GRADIENTS = "views of the upstream gradient", "calls for some of the gradients"
WHOLE_OP, COMPILED = "the op through autograd", "torch.compile"
PLAIN: Dims = (5, 7)


def _padded(dims: Dims, extra: int, step: int) -> Dims:
    wide = row_major((*dims[:-1], dims[-1] * step + extra))
    return (*wide[:-1], step)


def _swapped(rank: int) -> list[int]:
    order = list(reversed(range(rank)))
    return [*order[:1], *reversed(order[1:3]), *order[3:]]


_VIEWS: dict[str, Callable[[Dims], tuple[Dims, int]]] = {
    "transposed": lambda dims: (packed(dims, range(len(dims))), 0),
    "every second element": lambda dims: (_padded(dims, 0, 2), 0),
    "with gaps between rows": lambda dims: (_padded(dims, 8, 1), 0),
    "with two outer dimensions swapped": lambda dims: (packed(dims, _swapped(len(dims))), 0),
    "channels-last": lambda dims: (channels_last(dims), 0),
    "transposed, at offset 1": lambda dims: (packed(dims, range(len(dims))), 1),
    "at offset 1": lambda dims: (row_major(dims), 1),
    "at offset 3": lambda dims: (row_major(dims), 3),
    "expanded from a row": lambda dims: ((*[0] * (len(dims) - 1), 1), 0),
    "expanded from one element": lambda dims: ((0,) * len(dims), 0),
}
SHRINKINGS: dict[str, Callable[[Dims], Dims]] = {
    "a row": lambda dims: dims[-1:],
    "a column": lambda dims: (*dims[:-1], 1),
    "0-d": lambda dims: (),
}


@dataclass(frozen=True)
class Case:
    family: str
    dims: Dims
    view: str = ""  # of `subject`, or else of every tensor that has `dims`
    shrunk_to: str = ""  # what `subject` is broadcast from
    subject: str = ""
    variant: str = ""  # of the recipe; its first if empty
    inplace: bool = False
    outputs: tuple[str, ...] = ()
    dtype: DataType = DataType.FLOAT32
    values: str = ""  # extreme ones
    upstream: str = ""  # the view of the incoming gradients alone
    through: str = ""  # the one output that has a gradient
    wanted: tuple[str, ...] = ()  # the inputs that require grad, unless all do

    @property
    def size(self) -> tuple[int, int, int]:
        """By which the smallest failing case is chosen. An empty one shows less than one of a few elements."""
        extras = self.view, self.shrunk_to, self.variant, self.inplace, self.outputs, self.upstream, self.wanted
        return math.prod(self.dims) or 10, sum(map(bool, extras)), len(self.dims)

    @property
    def may_be_meaningless(self) -> bool:
        """Shape inference often lets more through than an op is meant for."""
        return bool(self.shrunk_to or self.variant or self.values) or self.family == MIXED

    def arguments(self, recipe: Recipe) -> Arguments | None:
        """None if the recipe has none for it."""
        variants = recipe(self.dims, self.dtype)
        given = variants.get(self.variant) if self.variant else next(iter(variants.values()), None)
        if not given:
            return None
        shapes = [meta_of(each, HOST).dims for each in tensors_in(given)]
        full = self.dims if self.dims in shapes else next(iter(shapes), ())
        changed = map_tensors(partial(self._changed, full), with_own_seeds(given))
        if self.values:
            changed = with_extreme_values(changed, self.values, full)
        return changed | ({"outputs": self.outputs} if self.outputs else {})

    def _changed(self, full: Dims, name: str, tensor: Any) -> Any:
        dims = tensor.dims if isinstance(tensor, Sample) else tuple(tensor.shape)
        if name != self.subject and (self.subject or dims != full):
            return tensor
        if self.family == MIXED:
            return replace(tensor, dtype=DataType.FLOAT32) if isinstance(tensor, Sample) else _with_more_digits(tensor)
        if self.shrunk_to:
            dims = SHRINKINGS[self.shrunk_to](dims)
            if isinstance(tensor, Sample):
                return replace(tensor, dims=dims)
            return tensor.flatten()[: math.prod(dims)].reshape(dims)
        return viewed(tensor, self.view)

    def __str__(self) -> str:
        change = " ".join(
            filter(None, (self.subject, self.view, self.shrunk_to, "in float32" * (self.family == MIXED)))
        )
        outputs = f"only {', '.join(self.outputs)}" * bool(self.outputs)
        details = [change, self.variant, self.values, "in place" * self.inplace, outputs]
        details += (
            self.upstream and f"the upstream gradient {self.upstream}",
            self.through and f"backward through {self.through} alone",
            f"only the gradient of {' and '.join(self.wanted)}" * bool(self.wanted),
            "under torch.compile" * (self.family == COMPILED),
        )
        return ", ".join((f"{self.dtype} {self.dims}", *filter(None, details)))


def viewed(tensor: Any, view: str) -> Any:
    dims = tensor.dims if isinstance(tensor, Sample) else tuple(tensor.shape)
    if not (view and dims):
        return tensor
    strides, offset = _VIEWS[view](dims)
    if isinstance(tensor, Sample):
        return replace(tensor, strides=None if strides == row_major(dims) else strides, offset=offset)
    stored = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return laid_out(stored, strides, offset, torch.device("cpu")).expand(dims)


def _with_more_digits(half: torch.Tensor) -> torch.Tensor:
    """In float32, with values that no half type holds. Whole numbers stay, since they may be a mask."""
    wide = half.float()
    return torch.where(wide == wide.round(), wide, wide * (1 - 3 * 2**-13))


def at_other_ranks(case: Case) -> Iterator[Case]:
    """For an op that refuses the case's rank."""
    dims = case.dims
    for rank in (2, 1, 3, 4) if dims else ():
        if rank != len(dims):
            yield replace(case, dims=(*[2] * (rank - len(dims)), *dims[-rank:]))


def made_easier(case: Case) -> Iterator[Case]:
    """For a kernel that declines the case: with round sizes, and as a view."""
    if case.family not in (TAILS, EMPTIES, SCALARS):
        yield from (replace(case, dims=tuple(-(-size // unit) * unit for size in case.dims[-2:])) for unit in (16, 128))
    if not case.view and case.dims:
        yield replace(case, view="every second element")


def smaller(case: Case) -> Iterator[Case]:
    dims = case.dims
    if case.family == COMPILED:  # each size would be compiled anew
        return
    if len(dims) > 1:
        yield replace(case, dims=dims[1:])
    for at, size in enumerate(dims):
        for fewer in dict.fromkeys((1, 2, 3, size // 2, size * 3 // 4, size - 1)):
            if 0 < fewer < size:
                yield replace(case, dims=(*dims[:at], fewer, *dims[at + 1 :]))
