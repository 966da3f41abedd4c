import itertools

import pytest
import torch

from phi.core.dtype import FLOAT8_TYPES, DataType, dtype_of
from phi.core.meta import NumberMeta, TensorMeta
from phi.registry.define.key import promoted_dtype
from tests.support import promoted_by_torch

NUMBERS = {"bool": True, "int64": 1, "float64": 1.0, "complex128": 1j}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("default", [torch.float32, torch.float64], ids=str)
def test_every_pair_promotes_as_in_torch(default):
    operands = [
        (TensorMeta(dims, dtype), torch.empty(dims, dtype=dtype.torch_dtype))
        for dtype, dims in itertools.product(DataType, [(), (2,)])
        if dtype not in FLOAT8_TYPES
    ]
    operands += [(NumberMeta((), dtype), number) for dtype, number in NUMBERS.items()]

    def outcome(work):
        try:
            return work()
        except (RuntimeError, ValueError):
            return None

    torch.set_default_dtype(default)
    try:
        for (x_meta, x), (y_meta, y) in itertools.product(operands, repeat=2):
            expected = outcome(lambda: dtype_of(promoted_by_torch(x, y)))  # noqa: B023
            assert outcome(lambda: promoted_dtype([x_meta, y_meta])) is expected, (x_meta, y_meta)  # noqa: B023
    finally:
        torch.set_default_dtype(torch.float32)
