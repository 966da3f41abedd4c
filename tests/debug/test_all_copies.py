"""`torch_copies="all"`: each count of bytes here is made by hand."""

import gc
import inspect
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import phi
from tests.support import add_axpy_kernel

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def traced(work, **options):
    with phi.trace(torch_copies="all", **options) as trace:
        work()
    return trace


def copies_of(work):
    return [(copy.kind, copy.nbytes) for copy in traced(work).torch_copies]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x: (x.mT.contiguous(), x.mT.reshape(-1), x.flip(0)), [("layout", 480)] * 3),
        (lambda x: (x.half(), x.mT.double(), x.type_as(x.long())), [("cast", n) for n in (240, 960, 960, 960)]),
        (
            lambda x: (torch.cat((x, x[:1])), torch.stack((x, x)), torch.hstack((x, x))),
            [("cat", n) for n in (720, 960, 960)],
        ),
        (lambda x: (x.clone(), x.mT.clone(), x.to(x.device, copy=True), x.pow(1)), [("clone", 480)] * 4),
        (lambda x: x[:, :, None].expand(2, 3, 2, 4, 5).reshape(2, 6, 4, 5), [("expand", 960)]),
        (lambda x: (x.repeat_interleave(3, 1), x.repeat(2, 1, 1, 1)), [("expand", 1440), ("expand", 960)]),
        (lambda x: functional.pad(x, (0, 1)), [("pad", 576)]),
        (lambda x: (x[0].copy_(x[1]), x.copy_(x[0].half())), [("clone", 240), ("cast", 120), ("cast", 480)]),
        (lambda x: torch._foreach_copy_([x[0, 0], x[0, 1]], [x[1, 0], x[1, 1]]), [("clone", 80)] * 2),
        (lambda x: (x.contiguous(), x.float(), x.flatten(), x.expand(2, *x.shape), x[0], x.copy_(x), x.fill_(1)), []),
        (lambda x: (x + x, x * 2, x.sum(), x.mean(), x.mT @ x, x.pow(2), x.new_zeros(3), x[:0].half()), []),
    ],
)
def test_each_way_to_move_data_has_its_kind_and_bytes(work, expected, mode, where):
    with mode():
        x = torch.ones(2, 3, 4, 5, device=where)
        assert copies_of(lambda: work(x)) == expected


def test_the_commands_name_for_it_works_too():
    with phi.trace(all_copies=True) as trace:
        torch.ones(3).half()
    assert [copy.kind for copy in trace.torch_copies] == ["cast"]


def test_a_flip_is_not_told_to_stay_a_view():
    assert "torch has no view for this" in traced(lambda: torch.ones(3).flip(0)).torch_copies[0].advice


def test_a_cast_within_a_cpu_kernel_is_seen():
    x, weight = torch.ones(6, 4, dtype=torch.bfloat16), torch.ones(4)
    (copy,) = traced(lambda: x * weight).torch_copies
    assert (copy.kind, copy.nbytes, copy.reason) == ("cast", 96, "it becomes float32, within mul")


@pytest.mark.cuda
def test_transfers_are_seen_both_ways():
    x = torch.ones(6)
    work = lambda: (x.cuda().cpu(), x.cuda().tolist(), torch.tensor([1, 2], device="cuda"))  # noqa: E731
    assert copies_of(work) == [("transfer", 24)] * 4 + [("transfer", 16)]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 16, bias=False)

    def forward(self, x):
        wide = self.up(x)
        first = wide[:, :4]
        last = wide[:, 12:]
        return torch.cat((first, last), 1).float()


class Net(nn.Module):
    def __init__(self, layers=3):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, x, run=lambda layer, x: layer(x)):
        for layer in self.layers:
            x = run(layer, x)
        return x.sum()


def step_of(net, where="cpu", **options):
    x = torch.ones(5, 8, device=where, requires_grad=True)

    def step():
        with torch.autocast(where, torch.bfloat16):
            loss = net(x, **options)
        loss.backward()

    return step


@pytest.mark.parametrize("where", PLACES)
def test_a_step_under_autocast_is_charged_to_its_forward_lines_and_modules(where):
    trace = traced(step_of(Net().to(where), where))
    up, first, last, cat = (line_of(Layer.forward, text) for text in ("self.up", "first =", "last =", "cat"))
    linears, layers = "layers.*.up (3 Linear)", "layers.* (3 Layer)"
    rows = {(row.caller, row.module, row.op, row.argument, row.count, row.nbytes) for row in trace.summary().copies}
    assert rows == {
        (up, linears, "autocast", "input", 3, 3 * 40 * 2),
        (up, linears, "autocast", "param", 3, 3 * 128 * 2),
        (up, linears, "to", "ToCopyBackward0", 3, 3 * 40 * 4),
        (up, linears, "to", "ToCopyBackward0 param", 3, 3 * 128 * 4),
        (first, layers, "slice_backward", "SliceBackward0", 3, 3 * 80 * 2),
        (last, layers, "slice_backward", "SliceBackward0", 3, 3 * 80 * 2),
        (cat, layers, "cat", "input", 3, 3 * 40 * 2),
        (cat, layers, "to", "input", 3, 3 * 40 * 4),
        (cat, layers, "to", "ToCopyBackward0", 3, 3 * 40 * 2),
    }
    assert {copy.module for copy in trace.torch_copies} == {f"layers.{n}{end}" for n in range(3) for end in ("", ".up")}
    assert "master_weights=True" in next(row.advice for row in trace.summary().copies if row.argument == "param")


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_forward_pass_and_its_gradients_keep_their_lines(reentrant, where):
    net = Net().to(where)
    trace = traced(step_of(net, where, run=lambda *both: checkpoint(*both, use_reentrant=reentrant)))
    slices = [(copy.caller, copy.module) for copy in trace.torch_copies if copy.kind == "zeros"]
    assert slices == [(line_of(Layer.forward, x), f"layers.{n}") for n in (2, 1, 0) for x in ("last =", "first =")]
    weights = [copy.module for copy in trace.torch_copies if (copy.op, copy.nbytes) == ("autocast", 256)]
    assert weights == [f"layers.{n}.up" for n in (0, 1, 2, 2, 1, 0)]


class Packs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.contiguous() * 2


@pytest.mark.parametrize("where", PLACES)
def test_no_copy_of_a_backward_pass_is_charged_to_the_line_that_starts_it(where):
    weight = torch.ones(4, 6, device=where).T.requires_grad_()
    x, ones = torch.ones(4, 6, device=where, requires_grad=True), torch.ones(6, 4, device=where)
    half = x.detach().half().requires_grad_()
    earlier = x[:2]

    def step():
        custom = Packs.apply(x)
        used = weight * ones
        written = x * 1
        written[0] = x[1]
        parts = x.chunk(4)
        mixed = phi.run("multiply", half.float(), x)
        torch.autograd.backward(sum(each.sum() for each in (custom, used, written, parts[0], mixed, earlier)))

    charged = {(copy.node, copy.caller) for copy in traced(step).torch_copies if copy.node}
    assert charged == {
        ("PacksBackward", line_of(step, "custom =")),
        ("AccumulateGrad", line_of(step, "used =")),
        ("CopySlices", line_of(step, "written[0]")),
        ("SelectBackward0", line_of(step, "written[0]")),
        ("SplitBackward0", line_of(step, "parts =")),
        ("ToCopyBackward0", line_of(step, "mixed =")),
        ("SliceBackward0", "(a forward line that the trace did not see)"),
    }


def test_phis_own_copies_count_once_and_have_their_module_and_forward_line(restored_registry):
    @phi.register_op("doubled")
    def doubled(x: phi.TensorMeta) -> phi.TensorMeta:
        return x

    @phi.register_kernel("doubled", backend="CPU", layout="ALL_LAYOUT", dtypes=["float32"])
    def doubled_rows(x, *, out):
        torch.mul(x.data, 2, out=out.data)

    class Turned(nn.Module):
        def forward(self, x):
            packed = phi.run("doubled", x.detach().T)
            return phi.run("multiply", x.T, packed)

    model, x = nn.Sequential(Turned()), torch.ones(4, 6, requires_grad=True)
    with phi.flags(use_stride_kernel=False):
        rows = traced(lambda: model(x).sum().backward()).summary().copies
    first, second = (line_of(Turned.forward, text) for text in ("packed =", "multiply"))
    assert {(row.op, row.argument, row.caller, row.module, row.nbytes) for row in rows if row.by == "phi"} == {
        ("doubled", "x", first, "0", 96),
        ("multiply", "x", second, "0", 96),
        ("multiply_grad", "dout", second, "0", 96),
    }
    assert [row.op for row in rows if row.by == "torch"] == ["accumulate_grad"]
    assert all(row.microseconds > 0 for row in rows)


def test_a_module_that_is_no_child_is_a_part_of_whichever_calls_it():
    shared = nn.Flatten(0)

    class Caller(nn.Module):
        def forward(self, x):
            return nn.Flatten(0)(shared(x.T).view(2, 3).T).view(2, 3)

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = Caller(), Caller()

        def forward(self, x):
            return self.b(self.a(x))

    model = Outer()
    for call in (model, model.forward):
        assert [each.module for each in traced(lambda: call(torch.ones(2, 3))).torch_copies] == list("aabb")  # noqa: B023


def test_totals_cover_the_copies_that_were_dropped_and_nothing_is_kept_alive():
    net = Net()
    once = traced(step_of(net)).summary()
    with phi.trace(torch_copies="all", max_events=4) as trace:
        for _ in range(5):
            step_of(net)()
    assert (len(trace.torch_copies), trace.summary().copied_bytes) == (4, 5 * once.copied_bytes)
    assert {row.module for row in trace.summary().copies} == {row.module for row in once.copies}
    alive = weakref.ref(net), weakref.ref(net.layers[0].up.weight)
    del net
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_true_lists_only_the_changes_of_order_in_the_same_step():
    x = torch.ones(4, 6)
    with phi.trace(torch_copies=True) as outer, phi.trace(torch_copies=" All") as inner:
        x.half(), x.T.contiguous(), torch.cat((x, x))
    assert [(each.kind, each.nbytes, each.module) for each in outer.torch_copies] == [("layout", 96, None)]
    assert ([each.kind for each in inner.torch_copies], outer.summary().step) == (["cast", "layout", "cat"], None)
    with pytest.raises(phi.InvalidArgumentError, match="torch_copies is 'al'; expected True, False or \"all\""):
        phi.trace(torch_copies="al").__enter__()


def test_the_parts_of_a_tensor_subclass_are_seen():
    pair = TwoTensor(torch.ones(4), torch.ones(4))
    assert copies_of(pair.half) == [("cast", 8)] * 2


def test_another_mode_still_sees_each_op():
    x, weight = torch.ones(1, 2, 3, 3).mT, torch.ones(4, 2, 1, 1)
    with FlopCounterMode(display=False) as counter:
        traced(lambda: functional.conv2d(x, weight))
    assert counter.get_total_flops() == 2 * 9 * 8


@pytest.mark.parametrize("torch_copies", [True, "all"])
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("work", [torch.linalg.pinv, torch.fft.hfft, lambda z: torch.linalg.vecdot(z, z)])
def test_a_conjugate_within_a_kernel_is_not_lost(work, mode, torch_copies):
    z = torch.randn(4, 4, dtype=torch.complex64)
    expected = work(z)
    with mode(), phi.trace(torch_copies=torch_copies):
        torch.testing.assert_close(work(z), expected)


def test_an_op_that_raises_leaves_the_trace_working(axpy):
    add_axpy_kernel(axpy)
    x = torch.ones(1, 2, 3, 3).mT

    def work():
        with pytest.raises(RuntimeError):
            functional.conv2d(x, torch.ones(4, 5, 1, 1))
        x.half()

    assert [(each.kind, each.within) for each in traced(work).torch_copies][-1:] == [("cast", None)]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("torch_copies", [True, "all"])
def test_autocast_still_reaches_into_an_op_that_arrives_whole(torch_copies, where):
    x = torch.randn(4, 4, device=where)
    with torch.library._scoped_library("own", "FRAGMENT") as library:
        library.define("squared(Tensor x) -> Tensor")
        library.impl("squared", lambda x: x @ x, "CompositeExplicitAutograd")

        def results():
            with torch.inference_mode(), torch.autocast(where, torch.bfloat16):
                attention = functional.scaled_dot_product_attention(*[x[None]] * 3)
                return torch.einsum("ab,bc", x, x), torch.inner(x, x), torch.ops.own.squared(x), attention

        expected = results()
        with phi.trace(torch_copies=torch_copies):
            torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_a_nested_tensor_that_requires_grad_passes():
    x = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged, requires_grad=True)
    assert ("cast", 5 * 4 * 2) in copies_of(lambda: nn.Linear(4, 4)(x).half())


def test_a_module_needs_no_hash_and_may_be_entered_by_any_method():
    class Equal(nn.Module):
        __hash__ = None

        def forward(self, x):
            return x.half()

    class Encoder(Net):
        def encode(self, x):
            return self.layers[1](x)

    x = torch.ones(5, 8)
    modules = [each.module for each in traced(lambda: (Equal()(x), Encoder().encode(x))).torch_copies]
    assert modules == ["Equal", "layers.1"]


def test_the_copies_of_a_transformers_fast_path_are_seen():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        assert ("layout", 2 * 3 * 8 * 4) in copies_of(lambda: layer(torch.ones(2, 3, 8)))


@pytest.mark.parametrize("where", PLACES)
def test_a_second_derivative_is_charged_to_the_forward_line(where):
    x = torch.ones(4, device=where, requires_grad=True)

    def step():
        wide = x.double()
        (gradient,) = torch.autograd.grad(wide.exp().sum(), x, create_graph=True)
        gradient.sum().backward()

    [x * 1 for _ in range(1000)]  # as in any step but the first, the threads' counts of their nodes are far apart
    assert [each.caller for each in traced(step).torch_copies] == [line_of(step, "wide =")] * 4


@pytest.mark.parametrize(
    ("work", "advice"),
    [
        (lambda x: x[:2], "one split or unbind"),
        (lambda x: x[torch.tensor([0, 2])], "pick from a smaller tensor"),
        (lambda x: sum(x.chunk(2)), "compute the parts apart"),
        (lambda x: x.double(), "remove or replace the forward line's op"),
        (lambda x: x.bfloat16(), "master_weights=True"),
        (lambda x: x.detach().view(1, 1, 1, 2, 2).expand(1, 1, 2, 2, 2).clone().requires_grad_(), "op that broadcasts"),
    ],
)
def test_the_advice_fits_the_cause(work, advice):
    x = nn.Parameter(torch.ones(4))
    copies = [each for each in traced(lambda: work(x).sum().backward()).torch_copies if each.op != "accumulate_grad"]
    assert advice in copies[-1].advice


@pytest.mark.slow
def test_a_forked_worker_is_not_watched():
    class Modes(torch.utils.data.Dataset):
        def __getitem__(self, _):
            return torch._C._len_torch_dispatch_stack()

    with phi.trace(torch_copies="all") as trace:
        loader = torch.utils.data.DataLoader(Modes(), sampler=[0], num_workers=1, multiprocessing_context="fork")
        assert [each.half().item() for each in loader] == [0]
    assert trace.summary().copied_bytes == 2
