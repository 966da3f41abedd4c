"""Every use of a private torch interface, each with a fallback. docs/internals.md lists them.

Each is tried once, at import, on tensors that no caller sees. Those of CUDA are only looked up: a call would start it.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import FrameType, NoneType
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch.autograd import forward_ad

from phi.core.errors import UnsupportedError
from phi.core.strides import row_major
from phi.core.support.picking import picker

with suppress(ImportError):
    import torch.utils._python_dispatch

_Function = TypeVar("_Function", bound=Callable[..., Any])
Matcher = Callable[..., bool]

unusable: list[str] = []
"""The names in `torch` that are missing or have changed, so that their fallbacks are in use."""


def _private(name: str, fallback: Any, works: Callable[[Any], object] = callable) -> Any:
    with suppress(Exception):  # a changed interface can fail in any way
        found = attrgetter(name)(torch)
        if works(found):
            return found
    unusable.append(name)
    return fallback


def _refuse(feature: str) -> NoReturn:
    raise UnsupportedError(f"{feature} needs an interface that torch {torch.__version__} lacks; use another torch")


def _gives(kind: type) -> Callable[[Any], bool]:
    return lambda function: type(function()) is kind


def _sample(dims: tuple[int, ...] = (2, 2), strides: tuple[int, ...] = (4, 2), dtype: Any = torch.float32) -> Any:
    return torch.empty_strided(dims, strides, dtype=dtype, device="cpu")


with torch.inference_mode(False):
    _PLAIN, _COMPLEX = _sample(), _sample(strides=(2, 1), dtype=torch.complex64)
    _NEGATED = _COMPLEX.conj().imag  # like _PLAIN in all else
with torch.inference_mode():
    _WITHOUT_AUTOGRAD = _sample()


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


def _burn_cycles(cycles: int) -> None:
    square = torch.zeros(2048, 2048, dtype=torch.float32, device="cuda")
    for _ in range(1 + cycles // 500_000):  # about what a product takes on a fast GPU
        torch.mm(square, square)


current_stream: Callable[[int], int] = _private("_C._cuda_getCurrentRawStream", _public_stream)
current_gpu: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)
is_capturing: Callable[[], bool] = _private("_C._cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
keep_gpu_busy: Callable[[int], None] = _private("cuda._sleep", _burn_cycles)


def _counts_a_write(increment: Callable[[Sequence[torch.Tensor]], None]) -> bool:
    before = _PLAIN._version
    increment((_PLAIN, _WITHOUT_AUTOGRAD))
    return bool(_PLAIN._version == before + 1)


increment_versions: Callable[[Sequence[torch.Tensor]], None] = _private(
    "_C._increment_version", torch.autograd.graph.increment_version, _counts_a_write
)
_has_versions = _private("Tensor._version", None, lambda _: type(_PLAIN._version) is int) is not None


def version_of(tensor: torch.Tensor) -> int:
    if not _has_versions:
        _refuse("reading a tensor's version")
    return 0 if tensor.is_inference() else tensor._version


_SPARSE = _sample((1, 1), (1, 1)).fill_(1).to_sparse()
_has_raw_parts = all(
    (
        _private("Tensor._indices", None, lambda indices: indices(_SPARSE).shape == (2, 1)),
        _private("Tensor._values", None, lambda values: values(_SPARSE).shape == (1,)),
    )
)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, which the public methods give only once it is coalesced."""
    if _has_raw_parts:
        return tensor._indices(), tensor._values()
    tensor = tensor.coalesce()
    return tensor.indices(), tensor.values()


def _guard(guards_type: Any, tensors: Sequence[torch.Tensor], dims: Any = None, strides: Any = None) -> Matcher:
    check: Matcher = guards_type(*tensors, dynamic_dims_sizes=dims, dynamic_dims_strides=strides).check
    return check


def _tells_tensors_apart(guards_type: Any) -> bool:
    with torch.inference_mode(False):
        unlike = _sample((2, 1)), _sample(strides=(2, 4)), _sample(dtype=torch.int32), torch.nn.Parameter(_PLAIN, False)
        matches = _guard(guards_type, [_PLAIN])
        return matches(_sample()) is True and not any(map(matches, (*unlike, _NEGATED)))


_guards_type = _private("_C._dynamo.guards.TensorGuards", None, _tells_tensors_apart)


def tensor_matcher(tensors: Sequence[torch.Tensor]) -> Matcher | None:
    """A test, in C++, that other tensors have these ones' types, dims, strides, dtypes, devices and dispatch keys.

    It is one of Dynamo's guards. It also fails on a change of `requires_grad`, and of which tensors are given twice,
    and under a transform or `torch.jit.trace`. It passes under some dispatch modes, such as `make_fx`'s, so count those
    first. None if it cannot be had; the caller then compares in Python.

    The test aborts the process on a tensor that has no dims or strides, so rule out nested and sparse ones first.
    """
    make = matcher_maker(tensors)
    return make(tensors) if make else None


def matcher_maker(tensors: Sequence[torch.Tensor]) -> Callable[..., Matcher] | None:
    """Makes the same for these tensors, and for any that differ from them in their sizes alone.

    After the tensors it may be given a list of dims and one of strides for each, with None for those to leave open.
    """
    # The guard leaves out the dispatch keys that the thread has turned off. Within `__torch_dispatch__` those include
    # a lazy negation's and conjugation's, so a test must neither be made there nor pass there.
    if _guards_type is None or is_watched() or is_recording_a_graph():
        return None
    if (is_like_plain := _guard(_guards_type, [_PLAIN]))(_NEGATED):
        return None
    if not all(isinstance(each, torch.Tensor) for each in tensors):  # such as a NumPy array
        return None
    make: Callable[..., Matcher] = partial(_guard, _guards_type)
    if torch.is_inference_mode_enabled() or is_like_plain(_WITHOUT_AUTOGRAD):  # else autograd's keys fail it there
        make = _after_a_negated_one
    first_of: dict[int, int] = {}
    firsts = [first_of.setdefault(identity, index) for index, identity in enumerate(map(id, tensors))]
    if len(first_of) == len(tensors):
        return make
    repeated, distinct = picker(firsts), picker(first_of.values())  # the guard refuses a tensor that comes twice

    def with_repeats(*lists: Sequence[Any]) -> Matcher:
        matches = make(*(list(distinct(tuple(each))) for each in lists))
        return lambda *given: all(map(is_, given, repeated(given))) and matches(*distinct(given))

    return with_repeats


def _after_a_negated_one(tensors: Sequence[torch.Tensor], dims: Any = None, strides: Any = None) -> Matcher:
    dims, strides = dims and [list(_NEGATED.shape), *dims], strides and [list(_NEGATED.stride()), *strides]
    return partial(_guard(_guards_type, [_NEGATED, *tensors], dims, strides), _NEGATED)


def _allocates(allocate: Callable[..., torch.Tensor]) -> bool:
    made = allocate((2, 3), (1, 2), torch.float16)
    return made.is_cpu and (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.float16)


_allocate_on_cpu = _private("_C._dynamo.guards._empty_strided_cpu", None, _allocates)
_allocate_on_gpu = _allocate_on_cpu and _private("_C._dynamo.guards._empty_strided_cuda", None)  # they share their code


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


is_lazy_zeros: Callable[[torch.Tensor], bool] = _private(
    "Tensor._is_zerotensor", _is_zero_at_null, lambda test: test(_PLAIN) is False
)
"""Some of autograd's formulas give zeros that have no memory."""


def is_wrapper_type(kind: type[torch.Tensor]) -> bool:
    """Whether this subclass takes over dispatch, as DTensor and FakeTensor do."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


_has_dual_level = _private("autograd.forward_ad._current_level", None, lambda level: type(level) is int) is not None
_tangents_are_on = _private("_C._is_fwd_grad_enabled", lambda: True, _gives(bool))
_is_excluded = _private("_C._dispatch_tls_is_dispatch_key_excluded", lambda _: False, lambda f: f("CPU") is False)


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


autocast_is_on: Callable[[], bool] = _private("_C._is_any_autocast_enabled", _autocast_is_on, _gives(bool))
func_transform_is_on: Callable[[], bool] = _private("_C._are_functorch_transforms_active", bool, _gives(bool))
count_dispatch_modes: Callable[[], int] = _private("_C._len_torch_dispatch_stack", _make_fx_is_tracing, _gives(int))
jit_is_tracing: Callable[[], bool] = _private(
    "_C._is_tracing",
    torch.jit.is_tracing,  # type: ignore[attr-defined]
    _gives(bool),
)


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


_optimizer_module = vars(sys.modules[torch.optim.Optimizer.__module__])
_profiler_module = vars(torch.autograd.profiler)


def step_is_observed(optimizer: Any) -> bool:
    """Whether torch's wrapper around a step has anything to do: for a hook, or for a profiler."""
    try:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        shared = _optimizer_module["_global_optimizer_pre_hooks"] or _optimizer_module["_global_optimizer_post_hooks"]
        return bool(own or shared or _profiler_module[PROFILER_IS_ON])
    except (AttributeError, KeyError):
        return True


def has_own_pre_hooks(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


@contextmanager
def as_a_step(optimizer: Any) -> Iterator[None]:
    """Tell its hooks and its scheduler, as torch's wrappers of `step` do."""

    def hooks(kind: str) -> list[list[Any]]:
        shared = _optimizer_module.get(f"_global_optimizer_{kind}_hooks", {})
        return [list(each.values()) for each in (shared, getattr(optimizer, f"_optimizer_step_{kind}_hooks", {}))]

    for hook in chain(*hooks("pre")):
        hook(optimizer, (optimizer,), {})
    yield
    optimizer._opt_called = True
    for hook in chain(*reversed(hooks("post"))):
        hook(optimizer, (optimizer,), {})


storage_at: Callable[[int, torch.device, int], torch.UntypedStorage] = _private(
    "_C._construct_storage_from_data_pointer",
    lambda *_: _refuse("offload=True"),
    lambda make: make(_PLAIN.data_ptr(), _PLAIN.device, 4).data_ptr() == _PLAIN.data_ptr(),
)


def sharded_like(like: Any, local: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """A DTensor with the same placements. `from_local` would move its part to the mesh's device."""
    strides = like.stride() if dims == like.shape and not local.is_contiguous() else row_major(dims)
    spec = like._spec
    meta = type(spec.tensor_meta)(torch.Size(dims), strides, local.dtype)
    sharded: torch.Tensor = type(like)(local, spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)
    return sharded


def leave_unscaling_to_the_scaler(optimizer: Any) -> None:
    """Take back what torch sets for fused=True. With it Lightning refuses to clip, and Accelerate misses skips."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)


class FlatShard(NamedTuple):
    """What FSDP1 has flattened into one param."""

    params: list[torch.Tensor]  # that one, and with `use_orig_params` the user's
    group: Any  # over which it is sharded, if it is
    has_every_rank: bool  # each holds a shard or a copy


def flat_handle_type() -> type | None:
    return getattr(sys.modules.get("torch.distributed.fsdp._flat_param"), "FlatParamHandle", None)


def flat_shards(handles: Sequence[Any]) -> list[FlatShard]:
    shards = []
    for handle in handles:
        with suppress(AttributeError):
            flat, group = handle.flat_param, handle.process_group
            is_whole = "HYBRID" in handle._sharding_strategy.name or group.size() == torch.distributed.get_world_size()
            sharded_over = group if handle.uses_sharded_strategy else None
            shards.append(FlatShard([flat, *(flat._params or ())], sharded_over, is_whole))
    return shards


def _opens_a_range(range_type: Callable[[str], Any]) -> bool:
    with range_type("phi::import"):
        return True


# `profiler_state[PROFILER_IS_ON]` is read on every call, and costs a third of a function call.
PROFILER_IS_ON = "_is_profiler_enabled"
profiler_state: dict[str, Any] = _profiler_module
if _private("autograd.profiler._is_profiler_enabled", None, lambda is_on: type(is_on) is bool) is None:
    profiler_state = {PROFILER_IS_ON: False}
profiler_range: Callable[[str], Any] = _private(
    "_C._profiler._RecordFunctionFast", torch.profiler.record_function, _opens_a_range
)


def frame_waiting_for_backward() -> FrameType | None:
    """The frame that has started a backward pass, if just one thread has."""
    waiting = [frame for frame in sys._current_frames().values() if frame.f_code.co_name == "_engine_run_backward"]
    return waiting[0] if len(waiting) == 1 else None


running_node: Callable[[], Any] = _private(
    "_C._current_autograd_node", NoneType, lambda get: get() is None or get().name()
)
"""The node whose backward this thread is in, or None."""


def number_of(node: Any) -> int | None:
    """Its place among the nodes that its forward thread has made."""
    number: int | None = getattr(node, "_sequence_nr", NoneType)()
    return number


graph_is_retained: Callable[[], bool] = _private(
    "_C._autograd._get_current_graph_task_keep_graph", lambda: True, _gives(bool)
)
"""Whether the running backward pass may be followed by another. In doubt it may."""

_next_node_number = _private("_C._autograd._get_sequence_nr", int, _gives(int))


def newest_node_number() -> int:
    """Of the last node that this thread has made. It never changes if torch does not say."""
    return int(_next_node_number()) - 1


class _MissingMode:
    def __init__(self) -> None:
        _refuse("watching torch's own copies")


_mode_type = _private("utils._python_dispatch.TorchDispatchMode", _MissingMode, lambda kind: isinstance(kind, type))


def dispatch_mode_type() -> Any:
    """The documented base of a mode that sees every op, which has no public name."""
    return _mode_type


def _keys_by_device(key_set: Any) -> dict[str, Any]:
    return {"cpu": key_set(torch._C.DispatchKey.CPU), "cuda": key_set(torch._C.DispatchKey.CUDA)}


_key_set = _private("_C.DispatchKeySet", None, lambda kind: _keys_by_device(kind)["cpu"].has(torch._C.DispatchKey.CPU))
_BACKEND_KEYS = _keys_by_device(_key_set) if _key_set else {}


def backend_keys(tensors: Sequence[torch.Tensor]) -> Any:
    """What `op.redispatch` takes to go straight to a kernel. None unless all are plain tensors on one CPU or GPU."""
    kinds = {tensor.device.type for tensor in tensors}
    if len(kinds) != 1 or any(tensor.is_neg() or tensor.is_conj() or is_lazy_zeros(tensor) for tensor in tensors):
        return None
    return _BACKEND_KEYS.get(kinds.pop())


_has_kernel_for = _private(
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


let_export_save: Callable[..., None] = _private("utils._pytree._register_namedtuple", lambda *_, **__: None)
"""Takes a named tuple's class, and its `serialized_type_name`."""


def _skip_frames_of(function: Callable[..., Any], frames: Any) -> bool:
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return True


_frames = _private("_C._dynamo.eval_frame", None, partial(_skip_frames_of, lambda: None))


def graph_break(function: _Function) -> _Function:
    """Keep torch.compile out of `function` and all that it calls.

    `torch.compiler.disable` does the same, but imports Dynamo and Triton, and adds a wrapper to every call.
    """
    if _frames is None:
        return cast(_Function, torch.compiler.disable(function))
    _skip_frames_of(function, _frames)
    function.__dict__["_torchdynamo_disable"] = True
    return function
