"""Every use of a private torch interface, each with a public fallback where torch has one."""

import sys
from collections.abc import Callable, Sequence
from operator import is_
from types import FrameType, NoneType
from typing import Any, TypeVar, cast

import torch
import torch.fx.traceback
import torch.utils._python_dispatch
from torch.autograd import forward_ad

from phi.core.picking import picker

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
is_capturing: Callable[[], bool] = getattr(
    torch._C, "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing
)
increment_versions: Callable[[Sequence[torch.Tensor]], None] = getattr(
    torch._C, "_increment_version", torch.autograd.graph.increment_version
)


def tensor_matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """A test, in C++, that other tensors have these ones' types, dims, strides, dtypes, devices and dispatch keys.

    It is one of Dynamo's guards. It also fails on a change of `requires_grad` or of thread-local modes, and of which
    tensors are given twice. None if it cannot be had; the caller then compares in Python.

    The test aborts the process on a tensor that has no dims or strides, so rule out nested and sparse ones first.
    """
    identities = list(map(id, tensors))
    if len(set(identities)) < len(tensors):  # the guard itself refuses a tensor that comes twice
        first_of: dict[int, int] = {}
        firsts = [first_of.setdefault(identity, index) for index, identity in enumerate(identities)]
        repeated, distinct = picker(firsts), picker(sorted(set(firsts)))
        matches = tensor_matcher(distinct(tuple(tensors)))
        return matches and (lambda *given: all(map(is_, given, repeated(given))) and matches(*distinct(given)))
    try:
        dynamo: Any = torch._C._dynamo
        guards = dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError):
        return None
    return cast(Callable[..., bool], guards.check)


def direct_allocator(device: torch.device) -> Callable[..., torch.Tensor] | None:
    """`torch.empty_strided(dims, strides, dtype)` without the dispatcher, as Inductor calls it; on the current GPU."""
    if device.type == "cuda" and not torch.cuda.is_initialized():
        return None
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    return getattr(guards, f"_empty_strided_{device.type}", None)


def extension_library() -> str:
    """The path of a library that is linked to all that torch runs on. Raises AttributeError if there is none."""
    return torch._C.__file__


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_lazy_zeros(tensor: torch.Tensor) -> bool:
    """Some of autograd's formulas give zeros that have no memory."""
    return bool(getattr(tensor, "_is_zerotensor", bool)())


def is_wrapper_type(kind: type[torch.Tensor]) -> bool:
    """Whether this subclass takes over dispatch, as DTensor and FakeTensor do."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def forward_ad_may_be_on() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


func_transform_is_on: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", bool)
count_dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", int)
jit_is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", bool)


def is_recording_a_graph() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is at work. Both see only the ops of torch's dispatcher."""
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return jit_is_tracing() or getattr(proxy_tensor, "get_proxy_mode", NoneType)() is not None


def tensors_are_faked() -> bool:
    """Whether a FakeTensorMode is on."""
    key = getattr(getattr(torch._C, "_TorchDispatchModeKey", None), "FAKE", None)
    return key is not None and torch._C._get_dispatch_mode(key) is not None


def ops_are_watched() -> bool:
    """The same, or any dispatch mode is on, as for fake tensors or selective checkpointing."""
    return count_dispatch_modes() > 0 or is_recording_a_graph()


def step_is_observed(optimizer: Any) -> bool:
    """Whether torch's wrapper around a step has anything to do: for a hook, or for a profiler."""
    module: Any = sys.modules["torch.optim.optimizer"]
    try:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        shared = module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks
        return bool(own or shared or torch.autograd.profiler._is_profiler_enabled)
    except AttributeError:
        return True


# `profiler_state[PROFILER_IS_ON]` is read on every call, and costs a third of a function call.
PROFILER_IS_ON = "_is_profiler_enabled"
profiler_state: dict[str, Any] = vars(torch.autograd.profiler)
if PROFILER_IS_ON not in profiler_state:
    profiler_state = {PROFILER_IS_ON: False}
profiler_range: Callable[[str], Any] = getattr(
    torch._C._profiler, "_RecordFunctionFast", torch.profiler.record_function
)


def frame_waiting_for_backward() -> FrameType | None:
    """The frame that has started a backward pass, if just one thread has."""
    waiting = [frame for frame in sys._current_frames().values() if frame.f_code.co_name == "_engine_run_backward"]
    return waiting[0] if len(waiting) == 1 else None


def running_autograd_node() -> str | None:
    """The name of the node whose backward this thread is in."""
    node = getattr(torch._C, "_current_autograd_node", NoneType)()
    return None if node is None else str(node.name()).removeprefix("torch::autograd::")


def dispatch_mode_type() -> Any:
    """The documented base of a mode that sees every op, which has no public name."""
    return torch.utils._python_dispatch.TorchDispatchMode


def backend_keys(tensors: Sequence[torch.Tensor]) -> Any:
    """What `op.redispatch` takes to go straight to a kernel. None unless all are plain tensors on one CPU or GPU."""
    try:
        (kind,) = {tensor.device.type for tensor in tensors}
        if any(tensor.is_neg() or tensor.is_conj() or is_lazy_zeros(tensor) for tensor in tensors):
            return None
        return torch._C.DispatchKeySet({"cpu": torch._C.DispatchKey.CPU, "cuda": torch._C.DispatchKey.CUDA}[kind])
    except (AttributeError, KeyError, ValueError):
        return None


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def has_memory_budget() -> bool:
    """Whether the graph that Dynamo is tracing may be told to recompute more than is fastest."""
    notes = getattr(torch.fx.traceback, "current_meta", {})
    config = sys.modules.get("torch._functorch.config")
    regional = any("memory_budget" in str(key) for key in (*notes, *notes.get("custom", ())))
    return regional or getattr(config, "activation_memory_budget", 1) < 1


# As `torch.compiler.assume_constant_result` does, which would import Dynamo.
has_memory_budget.__dict__["_dynamo_marked_constant"] = True


def graph_break(function: _Function) -> _Function:
    """Keep torch.compile out of `function` and all that it calls.

    `torch.compiler.disable` does the same, but imports Dynamo and Triton, and adds a wrapper to every call.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return cast(_Function, torch.compiler.disable(function))
    function.__dict__["_torchdynamo_disable"] = True
    return function
