"""The calls that a check makes: sizes, views and broadcasts, laid over a recipe's arguments."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from phi.core.dtype import DataType
from phi.core.strides import Dims, channels_last, packed, row_major
from phi.registry.op import Op
from phi.testing.recipes import Recipe
from phi.testing.samples import Arguments, Sample, laid_out, map_tensors, with_own_seeds

TAILS, EMPTIES, SCALARS, VIEWS, OFFSETS, BROADCASTS = "tails", "empties", "0-d", "views", "offsets", "broadcasts"
IN_PLACE, OPTIONS, SOME_OUTPUTS = "in-place calls", "other arguments", "calls for some of the outputs"
PLAIN: Dims = (5, 8)

# Around the widths of vectors, warps and blocks, and one past the size at which threads and many blocks come in.
_LENGTHS = (1, 2, 3, 7, 8, 9, 15, 16, 31, 33, 63, 64, 65, 127, 129, 255, 257, 1023, 1024, 4097, 70_001)
_MOST_VIEWED_ALONE = 3


def _padded(dims: Dims, extra: int, step: int) -> Dims:
    wide = row_major((*dims[:-1], dims[-1] * step + extra))
    return (*wide[:-1], step)


_VIEWS: dict[str, Callable[[Dims], tuple[Dims, int]]] = {
    "transposed": lambda dims: (packed(dims, range(len(dims))), 0),
    "every second element": lambda dims: (_padded(dims, 0, 2), 0),
    "with gaps between rows": lambda dims: (_padded(dims, 8, 1), 0),
    "channels-last": lambda dims: (channels_last(dims), 0),
    "transposed, at offset 1": lambda dims: (packed(dims, range(len(dims))), 1),
    "at offset 1": lambda dims: (row_major(dims), 1),
    "at offset 3": lambda dims: (row_major(dims), 3),
    "expanded from a row": lambda dims: ((*[0] * (len(dims) - 1), 1), 0),
    "expanded from one element": lambda dims: ((0,) * len(dims), 0),
}
_BROADCASTS: dict[str, Callable[[Dims], Dims]] = {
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

    @property
    def size(self) -> tuple[int, int, int]:
        """By which the smallest failing case is chosen."""
        extras = self.view, self.shrunk_to, self.variant, self.inplace, self.outputs
        return math.prod(self.dims), sum(map(bool, extras)), len(self.dims)

    @property
    def may_be_meaningless(self) -> bool:
        """Shape inference often lets more through than an op is meant for."""
        return bool(self.shrunk_to or self.variant)

    def arguments(self, recipe: Recipe) -> Arguments | None:
        """None if the recipe has none for it."""
        variants = recipe(self.dims, self.dtype)
        given = variants.get(self.variant) if self.variant else next(iter(variants.values()), None)
        return given and map_tensors(self._changed, with_own_seeds(given))

    def _changed(self, name: str, tensor: Any) -> Any:
        dims = tensor.dims if isinstance(tensor, Sample) else tuple(tensor.shape)
        if name != self.subject and (self.subject or dims != self.dims):
            return tensor
        if self.shrunk_to:
            dims = _BROADCASTS[self.shrunk_to](dims)
            if isinstance(tensor, Sample):
                return replace(tensor, dims=dims)
            return tensor.flatten()[: math.prod(dims)].reshape(dims)
        if not (self.view and dims):
            return tensor
        strides, offset = _VIEWS[self.view](dims)
        if isinstance(tensor, Sample):
            return replace(tensor, strides=None if strides == row_major(dims) else strides, offset=offset)
        stored = tensor[tuple(slice(None if stride else 1) for stride in strides)]
        return laid_out(stored, strides, offset, torch.device("cpu")).expand(dims)

    def __str__(self) -> str:
        change = " ".join(filter(None, (self.subject, self.view, self.shrunk_to)))
        outputs = f"only {', '.join(self.outputs)}" * bool(self.outputs)
        details = filter(None, (change, self.variant, "in place" * self.inplace, outputs))
        return ", ".join((f"{self.dtype} {self.dims}", *details))


def core_cases() -> list[Case]:
    """One or two of each family."""
    return [
        Case(TAILS, (1025,)),
        Case(TAILS, (17,)),
        Case(EMPTIES, (0, 3)),
        Case(SCALARS, ()),
        Case(OFFSETS, (5, 8), "at offset 1"),
        Case(VIEWS, (33, 9), "transposed"),
        Case(BROADCASTS, (5, 8), "expanded from a row"),
    ]


def more_cases(op: Op, inputs: Sequence[str], variants: Sequence[str]) -> Iterator[Case]:
    """`inputs` name the tensors of the plain call, those of its full size first."""
    yield from (Case(TAILS, (length,)) for length in _LENGTHS)
    yield from (Case(TAILS, dims) for dims in ((3, 5), (2, 3, 7), (2, 3, 4, 5), (65, 129)))
    yield from (Case(EMPTIES, dims) for dims in ((0,), (3, 0)))
    yield from (Case(OFFSETS, dims, "at offset 3") for dims in ((7,), (1024,)))
    yield Case(OFFSETS, (5, 8), "transposed, at offset 1")
    yield from (Case(VIEWS, dims, "transposed") for dims in ((2, 3), (4, 4), (3, 4, 5)))
    yield from (Case(VIEWS, dims, "every second element") for dims in ((5, 7), (1025,)))
    yield Case(VIEWS, (5, 8), "with gaps between rows")
    yield Case(VIEWS, (2, 3, 4, 5), "channels-last")
    yield Case(BROADCASTS, (5, 8), "expanded from one element")
    for at, name in enumerate(inputs if len(inputs) > 1 else ()):
        yield Case(OFFSETS, PLAIN, "at offset 1", subject=name)
        if at < _MOST_VIEWED_ALONE:
            yield from (Case(VIEWS, dims, "transposed", subject=name) for dims in ((5, 7), (256, 264)))
            yield from (Case(BROADCASTS, (5, 7), shrunk_to=shape, subject=name) for shape in _BROADCASTS)
    if len(inputs) == 1:
        yield Case(VIEWS, (256, 264), "transposed")
    yield from (Case(OPTIONS, PLAIN, variant=name) for name in variants)
    if op.inplace:
        yield from (Case(IN_PLACE, dims, inplace=True) for dims in ((17,), (4097,)))
        yield from (Case(IN_PLACE, (5, 7), view, inplace=True) for view in ("transposed", "every second element"))
    if len(op.outputs) > 1:
        yield from (Case(SOME_OUTPUTS, PLAIN, outputs=(name,)) for name in op.outputs)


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
    if len(dims) > 1:
        yield replace(case, dims=dims[1:])
    for at, size in enumerate(dims):
        for fewer in dict.fromkeys((1, 2, 3, size // 2, size * 3 // 4, size - 1)):
            if 0 < fewer < size:
                yield replace(case, dims=(*dims[:at], fewer, *dims[at + 1 :]))
