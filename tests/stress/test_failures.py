"""After an interrupt, a kernel's error or a lack of memory, all is usable, and the docs say what was written."""

import gc
import warnings

import pytest
import torch

import phi
from phi.registry.observe.recorder import recorder, this_thread
from phi.registry.plan.cache import cache
from tests.optim_support import assert_same, everything_of, params_of
from tests.stress.faults import functions_entered, gpu_memory_for, raising_at
from tests.stress.workloads import WORKLOADS, assert_equal, new_optimizer, values
from tests.support import add_axpy_kernel, fresh_python


@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("planned", [True, False], ids=["planned", "new"])
def test_an_interrupt_in_any_function(workload, planned):
    def work():
        if not planned:
            cache.invalidate()
        with phi.trace():
            return workload("cpu", 8, 0)

    expected, interrupts = work(), 0
    for function in functions_entered(work)[:: 1 if planned else 13]:
        try:
            with raising_at(function, KeyboardInterrupt):
                work()
        except KeyboardInterrupt:
            interrupts += 1
        recorder._publish(())  # if it was the trace that was kept from closing
        assert this_thread.recording is None
        assert_equal(workload("cpu", 8, 0), expected)
    assert interrupts > 10


def test_a_list_kernel_that_raises_midway(define_op):
    @define_op(inplace={"out": "xs"})
    def halve(xs: list[phi.TensorMeta]) -> list[phi.TensorMeta]:
        return xs

    @phi.register_kernel(halve.name, backend="CPU", dtypes="float32")
    def kernel(xs, *, out):
        for x in out.data:
            x.data /= 2 if x.all() else 1 / 0

    xs = [torch.ones(1), torch.zeros(1)]
    with pytest.raises(ZeroDivisionError):
        phi.run(f"{halve.name}_", xs)
    assert [(x.item(), x._version) for x in xs] == [(0.5, 1), (0, 1)]
    assert [x.item() for x in phi.run(f"{halve.name}_", [xs[0], torch.ones(1)])] == [0.25, 0.5]


def test_a_redefinition_whose_warning_is_an_error(axpy):
    def with_more(x: phi.TensorMeta, y: phi.TensorMeta, z: phi.TensorMeta):
        return x

    kernel = add_axpy_kernel(axpy)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="drops the kernel"):
        phi.register_op(axpy, replace=True)(with_more)
    assert phi.list_kernels(axpy) == [kernel]
    assert phi.run(axpy, torch.ones(1), torch.ones(1)) == 2


def test_an_output_that_no_machine_can_hold():
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match="allocate"):
        phi.run("add", x.expand(1 << 58), x)
    assert phi.run("add", x.expand(3), x).tolist() == [2, 2, 2]


def test_an_output_whose_size_no_int64_can_hold(place):
    one = torch.ones(1, 1, device=place)
    for call in (phi.run, phi.explain):
        with pytest.raises(phi.InvalidArgumentError, match=r"add: .*\(1099511627776, 1099511627776\).* 2\^63 bytes"):
            call("add", one.expand(1 << 40, 1), one.expand(1, 1 << 40))
        with pytest.raises(phi.InvalidArgumentError, match=r"2\^63 bytes"):
            call("add", one.expand(1 << 62, 1), one)
        with pytest.raises(phi.InvalidArgumentError, match=r"2\^63 bytes"):
            call("add", one.expand(1 << 40, 1), one.expand(0, 1, 1 << 40))


INTERRUPTED = """
import atexit, os, signal, time, torch, phi
from llvmlite.binding import executionengine

def interrupt(*arguments, made=executionengine.ExecutionEngine.__init__, **options):
    "Here LLVM owns the module, and llvmlite has not noted that yet."
    executionengine.ExecutionEngine.__init__ = made
    os.kill(os.getpid(), signal.SIGINT)
    made(*arguments, **options)
    print("finished")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
for op in ("add", "multiply"):  # the first call also starts LLVM
    executionengine.ExecutionEngine.__init__ = interrupt
    try:
        phi.run(op, torch.ones(3), 2.0)
        time.sleep(10)
    except KeyboardInterrupt:
        print(phi.run(op, torch.ones(3), 2.0).tolist())
atexit.register(lambda: print(phi.run("subtract", torch.ones(3), 2.0).tolist()))
"""


@pytest.mark.slow
def test_ctrl_c_does_not_stop_llvmlite_between_its_lines():
    lines = fresh_python("-c", INTERRUPTED, CUDA_VISIBLE_DEVICES="").stdout.splitlines()
    assert lines == ["finished", str([3.0] * 3), "finished", str([2.0] * 3), str([-1.0] * 3)]


def test_a_copy_that_runs_out_of_memory_is_no_reason_to_give_up_the_loops(place):
    x = values(place, 8, 4).T
    with phi.flags(use_stride_kernel=False), warnings.catch_warnings(action="error"):
        launch = "LoopLaunch._launch" if phi.DenseTensor(x).place != "cpu" else "prepare_pass.<locals>.launch"
        with raising_at(launch, torch.OutOfMemoryError), pytest.raises(torch.OutOfMemoryError):
            phi.run("add", x, x)
        assert_equal([phi.run("add", x, x)], [x + x])


@pytest.mark.parametrize(("function", "skip"), [("fitted", 1), ("fitted", 2), ("stage_present", 1)])
def test_a_first_step_that_fails_early_leaves_no_state(place, function, skip):
    optimizer, twin = new_optimizer(place), new_optimizer(place)
    before = everything_of(optimizer)
    with raising_at(function, torch.OutOfMemoryError, skip), pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert not optimizer.state
    assert_same(optimizer, before)
    optimizer.step()
    twin.step()
    assert_same(optimizer, twin)


def test_a_failure_for_a_new_group_keeps_the_old_state():
    optimizer = new_optimizer("cpu")
    optimizer.step()
    optimizer.add_param_group({"params": params_of(new_optimizer("cpu"))})
    before = everything_of(optimizer)
    with raising_at("fitted", MemoryError, skip=5), pytest.raises(MemoryError):
        optimizer.step()
    assert_same(optimizer, before)


def finish(optimizer, count):
    """The documented way."""
    for param in params_of(optimizer):
        if optimizer.state[param]["step"] == count:
            param.grad = None
    optimizer.step()


@pytest.mark.parametrize("count", [1, 2])
def test_a_step_that_fails_in_its_second_group_can_be_finished(place, count):
    optimizer, twin = new_optimizer(place), new_optimizer(place)
    for each in [optimizer] * (count - 1) + [twin] * count:
        each.step()
    with raising_at("BucketLoops.__call__", torch.OutOfMemoryError, skip=1), pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert [state["step"].item() for state in optimizer.state.values()] == [count, count, count - 1]
    with pytest.warns(UserWarning, match="AdamW: the last step was stopped partway"):
        finish(optimizer, count)
    assert_same(optimizer, twin)


def test_a_view_is_compiled_for_before_its_count_advances(gpu):
    optimizer, twin = new_optimizer(gpu), new_optimizer(gpu)
    for each in (optimizer, twin):
        param = params_of(each)[-1]
        param.grad = values(gpu, len(param), 2)[:, 0]
    cache.invalidate()
    with raising_at("LoopLaunch._load", KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        optimizer.step()
    finish(optimizer, 1)
    twin.step()
    assert_same(optimizer, twin)


@pytest.mark.cuda
def test_really_out_of_memory():
    """Tensors of 1 GiB fit in no gap that earlier tests have left."""
    size, nbytes = 1 << 28, 1 << 30
    params = [torch.nn.Parameter(torch.ones(size, device="cuda")) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = phi.optim.AdamW([{"params": [param]} for param in params], lr=0.5, weight_decay=0)
    with gpu_memory_for(nbytes // 2), pytest.raises(torch.OutOfMemoryError):
        phi.run("add", params[0].grad, params[1].grad)
    allocated = torch.cuda.memory_allocated()
    with gpu_memory_for(7 * nbytes // 2), pytest.raises(torch.OutOfMemoryError):  # the second group's last moment
        optimizer.step()
    gc.collect()
    assert not optimizer.state
    assert torch.cuda.memory_allocated() < allocated + nbytes // 2
    optimizer.step()
    for param in params:
        assert [each.item() for each in param.detach().aminmax()] == pytest.approx([0.5, 0.5], abs=1e-5)
        assert optimizer.state[param]["step"] == 1
