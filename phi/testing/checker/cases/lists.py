"""Which cases there are: sizes, views, options, harder values and backward passes."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from phi.core.dtype import HALF_TYPES, DataType
from phi.core.place import HOST
from phi.core.strides import Dims
from phi.core.support.grouping import grouped
from phi.registry.define.op import Op
from phi.testing.calls.guessing import POSITIVE
from phi.testing.calls.recipes import Recipe
from phi.testing.calls.samples import Arguments, meta_of, tensors_in
from phi.testing.checker.cases.case import (
    BROADCASTS,
    EMPTIES,
    EXTREMES,
    IN_PLACE,
    LONG_SUMS,
    MIXED,
    OFFSETS,
    OPTIONS,
    PLAIN,
    SCALARS,
    SHRINKINGS,
    SOME_GRADIENTS,
    SOME_OUTPUTS,
    TAILS,
    UPSTREAM,
    VIEWS,
    Case,
    at_other_ranks,
)
from phi.testing.checker.cases.extremes import EXTREME_VALUES

_LARGE: Dims = (256, 264)  # enough for a GPU's vector tiles
# Around the widths of vectors, warps and blocks, and one past the size at which threads and many blocks come in.
_LENGTHS = (1, 2, 3, 7, 8, 9, 15, 16, 31, 33, 63, 64, 65, 127, 129, 255, 257, 1023, 1024, 4097, 70_001)
_MOST_VIEWED_ALONE = 3
_MOST_INPUTS_IN_ALL_SUBSETS = 4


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


def plain_variants(recipe: Recipe, dtype: DataType) -> tuple[Dims, Mapping[str, Arguments]]:
    """At the first rank for which the recipe has any."""
    plain = Case(OPTIONS, PLAIN)
    found = ((each.dims, recipe(each.dims, dtype)) for each in (plain, *at_other_ranks(plain)))
    return next((each for each in found if each[1]), (PLAIN, {"": {}}))


def more_cases(recipe: Recipe, dtype: DataType) -> Iterator[Case]:
    dims, variants = plain_variants(recipe, dtype)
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
        yield Case(OPTIONS, PLAIN, variant=variant)
        for name in sorted(own.keys() - shapes[0].keys()):
            yield Case(VIEWS, PLAIN, "every second element", subject=name, variant=variant)
    if dtype in HALF_TYPES:
        yield from _in_half_types(variants, dtype)


def _in_half_types(variants: Mapping[str, Arguments], dtype: DataType) -> Iterator[Case]:
    """Sums along a row and down a column, which stall in a half type; and each later input in float32."""
    positive = POSITIVE if POSITIVE in variants else ""
    yield from (Case(LONG_SUMS, dims, variant=positive) for dims in ((2, 8192), (4096, 8)))
    variant_of: dict[str, str] = {}
    for at, (variant, arguments) in enumerate(variants.items()):
        for name in arguments:
            if any(meta_of(each, HOST).dtype is dtype for each in tensors_in({name: arguments[name]})):
                variant_of.setdefault(name, variant if at else "")
    yield from (Case(MIXED, (33, 40), subject=name, variant=variant_of[name]) for name in list(variant_of)[1:])


def extreme_cases(dtype: DataType) -> Iterator[Case]:
    return (Case(EXTREMES, (9, 33), values=values) for values in EXTREME_VALUES if dtype.is_floating)


def upstream_cases(outputs: Sequence[str]) -> Iterator[Case]:
    """The gradient that `.sum()` sends is expanded, and one that comes through a view is strided."""
    views = "expanded from one element", "expanded from a row", "transposed", "every second element", "at offset 1"
    yield from (Case(UPSTREAM, PLAIN, upstream=view) for view in views)
    yield Case(UPSTREAM, (2, 3, 7), upstream="transposed")  # for a result that lacks the last dimension
    yield from (Case(UPSTREAM, PLAIN, through=name) for name in outputs if len(outputs) > 1)


def subset_cases(inputs: Sequence[str], variant: str) -> Iterator[Case]:
    count = len(inputs)
    for size in range(1, count) if count <= _MOST_INPUTS_IN_ALL_SUBSETS else (1, count - 1):
        for wanted in itertools.combinations(inputs, size):
            yield Case(SOME_GRADIENTS, PLAIN, variant=variant, wanted=wanted)


def cases_of_a_schema(op: Op) -> Iterator[Case]:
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
            yield from (Case(BROADCASTS, PLAIN, shrunk_to=shape, subject=name) for shape in SHRINKINGS)


def share_of(cases: list[Case], turn: int, turns: int) -> list[Case]:
    """Views that differ only in size go together, since they need the same binary."""
    groups = grouped(
        cases, lambda case: replace(case, dims=(1,) * len(case.dims)) if case.view or case.inplace else case
    )
    return [case for group in list(groups.values())[turn::turns] for case in group]
