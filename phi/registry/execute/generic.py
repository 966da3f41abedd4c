"""Plans that are generic in their sizes.

When a call comes again with other sizes, it is planned once more, with a `Size` for each that has changed. That leaves
a printed function, which makes the shortcut for any further sizes in a few microseconds, or declines them.

Such a shortcut gives the bits that a plan of its own would. Calls with copies or lists always get their own plans.
"""

from collections.abc import Callable, Sequence
from typing import Any

from phi.core.flags import current_flags
from phi.core.memory.footprint import Footprint
from phi.core.meta import TensorMeta, meta_per_size
from phi.core.sizes import NeedsFixedSizes, Size, Sizing, per_size, sizing_plans
from phi.core.strides import Dims
from phi.core.support.printed_code import define_function
from phi.registry.define.prepared import prepared
from phi.registry.execute.executor import Executor
from phi.registry.execute.invocation import invocation_of
from phi.registry.execute.shortcut import Bind, Shortcut, binder_of, matching
from phi.registry.plan.cache import Shelves
from phi.registry.plan.call import Call, Operand, describe
from phi.registry.plan.planner import make_plan
from phi.registry.plan.route import Plan
from phi.registry.plan.torch_internals import matcher_maker

Instantiate = Callable[[tuple[Any, ...]], Shortcut | None]
"""From a call's values."""

_RECENT_PLANS = 32  # for calls that share a form and attributes
_MOST_FAILURES = 2


class _Family:
    """Calls that differ in nothing but their tensors' dims and strides."""

    def __init__(self, metas: Sequence[TensorMeta]) -> None:
        self._first = [(*meta.dims, *meta.strides) for meta in metas]
        self.changed: set[tuple[int, int]] = set()  # a tensor, and an index into its dims and then its strides
        self.failures = 0

    def note(self, metas: Sequence[TensorMeta]) -> bool:
        """Whether any of these dims is one that changes."""
        for at, (meta, first) in enumerate(zip(metas, self._first, strict=True)):
            self.changed |= {
                (at, index) for index, size in enumerate((*meta.dims, *meta.strides)) if size != first[index]
            }
        return any(
            size > 1 and (at, axis) in self.changed for at, x in enumerate(metas) for axis, size in enumerate(x.dims)
        )


def generalise(shelves: Shelves, executor: Executor, values: tuple[Any, ...], in_full: Callable[..., Any]) -> None:
    """For a call that no shortcut has served. It may leave an `Instantiate` on the shelf."""
    form, operands = executor.form, executor.call.tensor_operands
    group, metas = (form, form.static_key(values)), [operand.meta for operand in operands]
    key = *group, *((len(meta.dims), meta.dtype, meta.place) for meta in metas)
    family: _Family | None = shelves.generic.get(key)
    if family is None:
        shelves.generic.keep(key, _Family(metas))
    elif family.note(metas) and family.failures < _MOST_FAILURES and not executor.plan.transforms:
        recent = shelves.generic.get(group, ())
        if any(instantiate(values) for instantiate in recent):  # as in a trace, which plans each size
            return
        try:
            made = _instantiator(executor, values, family.changed, binder_of(executor, in_full, is_generic=True))
        except Exception:  # an op's own code may need a real int in any way
            family.failures += 1
        else:
            shelves.generic.keep(group, (made, *recent[: _RECENT_PLANS - 1]))


def _instantiator(
    executor: Executor, values: tuple[Any, ...], changed: set[tuple[int, int]], bind: Bind
) -> Instantiate:
    form, tensors = executor.form, executor.form.pick_tensors(values)
    make_matcher = matcher_maker(tensors)
    assert make_matcher is not None
    with sizing_plans() as sizing:
        symbols: dict[int, Size] = {}  # equal sizes share one
        operands = [
            _with_sizes(sizing, symbols, at, operand, changed)
            for at, operand in enumerate(executor.call.tensor_operands)
        ]
        call = describe(form, values, operands)
        plan = make_plan(call, current_flags())
        opinions = _opinions(call, plan, call.metas)  # also for the conditions of `grad_when`: the bridges are shared
        if plan.kernel is not None and not isinstance(plan.kernel.function, prepared):
            sized = [operand.meta for operand in operands]
            agrees = per_size(_agrees, executor, list(map(meta_per_size, sized)), opinions)
            sizing.require(sizing.spelled(agrees))
        invoke, launch, allocators, _ = invocation_of(form, call, plan, may_be_direct=not executor.checks_finite)
        parts = ", ".join(map(sizing.spelled, (call.touched_spans(plan.route.unread), invoke, launch, *allocators)))
        lines = sizing.close()
    if plan != executor.plan or all(size.lowest == size.highest for size in symbols.values()):
        raise NeedsFixedSizes

    def left_open(sizes: Dims) -> list[int | None]:
        return [None if isinstance(size, Size) else size for size in sizes]

    metas = [operand.meta for operand in operands]
    matches = make_matcher(tensors, [left_open(x.dims) for x in metas], [left_open(x.strides) for x in metas])
    exact = f"make_matcher(({''.join(f't{at}, ' for at in range(len(tensors)))}))"
    body = (
        *matching([form.positions[name] for name in form.tensor_names], "None"),
        "try:",
        *(f"    {line}" for line in lines),
        "except Exception:",  # such as a division by a size that is now 0
        "    return None",
        f"return bind({exact}, {parts})",
    )
    source = "".join(f"{line}\n" for line in ("def instantiate(values):", *(f"    {line}" for line in body)))
    names = {**sizing.objects, "matches": matches, "make_matcher": make_matcher, "bind": bind}
    return define_function("instantiate", source, names)


def _opinions(call: Call, plan: Plan, metas: dict[str, Any]) -> tuple[Any, ...]:
    """What the op's and the kernel's own code says of these metas."""
    op, arguments = call.op, metas | call.attributes
    inferred = op.infer(metas, call.attributes).values()
    outputs = tuple((x.dims, x.strides, x.dtype) if isinstance(x, TensorMeta) else x for x in inferred)
    objection = plan.kernel and plan.kernel.objection(arguments)
    return outputs, objection is None, op.grad_when is None or op.grad_when(**arguments) is True


def _agrees(executor: Executor, metas: Sequence[TensorMeta], opinions: tuple[Any, ...]) -> bool:
    """A user's code can do with a size what no `Size` notices, such as look at its type. So it sees each new one."""
    given = executor.call.metas | dict(zip(executor.form.tensor_names, metas, strict=True))
    return _opinions(executor.call, executor.plan, given) == opinions


def _with_sizes(
    sizing: Sizing, symbols: dict[int, Size], at: int, operand: Operand, changed: set[tuple[int, int]]
) -> Operand:
    """0 and 1 stay as they are, since they change what a call means."""

    def read(text: str, value: int, known: Any) -> Any:
        if known is None:
            known = sizing.step(text, value)
            known.lowest = 2
        else:
            sizing.require(f"{text} == {known.name}")
        return known

    meta = operand.meta
    dims, strides = list(meta.dims), list(meta.strides)
    for axis, size in enumerate(meta.dims):
        if size > 1 and (at, axis) in changed:
            dims[axis] = symbols[size] = read(f"t{at}.shape[{axis}]", size, symbols.get(size))
    extents: dict[int, Any] = {}  # of the faster dimensions, since a stride is mostly one of those
    for axis in sorted(range(len(dims)), key=lambda axis: (meta.strides[axis], meta.dims[axis])):
        stride, extent = meta.strides[axis], extents.get(meta.strides[axis])
        if isinstance(extent, Size) or (extent is None and stride > 1 and (at, len(dims) + axis) in changed):
            strides[axis] = read(f"t{at}.stride({axis})", stride, extent)
        if stride:
            extents[stride * meta.dims[axis]] = strides[axis] * dims[axis]
    sized = TensorMeta(dims, meta.dtype, meta.place, strides)
    return operand._replace(meta=sized, footprint=Footprint.of(sized))
