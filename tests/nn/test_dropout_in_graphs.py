from functools import partial

import pytest
import torch
from torch._functorch import config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import phi
from phi.nn import FusedDropoutActBias, fused_dropout_act_bias
from tests.dropout_support import assert_backward_had_the_same_mask, leaves
from tests.support import jit_trace, same_bits
from tests.view_support import values

# Inductor's C++ takes too long to build for every run of the suite.
COMPILERS = [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=[pytest.mark.cuda, pytest.mark.gpu])]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize(("where", "backend"), COMPILERS)
def test_compiled_as_one_graph(where, backend):
    def twice(x, bias):
        return fused_dropout_act_bias(x, bias), checkpoint(fused_dropout_act_bias, x, bias, use_reentrant=False)

    compiled = torch.compile(twice, fullgraph=True, backend=backend, dynamic=True)
    for dims in ((6, 20), (9, 33)):
        x, bias = leaves(where, dims)
        for which in (0, 1):
            outs = compiled(x, bias)
            assert not torch.equal(*outs)
            outs[which].backward(dout := torch.randn_like(x))
            assert_backward_had_the_same_mask(outs[which], x, bias, dout)


@pytest.mark.parametrize(("where", "backend"), COMPILERS)
def test_compiled_calls_draw_as_eager_ones(where, backend):
    (x, bias), runs = leaves(where), []
    for function in (fused_dropout_act_bias, torch.compile(fused_dropout_act_bias, fullgraph=True, backend=backend)):
        torch.manual_seed(5)
        runs.append(torch.stack([function(x, bias) for _ in range(2)]))
    assert torch.equal(*runs)
    assert not torch.equal(*runs[0])


@pytest.mark.parametrize(("where", "backend"), COMPILERS)
def test_compiled_calls_stay_in_the_loops_both_ways(where, backend):
    compiled, (x, bias) = torch.compile(fused_dropout_act_bias, fullgraph=True, backend=backend), leaves(where)
    with phi.trace() as trace:
        compiled(x, bias).sum().backward()
    assert [event.op for event in trace.events] == ["fused_dropout_act_bias", "fused_dropout_act_bias_grad"]


def test_an_exported_module_draws_as_the_eager_one():
    layer, x = FusedDropoutActBias(7, "relu", 0.3), values((7, 3)).T
    results = []
    for module in (layer, torch.export.export(layer, (x,)).module()):
        torch.manual_seed(2)
        results.append(module(x))
    assert same_bits(*results)


@pytest.mark.slow
@pytest.mark.parametrize(("where", "_"), COMPILERS)
def test_opcheck(where, _):
    x, bias = leaves(where, dtype=torch.bfloat16)
    pair, ops = torch.tensor([1, 2], device=where), torch.ops.phi
    for op, arguments in (
        (ops.fused_dropout_act_bias, (x, bias, pair, "gelu", 0.1)),
        (ops.fused_dropout_act_bias, (x.detach().T.requires_grad_(), None, None, "relu", 0.1)),
        (ops.fused_dropout_act_bias_grad, (x.detach(), x.detach(), bias.detach(), pair, "gelu", 0.1, True, True)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("budget", [0.0, 0.5])
@pytest.mark.parametrize(("where", "backend"), COMPILERS)
def test_a_memory_budget_keeps_the_mask(where, backend, budget):
    def model(x, bias):
        return fused_dropout_act_bias(x * 1, bias), checkpoint(fused_dropout_act_bias, x * 1, bias, use_reentrant=False)

    x, bias = leaves(where)
    with config.patch(activation_memory_budget=budget):
        compiled = torch.compile(model, fullgraph=True, backend=backend)
        for which in (0, 1):
            out = compiled(x, bias)[which]
            out.backward(dout := torch.randn_like(x))
            assert_backward_had_the_same_mask(out, x, bias, dout)


@pytest.mark.cuda
@pytest.mark.gpu
def test_compiled_into_cuda_graphs():
    (x, bias), masks = leaves("cuda"), set()
    compiled = torch.compile(fused_dropout_act_bias, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        out = compiled(x, bias)
        out.backward(dout := torch.randn_like(x))
        assert_backward_had_the_same_mask(out, x, bias, dout)
        masks.add(str((out != 0).tolist()))
    assert len(masks) == 5


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE])
def test_selective_checkpointing(policy):
    x, bias = leaves("cpu")
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    out = checkpoint(fused_dropout_act_bias, x, bias, use_reentrant=False, context_fn=contexts)
    out.backward(dout := torch.randn_like(x))
    assert_backward_had_the_same_mask(out, x, bias, dout)


TRACERS = {
    "jit": lambda function, x: jit_trace(function, (x,), check_trace=False),
    "make_fx": lambda function, x: make_fx(function)(x),
    "pre_dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "symbolic": lambda function, _: torch.fx.symbolic_trace(function),
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "error::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_other_tracers_record_it(tracer):
    layer, (x, y), results = FusedDropoutActBias(5), values((2, 4, 5)), []
    for module in (layer, TRACERS[tracer](layer, x)):
        torch.manual_seed(2)
        results.append(module(y))
    assert same_bits(*results)


def test_tracers_and_checkpointing_policies_see_the_op_of_its_name():
    layer, x, seen = FusedDropoutActBias(5), values((4, 5)), []
    contexts = partial(create_selective_checkpoint_contexts, lambda _, op, *__, **___: seen.append(op) or False)
    checkpoint(layer, x, use_reentrant=False, context_fn=contexts)
    graphs = torch.export.export(layer, (x,)).run_decompositions({}).graph, make_fx(layer)(x).graph
    for ops in (seen, *([node.target for node in graph.nodes] for graph in graphs)):
        assert ops.index(torch.ops.aten.randint.generator) < ops.index(torch.ops.phi.fused_dropout_act_bias.default)


def test_meta_tensors():
    out = FusedDropoutActBias(5, device="meta")(torch.empty(3, 5, device="meta"))
    assert (out.is_meta, out.shape, out.requires_grad) == (True, (3, 5), True)


def test_a_dense_kernel_gives_the_strides_that_were_promised():
    x = values((7, 3)).T.requires_grad_()
    with phi.flags(use_stride_kernel=False):
        checks = torch.library.opcheck(torch.ops.phi.fused_dropout_act_bias, (x, None, None, "gelu", 0.1))
    assert set(checks.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_under_torch_func_the_derivatives_have_the_forward_mask():
    def with_tangent(function, x):
        return torch.func.jvp(function, (x,), (x,))

    layer, x = FusedDropoutActBias(30, "identity"), torch.ones(2, 30)
    slope, out = torch.func.grad(lambda x: ((y := layer(x)).sum(), y), has_aux=True)(x)
    assert torch.equal(slope, out)
    assert set(out.flatten().tolist()) == {0, 2}
    assert not torch.equal(*torch.vmap(layer, randomness="different")(x))
    assert torch.equal(*torch.vmap(layer, randomness="same")(x))
    for module in (layer, torch.export.export(layer, (x,)).module()):
        with pytest.raises(phi.InvalidArgumentError, match="no forward-mode derivative"):
            with_tangent(module, x)
