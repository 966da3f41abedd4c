"""The tile loops at sizes that take many tasks, and what they cost in compiles and memory."""

import operator
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

import phi
from phi import functor as fn
from phi.kernels.cpu.jit.kernel import compile_kernel
from phi.kernels.gpu.loop_launch import LoopLaunch
from phi.kernels.gpu.tile_access import divisor_of
from phi.kernels.lowering.passes import Passes
from phi.ops import transforms
from tests.adam_support import adam_arguments, cloned
from tests.kernels.compile_ahead import launches_of
from tests.radam_support import radam_arguments
from tests.support import EMULATED, add_axpy_kernel, register_functor, same_bits, threads, traced
from tests.view_support import as_if_large, assert_gradients, guards_are_intact, random_view, values

GRADIENT_SHAPES = {
    "row": ((530, 272), (272,)),
    "column": ((264, 530), (264, 1)),
    "both": ((530, 1), (272,)),
    "everything": ((272, 530), ()),
    "channel": ((9, 16, 24, 40), (16, 1, 1)),
    "image": ((300, 16, 24), (16, 24)),
    "both, beside a kept dimension": ((260, 1, 4), (140, 4)),
}


@pytest.mark.parametrize("shapes", GRADIENT_SHAPES.values(), ids=GRADIENT_SHAPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_sums_over_many_tasks(device, shapes, transposed):
    if EMULATED and (len(shapes[0]) > 2 or not transposed):
        pytest.skip("slow in the interpreter, where the random views take these paths")
    dtype = random.Random(f"{shapes} {transposed}").choice([torch.bfloat16, torch.float32])
    x, y = (values(dims, dtype, device) for dims in shapes)
    dout = values(torch.broadcast_shapes(*shapes), dtype, device)
    dout = dout.mT.contiguous().mT if transposed else dout
    assert_gradients(phi.run("multiply_grad", x, y, dout), "multiply", x, y, dout)


@pytest.mark.slow_when_emulated
def test_long_sums_stay_accurate(device):
    count = 2**17 if EMULATED else 2**24
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.full((count,), 0.1, dtype=dtype, device=device)
        for total in (
            phi.run("sum", x, dtype="float32"),
            phi.run("sum", x.view(-1, 16), axis=0, dtype="float32").sum(),
        ):
            assert total.item() == pytest.approx(x[0].item() * count, rel=1e-5)


def test_cpu_sums_have_the_same_bits_on_any_number_of_threads(isa):
    x, row = torch.randn(1500, 700), torch.randn(700)
    results = []
    for count in (1, 2, 5, 5):
        with threads(count):
            results.append(torch.cat([phi.run("sum", x.T, keepdim=True)[0], phi.run("multiply_grad", x, row, x).dy]))
    assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.cuda
def test_gpu_sums_have_the_same_bits_on_every_run_stream_and_replay():
    x, row = torch.randn(4000, 1000, device="cuda"), torch.randn(1000, device="cuda")
    first = phi.run("multiply_grad", x, row, x).dy
    assert all(same_bits(phi.run("multiply_grad", x, row, x).dy, first) for _ in range(20))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = phi.run("multiply_grad", x, row, x).dy
    x.mul_(2)
    graph.replay()
    assert same_bits(replayed, 4 * first)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((8192, 8192), (8192,)),
        ((8192, 8192), (8192, 1)),
        ((8192, 1), (8192,)),
        ((3, 2**22), (2**22,)),
        ((2**22, 3), (3,)),
        ((2**16, 130), (2**16, 1)),
        ((700, 1, 64), (700, 64)),
        ((64, 256, 56, 56), (256, 1, 1)),
        ((4099, 4099), ()),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_multiply_grad_reads_dout_once_with_little_memory(place, shapes, dtype):
    dout = torch.empty(torch.broadcast_shapes(*shapes), device="meta")
    for view in (dout, dout.mT.contiguous().mT):
        metas = {name: phi.TensorMeta(dims, dtype, place) for name, dims in zip("xy", shapes, strict=True)}
        metas["dout"] = phi.TensorMeta(view.shape, dtype, place, view.stride())
        with mock.patch.object(Passes, "__init__", autospec=True, side_effect=Passes.__init__) as built:
            launches_of("multiply_grad", metas)
        work = built.call_args.args[0]
        assert sum("dout" in each.inputs for each in work.passes) == 1
        assert work.scratch.nbytes < 0.05 * metas["dout"].nbytes


@pytest.mark.parametrize("last", [2, 3])
def test_two_sums_over_short_dimensions_leave_no_large_temporary(isa, last):
    x, y, dout = (values(dims, torch.bfloat16) for dims in ((130, 1, 16, last), (1, 130, 16, 1), (130, 130, 16, last)))
    with mock.patch.object(Passes, "__init__", autospec=True, side_effect=Passes.__init__) as built:
        assert_gradients(phi.run("multiply_grad", x, y, dout), "multiply", x, y, dout)
    assert built.call_args.args[0].scratch.nbytes < 0.05 * dout.nbytes


def test_a_thread_with_a_small_stack():
    x, y, dout = values((3, 1, 16384)), values((1, 2, 16384)), values((3, 2, 16384))
    transposed = dout.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    calls = [partial(phi.run, "multiply_grad", x, y, each) for each in (dout, transposed)]
    expected = [call() for call in calls]  # LLVM itself needs more
    before = threading.stack_size(160 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            torch.testing.assert_close(list(pool.map(operator.call, calls)), expected)
    finally:
        threading.stack_size(before)


def test_torch_makes_the_copies_where_triton_cannot_run(gpu, axpy):
    add_axpy_kernel(axpy, backend="GPU")
    x = values((3, 11), device=gpu).T
    with (
        mock.patch.object(LoopLaunch, "_load", side_effect=RuntimeError("no C compiler")),
        mock.patch.object(transforms, "_broken_places", set()),
        pytest.warns(UserWarning, match="torch makes the copies.*no C compiler"),
    ):
        assert torch.equal(phi.run(axpy, x, x), 2 * x)


def test_new_shapes_rarely_compile():
    rng, specs = random.Random(0), set()
    compile_kernel.cache_clear()
    for _ in range(50):
        rows, columns = rng.randint(2, 900), rng.randint(8, 900)
        phi.run("add", torch.ones(rows, columns), torch.ones(columns, rows).T)
        y = phi.TensorMeta((rows + 256, columns + 256), "float32", "gpu", (1, rows + 256))
        specs.update(launches_of("add", {"x": phi.TensorMeta(y.dims, "float32", "gpu"), "y": y}))
    assert compile_kernel.cache_info().misses <= 2
    assert len(specs) <= 4


def test_division_by_multiplying_is_exact():
    rng = random.Random(0)
    for size in (1, 2, 3, 7, 64, 641, 2**16 + 1, 2**30, 2**31 - 1, *(rng.randrange(2, 2**31) for _ in range(100))):
        _, multiplier, shift = divisor_of(size)
        last = (2**31 - 1) // size * size
        for index in (0, size - 1, size, last - 1, last, 2**31 - 1):
            assert ((index * (multiplier % 2**32) >> 32) + index) % 2**32 >> shift == index // size


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_unaligned_views_after_aligned_ones(device, dtype):
    storage, y = values((72 * 64 + 32,), dtype, device), values((64, 72), dtype, device).T
    with as_if_large():
        for offset in (0, 1, 3, 4):
            x, before = storage[8 + offset :][: 72 * 64].view(72, 64), storage.clone()
            before[8 + offset :][: 72 * 64].view(72, 64).add_(y)
            phi.run("add_", x, y)
            assert torch.equal(storage, before)


def test_rows_with_a_stride_of_2_to_the_30(device):
    storage = torch.empty(2**31 + 8, dtype=torch.bfloat16, device=device)  # on a CPU, only touched pages cost memory
    small = values((3, 8), torch.bfloat16, device)
    x = storage.as_strided((3, 8), (2**30, 1)).copy_(small)
    assert torch.equal(phi.run("contiguous", x.T), small.T)
    assert same_bits(phi.run("sum", x, axis=0), small.double().sum(0).bfloat16())
    phi.run("add_", x, small)
    assert torch.equal(x, 2 * small)


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    x = torch.zeros(2**31 + 17, dtype=torch.bfloat16, device="cuda")
    x[0], x[-1] = 1, 2
    out = phi.run("add", x, torch.ones((), dtype=torch.bfloat16, device="cuda"))
    assert (out[0], out[-1], out[1:-1].min(), out[1:-1].max()) == (2, 3, 1, 1)
    assert phi.run("sum", x) == 3
    del out
    wide = x[len(x) % 7 :].view(-1, 7)
    assert phi.run("sum", wide, axis=0).tolist() == [0] * 6 + [2]
    assert phi.run("contiguous", wide.T)[:, -1].tolist() == [0] * 6 + [2]


@pytest.mark.parametrize("op", ["adamw_", "radam_", "adamw"])
@pytest.mark.parametrize("compatible", [False, True])
def test_optimizers_step_any_views_with_the_bits_of_dense_ones(device, op, compatible):
    rng, dims = random.Random(f"{op} {compatible}"), (5, 16, 24)
    if op == "radam_":
        dense = radam_arguments(dims, device)
        dense["rho"] = dense["rho"].expand(dims).clone()
    else:
        dense = adam_arguments(
            dims, device, torch.bfloat16, master=True, skip_update=torch.tensor(False, device=device)
        )
    views = {
        name: random_view(rng, dims, value.dtype, device, expanded=False)
        for name, value in dense.items()
        if getattr(value, "shape", None) == dims
    }
    strided = cloned(dense) | {name: view.copy_(dense[name]) for name, (view, _) in views.items()}
    with as_if_large(), phi.flags(use_accuracy_compatible_kernel=compatible):
        (got, copies), want = traced(op, **strided), phi.run(op, **dense)
    assert copies == []
    assert all(same_bits(*pair) for pair in zip(got, want, strict=True) if pair[0] is not None)
    assert all(guards_are_intact(*each) for each in views.values())


def test_a_skipped_step_leaves_views_alone(device):
    arguments = adam_arguments((6, 5), device, skip_update=torch.tensor(True, device=device))
    arguments["param"] = arguments["param"].T.contiguous().T
    before = cloned(arguments)
    phi.run("adamw_", **arguments)
    assert all(same_bits(arguments[name], before[name]) for name in ("param", "moment1", "beta1_pow"))


def test_transforms_go_through_the_loops(device, axpy):
    @phi.register_kernel(axpy, backend="ALL_BACKEND", dtypes="float32", inputs={"y": phi.Arg("float32")})
    def kernel(x, y, *, alpha, out):
        torch.add(x.data, y.data, out=out.data)

    x, y = values((5, 7), device=device).T, values((5, 7), torch.int32, device).T
    expected = x + y
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert traced(f"{axpy}_", x, y)[1] == [("x", "layout"), ("y", "dtype"), ("x", "write_back")]
    assert torch.equal(x, expected)
    if not EMULATED:  # the interpreter copies its arguments
        by_torch = sum(event.name == "aten::copy_" for event in profile.events())
        assert by_torch == (3 if phi.get_flags()["cpu_isa"] == "off" else 0)


def test_any_functor_is_summed_over_what_its_output_lacks(device, define_op):
    @define_op(outputs=("energy", "positives"))
    def moments(x: phi.TensorMeta, *, rate: phi.Runtime[float]):
        return phi.TensorMeta((x.dims[1],), x.dtype), phi.TensorMeta((x.dims[0], 1), x.dtype)

    @fn.functor()
    def body(x, rate):
        return {"energy": fn.exp(x * rate), "positives": fn.where(x > 0, 1, 0)}

    register_functor(moments.name, body)
    x = values((70, 45), device=device)
    energy, positives = phi.run(moments.name, x, rate=0.5)
    torch.testing.assert_close(energy, (x / 2).exp().sum(0))
    assert torch.equal(positives, (x > 0).sum(1, keepdim=True).float())
