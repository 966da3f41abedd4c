"""Helpers that tests share."""

import threading
from contextlib import contextmanager

import torch

import phi
from phi.kernels.define.variant import register_pool
from phi.kernels.gpu.functor_kernel import prepare_functor
from phi.kernels.lowering.functor_call import named_kernel
from tests import processes

ROOT = processes.ROOT
# torch 2.16 has dropped their public names, but its ONNX exporter still traces.
jit_trace, jit_script = torch.jit._trace.trace, torch.jit._script.script
EMULATED = phi.get_flags()["emulate_gpu"]
GPU_DEVICE = "cpu" if EMULATED else "cuda"
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
ISAS = ["avx512", "avx2", "baseline"]
# By torch's own look at the CPU, so that a fault in phi's would fail tests and not skip them.
HOST_ISAS = ISAS[{"AVX512": 0, "AVX2": 1}.get(torch.backends.cpu.get_cpu_capability(), 2) :]


def on_host(tensor):
    """The tensor as phi's host memory. Under emulation, only NumPy arrays count as that."""
    return tensor.numpy() if EMULATED else tensor.cpu()


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def register_functor(op, functor):
    """Give an op every built-in kind of kernel."""
    register_pool(op, functor)
    phi.register_kernel(op, backend="GPU", dtypes=FLOATS)(named_kernel(f"{op}_triton", functor, prepare_functor))


def copies(plan_or_event):
    return [(transform.argument, transform.kind) for transform in plan_or_event.transforms]


def traced(op, *args, **kwargs):
    """A call's result, and the copies that it made."""
    with phi.trace() as trace:
        result = phi.run(op, *args, **kwargs)
    (event,) = trace.events
    return result, copies(event)


def promoted_by_torch(x, y):
    """Later versions give bcomplex32 for bfloat16 with a complex number. phi has no such dtype."""
    dtype = torch.result_type(x, y)
    return torch.complex64 if dtype is getattr(torch, "bcomplex32", None) else dtype


def same_bits(first, second):
    tensors = (torch.as_tensor(each).detach().cpu().reshape(-1) for each in (first, second))
    first, second = (torch.empty(each.shape, dtype=each.dtype).copy_(each) for each in tensors)
    return first.dtype == second.dtype and torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def add_axpy_kernel(op, name="axpy_kernel", seen=None, **options):
    """Register a plain kernel for the `axpy` fixture. It appends its (x, y, out) metas to `seen`."""

    def kernel(x, y, *, alpha, out):
        if seen is not None:
            seen.append((x.meta, y.meta, out.meta))
        out.data.copy_(alpha * x.data + y.data.to(x.data.device))

    kernel.__name__ = kernel.__qualname__ = name
    return phi.register_kernel(op, **{"backend": "CPU", "dtypes": ["float32"], **options})(kernel)


def trace_with_names(op, name):
    """A trace of the `axpy` fixture in which a kernel, a reason, a file and a thread all have this name."""
    add_axpy_kernel(op, name=name)
    add_axpy_kernel(op, name="rival", layout="STRIDED", priority=1, when=lambda **_: name)
    code = compile("phi.run(op, x.T, x)", name, "exec")
    thread = threading.Thread(target=exec, args=(code, {"phi": phi, "op": op, "x": torch.ones(2, 2)}), name=name)
    with phi.trace() as trace:
        thread.start()
        thread.join()
    return trace


def python(*arguments, check=True, **variables):
    """Run Python in a new process with no flags but the given ones. To save time, it may have torch imported."""
    run = processes.run_forked if processes.can_fork(list(map(str, arguments)), variables) else processes.run_fresh
    return _checked(run, arguments, check, variables)


def fresh_python(*arguments, check=True, **variables):
    """Like `python`, but always a new interpreter: for tests of start-up, and for processes that run side by side."""
    return _checked(processes.run_fresh, arguments, check, variables)


def _checked(run, arguments, check, variables):
    done = run(list(map(str, arguments)), variables)
    assert not check or done.returncode == 0, done.stderr
    return done
