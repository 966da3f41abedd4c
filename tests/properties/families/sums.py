"""`sum` and its gradient."""

import torch

from tests.properties.bounded import computed_in
from tests.properties.case import Case
from tests.properties.expected import stored
from tests.properties.families.copies import converted
from tests.view_support import NUMERIC

SUMMED_TYPES = [*NUMERIC, torch.bool]


def forward(draw):
    dims, source = draw.dims(), draw.choice(SUMMED_TYPES)
    attributes, kept, result = _axes(draw, dims)
    is_integer = not (source.is_floating_point or source.is_complex)
    dtype = torch.int64 if is_integer else source
    if draw.chance(0.3):
        dtype = attributes["dtype"] = draw.choice([*SUMMED_TYPES, torch.int8, torch.int16])
    # A float that an integer type cannot hold gives an unspecified term.
    truncates = not is_integer and not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    x = draw.tensor(dims, source, style="normal" if truncates else None)
    expected = stored(computed_in(dtype, x.values).sum_to_size(kept), dtype).reshaped(result)
    return Case({"x": x}, attributes, {"out": expected}, sums=True, ordered_like={"out": lambda _: torch.empty(result)})


def gradient(draw):
    dims, dtype = draw.dims(), draw.choice([*NUMERIC, torch.complex32])
    attributes, kept, result = _axes(draw, dims)
    x, dout = draw.tensor(dims, draw.choice(SUMMED_TYPES) if draw.chance(0.3) else dtype), draw.tensor(result, dtype)
    return Case({"x": x, "dout": dout}, attributes, {"dx": converted(dout.values.reshape(kept).expand(dims), x.dtype)})


def _axes(draw, dims):
    """The attributes, the result's dims with a 1 for each summed one, and its dims as they are asked for."""
    rank = len(dims)
    listed = [axis - draw.choice((0, rank)) for axis in range(rank) if draw.chance(0.5)]
    draw.form.shuffle(listed)
    spellings = [listed, tuple(listed), *listed * (len(listed) == 1)] if listed else [None, [], ()]
    attributes = {"axis": draw.choice(spellings)} | draw.some(keepdim=True)
    summed = {axis % rank for axis in listed} or range(rank)
    kept = tuple(1 if axis in summed else size for axis, size in enumerate(dims))
    rest = tuple(size for axis, size in enumerate(dims) if axis not in summed)
    return attributes, kept, kept if "keepdim" in attributes else rest


GENERATORS = {"sum": forward, "sum_grad": gradient}
