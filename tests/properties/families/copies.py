"""`cast`, `contiguous` and their gradient."""

import torch

import phi
from tests.properties.bounded import computed_in
from tests.properties.case import Case
from tests.properties.expected import exactly, stored
from tests.view_support import NUMERIC

EVERY_TYPE = [each.torch_dtype for each in phi.DataType]


def converted(values, dtype):
    """A cast rounds once. But torch's own, to an 8-bit float, goes through float32."""
    if values.dtype == dtype:
        return exactly(values)
    if not (values.is_floating_point() or values.is_complex()):
        return stored(values, dtype)
    through = torch.float32 if dtype.is_floating_point and dtype.itemsize == 1 else torch.float64
    return stored(computed_in(through.to_complex() if values.is_complex() else through, values), dtype, True)


def _any_type(draw):
    return draw.choice(EVERY_TYPE if draw.chance(0.6) else NUMERIC)


def cast(draw):
    x, dtype = draw.tensor(draw.dims(), _any_type(draw)), _any_type(draw)
    spelling = dtype if draw.chance(0.5) else str(dtype).removeprefix("torch.")
    order = {"out": torch.empty_like}
    return Case({"x": x}, {"dtype": spelling}, {"out": converted(x.values, dtype)}, ordered_like=order)


def contiguous(draw):
    x = draw.tensor(draw.dims(), _any_type(draw))
    return Case({"x": x}, {}, {"out": exactly(x.values)}, ordered_like={"out": lambda x: torch.empty(x.shape)})


def cast_grad(draw):
    x = draw.tensor(draw.dims(), _any_type(draw))
    dout = draw.tensor(x.dims, x.dtype if draw.chance(0.2) else _any_type(draw))
    expected = {"dx": converted(dout.values, x.dtype)}
    return Case({"x": x, "dout": dout}, {}, expected, aliases=lambda wanted: wanted * (x.dtype == dout.dtype))


GENERATORS = {"cast": cast, "contiguous": contiguous, "cast_grad": cast_grad}
