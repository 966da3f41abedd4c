"""Each is refused with its cause, and nothing is written."""

import pytest
import torch

import phi
from tests.support import same_bits


def ones(*dims, dtype=torch.float32):
    return torch.ones(dims, dtype=dtype)


SQUARE, ROW = torch.arange(9.0).view(3, 3), torch.arange(6.0)
REFUSED = [
    ("add_", (ones(2, 3), ones(4)), {}, r"x \(2, 3\) and y \(4,\) do not broadcast: dimension 1 is 3 in x, but 4 in y"),
    ("add_", (ones(2, 3), ones(3)), {"axis": 0}, "do not broadcast with axis=0"),
    ("add_", (ones(2, 3), ones(3)), {"axis": 2}, "axis is 2; .* expected -1, or 0 to 1"),
    ("add_", (ones(2, 3), ones(3)), {"axis": -2}, "axis is -2"),
    ("add_", (ones(2, 3), ones(3)), {"axis": 0.5}, "axis is 0.5"),
    ("add_", (ones(3), ones(2, 3)), {}, r"x is written in place, but has dims \(3,\), where out has \(2, 3\)"),
    ("add_", (ones(1, 3).expand(2, 3), ones(3)), {}, "x is written in place, but overlaps itself"),
    ("add_", (ROW.unfold(0, 3, 1), 1), {}, "overlaps itself"),
    ("add_", (SQUARE, SQUARE.T), {}, "x is written in place, but overlaps y"),
    ("add_", (SQUARE, SQUARE[0]), {}, "overlaps y"),
    ("add_", (ROW[1:], ROW[:-1]), {}, "overlaps y"),
    ("add_", (ones(3, dtype=torch.int32), 0.5), {}, "is int32, where out is float32"),
    ("add_", (2.0, ones()), {}, "x is written in place, but is a Python number"),
    ("add_", (ones(3, dtype=torch.int64), 2**63), {}, "y is an integer of 64 bits, which int64 cannot hold"),
    ("add_", (ones(3), 2**1024), {}, "which float64 cannot hold"),
    ("add_", (ones(3), ones(dtype=torch.float8_e5m2)), {}, "y is float8_e5m2, which has no arithmetic"),
    ("multiply_grad", (ones(2, 3), ones(3), ones(3)), {}, r"dout has dims \(3,\), but .* broadcast to \(2, 3\)"),
    ("add_grad_", (ones(2, 3), ones(3), ones(4, 2, 3)), {}, "dout has dims"),
    ("add_grad_", (ones(3), ones(2, 3), ones(2, 3)), {}, r"dout is written in place, but has dims \(2, 3\)"),
    ("add_grad", (ones(), ones(), 1.0), {}, "dout must be a tensor"),
    ("sum", (ones(2, 3),), {"axis": 2}, "axis is 2; .* expected -2 to 1"),
    ("sum", (ones(2, 3),), {"axis": [1, -1]}, "names a dimension twice"),
    ("sum", (ones(2, 3),), {"dtype": "flaot32"}, "did you mean 'float32'"),
    ("sum_grad", (ones(2, 3), ones(2)), {"axis": 0}, r"dout has dims \(2,\), but the sum of x \(2, 3\) has \(3,\)"),
    ("scale_", (ones(3, dtype=torch.int64),), {"scale": 0.5}, "scale is 0.5, but the tensor is int64"),
    ("scale_", (ones(3, dtype=torch.int32),), {"bias": float("nan")}, "bias is nan, .* expected a whole number"),
    ("scale_", (ones(3, dtype=torch.int64),), {"scale": 1e30}, "int64 cannot hold"),
    ("scale_", (ones(3),), {"scale": 1j}, "expected a real number"),
    ("scale_", (ones(3),), {"scale": "two"}, "scale is 'two'.*expected a number"),
    ("cast", (ones(3),), {}, "attribute dtype is missing"),
    ("contiguous", (1.0,), {}, "x must be a tensor"),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "message"), REFUSED, ids=[row[-1] for row in REFUSED])
@pytest.mark.parametrize("strided", [True, False])
def test_refused(op, inputs, attributes, message, strided):
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    before = [(tensor.clone(), tensor._version) for tensor in tensors]
    with phi.flags(use_stride_kernel=strided), pytest.raises(phi.InvalidArgumentError, match=f"^{op}: .*{message}"):
        phi.run(op, *inputs, **attributes)
    for tensor, (value, version) in zip(tensors, before, strict=True):
        assert same_bits(tensor, value)
        assert tensor._version == version


def test_a_cached_plan_still_checks_numbers_and_overlap():
    x = torch.ones(3, 3, dtype=torch.int32)
    phi.run("scale_", x, scale=2.0)
    phi.run("add_", x, x.clone().T)
    for call in (phi.run, phi.explain):
        with pytest.raises(phi.InvalidArgumentError, match="whole number"):
            call("scale_", x, scale=2.5)
    with pytest.raises(phi.InvalidArgumentError, match="overlaps y"):
        phi.run("add_", x, x.T)
    assert (x == 4).all()


def test_bools_do_not_add():
    with pytest.raises(phi.NotFoundError, match="not bool"):
        phi.run("add", ones(2, dtype=torch.bool), True)
