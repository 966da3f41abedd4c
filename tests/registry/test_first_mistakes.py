"""What the author of a first kernel tries."""

import pytest
import torch

import phi
from phi.registry.define.table import find_op
from tests.support import add_axpy_kernel


def test_an_op_runs_on_tensors_and_infers_on_metas(axpy):
    add_axpy_kernel(axpy)
    op, meta = find_op(axpy), phi.TensorMeta((2,), "float32")
    assert op(torch.ones(2), y=torch.ones(2), alpha=2).tolist() == [3, 3]
    assert op(meta, meta) == meta


def test_an_output_is_written_and_not_assigned(define_op):
    name = define_op()(same_dims).name

    @phi.register_kernel(name, backend="CPU", dtypes="float32")
    def assigning(x, out):
        out.data = 2 * x.data

    @phi.register_kernel(name, backend="CPU", dtypes="float64")
    def doubling(x, out):
        out.data.copy_(x.data)
        out.data *= 2

    assert phi.run(name, torch.ones(1).double()).item() == 2
    with pytest.raises(phi.InvalidArgumentError, match=r"use .data.copy_"):
        phi.run(name, torch.ones(1))


def same_dims(x: phi.TensorMeta):
    return x


@pytest.mark.parametrize(
    ("op", "options", "hint"), [("mul", {}, "multiply"), ("mul_", {}, "multiply_"), ("sum", {"dim": 0}, "axis")]
)
def test_torchs_name_gets_phis_as_a_hint(op, options, hint):
    with pytest.raises(phi.PhiError, match=f"did you mean '{hint}'"):
        phi.run(op, torch.ones(2), **options)
