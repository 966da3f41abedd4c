import numpy as np
import pytest
import torch

import phi
from phi.testing import bench
from phi.testing.timer.compiled import in_torch_ops
from phi.testing.timer.sweeping import sweep
from tests.support import add_axpy_kernel, fresh_python


@pytest.fixture
def graphs(monkeypatch):
    """The shapes of each graph that Dynamo makes. They run as they are, which spares Inductor's time."""
    made, real = [], torch.compile

    def backend(graph, inputs):
        made.append([tuple(each.shape) for each in inputs])
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, **options, backend=backend))
    return made


def plain(x, y):
    return x + y


@pytest.mark.slow
def test_each_size_gets_a_static_graph_and_the_users_own_graphs_stay(axpy, graphs):
    own, x, sizes = torch.compile(plain), torch.ones(99), range(2, 14)
    own(x, x)
    result = sweep(add_axpy_kernel(axpy), sizes, lambda n: (torch.ones(n), torch.ones(n)), reference=plain, rounds=2)
    own(x, x)
    assert {each.compiled.name for each in result.results.values()} == {"torch.compile(plain)"}
    assert graphs == [[(99,)], *([(n,), (n,)] for n in reversed(sizes))]


@pytest.mark.slow
def test_what_is_not_compiled_gets_a_note_and_no_row(axpy, graphs):
    kernel, state = add_axpy_kernel(axpy), {"calls": 0}

    def why(reference):
        result = bench(kernel, elements=8, reference=reference, rounds=2)
        assert (result.compiled, result.not_timed, result.reference is not None) == (None, {}, True)
        assert f"not timed: torch.compile: {result.not_compiled}" in str(result)
        return result.not_compiled

    def counting(x, y):
        state["calls"] += 1
        return x * state["calls"]

    assert "Unsupported" in why(lambda x, y: torch.from_numpy(np.polyval([1, 2], x.numpy())))
    assert "recompile" in why(counting)
    with torch.compiler.set_stance("force_eager"):
        assert "ran it eagerly" in why(plain)


@pytest.mark.slow
def test_without_a_compiler_for_cpp_there_is_a_note(tmp_path):
    line = "-m phi bench add --elements 8 --device cpu --rounds 2 --reference torch.add"
    shown = fresh_python(*line.split(), CXX=str(tmp_path / "none"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).stdout
    assert "No working C++ compiler" in shown
    assert ("add()" in shown, "torch.compile(add)" in shown) == (True, False)


@pytest.mark.slow
def test_inductor_compiles_both_passes_of_an_ops_own_math():
    with phi.flags(cpu_isa="off"):
        result = bench("swiglu", elements=64, device="cpu", backward=True, compile=True, rounds=2)
    assert (result.not_compiled, result.reference) == (None, None)
    assert result.compiled.name == "torch.compile(swiglu in torch ops)"


@pytest.mark.slow
def test_an_ops_own_math_has_its_gradients_and_nothing_of_phis():
    x, residual, weight = leaves = [torch.randn(dims).bfloat16().requires_grad_() for dims in ((3, 8), (3, 8), 8)]
    call = in_torch_ops("add_rms_norm", {"x": x, "residual": residual, "weight": weight, "epsilon": 0.5})
    with phi.trace() as trace:
        gradients = torch.autograd.grad(call()[0].sum(), leaves)
    wanted = torch.nn.functional.rms_norm(x.double() + residual, (8,), weight.double(), 0.5)
    torch.testing.assert_close(gradients, torch.autograd.grad(wanted.sum(), leaves), atol=0.03, rtol=0.03)
    assert (trace.events, "phi" in call.func.code) == ([], False)


def test_there_must_be_something_to_compile(axpy):
    with pytest.raises(phi.InvalidArgumentError, match="nothing to compile"):
        bench(add_axpy_kernel(axpy), elements=8, compile=True)


@pytest.mark.cuda
@pytest.mark.no_sanitizer("it times the GPU")
@pytest.mark.parametrize("has_reference", [True, False])
def test_a_sweep_of_both_passes_on_a_gpu(has_reference):
    def formula(x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)

    def arguments(width):
        return tuple(torch.randn(dims, dtype=torch.bfloat16, device="cuda") for dims in ((512, width), width))

    options = {"reference": formula} if has_reference else {"compile": True}
    result = sweep("rms_norm", [256, 1024], arguments, backward=True, rounds=3, **options)
    for width, each in result.results.items():
        assert (each.not_compiled, each.gradient_kernel) == (None, "rms_norm_grad_strided_triton")
        assert each.bytes_moved == 2 * width * (5 * 512 + 3)
        assert len(each.contestants()) == 4 + has_reference
        assert all(0 < timing.low <= timing.median <= timing.high for timing in each.contestants())
