"""The private interfaces of torch that calls of ops use, and how any such interface is tried.

Each is tried once, at import, on tensors that no caller sees. Those of CUDA are only looked up: a call would start it.
Most fallbacks are public functions that take more host time. docs/reference/internals.md lists the other files.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from types import FrameType, NoneType
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch.autograd import forward_ad

from phi.core.errors import UnsupportedError

_Function = TypeVar("_Function", bound=Callable[..., Any])

unusable: list[str] = []
"""The names in `torch` that are missing or have changed, so that their fallbacks are in use."""


def private(name: str, fallback: Any, works: Callable[[Any], object] = callable) -> Any:
    """`torch.<name>` if it is there and `works`, and else the fallback."""
    with suppress(Exception):  # a changed interface can fail in any way
        found = attrgetter(name)(torch)
        if works(found):
            return found
    unusable.append(name)
    return fallback


def refuse(feature: str) -> NoReturn:
    raise UnsupportedError(f"{feature} needs an interface that torch {torch.__version__} lacks; use another torch")


def gives(kind: type) -> Callable[[Any], bool]:
    return lambda function: type(function()) is kind


def sample(dims: tuple[int, ...] = (2, 2), strides: tuple[int, ...] = (4, 2), dtype: Any = torch.float32) -> Any:
    return torch.empty_strided(dims, strides, dtype=dtype, device="cpu")


with torch.inference_mode(False):
    _PLAIN = sample()
with torch.inference_mode():
    _WITHOUT_AUTOGRAD = sample()


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


def _burn_cycles(cycles: int) -> None:
    square = torch.zeros(2048, 2048, dtype=torch.float32, device="cuda")
    for _ in range(1 + cycles // 500_000):  # about what a product takes on a fast GPU
        torch.mm(square, square)


current_stream: Callable[[int], int] = private("_C._cuda_getCurrentRawStream", _public_stream)
current_gpu: Callable[[], int] = private("_C._cuda_getDevice", torch.cuda.current_device)
is_capturing: Callable[[], bool] = private("_C._cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
keep_gpu_busy: Callable[[int], None] = private("cuda._sleep", _burn_cycles)  # the fallback also evicts the cache


def _counts_a_write(increment: Callable[[Sequence[torch.Tensor]], None]) -> bool:
    before = _PLAIN._version
    increment((_PLAIN, _WITHOUT_AUTOGRAD))
    return bool(_PLAIN._version == before + 1)


increment_versions: Callable[[Sequence[torch.Tensor]], None] = private(
    "_C._increment_version", torch.autograd.graph.increment_version, _counts_a_write
)
_has_versions = private("Tensor._version", None, lambda _: type(_PLAIN._version) is int) is not None


def version_of(tensor: torch.Tensor) -> int:
    if not _has_versions:
        refuse("reading a tensor's version")
    return 0 if tensor.is_inference() else tensor._version


_SPARSE = sample((1, 1), (1, 1)).fill_(1).to_sparse()
_has_raw_parts = all(
    (
        private("Tensor._indices", None, lambda indices: indices(_SPARSE).shape == (2, 1)),
        private("Tensor._values", None, lambda values: values(_SPARSE).shape == (1,)),
    )
)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, which the public methods give only once it is coalesced."""
    if _has_raw_parts:
        return tensor._indices(), tensor._values()
    tensor = tensor.coalesce()  # the host waits for the GPU, and half types are summed in their own precision
    return tensor.indices(), tensor.values()


def _allocates(allocate: Callable[..., torch.Tensor]) -> bool:
    made = allocate((2, 3), (1, 2), torch.float16)
    return made.is_cpu and (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.float16)


_allocate_on_cpu = private("_C._dynamo.guards._empty_strided_cpu", None, _allocates)
_allocate_on_gpu = _allocate_on_cpu and private("_C._dynamo.guards._empty_strided_cuda", None)  # they share their code


def direct_allocator(device: torch.device) -> Callable[..., torch.Tensor] | None:
    """`torch.empty_strided(dims, strides, dtype)` without the dispatcher, as Inductor calls it; on the current GPU."""
    return {"cpu": _allocate_on_cpu, "cuda": _allocate_on_gpu if torch.cuda.is_initialized() else None}.get(device.type)


def extension_library() -> str:
    """The path of a library that is linked to all that torch runs on. Raises AttributeError if there is none."""
    return torch._C.__file__


def _is_zero_at_null(tensor: torch.Tensor) -> bool:
    try:
        if type(tensor) is not torch.Tensor or not tensor.numel() or not tensor.untyped_storage().nbytes():
            return False
        return tensor.data_ptr() == tensor.storage_offset() * tensor.element_size() and not tensor.any()
    except RuntimeError:  # it has no storage or no values
        return False


is_lazy_zeros: Callable[[torch.Tensor], bool] = private(
    "Tensor._is_zerotensor", _is_zero_at_null, lambda test: test(_PLAIN) is False
)
"""Some of autograd's formulas give zeros that have no memory."""


def is_wrapper_type(kind: type[torch.Tensor]) -> bool:
    """Whether this subclass takes over dispatch, as DTensor and FakeTensor do."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


_has_dual_level = private("autograd.forward_ad._current_level", None, lambda level: type(level) is int) is not None
# Without these two, `torch.func.linearize` and vectorised forward mode raise.
_tangents_are_on = private("_C._is_fwd_grad_enabled", lambda: True, gives(bool))
_is_excluded = private("_C._dispatch_tls_is_dispatch_key_excluded", lambda _: False, lambda f: f("CPU") is False)


def forward_ad_may_be_on() -> bool:
    """Not within a forward-mode rule or below autograd, where torch may refuse to say whether there is a tangent."""
    if _has_dual_level:
        return forward_ad._current_level >= 0 and _tangents_are_on() and not _is_excluded("AutogradFunctionality")
    return forward_ad.unpack_dual(_PLAIN).primal is not _PLAIN  # within a level it is a view


def _make_fx_is_tracing() -> bool:
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return getattr(proxy_tensor, "get_proxy_mode", NoneType)() is not None


def _autocast_is_on() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


autocast_is_on: Callable[[], bool] = private("_C._is_any_autocast_enabled", _autocast_is_on, gives(bool))
# Without these two, only `make_fx` and `torch.jit.trace` are noticed, and other modes do not see a call.
func_transform_is_on: Callable[[], bool] = private("_C._are_functorch_transforms_active", bool, gives(bool))
count_dispatch_modes: Callable[[], int] = private("_C._len_torch_dispatch_stack", _make_fx_is_tracing, gives(int))
jit_is_tracing: Callable[[], bool] = private("_C._is_tracing", getattr(torch.jit, "is_tracing", bool), gives(bool))


def is_recording_a_graph() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is at work. Both see only the ops of torch's dispatcher."""
    return jit_is_tracing() or _make_fx_is_tracing()


def tensors_are_faked() -> bool:
    """Whether a FakeTensorMode is on."""
    key = getattr(getattr(torch._C, "_TorchDispatchModeKey", None), "FAKE", None)
    return key is not None and torch._C._get_dispatch_mode(key) is not None


def is_watched() -> bool:
    """Whether a dispatch mode, a transform of torch.func or `torch.jit.trace` is on."""
    return bool(count_dispatch_modes() or func_transform_is_on() or jit_is_tracing())


storage_at: Callable[[int, torch.device, int], torch.UntypedStorage] = private(
    "_C._construct_storage_from_data_pointer",
    lambda *_: refuse("offload=True"),
    lambda make: make(_PLAIN.data_ptr(), _PLAIN.device, 4).data_ptr() == _PLAIN.data_ptr(),
)
"""Takes an address, a device and a size. It is how a GPU's kernel is handed pinned host memory."""


def _opens_a_range(range_type: Callable[[str], Any]) -> bool:
    with range_type("phi::import"):
        return True


# `profiler_state[PROFILER_IS_ON]` is read on every call, and costs a third of a function call.
PROFILER_IS_ON = "_is_profiler_enabled"
profiler_state: dict[str, Any] = vars(torch.autograd.profiler)
if private("autograd.profiler._is_profiler_enabled", None, lambda is_on: type(is_on) is bool) is None:
    profiler_state = {PROFILER_IS_ON: False}  # profiles then lack phi's ranges
profiler_range: Callable[[str], Any] = private(
    "_C._profiler._RecordFunctionFast", torch.profiler.record_function, _opens_a_range
)


def frame_waiting_for_backward() -> FrameType | None:
    """The frame that has started a backward pass, if just one thread has."""
    waiting = [frame for frame in sys._current_frames().values() if frame.f_code.co_name == "_engine_run_backward"]
    return waiting[0] if len(waiting) == 1 else None


graph_is_retained: Callable[[], bool] = private(
    "_C._autograd._get_current_graph_task_keep_graph", lambda: True, gives(bool)
)
"""Whether the running backward pass may be followed by another. In doubt it may."""

_has_kernel_for = private(
    "_C._dispatch_has_kernel_for_dispatch_key", lambda *_: True, lambda has: has("aten::exp", "AutocastCUDA") is True
)
AUTOCAST_WIDENS_RMS_NORM: bool = _has_kernel_for("aten::rms_norm", "AutocastCUDA")  # only in later versions


def has_memory_budget() -> bool:
    """Whether the graph that Dynamo is tracing may be told to recompute more than is fastest. In doubt it may."""
    try:
        notes = sys.modules["torch.fx.traceback"].current_meta
        regional = any("memory_budget" in str(key) for key in (*notes, *notes.get("custom", ())))
        return regional or bool(sys.modules["torch._functorch.config"].activation_memory_budget < 1)
    except (AttributeError, KeyError, TypeError):
        return True


# As `torch.compiler.assume_constant_result` does, which would import Dynamo.
has_memory_budget.__dict__["_dynamo_marked_constant"] = True


let_export_save: Callable[..., None] = private("utils._pytree._register_namedtuple", lambda *_, **__: None)
"""Takes a named tuple's class, and its `serialized_type_name`. Without it torch cannot save such a result's export."""


def _skip_frames_of(function: Callable[..., Any], frames: Any) -> bool:
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return True


_frames = private("_C._dynamo.eval_frame", None, partial(_skip_frames_of, lambda: None))


def graph_break(function: _Function) -> _Function:
    """Keep torch.compile out of `function` and all that it calls.

    `torch.compiler.disable` does the same, but imports Dynamo and Triton, and adds a wrapper to every call.
    """
    if _frames is None:
        return cast(_Function, torch.compiler.disable(function))
    _skip_frames_of(function, _frames)
    function.__dict__["_torchdynamo_disable"] = True
    return function
