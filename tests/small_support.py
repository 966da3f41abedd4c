"""Stored format 2, read as docs/reference/stored-formats.md states it and with none of phi's code."""

import math

import torch

from tests.optim_support import params_of, widened

CODED = {"moment_dtype": torch.int8}
COMPACT = {"master_weights": "compact"}
SMALL = CODED | COMPACT
# Whole blocks in two and three dimensions, short last blocks, a vector, and params that stay in floats.
SHAPES = [(32, 128), (33, 129), (8200,), (2, 70, 32), (5,), ()]


def value_of(code, is_first):
    if code == 0:
        return 0.0
    power = abs(code).bit_length() - 1
    height = (4 if is_first else 8) * (power + abs(code) / 2**power - 1 - (7 if is_first else 8)) + 1
    return math.copysign(2.0 ** math.floor(height) * (1 + height % 1), code)


_VALUES = {
    torch.int8: torch.tensor([value_of(code, True) for code in (*range(128), *range(-128, 0))], dtype=torch.double),
    torch.uint8: torch.tensor([value_of(code, False) for code in range(256)], dtype=torch.double),
}


def for_each_element(scales, shape):
    rows = shape[0] if len(shape) > 1 else 1
    return scales.cpu().reshape(rows, -1).repeat_interleave(16, 1)[:, : math.prod(shape) // rows].reshape(shape)


def decoded(codes, scales):
    exponents = for_each_element(scales, codes.shape).double()
    values = _VALUES[codes.dtype][codes.cpu().long()] * 2.0 ** (exponents - 127)
    return values.masked_fill(exponents == 255, math.nan)


def in_floats(param, state):
    """The state under the rule's names, in float64. The param is its master, if it has one."""
    floats = {"param": widened(state.get("master_param", param))}
    for key, value in state.items():
        name = key.removesuffix("_codes")
        if key == "master_bits":
            bits = param.detach().cpu().float().view(torch.int32) + 256 * value.cpu().int()
            floats["param"] = bits.view(torch.float32).double()
        elif name != key:
            floats[name] = decoded(value, state[f"{name}_scales"])
        elif not key.endswith("_scales") and key != "master_param":
            floats[key] = widened(value)
    return floats


def all_in_floats(optimizer):
    return [in_floats(param, optimizer.state[param]) for param in params_of(optimizer)]


def assert_is_a_neighbour(got, exact, scales, is_first):
    """`got` is the code just below or just above. The scale is the least that its block fits."""
    values = _VALUES[torch.int8 if is_first else torch.uint8][: 128 if is_first else 256]
    values, unit = values[4 if is_first else 8 :], 2.0 ** (for_each_element(scales, got.shape).double() - 127)
    size, slack = (exact.abs() / unit).contiguous(), 1e-5
    below = values[(torch.searchsorted(values, size * (1 - slack), right=True) - 1).clamp(min=0)]
    above = values[torch.searchsorted(values, size * (1 + slack)).clamp(max=len(values) - 1)]
    below = below.masked_fill(size * (1 - slack) < values[0] if is_first else size == 0, 0)
    assert ((below <= got.abs() / unit) & (got.abs() / unit <= above) & (got * exact >= 0)).all()
    rows = size.reshape(len(size) if size.ndim > 1 else 1, -1)
    tops = torch.nn.functional.pad(rows, (0, -rows.shape[1] % 16)).reshape(-1, 16).amax(1)
    assert ((tops == 0) | ((values[-1] / 2 * (1 - slack) < tops) & (tops <= values[-1] * (1 + slack)))).all()


def distance(got, wanted):
    return ((got.double() - wanted.double()).norm() / wanted.double().norm()).item()
