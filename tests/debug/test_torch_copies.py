import inspect
from contextlib import nullcontext

import pytest
import torch

import phi


def copies_of(work, **options):
    with phi.trace(torch_copies=True, **options) as trace:
        work()
    return [(copy.op, copy.nbytes) for copy in trace.torch_copies]


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x: x.mT.contiguous(), [("contiguous", 480)]),
        (lambda x: x.mT.reshape(-1), [("reshape", 480)]),
        (lambda x: x[..., :1].expand(2, 3, 4, 10).contiguous(), [("contiguous", 960)]),
        (lambda x: x.contiguous(memory_format=torch.channels_last), [("contiguous", 480)]),
        (lambda x: x.to(memory_format=torch.channels_last), [("to", 480)]),
        (lambda x: x.transpose(1, 2) @ x.transpose(1, 2).mT.contiguous(), [("contiguous", 480), ("reshape", 480)]),
        (lambda x: (x.contiguous(), x.reshape(-1), x.mT.reshape(6, 5, 4), x.flatten(1)), []),
        (lambda x: (x.mT.clone(), x.clone(memory_format=torch.contiguous_format), x.mT.half(), x + x), []),
        (lambda x: (x.to_sparse().clone(), x[:0].mT.contiguous(), x.to("meta").mT.contiguous()), []),
    ],
)
def test_layout_copies_are_listed_and_nothing_else(work, expected, mode):
    with mode():
        x = torch.ones(2, 3, 4, 5)
        assert copies_of(lambda: work(x)) == expected


def test_they_rank_beside_phis_with_their_line_and_only_on_request():
    x = torch.ones(4, 6)
    with phi.trace() as plain, phi.trace(torch_copies=True, max_events=1) as trace, phi.flags(use_stride_kernel=False):
        phi.run("add", x.T, 1)
        for _ in range(3):
            line = x.T.reshape(-1) is None or f"{__file__}:{inspect.currentframe().f_lineno}"
    summary = trace.summary()
    assert [(each.by, each.op, each.nbytes) for each in summary.copies] == [
        ("torch", "reshape", 288),
        ("phi", "add", 96),
    ]
    assert (summary.copies[0].caller, summary.dropped_torch_copies, plain.torch_copies) == (line, 2, [])


def test_a_model_gives_the_same_results_and_its_backward_copies_are_seen(device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).to(device)
    weight, x = torch.ones(8, 3, device=device).T.requires_grad_(), torch.randn(2, 3, 8, device=device)

    def gradient():
        weight.grad = None
        (layer(x).mT.reshape(2, 3, 8) * weight).sum().backward()
        (weight.T @ x[0]).sum().backward()
        return weight.grad

    expected = gradient()
    with phi.trace(torch_copies=True) as trace:
        torch.testing.assert_close(gradient(), expected)
    assert {copy.caller.rpartition(":")[0] for copy in trace.torch_copies} == {__file__}
    assert {copy.node is None for copy in trace.torch_copies} == {True, False}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x.softmax(-1),
        lambda x: x.log_softmax(-1),
        lambda x: torch.nn.functional.layer_norm(x, (5,)),
        lambda x: torch.nn.functional.conv2d(x, torch.ones(2, 3, 1, 1, device=x.device)),
    ],
)
def test_copies_inside_torchs_kernels_are_seen(layer, where):
    x = torch.randn(2, 3, 5, 4, device=where).mT.requires_grad_()

    def both_ways():
        result = layer(x)
        return result, *torch.autograd.grad(result, x, result.mT.contiguous().mT.detach())

    expected = both_ways()
    with phi.trace(torch_copies=True) as trace:
        torch.testing.assert_close(both_ways(), expected)
    assert (trace.torch_copies[0].source.strides, trace.torch_copies[0].node) == (x.stride(), None)


def test_a_compiled_function_stays_compiled():
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    doubled = torch.compile(lambda x: x * 2, backend=backend, fullgraph=True)
    with phi.trace(torch_copies=True):
        doubled(torch.ones(2))
    assert (doubled(torch.ones(2)).tolist(), runs) == ([2, 2], [1, 1])


def test_a_copy_in_a_backward_pass_names_its_forward_line():
    x = torch.ones(24, requires_grad=True)
    earlier = x.view(4, 6)
    with phi.trace(torch_copies=True) as trace:
        first, line = x.view(4, 6), inspect.currentframe().f_lineno
        second = x.view(4, 6)
        torch.autograd.backward([earlier, first, second], [torch.ones(6, 4).T] * 3)
    lines = {each.forward_caller for each in trace.summary().copies}
    assert lines == {None, f"{__file__}:{line}", f"{__file__}:{line + 1}"}
    assert f"test_torch_copies.py:{line}\n" in str(trace)
