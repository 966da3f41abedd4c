"""The layers under torch's compiler, its tracers and its transforms."""

import copy
import io
import pickle

import pytest
import torch
from torch._functorch import config
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import phi
from phi import nn
from phi.ops.layers.softmax import softmax
from tests.layer_support import LAYERS, as_tuple, both_ways
from tests.support import same_bits

slow = pytest.mark.slow
ON_EACH_DEVICE = pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture(autouse=True)
def _nothing_compiled():
    yield
    torch.compiler.reset()


class Block(torch.nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.first, self.second, self.loss, self.p = nn.RMSNorm(8), nn.LayerNorm(8), nn.CrossEntropyLoss(), p

    def forward(self, x, labels):
        heads, table = self.first(x)[None, None], x[None, :, :4].cos()
        q, k = (each[0, 0] for each in nn.rope(heads, heads, table, table))
        normed, total = nn.add_rms_norm(nn.swiglu(q, k), x, self.first.weight)
        normed, _ = nn.dropout_add_layer_norm(normed, total, self.second.weight, self.second.bias, self.p)
        return self.loss(self.second(nn.softmax(normed, 0)), labels)


def step(model, parameters, rows=6, device="cpu"):
    torch.manual_seed(rows)
    x = torch.randn(rows, 8, device=device, requires_grad=True)
    loss = model(x, torch.arange(rows, device=device) % 8)
    return loss, *torch.autograd.grad(loss, (x, *parameters))


@slow
@ON_EACH_DEVICE
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_row_count(backend, device_type):
    model = Block(p=0.25).to(device_type)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for rows in (6, 11, 23):
        with torch.compiler.set_stance("default" if rows == 6 else "fail_on_recompile"):
            found, expected = (step(each, list(model.parameters()), rows, device_type) for each in (compiled, model))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@slow
def test_the_mask_is_the_same_both_ways_under_a_memory_budget():
    model = Block(p=0.5)
    with config.patch(activation_memory_budget=0):
        found = step(torch.compile(model, fullgraph=True, backend="aot_eager_decomp_partition"), [])
    torch.testing.assert_close(found, step(model, []))


@slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_trains(strict, restored_registry):
    model, rows, file = Block(), torch.export.Dim("rows"), io.BytesIO()
    given = torch.randn(6, 8), torch.arange(6)
    torch.export.save(torch.export.export(model, given, dynamic_shapes=({0: rows}, {0: rows}), strict=strict), file)
    phi.elementwise("rms_norm")(lambda x: x)  # the program means phi's own
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert "definition" not in loaded.code
    torch.testing.assert_close(step(loaded, [], 9), step(model, [], 9))


@pytest.mark.parametrize("name", [pytest.param(x, marks=[slow] * (x != "add_rms_norm")) for x in LAYERS])
def test_second_derivatives_and_forward_mode(name):
    layer = LAYERS[name]
    tensors = [each.requires_grad_() for each in layer.tensors(3, 4, torch.float64)]
    assert torch.autograd.gradcheck(layer.ours, tensors, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer.ours, tensors, fast_mode=True, check_fwd_over_rev=True)


@slow
@pytest.mark.parametrize("name", ["layer_norm", "cross_entropy", "rope"])
def test_second_derivatives_on_a_gpu(name, gpu):
    def penalised(function):
        def gradients(*leaves):
            total = sum(each.sin().sum() for each in as_tuple(function(*leaves)))
            return torch.autograd.grad(total, leaves, create_graph=True)

        return gradients

    tensors = LAYERS[name].tensors(5, 12, torch.float64, gpu)
    torch.testing.assert_close(*(both_ways(penalised(way), tensors) for way in LAYERS[name][:2]))


@slow
def test_a_second_derivative_through_the_dropout():
    def layer(*tensors):
        torch.manual_seed(0)
        return nn.dropout_add_layer_norm(*tensors)

    tensors = [each.requires_grad_() for each in LAYERS["add_layer_norm"].tensors(3, 4, torch.float64)]
    assert torch.autograd.gradgradcheck(layer, tensors)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[slow] * (x != "layer_norm")) for x in LAYERS])
def test_per_sample_gradients(name):
    layer = LAYERS[name]
    x, *rest = layer.tensors(3, 4, torch.float64)

    def per_sample(function):
        def total(*tensors):
            return sum(each.sin().sum() for each in as_tuple(function(*tensors)))

        gradient = torch.func.grad(total, tuple(range(1 + len(rest))))
        return torch.vmap(gradient, (0, *[None] * len(rest)))(torch.stack((x, 2 * x)), *rest)

    torch.testing.assert_close(per_sample(layer.ours), per_sample(layer.theirs))


@slow
def test_checkpointing_fx_meta_tensors_and_copies():
    model = Block(p=0.5)
    expected = step(model, [])
    for other in (
        lambda *given: checkpoint(model, *given, use_reentrant=False),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert all(map(same_bits, step(other, []), expected))
    assert [each.shape for each in step(copy.deepcopy(model).to("meta"), [], device="meta")] == [(), (6, 8)]
    norms = torch.nn.Sequential(model.first, model.second)
    torch.testing.assert_close(torch.fx.symbolic_trace(norms)(expected[1]), norms(expected[1]))


@pytest.mark.cuda
def test_a_cuda_graph_reads_new_data_and_draws_a_new_mask():
    model, x = Block(p=0.5).cuda(), torch.randn(6, 8, device="cuda", requires_grad=True)
    labels, graph, stream = torch.arange(6, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def gradients():
        return torch.autograd.grad(model(x, labels), (x, *model.parameters()))

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients()
    with torch.cuda.graph(graph, stream=stream):
        found = gradients()
    for seed in (1, 2):
        x.detach().normal_()
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert all(map(same_bits, found, gradients()))


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
def test_a_module_stands_in_for_torchs(kind):
    theirs, ours, x = getattr(torch.nn, kind)(6, eps=0.1), getattr(nn, kind)(6, eps=0.1), torch.randn(2, 6)
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs))
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("taken", ["softmax", "softmax_grad"])
def test_a_programs_own_op_takes_a_layers_name(taken, restored_registry):
    x = torch.randn(2, 3)
    phi.elementwise(taken)(lambda x: x + 1)
    assert torch.equal(phi.run(taken, x), x + 1)
    torch.testing.assert_close(*(both_ways(lambda x, f=f: f.softmax(x, -1), [x]) for f in (nn, functional)))


def test_a_built_in_op_goes_on_meaning_itself_when_its_name_is_taken(restored_registry):
    """So `phi.nn` may export one as it is."""
    x = torch.randn(2, 3)
    phi.elementwise("softmax")(lambda x: x + 1)
    assert pickle.loads(pickle.dumps(softmax)) is softmax
    torch.testing.assert_close(both_ways(softmax, [x]), both_ways(lambda x: x.softmax(-1), [x]))


def test_an_op_that_takes_a_layers_name_does_not_get_its_gradient(restored_registry):
    phi.register_op("softmax", grad="softmax_grad")(lambda x: x)
    phi.register_kernel("softmax", backend="CPU", dtypes="float32")(lambda x, out: out.data.copy_(x.data.softmax(0)))
    with pytest.raises(phi.NotFoundError, match="gradient op is not registered"):
        phi.run("softmax", torch.ones(2, 2, requires_grad=True))


def test_a_kernel_of_ones_own_serves_a_layer_under_autograd_too():
    def doubled(x, weight, *, epsilon, dtype, dim_order, zero_centered, out):
        out.data.copy_(2 * functional.rms_norm(x.data, x.dims[-1:], None, epsilon))

    x, kernel = torch.randn(2, 3), phi.register_kernel("rms_norm", backend="CPU", dtypes="float32")(doubled)
    try:
        (out, gradient), expected = (both_ways(lambda x, f=f: f.rms_norm(x, (3,)), [x]) for f in (nn, functional))
    finally:
        phi.unregister(kernel)
    torch.testing.assert_close([out / 2, gradient], expected)
