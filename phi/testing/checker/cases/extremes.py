"""Values at which a careless formula overflows, underflows or cancels, while a careful one in float32 does not."""

import math
from typing import Any

import torch

from phi.core.dtype import FLOAT_TYPES
from phi.core.place import HOST
from phi.core.strides import Dims
from phi.testing.calls.samples import Arguments, Sample, map_tensors, meta_of

WITH_NAN = "with NaN"
_SCALES = {"values 64 times as large": 64, "values 512 times as large": 512}  # past exp's range; past float16's squares
_TINY, _SHIFTED = "tiny values", "values around -1000"
_SPECIALS = {"with -inf": -math.inf, "with inf": math.inf, WITH_NAN: math.nan}
EXTREME_VALUES = (*_SCALES, _TINY, _SHIFTED, *_SPECIALS)
_SPACING = 47  # of the special ones: some rows begin with one, some have one further on, and some have none


def with_extreme_values(arguments: Arguments, values: str, full: Dims) -> Arguments:
    """In the first tensor of floats that has the `full` dims. The others, such as weights, stay as they are."""
    done = False

    def changed(_: str, tensor: Any) -> Any:
        nonlocal done
        meta = meta_of(tensor, HOST)
        if done or meta.dims != full or meta.dtype not in FLOAT_TYPES:
            return tensor
        done = True
        return _changed(tensor, values, meta.dtype.torch_dtype)

    return map_tensors(changed, arguments)


def _changed(given: Sample | torch.Tensor, values: str, dtype: torch.dtype) -> torch.Tensor:
    tensor = (given.tensor() if isinstance(given, Sample) else given).clone(memory_format=torch.contiguous_format)
    if values in _SPECIALS:
        tensor.view(-1)[::_SPACING] = _SPECIALS[values]
        return tensor
    if values == _SHIFTED:
        return tensor - 1000
    return tensor * _SCALES.get(values, 2.0**-10 if dtype is torch.float16 else 2.0**-30)
