"""Work out a call's key, choose its kernel, and keep the reason why each other one lost."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.flags import Flags
from phi.core.layout import FIXED_ORDERS, Layout
from phi.core.place import HOST, Backend
from phi.registry.define.kernel import Kernel, Unavailable
from phi.registry.define.key import KernelKey, promoted_dtype
from phi.registry.plan.call import Call
from phi.registry.plan.route import Candidate

_LAYOUT_ORDER = (Layout.STRIDED, *FIXED_ORDERS, Layout.ALL_LAYOUT)


Served = Mapping[Kernel, Sequence[DataType]]


def select(call: Call, key: KernelKey, kernels: Served, flags: Flags) -> list[Candidate]:
    """Every kernel of the op, the winner first. A CPU winner for a GPU key is the fallback."""
    reasons = _judge(call, key, kernels, flags)
    if key.backend is Backend.GPU and None not in reasons.values():
        on_cpu = {kernel: dtypes for kernel, dtypes in kernels.items() if kernel.backend is Backend.CPU}
        if flags.enable_api_kernel_fallback:
            reasons |= _judge(call, key._replace(backend=Backend.CPU), on_cpu, flags)
        else:
            reasons |= dict.fromkeys(on_cpu, "it is a CPU kernel, and enable_api_kernel_fallback is off")
    return sorted((Candidate(*verdict) for verdict in reasons.items()), key=lambda each: each.reason is not None)


def _judge(call: Call, key: KernelKey, kernels: Served, flags: Flags) -> dict[Kernel, str | None]:
    arguments = call.metas | call.attributes
    reasons = {
        kernel: _mismatch(kernel, dtypes, key, call, flags) or kernel.objection(arguments)
        for kernel, dtypes in kernels.items()
    }
    accepting = [kernel for kernel, reason in reasons.items() if reason is None]
    if accepting:
        winner = min(accepting, key=lambda kernel: _rank(kernel, key))
        reasons |= {kernel: _why_behind(kernel, winner, key) for kernel in accepting if kernel is not winner}
    return reasons


def _mismatch(kernel: Kernel, dtypes: Sequence[DataType], key: KernelKey, call: Call, flags: Flags) -> str | None:
    opaque = call.opaque
    if kernel.in_torch_ops != bool(opaque):
        return f"it reads memory, but {opaque}" if opaque else Unavailable("it is for tensors that no loop can read")
    if kernel.backend not in (key.backend, Backend.ALL_BACKEND):
        return f"its backend is {kernel.backend}, not {key.backend}"
    if key.dtype not in dtypes:
        return f"its dtypes are {', '.join(dtypes)}, not {key.dtype}"
    if call.has_lazy_rows and not kernel.reads_rows:
        return "it cannot step the rows of a sparse grad alone"
    for pattern in flags.disabled_kernels:
        if fnmatchcase(kernel.name, pattern):
            return f"disabled_kernels has the pattern {pattern!r}"
    if kernel.layout is Layout.STRIDED and not (flags.use_stride_kernel or opaque):
        return "it is STRIDED, and use_stride_kernel is off"
    return None


def _is_last_resort(kernel: Kernel, key: KernelKey) -> bool:
    return kernel.layout in FIXED_ORDERS and kernel.layout is not key.layout


def _rank(kernel: Kernel, key: KernelKey) -> tuple[bool, float, int, bool]:
    return (
        _is_last_resort(kernel, key),
        -kernel.priority,
        _LAYOUT_ORDER.index(kernel.layout),
        kernel.backend is Backend.ALL_BACKEND,
    )


def _why_behind(kernel: Kernel, winner: Kernel, key: KernelKey) -> str:
    if _is_last_resort(kernel, key) and not _is_last_resort(winner, key):
        return f"its layout is {kernel.layout}, not {key.layout}, and {winner.name} accepts"
    if kernel.priority != winner.priority:
        return f"its priority {kernel.priority} is below {winner.name}'s {winner.priority}"
    if kernel.layout is not winner.layout:
        return f"at equal priority, {winner.name}'s layout {winner.layout} goes before {kernel.layout}"
    return f"at equal priority, {winner.name}'s backend {winner.backend} goes before {kernel.backend}"


def key_of(call: Call) -> KernelKey:
    deciding = [meta for name in call.op.key for meta in call.distinct_metas.get(name, ())]
    if not deciding:
        if empty := [name for name in call.op.key if name in call.lists]:
            raise InvalidArgumentError(f"{empty[0]} is an empty list, so nothing decides the kernel")
        raise InvalidArgumentError(f"one of {', '.join(call.op.key)} must be given, to decide the kernel")
    backend = next((meta.place.backend for meta in deciding if meta.place != HOST), Backend.CPU)
    return KernelKey(call.op.name, backend, _layout(call), promoted_dtype(deciding))


def _layout(call: Call) -> Layout:
    given = [meta for metas in call.distinct_metas.values() for meta in metas]
    rank = max(len(meta.dims) for meta in given)
    layouts = {meta.layout for meta in given if len(meta.dims) == rank}
    return layouts.pop() if len(layouts) == 1 else Layout.STRIDED
