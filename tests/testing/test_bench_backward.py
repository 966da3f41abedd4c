import pytest
import torch

import phi
from phi import functor as fn
from phi.testing import bench
from tests.support import HOST_ISAS


@pytest.fixture
def product(define_op):
    """An op `x * y` with two kernels and a gradient op, and a log of what they were given."""
    log = []

    @define_op(outputs=("dx", "dy"))
    def product_grad(x: phi.TensorMeta, y: phi.TensorMeta, dout: phi.TensorMeta):
        return x, y

    @define_op(grad=product_grad.name, inplace={"out": "x"})
    def product(x: phi.TensorMeta, y: phi.TensorMeta):
        return x

    @phi.register_kernel(product_grad.name, backend="CPU", dtypes="float32")
    def pulls(x, y, dout, dx, dy):
        log.append(("backward", dx is not None, dy is not None))
        for gradient, other in ((dx, y), (dy, x)):
            if gradient is not None:
                torch.mul(dout.data, other.data, out=gradient.data)

    @phi.register_kernel(product.name, backend="CPU", dtypes="float32", priority=1)
    def winner(x, y, out):
        log.append("winner")
        torch.mul(x.data, y.data, out=out.data)

    @phi.register_kernel(product.name, backend="CPU", dtypes="float32")
    def loser(x, y, out):
        log.append("loser")
        torch.mul(x.data, y.data, out=out.data)

    return product, log


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_each_kernel_and_the_reference_run_both_passes(product, mode):
    (op, log), pulled, grads = product, [], set()

    def plain(x, y):
        grads.update((x.grad, y.grad))
        (out := x * y).register_hook(lambda dout: pulled.append(dout.shape))
        return {"out": out}

    with mode():
        result = bench(op, torch.ones(8), torch.ones(8), backward=True, reference=plain, compile=False, rounds=2)
    assert {each.name for each in result.timings} == {"winner", "loser"} < set(log)
    assert log[-4:].count(("backward", True, True)) == 2
    assert (set(pulled), grads, result.reference.name) == ({(8,)}, {None}, "plain()")
    assert (result.gradients, result.gradient_kernel, result.bytes_moved) == (["x", "y"], "pulls", (3 + 5) * 32)
    assert "forward and backward" in str(result)


def test_tensors_that_require_grad_choose_the_gradients_and_get_none(product):
    (op, log), x, state = product, torch.ones(8, requires_grad=True), torch.get_rng_state()
    result = bench(op, x, torch.ones(8), backward=True, rounds=2)
    assert (result.gradients, log[-1], x.grad) == (["x"], ("backward", True, False), None)
    assert torch.equal(state, torch.get_rng_state())


def test_a_reference_that_skips_a_gradient_is_not_timed(product):
    def why(reference):
        result = bench(product[0], elements=8, backward=True, reference=reference, rounds=2)
        assert (result.reference, result.compiled) == (None, None)
        return result.not_timed["<lambda>()"]

    assert why(lambda x, y: (x * y).detach()) == "none of its results requires grad"
    assert "not have been used" in why(lambda x, y: x * y.detach())


def test_a_kernel_over_rows_is_itself_timed_though_autograd_runs_its_saving_form(restored_registry):
    @phi.rowwise(grad=True)
    def timed_norm(x, weight):
        return x * fn.rsqrt(fn.mean(x * x)) * weight

    with phi.flags(cpu_isa="off"), phi.trace() as trace:
        result = bench(timed_norm, torch.ones(4, 8), torch.ones(8), backward=True, rounds=2)
    forward = [event for event in trace.events if event.op == "timed_norm"]
    assert {event.kernel.name for event in forward} == {each.name for each in result.timings}
    assert len(result.timings) == 2
    assert all("row_values" in event.plan.outputs for event in forward)
    assert result.bytes_moved == 5 * 128 + 3 * 32


def test_only_the_bytes_that_a_gradient_needs_are_counted():
    def moved(op, *tensors):
        with phi.flags(cpu_isa="off"):
            return bench(op, *tensors, backward=True, rounds=2).bytes_moved

    x = torch.ones(4, 8)
    assert moved("add", x.clone().requires_grad_(), x) == 3 * 128  # the gradient is a view of the incoming one
    assert moved("multiply", x.clone().requires_grad_(), x) == (3 + 3) * 128
    assert moved("rope", x.clone().requires_grad_(), x[0], x[0]) == 2 * (2 * 128 + 2 * 32)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["cross_entropy", "add_rms_norm", "fused_dropout_act_bias"])
def test_built_in_ops_with_several_outputs(op):
    result = bench(op, elements=64, device="cpu", backward=True, rounds=2)
    assert f"{op}_{HOST_ISAS[0]}" in [each.name for each in result.timings]
    assert result.gradient_kernel.startswith(f"{op}_grad")


def test_a_call_without_a_backward_pass_is_refused(product):
    (op, log), x = product, torch.ones(2)
    for target, arguments, options, message in [
        ("adamw", (), {}, "adamw has no gradient"),
        (f"{op.name}_", (x, x), {}, "in place"),
        (op, (x, x), {"inplace": True}, "in place"),
        ("add", (x.long(), 1), {}, "no input can have a gradient"),
        (op, (x, x), {"backward": "yes"}, "expected True or False"),
    ]:
        with pytest.raises(phi.InvalidArgumentError, match=f"^bench: .*{message}"):
            bench(target, *arguments, **{"backward": True} | options)
    assert log == []


def test_on_a_gpu(gpu):
    result = bench("swiglu", *torch.randn(2, 4, 16, device=gpu), backward=True, rounds=2)
    assert {each.name for each in result.timings} == {"swiglu_triton", "swiglu_strided_triton"}
    assert (result.gradient_kernel, result.bytes_moved) == ("swiglu_grad_strided_triton", 8 * 256)
