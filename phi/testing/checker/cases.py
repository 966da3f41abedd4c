"""The calls that a check makes: sizes, views and broadcasts, laid over a recipe's arguments."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from phi.core.dtype import DataType
from phi.core.place import HOST
from phi.core.strides import Dims, channels_last, packed, row_major
from phi.core.support.grouping import grouped
from phi.registry.define.op import Op
from phi.testing.calls.recipes import Recipe
from phi.testing.calls.samples import Arguments, Sample, laid_out, map_tensors, meta_of, tensors_in, with_own_seeds

TAILS, EMPTIES, SCALARS, VIEWS, OFFSETS, BROADCASTS = "tails", "empties", "0-d", "views", "offsets", "broadcasts"
IN_PLACE, OPTIONS, SOME_OUTPUTS = "in-place calls", "other arguments", "calls for some of the outputs"
PLAIN: Dims = (5, 7)
_LARGE: Dims = (256, 264)  # enough for a GPU's vector tiles

# Around the widths of vectors, warps and blocks, and one past the size at which threads and many blocks come in.
_LENGTHS = (1, 2, 3, 7, 8, 9, 15, 16, 31, 33, 63, 64, 65, 127, 129, 255, 257, 1023, 1024, 4097, 70_001)
_MOST_VIEWED_ALONE = 3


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
        wanted = {"outputs": self.outputs} if self.outputs else {}
        return given and map_tensors(self._changed, with_own_seeds(given)) | wanted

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


def more_cases(op: Op, recipe: Recipe, dtype: DataType) -> Iterator[Case]:
    plain = Case(OPTIONS, PLAIN)
    found = ((each.dims, recipe(each.dims, dtype)) for each in (plain, *at_other_ranks(plain)))
    dims, variants = next((each for each in found if each[1]), (PLAIN, {"": {}}))
    shapes = [_shapes(arguments) for arguments in variants.values()]

    yield from (Case(TAILS, (length,)) for length in _LENGTHS)
    yield from (Case(TAILS, each) for each in ((3, 5), (2, 3, 7), (2, 3, 4, 5), (130, 131), (1025, 3)))
    yield from (Case(EMPTIES, each) for each in ((0,), (3, 0)))
    yield from (Case(OFFSETS, each, "at offset 3") for each in ((7,), (1024,)))
    yield Case(OFFSETS, (5, 8), "transposed, at offset 1")
    yield from (Case(VIEWS, each, "transposed") for each in ((2, 3), (4, 4), (3, 4, 5)))
    yield from (Case(VIEWS, each, "every second element") for each in ((5, 7), (1025,)))
    yield Case(VIEWS, (5, 8), "with gaps between rows")
    yield from (Case(VIEWS, (2, 3, 4, 5), view) for view in ("channels-last", "with two outer dimensions swapped"))
    yield Case(BROADCASTS, (5, 8), "expanded from one element")
    yield from _one_input_at_a_time(shapes[0], dims)
    for variant, own in list(zip(variants, shapes, strict=True))[1:]:
        yield replace(plain, variant=variant)
        for name in sorted(own.keys() - shapes[0].keys()):
            yield Case(VIEWS, PLAIN, "every second element", subject=name, variant=variant)
    if op.inplace:
        yield from (Case(IN_PLACE, each, inplace=True) for each in ((17,), (4097,)))
        yield from (Case(IN_PLACE, PLAIN, view, inplace=True) for view in ("transposed", "every second element"))
    if len(op.outputs) > 1:
        yield from (Case(SOME_OUTPUTS, PLAIN, outputs=(name,)) for name in op.outputs)


def _shapes(arguments: Arguments) -> dict[str, Dims]:
    """Of the tensors with more than one element. A list has those of its first."""
    firsts = {name: tensors[0] for name in arguments if (tensors := tensors_in({name: arguments[name]}))}
    return {name: dims for name, tensor in firsts.items() if math.prod(dims := meta_of(tensor, HOST).dims) > 1}


def _one_input_at_a_time(shapes: dict[str, Dims], full: Dims) -> Iterator[Case]:
    if len(shapes) == 1:
        yield Case(VIEWS, _LARGE, "transposed")
        return
    for at, name in enumerate(sorted(shapes, key=lambda name: shapes[name] != full)):
        yield Case(OFFSETS, PLAIN, "at offset 1", subject=name)
        if shapes[name] != full:
            yield Case(VIEWS, PLAIN, "every second element", subject=name)
        if at < _MOST_VIEWED_ALONE:
            yield from (Case(VIEWS, dims, "transposed", subject=name) for dims in (PLAIN, _LARGE))
            yield from (Case(BROADCASTS, PLAIN, shrunk_to=shape, subject=name) for shape in _BROADCASTS)


def share_of(cases: list[Case], turn: int, turns: int) -> list[Case]:
    """Views that differ only in size go together, since they need the same binary."""
    groups = grouped(
        cases, lambda case: replace(case, dims=(1,) * len(case.dims)) if case.view or case.inplace else case
    )
    return [case for group in list(groups.values())[turn::turns] for case in group]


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
