import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import phi
from phi.nn import FusedDropoutActBias, fused_dropout_act_bias
from tests.dropout_support import assert_backward_had_the_same_mask, leaves
from tests.view_support import values


def test_backward_after_sum_and_after_cat(device):
    x, bias = leaves(device)
    wide = values((6, 27), device=device)
    with phi.trace() as trace:
        out = fused_dropout_act_bias(x, bias)
        out.sum().backward()
        assert_backward_had_the_same_mask(out, x, bias, torch.ones_like(x))
        out = fused_dropout_act_bias(x, bias, p=0.25)
        torch.cat((wide[:, :7], out), 1).backward(wide)
        assert_backward_had_the_same_mask(out, x, bias, wide[:, 7:], 0.25)
    assert [event.transforms for event in trace.events] == [[]] * 4
    assert trace.events[0].caller.startswith(__file__)


def test_only_the_input_the_bias_and_the_seed_are_saved(device):
    (x, bias), saved = leaves(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        fused_dropout_act_bias(x, bias)
    assert [each.data_ptr() for each in saved[:2]] == [x.data_ptr(), bias.data_ptr()]
    assert [(each.shape, each.dtype) for each in saved[2:]] == [((2,), torch.int64)]


@pytest.mark.parametrize("options", [{"training": False}, {"p": 0}], ids=str)
def test_without_dropout_it_draws_nothing(options):
    x, bias = (leaf.detach().double().requires_grad_() for leaf in leaves("cpu", (2, 3)))
    state = torch.get_rng_state()
    torch.testing.assert_close(fused_dropout_act_bias(x, bias, **options), torch.nn.functional.gelu(x + bias))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.autograd.gradcheck(lambda *given: fused_dropout_act_bias(*given, **options), (x, bias))


def test_autocast_keeps_the_bias_and_its_gradient_in_float32(device):
    linear, layer = torch.nn.Linear(5, 20, bias=False, device=device), FusedDropoutActBias(20, device=device)
    with torch.autocast(device, torch.bfloat16), phi.trace() as trace:
        x = linear(values((6, 5), device=device))
        x.retain_grad()
        out = layer(x)
        out.backward(dout := torch.randn_like(out))
    assert (out.dtype, [event.transforms for event in trace.events]) == (torch.bfloat16, [[], []])
    assert_backward_had_the_same_mask(out, x, layer.bias, dout)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_draws_the_same_mask_again(use_reentrant, device):
    x, bias = leaves(device)
    out = checkpoint(fused_dropout_act_bias, x, bias, use_reentrant=use_reentrant)
    assert not torch.equal(out, fused_dropout_act_bias(x, bias))
    out.backward(dout := torch.randn_like(out))
    assert_backward_had_the_same_mask(out, x, bias, dout)


@pytest.mark.cuda
@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_afresh():
    (x, bias), dout, graph = leaves("cuda"), values((6, 20), device="cuda"), torch.cuda.CUDAGraph()

    def step():
        out = fused_dropout_act_bias(x, bias)
        return out.detach(), *torch.autograd.grad(out, (x, bias), dout)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.manual_seed(3)
        eager = [step()[0] for _ in range(2)]
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        out, dx, dbias = step()
    torch.manual_seed(3)
    for expected in eager:
        graph.replay()
        assert torch.equal(out, expected)
        x.grad, bias.grad = dx, dbias
        assert_backward_had_the_same_mask(out, x, bias, dout)
    assert not torch.equal(*eager)


def test_the_module():
    layer = FusedDropoutActBias(4, "ReLU", 0.25, dtype=torch.float64)
    assert repr(layer) == "FusedDropoutActBias(4, activation='relu', p=0.25)"
    assert {name: value.tolist() for name, value in layer.state_dict().items()} == {"bias": [0] * 4}
    layer.load_state_dict({"bias": torch.arange(4.0)})
    x = torch.full((50, 4), -1.0, dtype=torch.float64)
    assert layer(x).unique().tolist() == pytest.approx([0, 1 / 0.75, 2 / 0.75])
    torch.save(layer, file := io.BytesIO())
    for twin in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert twin.eval()(x)[0].tolist() == [0, 0, 1, 2]
    layer.reset_parameters()
    assert not layer.bias.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fused_dropout_act_bias(x, p=1.1, training=False), "p is 1.1; expected a dropout probability"),
        (lambda x: fused_dropout_act_bias(x, p=float("nan")), "p is nan"),
        (lambda x: fused_dropout_act_bias(x, activation="silu"), "expected one of: gelu, fast_gelu, relu, identity"),
        (lambda x: fused_dropout_act_bias(x.int()), "x is torch.int32; expected a torch tensor of float32"),
        (lambda x: fused_dropout_act_bias(x, [0.0] * 4), "bias is <class 'list'>"),
        (lambda x: FusedDropoutActBias(3)(x), r"bias has dims \(3,\)"),
        (lambda _: FusedDropoutActBias(4, p=-1), "p is -1"),
        (lambda _: FusedDropoutActBias(4, 0.1), "unknown activation 0.1"),
        (lambda _: FusedDropoutActBias(0.1), "features is 0.1"),
        (lambda x: torch.autograd.grad(fused_dropout_act_bias(x).sum(), x, create_graph=True), "no second derivative"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        call(torch.ones(2, 4, requires_grad=True))


def test_tools_that_look_for_torchs_dropout():
    layer, x = FusedDropoutActBias(4, "relu"), torch.tensor([[-1.0, 1, 2, 3]] * 50)
    (found,) = (each for each in layer.modules() if isinstance(each, torch.nn.Dropout))
    found.p = 0
    assert (layer.p, torch.equal(layer(x), x.relu())) == (0, True)
    layer.eval().p = 1.0
    assert (found.p, torch.equal(layer(x), x.relu())) == (1, True)
    found.train()  # as for Monte Carlo dropout
    assert not layer(x).any()
    layer.training = False
    assert torch.equal(layer(x), x.relu())
    for name, _ in layer.train().named_children():
        setattr(layer, name, torch.nn.Identity())
    assert (layer.p, torch.equal(layer(x), x.relu())) == (0, True)
