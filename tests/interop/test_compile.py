"""Any op inside `torch.compile`, as one graph."""

import enum

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch import config
from torch._inductor.utils import run_fw_bw_and_get_code
from torch.utils.checkpoint import checkpoint

import phi
from tests.adam_support import adam_arguments, cloned
from tests.interop.user_ops import assert_same_with_gradients, block, block_inputs, plain_block
from tests.support import python

Meta = phi.TensorMeta


@pytest.mark.usefixtures("ops")
def test_forward_and_backward_with_any_number_of_rows(compiler):
    device, compiled = compiler
    function = compiled(block, dynamic=True)
    assert_same_with_gradients(function, plain_block, block_inputs(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_with_gradients(function, plain_block, block_inputs(device, rows=9))


def test_ops_that_are_called_directly(ops, compiler):
    device, compiled = compiler

    def direct(x, weight, bias):
        return ops.polar(ops.gated(ops.project(x, weight), bias), bias).up

    def plain(x, weight, bias):
        return x @ weight * bias * bias.sigmoid() * bias.sin()

    assert_same_with_gradients(compiled(direct), plain, block_inputs(device))
    assert_same_with_gradients(compiled(ops.project), torch.matmul, block_inputs(device)[:2])


def test_in_place_on_rows_of_one_buffer(ops, compiler):
    device, compiled = compiler

    def update(buffer, line):
        returned = phi.run("add_", buffer[0], buffer[1])
        phi.run("reverse_", line)
        return buffer * 2, returned + 1, phi.run("multiply_", line, line)

    buffer, line = torch.arange(6.0, device=device).view(2, 3), torch.tensor([1.0, 2, 3, 4], device=device)
    doubled, first, same = compiled(update)(buffer, line)
    assert (doubled.tolist(), first.tolist()) == ([[6, 10, 14], [6, 8, 10]], [4, 6, 8])
    assert (buffer.tolist(), line.tolist()) == ([[3, 5, 7], [3, 4, 5]], [16, 9, 4, 1])
    assert same is line
    assert min(buffer._version, line._version) > 0


def test_a_write_to_what_the_backward_pass_needs_is_noticed(compiler):
    def function(weight, x):
        product = weight * x
        phi.run("scale_", x, scale=2.0)
        return product.sum()

    device, compiled = compiler
    with pytest.raises(Exception, match="modified by an inplace operation"):
        compiled(function)(torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)).backward()


def test_optimizer_ops_on_parameters(compiler):
    device, compiled = compiler
    single = adam_arguments((5,), device)
    single["param"] = torch.nn.Parameter(single["param"])
    lists = {name: [torch.rand(n, device=device) for n in (3, 7)] for name in ("param", "grad", "moment1", "moment2")}
    lists["step"] = [torch.zeros((), device=device) for _ in range(2)]

    def step(single, lists):
        phi.run("adamw_", **single)
        return phi.run("merged_adamw_", **lists, learning_rate=0.1, max_grad_norm=0.5).grad_norm_out

    eager = cloned(single), {name: [each.clone() for each in items] for name, items in lists.items()}
    assert torch.equal(compiled(step)(single, lists), step(*eager))
    torch.testing.assert_close((single, lists), eager, rtol=0, atol=0)


def test_in_place_with_new_lists(define_op, compiler):
    @define_op(outputs=("out", "old"), inplace={"out": "xs"})
    def swap(xs: list[Meta]):
        return xs, xs

    @phi.register_kernel(swap.name, backend="ALL_BACKEND", dtypes="float32")
    def kernel(xs, out, old):
        for x, new, kept in zip(xs.data, out.data, old.data, strict=True):
            kept.copy_(x)
            new.copy_(-x)

    device, compiled = compiler
    xs, name = [torch.ones(1, device=device), torch.full((2,), 2.0, device=device)], f"{swap.name}_"
    old = compiled(lambda xs: phi.run(name, xs).old)(xs)
    assert [each.tolist() for each in (*xs, *old)] == [[-1], [-2, -2], [1], [2, 2]]


def test_the_graph_is_told_a_kernels_overrides_and_layout(define_op, compiler):
    @define_op()
    def widen(x: Meta):
        return x

    @phi.register_kernel(
        widen.name, backend="ALL_BACKEND", layout="NHWC", dtypes="float32", outputs={"out": phi.Arg("f64")}
    )
    def kernel(x, out):
        out.data.copy_(x.data)

    device, compiled = compiler
    x = torch.randn(2, 3, 4, 5, device=device)
    result, told = compiled(lambda x: (y := widen(x), (y.dtype, y.stride())))(x)
    assert told == (result.dtype, result.stride()) == (torch.float64, (60, 1, 15, 3))
    assert torch.equal(result, x.double())


def test_a_result_that_a_kernel_shares_is_never_overwritten(define_op, compiler):
    device, compiled = compiler
    table = torch.arange(4.0, device=device)

    @define_op(outputs=("same", "constant"))
    def shares(x: Meta):
        return x, x

    @phi.register_kernel(shares.name, backend="ALL_BACKEND", dtypes="float32")
    def kernel(x, same, constant):
        same.share(x)
        constant.share(table)

    x, function = torch.ones(4, device=device), compiled(lambda x: [each * 2 for each in shares(x)])
    function(x)
    with phi.trace() as trace:
        results = function(x)
    assert [each.tolist() for each in (*results, x, table)] == [[2] * 4, [0, 2, 4, 6], [1] * 4, [0, 1, 2, 3]]
    assert [event.op for event in trace.events] == [shares.name, "contiguous", "contiguous"]


def define_scaled(math, **options):
    return phi.elementwise("scaled", grad=True, replace=True, **options)(lambda x: math(x))


@pytest.mark.usefixtures("restored_registry")
def test_a_redefined_op_is_compiled_again_and_no_other_change_is(compiler):
    device, compiled = compiler
    function, x = compiled(lambda x: phi.run("scaled", x)), torch.tensor([3.0], device=device, requires_grad=True)
    define_scaled(lambda x: 2 * x)
    before = function(x)
    phi.elementwise("unrelated")(lambda x: x)
    with torch.compiler.set_stance("fail_on_recompile"):
        function(x)
    define_scaled(lambda x: x * x)
    after = function(x)
    assert [(each.item(), torch.autograd.grad(each, x)[0].item()) for each in (before, after)] == [(6, 2), (9, 6)]
    phi.elementwise("scaled", replace=True)(lambda x: x > 0)
    assert function(x.detach()).dtype is torch.bool


REDEFINED = """
import sys, torch, phi

@phi.register_op("changing", grad="changing_grad")
def changing(x: phi.TensorMeta):
    return phi.TensorMeta(x.dims, sys.argv[2], x.place)

@phi.register_op("changing_grad", outputs="dx")
def changing_grad(x: phi.TensorMeta, dout: phi.TensorMeta):
    return x

power = int(sys.argv[1])
options = {"backend": "ALL_BACKEND", "dtypes": "float32"}
phi.register_kernel("changing", **options)(lambda x, out: out.data.copy_(x.data ** power))
slope = lambda x: power * x ** (power - 1)
phi.register_kernel("changing_grad", **options)(lambda x, dout, dx: dx.data.copy_(slope(x.data) * dout.data))
derived = phi.elementwise("derived", grad=True)(lambda x: x ** power)

x = torch.tensor([3.0], device=sys.argv[3], requires_grad=True)
results = torch.compile(lambda x: (changing(x) + 0, derived(x)), fullgraph=True)(x)
print([(y.item(), torch.autograd.grad(y, x, retain_graph=True)[0].item()) for y in results], results[0].dtype)
"""


@pytest.mark.slow
@pytest.mark.no_sanitizer("it compiles in other processes")
def test_a_new_process_is_never_served_another_definition_from_the_cache_on_disk(tmp_path):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    printed = [
        python("-c", REDEFINED, *variant, device, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).stdout
        for variant in ((1, "float32"), (2, "float32"), (2, "float64"))
    ]
    assert printed == [
        "[(3.0, 1.0), (3.0, 1.0)] torch.float32\n",
        "[(9.0, 6.0), (9.0, 6.0)] torch.float32\n",
        "[(9.0, 6.0), (9.0, 6.0)] torch.float64\n",
    ]


@pytest.mark.cuda
@pytest.mark.usefixtures("ops")
def test_in_cuda_graphs():
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    function = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_with_gradients(function, plain_block, block_inputs("cuda"))
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::phi.FallbackWarning")
def test_work_on_the_host_stays_out_of_cuda_graphs(define_op):
    @define_op()
    def double(x: Meta):
        return x

    phi.register_kernel(double.name, backend="CPU", dtypes="float32")(lambda x, out: out.data.copy_(2 * x.data))
    torch.compiler.reset()
    function = torch.compile(lambda x: double(x + 1) + 1, fullgraph=True, mode="reduce-overhead")
    assert [function(torch.full((2,), float(n), device="cuda"))[0].item() for n in range(5)] == [3, 5, 7, 9, 11]


def test_shape_inference_that_needs_a_real_size_specialises(define_op, compiler):
    @define_op()
    def pad(x: Meta):
        return Meta(({3: 4, 5: 8}[x.dims[0]],), x.dtype, x.place)

    phi.register_kernel(pad.name, backend="ALL_BACKEND", dtypes="float32")(lambda x, out: out.data.fill_(len(x.data)))
    device, compiled = compiler
    function = compiled(lambda x: pad(x) + 1, dynamic=True)
    assert [function(torch.ones(n, device=device)).tolist() for n in (3, 5)] == [[4] * 4, [6] * 8]


@pytest.mark.slow
@pytest.mark.usefixtures("ops")
def test_rows_that_are_chosen_by_their_data(compiler):
    def chosen(block):
        return lambda x, *rest: block(x[x[:, 0] > 0], *rest).sum()

    device, compiled = compiler
    function = compiled(chosen(block))
    for signs in ([1, -1, 1, 1, -1], [-1, -1, 1, -1, -1], [-1] * 5):
        x, *rest = block_inputs(device)
        x = (x.detach().abs() * torch.tensor(signs, device=device)[:, None]).requires_grad_()
        assert_same_with_gradients(function, chosen(plain_block), (x, *rest))


def test_a_result_whose_size_is_worked_out_from_an_unknown_one_is_refused(define_op, compiler):
    @define_op()
    def halve(x: Meta):
        return Meta((x.dims[0] // 2,), x.dtype, x.place)

    phi.register_kernel(halve.name, backend="ALL_BACKEND", dtypes="float32")(lambda x, out: out.data.zero_())
    device, compiled = compiler
    with pytest.raises(Exception, match=f"{halve.name}: a size depends on data.*pad the tensor"):
        compiled(lambda x: halve(x[x > 0]))(torch.ones(4, device=device))


@pytest.mark.usefixtures("ops")
def test_numbers_that_come_of_sizes_or_change(compiler):
    device, compiled = compiler

    def function(x, beta):
        scaled = phi.run("scale", x, scale=x.shape[0], bias=1 / x.shape[0])
        return phi.run("sum", phi.run("gated", scaled, x, beta=beta), axis=x.ndim - 1)

    dynamic = compiled(function, dynamic=True)
    for rows, beta in ((2, 0.5), (4, 0.5), (4, 1.5)):
        x = torch.randn(rows, 3, device=device)
        torch.testing.assert_close(dynamic(x, beta), ((x * rows + 1 / rows) * x * (beta * x).sigmoid()).sum(1))


class Side(enum.Enum):
    LEFT = 1


def test_attributes_arrive_as_they_were_given(define_op, compiler):
    @define_op()
    def op(x: Meta, *, value):
        return x

    seen = []
    phi.register_kernel(op.name, backend="ALL_BACKEND", dtypes="float32")(
        lambda x, value, out: seen.append(value) or out.share(x)
    )
    device, compiled = compiler
    value = ("'); import os #\n", float("inf"), -0.0, [1, None], {"a": (True,)}, torch.bfloat16, Side.LEFT)
    compiled(lambda x: op(x, value=value) + 1)(torch.ones(2, device=device))
    assert repr(seen) == repr([value])


def test_two_calls_of_a_kernel_that_draws_stay_two_and_are_replayed_alike(define_op, compiler):
    @define_op()
    def noise(x: Meta):
        return x

    phi.register_kernel(noise.name, backend="ALL_BACKEND", dtypes="float32")(lambda x, out: out.data.uniform_())

    def function(x):
        return x * noise(x.detach()), checkpoint(lambda x: x * noise(x.detach()), x, use_reentrant=False)

    device, compiled = compiler
    for budget in (1.0, 0.0):
        torch.compiler.reset()
        x = torch.ones(8, device=device, requires_grad=True)
        with config.patch(activation_memory_budget=budget):
            results = compiled(function)(x)
            assert not torch.equal(*results)
            torch.testing.assert_close(torch.autograd.grad(sum(results).sum(), x)[0], sum(results))


@pytest.mark.usefixtures("ops")
def test_a_compiled_transform_of_torch_func(compiler):
    device, compiled = compiler
    x = torch.randn(3, 4, device=device)
    found = compiled(torch.vmap(torch.func.grad(lambda x: phi.run("gated", x, x).sum())))(x)
    torch.testing.assert_close(found, torch.func.grad(lambda x: (x * x * x.sigmoid()).sum())(x))


@pytest.mark.cuda
def test_a_generated_gpu_kernel_is_fused_unless_something_stands_against_it(ops):
    x = torch.randn(64, 8, device="cuda", requires_grad=True)

    def kernels_that_run():
        function = torch.compile(lambda x: ops.gated(x.sin(), x[0]).cos(), fullgraph=True)
        assert_same_with_gradients(function, lambda x: (x.sin() * x[0] * x[0].sigmoid()).cos(), (x,))
        with phi.trace() as trace:
            function(x).sum().backward()
        return [event.kernel.name for event in trace.events]

    torch.compiler.reset()
    assert kernels_that_run() == []
    for flags in ({"check_nan_inf": True}, {"disabled_kernels": ["*_torch_ops"]}):
        with phi.flags(flags):
            assert kernels_that_run() == ["gated_strided_triton", "gated_grad_strided_triton"]

    @phi.register_kernel("gated", backend="GPU", dtypes="float32")
    def by_hand(x, gate, out, **_):
        out.share(x.data * torch.nn.functional.silu(gate.data))

    assert kernels_that_run() == ["by_hand"]


@pytest.mark.cuda
def test_the_gradients_of_two_chunks_are_written_in_one_pass(ops):
    def mlp(activation):
        return lambda x, weight: activation(*(x @ weight).chunk(2, -1))

    # With odd sizes Inductor may add kernels that pad the matrix products, as its timings fall.
    inputs = [torch.randn(dims, device="cuda", requires_grad=True) for dims in ((2, 8, 8), (8, 64))]
    torch.compiler.reset()
    function = torch.compile(mlp(ops.gated), fullgraph=True)
    _, (_, backward) = run_fw_bw_and_get_code(lambda: function(*inputs))
    assert [backward.count(each) for each in ("@triton.jit", "tl.sigmoid(", "tl.store(")] == [1, 1, 2]
    assert_same_with_gradients(function, mlp(lambda x, gate: x * gate * gate.sigmoid()), inputs)


@pytest.mark.cuda
@pytest.mark.usefixtures("restored_registry")
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_fused_gradients_that_are_equal_share_no_memory(backend):
    plus = phi.elementwise("plus", grad=True)(lambda x, y: x + y)
    x, y, dout = (torch.ones(64, device="cuda", requires_grad=needs) for needs in (True, True, False))
    torch.compiler.reset()
    torch.compile(plus, fullgraph=True, backend=backend)(x, y).backward(dout)
    x.grad.mul_(2)
    assert [each.sum().item() for each in (x.grad, y.grad, dout)] == [128, 64, 64]


@pytest.mark.usefixtures("restored_registry")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_compiler_keeps_a_rounding(compiler, dtype):
    device, compiled = compiler
    lost = phi.elementwise("lost", grad=True)(lambda x, like: x - phi.functor.round_to(x, like))
    x = torch.randn(100, device=device)
    assert torch.equal(compiled(lost)(x, x.to(dtype)), x - x.to(dtype))


def test_a_bad_call_names_the_op_and_keeps_its_type_where_the_graph_may_break(ops, compiler):
    device, compiled = compiler
    x, weight = torch.ones(2, 3, device=device), torch.ones(4, 4, device=device)
    message = r"project: x is \(2, 3\) but weight is \(4, 4\)"
    with pytest.raises(Exception, match=message):
        compiled(ops.project, dynamic=True)(x, weight)
    with pytest.raises(phi.InvalidArgumentError, match=message):
        torch.compile(lambda x: ops.project(x + 1, weight), backend="aot_eager")(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "value",
    [torch.relu, {1}, b"a", {"side": Side.LEFT}, np.float32(2)],
    ids=["function", "set", "bytes", "enum", "numpy"],
)
def test_any_other_attribute_breaks_the_graph_and_arrives(define_op, value):
    @define_op()
    def op(x: Meta, *, value):
        return x

    seen = []
    register = phi.register_kernel(op.name, backend="CPU", dtypes="float32")
    register(lambda x, value, out: seen.append(value) or out.share(x))
    torch.compiler.reset()
    assert torch.compile(lambda x: op(x + 1, value=value) + 1, backend="aot_eager")(torch.ones(1)) == 3
    assert seen == [value]
    torch.compiler.reset()
    with pytest.raises(Exception, match=f"{op.name}: a graph holds only torch tensors"):
        torch.compile(lambda x: op(x, value=value), fullgraph=True, backend="aot_eager")(torch.ones(1))


@pytest.mark.slow
def test_only_what_a_graph_cannot_hold_breaks_it():
    def function(x, other):
        return phi.run("add", x.sin(), other).cos()

    x = torch.ones(3)
    for other, graphs in ((x * 2, 1), (2.0, 1), (phi.DenseTensor(x * 2), 2), (np.full(3, 2, "float32"), 2)):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("eager")
        torch.testing.assert_close(torch.compile(function, backend=counter)(x, other), (x.sin() + 2).cos())
        assert counter.frame_count == graphs


@pytest.mark.parametrize("directly", [True, False])
def test_a_usual_call_adds_few_guards_however_often_it_is_made(ops, directly):
    """They are checked before each run, and a small model feels every dozen."""

    def count_guards(activation):
        torch.compiler.reset()
        guards = []
        options = {"guard_filter_fn": lambda found: guards.extend(found) or [True] * len(found)}
        torch.compile(activation, backend="eager", fullgraph=True, options=options)(torch.ones(2), torch.ones(2))
        return len(guards)

    gated = ops.gated if directly else lambda x, y: phi.run("gated", x, y)
    plain, once = count_guards(lambda x, y: x * y), count_guards(lambda x, y: gated(x, y))
    assert once - plain <= 25
    assert count_guards(lambda x, y: gated(gated(gated(x, y), y), y)) <= once + 4
