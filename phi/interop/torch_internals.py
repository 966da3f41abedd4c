"""The private interfaces of torch that only tracers, subclasses and torch.func need.

Each is looked up when it is used, so a torch that lacks one still runs every plain call. That use then raises.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from phi.core.torch_internals import count_dispatch_modes, is_recording_a_graph, jit_is_tracing

_is_cast = ContextVar("is_cast", default=False)


def has_foreign_mode() -> bool:
    """Whether a dispatch mode is on that is not phi's own, or a graph is being recorded."""
    if is_recording_a_graph():
        return True
    if not count_dispatch_modes():
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return not all(getattr(mode, "leaves_phi_alone", False) for mode in modes)


def is_stand_in(tensor: torch.Tensor) -> bool:
    """Whether it is one of those with which torch traces a program."""
    subclasses = torch._subclasses
    return isinstance(tensor, subclasses.FakeTensor | subclasses.functional_tensor.FunctionalTensor)


def is_awaited(tensor: torch.Tensor) -> bool:
    """An `AsyncCollectiveTensor`, which hands any op the tensor that it has waited for."""
    return isinstance(
        tensor, getattr(sys.modules.get("torch.distributed._functional_collectives"), "AsyncCollectiveTensor", ())
    )


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(torch._C._has_storage(tensor))


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Of its memory. The storage object that this makes counts as one more."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2


def is_functionalized() -> bool:
    """By `torch.func.functionalize`, which has no rule for an `autograd.Function`."""
    functorch = torch._C._functorch
    return any(each.key() == functorch.TransformType.Functionalize for each in functorch.get_interpreter_stack() or ())


def is_compiling_here() -> bool:
    """Whether `torch.compile` traces for a run in this process, and not for an export."""
    return torch._guards.CompileContext.try_get() is not None and not torch.compiler.is_exporting()


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_composite(op: Any) -> bool:
    """Whether this op of the dispatcher is made of others, into which autograd takes it apart."""
    with suppress(RuntimeError):  # the dispatcher does not know it
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
        return has_kernel("CompositeImplicitAutograd") and not (has_kernel("CPU") or has_kernel("CUDA"))
    return False


def callers_autocast() -> list[str]:
    """Within a mode, the devices for which autocast was on when the outermost op was called."""
    with suppress(RuntimeError), torch.overrides.enable_reentrant_dispatch():  # a higher-order op keeps no such state
        return [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return []


def run_as_above_a_mode(op: Any, call: Callable[[], Any], takes_autocast: bool) -> Any:
    """Below a mode torch turns off lazy signs and autocast, even for the ops that an op's own kernel makes."""
    names = [f"Autocast{device.upper()}" for device in callers_autocast()] if takes_autocast else []
    # Such a kernel has cast the operands, and runs the op and all within it without autocast.
    is_cast = _is_cast.get() or any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), each) for each in names)
    with ExitStack() as stack:
        stack.callback(_is_cast.reset, _is_cast.set(is_cast))
        for name in ("Conjugate", "Negative", *(() if is_cast else names)):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(torch._C.DispatchKey, name), False))
        return call()


def parameters_of(op: Any) -> list[Any]:
    """Those in an op's schema. A higher-order op has none."""
    return list(op._schema.arguments) if isinstance(op, torch._ops.OpOverload) else []


@contextmanager
def reporting_compiled_runs(before_a_run: Callable[[], None], after_a_compile: Callable[[], None]) -> Iterator[None]:
    """Of the frames that Dynamo compiles. The run that follows a compile has only the second, if Dynamo is loaded."""

    def after_guards(is_hit: bool) -> bool:
        if is_hit := previous(is_hit) if previous else is_hit:
            before_a_run()
        return is_hit

    set_hook: Any = getattr(torch._C._dynamo.eval_frame, "set_guard_complete_hook", lambda _: None)
    register = getattr(sys.modules.get("torch._dynamo.convert_frame"), "register_bytecode_hook", nullcontext)
    with register(lambda *_: after_a_compile()):
        previous = set_hook(after_guards)
        try:
            yield
        finally:
            if (newer := set_hook(previous)) is not after_guards:
                set_hook(newer)


@contextmanager
def reporting_gpu_calls(before_replay: Callable[[], None], before_wait: Callable[[], None]) -> Iterator[None]:
    """For the replay of a CUDA graph, and for `torch.cuda.synchronize`. Neither is an op."""

    def preceded(report: Callable[[], None], function: Callable[..., Any]) -> Callable[..., Any]:
        def both(*args: Any) -> Any:
            report()
            return function(*args)

        return both

    with ExitStack() as stack:
        for owner, name, report in (
            (torch.cuda.CUDAGraph.__base__, "replay", before_replay),  # below the method, which may be bound already
            (torch._C, "_cuda_synchronize", before_wait),
        ):
            if original := vars(owner).get(name):
                setattr(owner, name, preceded(report, getattr(owner, name)))
                stack.callback(setattr, owner, name, original)
        yield


def lower_as_a_clone(op: Any, is_stored: Callable[[], bool]) -> None:
    """Inductor inlines a clone into its uses, unless it is told to store it."""
    from torch._inductor import lowering

    def lowered(x: Any) -> Any:
        result = lowering.clone(x)
        if is_stored():
            result.realize()
        return result

    lowering.register_lowering(op, type_promotion_kind=None)(lowered)


def feeds_a_stored_cat() -> bool:
    """Whether the node that Inductor is lowering goes into a `cat` that cannot be inlined into what uses it."""
    users = torch._inductor.virtualized.V.graph.current_node.users
    cats = (user for user in users if user.target is torch.ops.aten.cat.default)
    return any(not torch._inductor.utils.is_pointwise_use(use) for cat in cats for use in cat.users)


def below_autograd(op: Any, keys: Any, *arguments: Any) -> Any:
    """From an op's autograd kernel, which has been given these dispatch keys."""
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


@contextmanager
def unseen_by_jit() -> Iterator[None]:
    """`torch.jit.trace` turns each size that is read into a tensor."""
    state = torch._C._get_tracing_state() if jit_is_tracing() else None
    if state is not None:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if state is not None:
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def example_of(symbol: Any) -> Any:
    """The value that a symbolic size has in the call that is being traced, without fixing it. 1 if it has none."""
    hint = symbol.node.hint
    return 1 if hint is None else hint


def depends_on_data(size: Any) -> bool:
    """As that of `x[mask]` does. Not even an example of it is known while a graph is traced."""
    return isinstance(size, torch.SymInt) and size.node.hint is None


def overrides_are_on(kind: type[torch.Tensor]) -> bool:
    """Whether torch would now call this subclass's `__torch_function__`."""
    is_declined = kind.__torch_function__ is torch._C._disabled_torch_function_impl
    return not is_declined and torch._C._is_torch_function_enabled()


def break_graph(why: str) -> None:
    torch._dynamo.graph_break(msg=why)
