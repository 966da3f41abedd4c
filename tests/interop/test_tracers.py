"""Any op under export, `make_fx`, fake and meta tensors, checkpointing, autocast and other modes."""

import io
import random
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import phi
from tests.interop.user_ops import assert_same_with_gradients, block, block_inputs, plain_block
from tests.support import jit_trace, python
from tests.view_support import random_dims, random_view, same_order

pytestmark = pytest.mark.usefixtures("ops")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, inputs, **options):
    rows = ({0: torch.export.Dim("rows")}, *[None] * (len(inputs) - 1))
    return torch.export.export(Module(function), inputs, dynamic_shapes=(rows,), **options)


TRACERS = {
    "export": lambda function, inputs: exported(function, inputs).module(),
    "strict_export": lambda function, inputs: exported(function, inputs, strict=True).module(),
    "decomposed": lambda function, inputs: exported(function, inputs).run_decompositions().module(),
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    "symbolic": lambda function, inputs: make_fx(function, tracing_mode="symbolic")(*inputs),
    "pre_dispatch": lambda function, inputs: make_fx(function, pre_dispatch=True)(*inputs),
    "jit": lambda function, inputs: jit_trace(function, inputs, check_trace=False),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "error:.*tracer cannot see", "ignore::DeprecationWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_program_runs_on_other_inputs_and_has_gradients(tracer, device):
    inputs = block_inputs(device)
    block(*inputs)  # so that a shortcut is there to be taken
    assert_same_with_gradients(TRACERS[tracer](block, inputs), plain_block, block_inputs(device, rows=8))


@pytest.mark.parametrize("tracer", ["export", "decomposed", "make_fx"])
def test_a_traced_program_writes_in_place(tracer):
    def update(x, y):
        return phi.run("add_", phi.run("reverse_", x), y) * 2

    program, x = TRACERS[tracer](update, (torch.ones(3, 2), torch.ones(2))), torch.tensor([[1.0, 2], [3, 4]])
    assert (program(x, torch.ones(2)).tolist(), x.tolist()) == ([[6, 4], [10, 8]], [[3, 2], [5, 4]])


def test_a_backward_pass_and_its_own_are_recorded():
    def second(x):
        (slope,) = torch.autograd.grad(phi.run("multiply", phi.run("multiply", x, x), x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    graph = make_fx(second)(torch.ones(2, requires_grad=True))
    assert graph(torch.tensor([1.0, 2.0])).tolist() == [6, 12]


LOADING = """
import sys, torch
from tests.interop.user_ops import *
define()
assert_same_with_gradients(torch.export.load(sys.argv[1]).module(), plain_block, block_inputs("cpu", rows=7))
print("right")
"""


@pytest.mark.slow
def test_an_exported_program_loads_in_a_process_that_defines_its_ops(tmp_path):
    torch.export.save(exported(block, block_inputs("cpu")), tmp_path / "block.pt2")
    assert python("-c", LOADING, tmp_path / "block.pt2").stdout == "right\n"


def test_a_program_that_returns_an_ops_named_tuple_is_saved(ops):
    x, saved = torch.randn(3, 2), io.BytesIO()
    torch.export.save(exported(ops.polar, (x, x[0].clone())), saved)
    torch.testing.assert_close(torch.export.load(saved).module()(x, x[1]).up, x * x[1].sin())


def test_a_program_with_vmap_is_exported(ops):
    x = torch.randn(3, 2)
    program = torch.export.export(Module(lambda x: torch.vmap(ops.gated)(x, x)), (x,)).module()
    torch.testing.assert_close(program(-x), x * x * (-x).sigmoid())


def test_an_attribute_that_cannot_be_saved_is_named(define_op):
    @define_op()
    def apply(x: phi.TensorMeta, *, function):
        return x

    phi.register_kernel(apply.name, backend="CPU", dtypes="float32")(
        lambda x, function, out: out.share(function(x.data))
    )
    x, function = torch.ones(2), lambda x: apply(x, function=lambda y: y + 1)
    assert make_fx(function)(x)(x).tolist() == [2, 2]
    assert function(x.to("meta")).is_meta
    with pytest.raises(phi.InvalidArgumentError, match=f"{apply.name}: function: a graph cannot hold a function"):
        exported(function, (x,))


@pytest.mark.parametrize("device", ["meta", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_forward_and_backward_without_data(device):
    with FakeTensorMode() if device != "meta" else torch.enable_grad():
        inputs = block_inputs(device)
        out = block(*inputs)
        gradients = torch.autograd.grad(out.sum(), inputs)
        norm = phi.run("merged_norm", gradients)
        assert phi.run("add_", inputs[0].detach(), 1).shape == (5, 6)
    assert [(each.shape, each.device.type) for each in (out, norm, *gradients)] == [
        (dims, device) for dims in ((5,), (), (5, 6), (6, 4), (4,))
    ]


def test_a_meta_result_has_the_strides_of_the_real_one():
    rng = random.Random(0)
    for _ in range(100):
        x = random_view(rng, random_dims(rng))[0]
        without_data = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        for op in ("fused_dropout_act_bias", "contiguous", "scale"):
            planned = next(iter(phi.explain(op, x).outputs.values()))
            told = phi.run(op, without_data)
            assert same_order(
                told[0] if isinstance(told, tuple) else told, torch.empty_strided(planned.dims, planned.strides)
            )


def test_meta_tensors_stand_for_the_gpu_too_and_are_checked(define_op):
    @define_op()
    def op(x: phi.TensorMeta):
        return x

    phi.register_kernel(op.name, backend="GPU", dtypes="float32", outputs={"out": phi.Arg("float16")})(
        lambda x, out: None
    )
    x = torch.ones(2, device="meta")
    assert (op(x).dtype, op(x).is_meta, phi.explain(op.name, x).key.backend) == (torch.float16, True, "GPU")
    with pytest.raises(phi.NotFoundError, match="no kernel fits"):
        op(x.double())
    with pytest.raises(phi.InvalidArgumentError, match="do not broadcast"):
        phi.run("add", x, torch.ones(3, device="meta"))


def selectively(policy):
    return {
        "use_reentrant": False,
        "context_fn": partial(create_selective_checkpoint_contexts, lambda *_, **__: policy),
    }


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": False},
        {"use_reentrant": True},
        *map(selectively, (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE)),
    ],
    ids=["plain", "reentrant", "saving", "recomputing"],
)
def test_activation_checkpointing(options):
    inputs = block_inputs("cpu")
    checkpoint(block, *inputs, **options).sum().backward()
    torch.testing.assert_close(
        [each.grad for each in inputs], list(torch.autograd.grad(plain_block(*inputs).sum(), inputs))
    )


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_changes_no_kernel(device):
    with torch.autocast(device, torch.bfloat16):
        assert_same_with_gradients(block, plain_block, block_inputs(device))


def test_a_dispatch_mode_sees_each_op_once():
    seen = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(args[0] if function.namespace == "phi" else str(function))
            return function(*args, **kwargs or {})

    x = torch.ones(2, dtype=torch.complex64).add(1j).conj()
    phi.run("scale", x)
    with Mode(), phi.trace() as trace:
        result = phi.run("scale", x)
    assert (seen, result.tolist(), [event.transforms for event in trace.events]) == (["scale"], [1 - 1j] * 2, [[]])


def test_a_warm_call_with_a_list_is_recorded_and_nothing_else():
    tensors = [torch.ones(4)]
    for _ in range(2):
        phi.run("merged_norm", tensors)
    graph = make_fx(lambda tensors: phi.run("add", phi.run("merged_norm", tensors), 1))(tensors)
    assert graph([torch.full((4,), 2.0)]) == 5
    assert "aten" not in graph.code


def test_a_call_that_no_tracer_can_see_warns():
    with pytest.warns(UserWarning, match="scale: a tracer cannot see this call"):
        make_fx(lambda x: phi.run("scale", phi.DenseTensor(x)).data + x)(torch.ones(3))
