"""Every operation gives torch's float64 answer, in Triton, in generated code and in the reference loop."""

import math

import pytest
import torch

import phi
from phi import functor as fn
from phi.compiler.printing import print_function
from phi.compiler.schedule import schedule
from phi.core.dtype import DataType
from phi.functor import Functor, Input
from phi.kernels.cpu.numpy_function import _TEMPLATES
from tests.support import register_functor

# A functor of two elements and a scalar, and the same in torch.
EXPRESSIONS = {
    "arithmetic": (lambda x, y, s: (2 - x) * s + 1 / y - x / 3, None),
    "signs": (lambda x, y, s: 1 / -abs(x), None),
    "negative_zero": (lambda x, y, s: y / -0.0, None),
    "sqrt": (lambda x, y, s: fn.sqrt(x) + fn.sqrt_rounded(y * y), lambda x, y, s: x.sqrt() + y.abs()),
    "divide": (lambda x, y, s: fn.divide_rounded(x, y), lambda x, y, s: x / y),
    "fma": (lambda x, y, s: fn.fma(x, s, y), lambda x, y, s: x * s + y),
    "multiply_add": (lambda x, y, s: fn.multiply_add(x, s, y), lambda x, y, s: x * s + y),
    "scalar_functions": (
        lambda x, y, s: x * (fn.exp(s) + fn.log(s) + fn.floor(s * 5) + fn.sqrt(s)),
        lambda x, y, s: x * (math.exp(s) + math.log(s) + 3 + math.sqrt(s)),
    ),
    "exp": (lambda x, y, s: fn.exp(x), lambda x, y, s: x.exp()),
    "fast_exp2": (lambda x, y, s: fn.fast_exp2(32 * x), lambda x, y, s: (32 * x).exp2()),
    "polynomial": (lambda x, y, s: fn.polynomial(y, (1, 0, -3)), lambda x, y, s: 1 - 3 * y * y),
    "log": (lambda x, y, s: fn.log(x), lambda x, y, s: x.log()),
    "floor": (lambda x, y, s: fn.floor(x), lambda x, y, s: x.floor()),
    "maximum": (lambda x, y, s: fn.maximum(x, y), lambda x, y, s: x.maximum(y)),
    "minimum": (lambda x, y, s: fn.minimum(0.5, x), lambda x, y, s: x.clamp(max=0.5)),
    "power": (lambda x, y, s: x * fn.power(s, fn.power(s, 2)), lambda x, y, s: x * s ** (s**2)),
    "conditions": (
        lambda x, y, s: fn.where(
            (x < y) & ~(x <= 0) | (x == y), 1, fn.where((x >= s) & (y != 1) | (y > 1), s, -math.inf)
        ),
        lambda x, y, s: torch.where(
            (x < y) & ~(x <= 0) | (x == y), 1, torch.where((x >= s) & (y != 1) | (y > 1), s, -math.inf)
        ),
    ),
    "normal": (
        lambda x, y, s: fn.where(fn.is_normal(x), y, 0),
        lambda x, y, s: torch.where(x.isfinite() & (x != 0), y, 0),
    ),
    "scalars_in_float64": (lambda x, y, s: y * (((s + 1e-12) - s) * 1e12), None),
    "only_scalars": (lambda x, y, s: s * 2, lambda x, y, s: torch.full_like(x, s * 2)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_operations(define_op, device, name, dtype):
    expression, reference = EXPRESSIONS[name]
    functor = Functor(lambda x, y, s: {"out": expression(x, y, s)})

    @define_op()
    def op(x: phi.TensorMeta, y: phi.TensorMeta, *, s: phi.Runtime[float]):
        return x

    register_functor(op.name, functor)

    x = torch.cat([torch.tensor([0.0, -0.0, math.nan, math.inf, -math.inf, 1, 2]), torch.randn(40)]).to(dtype)
    y = torch.cat([torch.tensor([1.0, -1, 2, 1, 3, 1, math.nan]), torch.randn(40)]).to(dtype)
    got = phi.run(op.name, x.to(device), y.to(device), s=0.75).cpu()
    expected = (reference or expression)(x.double(), y.double(), 0.75).double()
    bound = 3e-6 if dtype == torch.float32 else 1e-13
    torch.testing.assert_close(got.double(), expected, rtol=bound, atol=bound, equal_nan=True)


def test_inputs_of_other_dtypes(define_op, device):
    """A bool is a condition, and a wider input is narrowed to the compute type even on its way through."""

    @define_op(outputs=("masked", "passed"))
    def op(x: phi.TensorMeta, keep: phi.TensorMeta, wide: phi.TensorMeta):
        return x, wide

    register_functor(op.name, Functor(lambda x, keep, wide: {"masked": fn.where(keep & (x > 0), x, 0), "passed": wide}))
    x, keep = torch.randn(70, device=device), torch.rand(70, device=device) < 0.5
    wide = torch.randn(70, dtype=torch.float64, device=device)
    result = phi.run(op.name, x, keep, wide)
    assert torch.equal(result.masked, x.relu() * keep)
    assert torch.equal(result.passed, wide.float().double())


def trace(body, **arguments):
    inputs = {"x": Input(DataType.BFLOAT16, per_element=True), "s": Input(DataType.FLOAT32, per_element=False)}
    return Functor(body).graph(DataType.FLOAT32, inputs | arguments)


def test_scalars_stay_float64_until_they_meet_an_element():
    program = trace(lambda x, s: {"out": x * (1 - s)})
    assert [(step.operation, step.dtype) for step in program.instructions if step.operands] == [
        ("sub", "float64"),
        ("cast", "float32"),
        ("mul", "float32"),
    ]


def test_repeated_and_unused_work_is_dropped():
    program = trace(lambda x, s: {"out": x * x + x * x, "other": x * s}).only(["out"])
    assert [step.operation for step in program.instructions] == ["input", "mul", "add"]


def test_a_skipped_step_in_place_does_not_load_the_old_values():
    program = trace(lambda x, s, new: {"out": fn.where(s > 0, x, new)}, new=Input(DataType.FLOAT32, True))
    assert program.in_place({}) == program
    assert set(program.in_place({"out": "x"}).inputs) == {"s", "new"}


def test_hoisting_leaves_the_elements_no_work_on_scalars():
    program = trace(lambda x, s: {"out": x * fn.exp(s) + 2, "state": s * s, "filled": s + 1})
    first, rest = schedule(program, early={"state"})
    assert first.output_names == ["state", *(name for name in rest.inputs if name != "x")]
    assert rest.output_names == ["out", "filled"]
    assert [step.operation for step in rest.instructions if step.operands] == ["mul", "add"]


def test_printed_source_holds_no_names():
    program = trace(lambda x, s: {"__import__('os')": x + 1})
    assert "import" not in print_function(program, ["x"], _TEMPLATES)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (lambda x: x if x > 0 else -x, "phi.functor.where"),
        (lambda x: max(x, 0), "phi.functor.maximum"),
        (math.exp, "not math's"),
        (lambda x: fn.where(x, 1, 2), "expected a condition"),
        (lambda x: x + "1", "not on '1'"),
        (lambda x: fn.power(x, 2), "per-call scalars"),
        (lambda x: x * fn.sqrt(2.0), "for plain numbers use math"),
    ],
)
def test_what_cannot_be_traced_says_what_to_use(expression, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        trace(lambda x: {"out": expression(x)})
