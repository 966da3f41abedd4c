import gc
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck

import phi
from tests.support import EMULATED, on_host, python
from tests.view_support import BINARY, values

Meta = phi.TensorMeta


def leaf(*dims, dtype=torch.float64, device="cpu"):
    return values(dims, dtype, device).requires_grad_()


def check(function, *inputs):
    assert gradcheck(function, inputs, fast_mode=True)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize(
    ("op", "dtypes"),
    [
        *((op, (torch.double, torch.double)) for op in BINARY),
        ("add", (torch.cdouble, torch.double)),
        ("subtract", (torch.double, torch.cdouble)),
        ("multiply", (torch.cdouble, torch.cdouble)),
    ],
    ids=str,
)
def test_gradcheck_of_binary_ops(device, op, dtypes):
    x, y = leaf(3, 1, 2, dtype=dtypes[0], device=device), leaf(4, 2, dtype=dtypes[1], device=device)
    check(lambda x, y: phi.run(op, x.permute(2, 1, 0), y.T.conj(), axis=0), x, y)
    if not EMULATED:
        check(lambda y: phi.run(op, 2 - 1j, y), y)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("dtype", [torch.double, torch.cdouble], ids=str)
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("sum", {}),
        ("sum", {"axis": [0, -1]}),
        ("sum", {"axis": 1, "keepdim": True, "dtype": "complex128"}),
        ("scale", {"scale": 1.5, "bias": 2, "bias_after_scale": False}),
        ("cast", {"dtype": "complex128"}),
        ("cast", {"dtype": "float64"}),
        ("contiguous", {}),
    ],
    ids=str,
)
def test_gradcheck_of_the_other_ops(device, op, attributes, dtype):
    check(lambda x: phi.run(op, x.transpose(0, 2), **attributes), leaf(2, 3, 4, dtype=dtype, device=device))


def test_gradcheck_of_a_complex_scale():
    check(lambda x: phi.run("scale", x, scale=1 + 2j), leaf(3, dtype=torch.cdouble))


@pytest.mark.parametrize("needed", ["x", "y", "xy"])
def test_only_the_needed_gradients_are_computed(device, needed):
    inputs = {"x": values((3, 4), device=device), "y": values((4,), device=device)}
    for name in needed:
        inputs[name].requires_grad_()
    with phi.trace() as trace:
        phi.run("multiply", **inputs).sum().backward()
    assert [(event.op, event.transforms) for event in trace.events] == [("multiply", []), ("multiply_grad", [])]
    assert [name for name, meta in trace.events[1].plan.outputs.items() if meta] == [f"d{name}" for name in needed]
    expected = {"x": inputs["y"].expand(3, 4), "y": inputs["x"].sum(0)}
    for name in needed:
        torch.testing.assert_close(inputs[name].grad, expected[name])


def test_leaves_never_share_a_grad_through_an_alias():
    first, second, dout = leaf(3), leaf(3), torch.ones(3, dtype=torch.float64)
    for _ in range(2):
        (phi.run("add", first, 1) + phi.run("contiguous", second)).backward(dout)
    assert (first.grad.tolist(), second.grad.tolist(), dout.tolist()) == ([2] * 3, [2] * 3, [1] * 3)


def test_nor_through_a_users_kernel_that_shares_a_copy():
    @phi.register_kernel("add_grad", backend="CPU", dtypes="float64")
    def sharing(x, y, dout, *, axis, dx, dy):
        dx.share(dout)
        dy.share(dout)

    first, second = leaf(3), leaf(3)
    try:
        for _ in range(2):
            phi.run("add", first, second).sum().backward()
    finally:
        phi.unregister(sharing)
    assert first.grad.tolist() == second.grad.tolist() == [2] * 3


def test_autograds_zeros_without_memory():
    x = leaf(3)
    phi.run("multiply", x, x).sgn().sum().backward()
    assert x.grad.tolist() == [0] * 3
    with pytest.raises(phi.InvalidArgumentError, match="y: .* zeros without memory"):
        phi.run("add", x.grad, torch._efficientzerotensor(3))


def test_only_what_the_gradient_reads_is_kept():
    x = leaf(3)
    middle = x * 2
    alive, out = weakref.ref(middle), phi.run("add", middle, x)
    middle.add_(1)
    del middle
    gc.collect()
    assert alive() is None
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [3] * 3

    middle = x * 1
    out = phi.run("multiply", middle, 2.0)
    middle.relu_()
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [2] * 3

    y = torch.ones(3)
    out = phi.run("multiply", x, y)
    phi.run("scale_", y, scale=2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_nothing_is_recorded_without_grad_mode_or_for_integers():
    x = leaf(3)
    with torch.no_grad():
        assert not phi.run("add", x, x).requires_grad
        phi.run("add_", x, 1)
    with torch.inference_mode():
        assert phi.run("add", x, x).is_inference()
    assert not phi.run("cast", x, dtype="int32").requires_grad


def test_dense_tensors_and_arrays_join_in():
    x, weights = leaf(3), np.arange(3.0)[::-1]
    phi.run("multiply", phi.DenseTensor(x), weights).data.sum().backward()
    assert x.grad.tolist() == [2, 1, 0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's own, from forward-mode AD
def test_a_gradient_is_never_dropped():
    x, plain = leaf(3), torch.ones(3, dtype=torch.float64)
    for target, other, name in ((x, plain, "x"), (x * 1, plain, "x"), (plain, x, "y")):
        with pytest.raises(phi.InvalidArgumentError, match=f"add_: {name} requires grad, but an in-place call"):
            phi.run("add_", target, other)
    assert plain.tolist() == [1] * 3
    with pytest.raises(phi.InvalidArgumentError, match="y requires grad, but the first input is a NumPy array"):
        phi.run("add", np.ones(3), x)
    with forward_ad.dual_level(), pytest.raises(phi.InvalidArgumentError, match="forward-mode tangent"):
        phi.run("add", phi.DenseTensor(forward_ad.make_dual(plain, plain)), plain)


@pytest.mark.cuda
def test_a_host_leaf_beside_a_gpu_tensor():
    x, scalar = leaf(3, device="cuda"), leaf()
    phi.run("multiply", x, scalar).sum().backward()
    torch.testing.assert_close(scalar.grad, x.sum().cpu())
    with pytest.raises(phi.InvalidArgumentError, match="y requires grad, but it is on the host"):
        phi.run("multiply", x, leaf(3))


def test_a_host_operand_is_moved_again_where_the_trace_sees_it(gpu):
    x, y = leaf(3, device=gpu), on_host(torch.arange(3.0))
    with phi.trace() as trace:
        phi.run("multiply", x, y).sum().backward()
    assert x.grad.tolist() == [0, 1, 2]
    assert [[copy.kind for copy in event.transforms] for event in trace.events] == [["backend"], ["backend"]]


def test_a_second_derivative_of_a_hand_written_gradient_raises(ops):
    x = leaf(3, 3)
    with pytest.raises(phi.InvalidArgumentError, match="project: it has no second derivative, since project_grad has"):
        torch.autograd.grad(ops.project(x, x).sum(), x, create_graph=True)


@pytest.mark.usefixtures("restored_registry")
def test_a_backward_pass_runs_the_definition_that_ran_forward():
    x = torch.ones(1, requires_grad=True)
    before = phi.elementwise("square", grad=True)(lambda x: 3 * x * x)(x)
    after = phi.elementwise("square", grad=True, replace=True)(lambda x: 5 * x * x)(x)
    phi.elementwise("square", replace=True)(lambda x: x)
    slopes = [torch.autograd.grad(y, x, create_graph=True)[0] for y in (before, after)]
    assert [each.item() for each in slopes] == [6, 10]
    assert [torch.autograd.grad(each, x)[0].item() for each in slopes] == [6, 10]


def test_under_checkpointing():
    x = leaf(3)
    torch.utils.checkpoint.checkpoint(phi.run, "multiply", x, x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, 2 * x)


def test_under_torch_compile():
    x = leaf(3)
    torch.compile(lambda x: phi.run("multiply", x.sin(), x).cos().sum(), backend="eager")(x).backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad((x.sin() * x).cos().sum(), x)[0])


def torch_kernel(op, function):
    def kernel(**arguments):
        inputs = {name: getattr(arguments[name], "data", arguments[name]) for name in op.argument_names}
        for name, value in zip(op.outputs, function(**inputs), strict=True):
            if arguments[name] is not None:
                arguments[name].data.copy_(value)

    phi.register_kernel(op.name, backend="CPU", dtypes="float64")(kernel)
    return op.name


def test_a_users_op_with_attributes_and_two_outputs(define_op):
    @define_op(outputs=("x_grad", "grad_y"))
    def backward(y: Meta, grown: Meta, dgrown: Meta, product_grad: Meta | None, x: Meta, *, rate: phi.Runtime[float]):
        return x, y

    @define_op(outputs=("grown", "product"), grad=backward.name)
    def forward(x: Meta, y: Meta, *, rate: phi.Runtime[float] = 1.0, unused: int = 0):
        return x, x

    def gradients(y, grown, dgrown, product_grad, x, rate):
        product_grad = torch.zeros_like(x) if product_grad is None else product_grad
        return dgrown * grown * rate + product_grad * y, product_grad * x

    torch_kernel(backward, gradients)
    op = torch_kernel(forward, lambda x, y, rate, unused: ((x * rate).exp(), x * y))
    assert gradcheck(lambda x, y: tuple(phi.run(op, x, y, rate=0.5)), (leaf(3), leaf(3)))
    assert gradcheck(lambda x, y: phi.run(op, x, y, outputs="grown").grown, (leaf(3), leaf(3)))
    with pytest.raises(phi.InvalidArgumentError, match="needs the output grown"):
        phi.run(op, leaf(3), leaf(3), outputs="product")


def test_a_gradient_op_with_a_gradient_gives_second_derivatives(define_op):
    @define_op(outputs=("dx", "ddout"))
    def second(x: Meta, dout: Meta, ddx: Meta):
        return x, x

    @define_op(outputs="x_grad", grad=second.name)
    def first(x: Meta, dout: Meta):
        return x

    @define_op(grad=first.name)
    def cube(x: Meta):
        return x

    torch_kernel(second, lambda x, dout, ddx: (6 * x * dout * ddx, 3 * x * x * ddx))
    torch_kernel(first, lambda x, dout: [3 * x * x * dout])
    op = torch_kernel(cube, lambda x: [x**3])
    assert torch.autograd.gradgradcheck(lambda x: phi.run(op, x), leaf(3))


def test_a_gradient_op_that_does_not_fit_is_named(define_op):
    @define_op(outputs="dx", grad=False)
    def half(x: Meta, dout: Meta):
        return x

    @define_op(outputs="dx")
    def odd(x: Meta, dout: Meta, extra: Meta):
        return x

    def forward(grad):
        def pair(x: Meta, y: Meta):
            return x

        return torch_kernel(define_op(grad=grad)(pair), lambda x, y: [x + y])

    x, plain = leaf(3), torch.ones(3, dtype=torch.float64)
    with pytest.raises(phi.NotFoundError, match="its gradient op is not registered"):
        phi.run(forward("missing_grad"), x, plain)
    with pytest.raises(
        phi.InvalidArgumentError, match=f"y requires grad, but the gradient op {half.name} has no output dy"
    ):
        phi.run(forward(half.name), plain, x)
    with pytest.raises(phi.InvalidArgumentError, match="needs extra; it may take any of x, y, out, dout"):
        phi.run(forward(odd.name), x, plain)
    with pytest.raises(phi.InvalidArgumentError, match="no second derivative"):
        torch.autograd.grad(phi.run(forward(half.name), x, plain).sum(), x, create_graph=True)


@pytest.mark.slow
def test_users_ops_may_take_the_built_in_names():
    script = """
import torch, phi
names = sorted({kernel.op for kernel in phi.list_kernels()} - {"adam", "adamw"}, reverse=True)
for name in names:
    if name == "scale":
        try:
            phi.run("scale", torch.ones(2, requires_grad=True))
        except phi.NotFoundError as error:
            print(str(error).partition(" to the op")[0])
    @phi.register_op(name)
    def own(a: phi.TensorMeta):
        return a
    phi.register_kernel(name, backend="CPU", dtypes="float32")(lambda a, out: out.data.copy_(a.data + 1))
    assert phi.run(name, torch.zeros(2, 3).T).tolist() == [[1, 1]] * 3
"""
    assert python("-c", script).stdout == "scale: its gradient op scale_grad gave up its name\n"


def test_grad_names_and_grad_when(define_op):
    @define_op(outputs="result")
    def backward(seen: Meta, incoming: Meta, x: Meta | None = None):
        return seen

    def define(**options):
        @define_op(outputs=("twice", "grown"), grad=backward.name, **options)
        def forward(x: Meta, *, allowed: bool = True):
            return x, x

        return torch_kernel(forward, lambda x, allowed: (2 * x.exp(), x.exp()))

    torch_kernel(backward, lambda seen, incoming, x: (2 * seen * incoming if x is None else None,))
    names = {"seen": "grown", "incoming": "dtwice", "result": "dx", "x": None}
    op = define(grad_names=names, grad_when=lambda allowed, **_: allowed or "it is not allowed")
    assert phi.run(op, leaf(3), outputs="twice").grown is None
    assert gradcheck(lambda x: phi.run(op, x, outputs="twice").twice, leaf(3))
    with pytest.raises(phi.InvalidArgumentError, match="x requires grad, but it is not allowed"):
        phi.run(op, leaf(3), allowed=False)
    with pytest.raises(phi.InvalidArgumentError, match="unknown grad_names value 'grwon'; did you mean 'grown'"):
        define(grad_names={"seen": "grwon"})
    with pytest.raises(phi.InvalidArgumentError, match="unknown grad_names key 'sen'; did you mean 'seen'"):
        phi.run(define(grad_names={"sen": "grown"}), leaf(3))
