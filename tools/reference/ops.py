"""The page of built-in ops, from the registry. It runs no `when`, so no flag and no device changes it."""

import inspect
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic.fields import FieldInfo

from phi import Backend, DataType, Kernel
from phi.cli.specs import spelled_inputs
from phi.core.dtype import FLOAT_TYPES
from phi.core.support.grouping import grouped
from phi.registry.define.op import Op
from phi.registry.define.schema import REQUIRED
from phi.registry.define.source import is_built_in
from phi.registry.define.table import registered
from tools.markdown import code, paragraphs, table

Registry = Mapping[Op, Sequence[Kernel]]
Argument = tuple[str, str, str]  # its name, its default and its values

_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_TYPE_NAMES = {complex: "number", DataType: "dtype", types.NoneType: "None", Any: "any"}

_TEMPLATE = """\
# Built-in ops

Every built-in op, as [`phi.run`](../calling.md) takes it. [What the ops compute](op-semantics.md) has the formulas.
`phi kernels` also lists your own ops and those of plugins.

## Dtypes

A call's dtype is that of the inputs that its op is keyed on. "Floats" are float32, float64, float16 and bfloat16.

{dtypes}

## Kernels

[The kernel with the highest priority runs](registry.md#selection), of those that accept the call. `OP` stands for the
op's name. `STRIDED` kernels read any view in place, and `ALL_LAYOUT` kernels get row-major tensors.

{kernels}

## Ops

Inputs are listed by position. `?` marks an optional input, and `[]` a list. An attribute that is marked *per call* may
change on every call at no cost. A gradient op that has no section here takes the attributes of its forward op. A
forward op with no line on its gradient refuses an input that requires grad.

{ops}

## Optimizer steps over lists

Each of these ops also takes the following arguments.

{shared}

{steps}
"""


def page() -> str:
    registry = {
        op: [kernel for kernel in kernels if is_built_in(kernel.source)]
        for op, kernels in sorted(registered().items(), key=lambda entry: entry[0].name)
        if is_built_in(op.source)
    }
    by_name = {op.name: op for op in registry}
    steps = [op for op in registry if "param" in op.inputs and op.inputs["param"].many]
    others = [op for op in registry if op not in steps and op.gradient_of is None]
    shared = [each for each in _arguments(steps[0]) if all(each in _arguments(op) for op in steps)]
    return _TEMPLATE.format(
        dtypes=_dtypes({op: kernels for op, kernels in registry.items() if op.gradient_of is None}),
        kernels=_kernels(registry),
        ops=paragraphs(*(_section(op, by_name) for op in others)),
        shared=_argument_table(shared),
        steps=paragraphs(*(_section(op, by_name, shared) for op in steps)),
    )


def _dtypes(registry: Registry) -> str:
    def served(op: Op, backend: Backend) -> str:
        kernels = (each for each in registry[op] if each.backend in (backend, Backend.ALL_BACKEND))
        dtypes = {dtype for kernel in kernels for dtype in kernel.dtypes}
        if dtypes == set(DataType):
            return "all"
        floats = set(FLOAT_TYPES) if dtypes.issuperset(FLOAT_TYPES) else set()
        return ", ".join(["floats"] * bool(floats) + [each for each in DataType if each in dtypes - floats])

    alike = grouped(registry, lambda op: (served(op, Backend.CPU), served(op, Backend.GPU)))
    rows = (
        [", ".join(_link(op.name) for op in ops), cpu, "the same" if gpu == cpu else gpu]
        for (cpu, gpu), ops in alike.items()
    )
    return table(["ops", "on a CPU", "on a GPU"], rows)


def _kernels(registry: Registry) -> str:
    kernels = [kernel for each in registry.values() for kernel in each]
    kernels.sort(key=lambda kernel: (-kernel.priority, kernel.layout != "STRIDED"))
    rows = []
    for (name, backend, layout, priority), alike in grouped(
        kernels, lambda each: (each.name.replace(each.op, "OP", 1), each.backend, each.layout, each.priority)
    ).items():
        having = [kernel.op for kernel in alike]
        lacking = [op.name for op in registry if op.name not in having]
        ops = code(having) if len(having) < len(lacking) else f"all but {code(lacking)}" if lacking else "all"
        rows.append([f"`{name}`", backend, layout, f"{priority:g}", ops])
    return table(["kernel", "backend", "layout", "priority", "ops"], rows)


def _section(op: Op, by_name: Mapping[str, Op], shared: Collection[Argument] = ()) -> str:
    facts = {
        "Inputs": f"`{', '.join(spelled_inputs(op))}`, keyed on {code(op.key)}",
        "Read only for their dims and dtype": code(name for name in op.inputs if name in op.meta_only),
        "Outputs": f"`{', '.join(op.outputs)}`",
        "In place": _in_place(op),
        "Gradient": _gradient(op, by_name),
    }
    return paragraphs(
        f"### `{op.name}`",
        inspect.getdoc(op.function),
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact),
        _argument_table([each for each in _arguments(op) if each not in shared]),
    )


def _in_place(op: Op) -> str:
    if not op.inplace:
        return ""
    if all(output == f"{name}_out" for output, name in op.inplace.items()):
        new = code(output for output in op.outputs if output not in op.inplace)
        return f"`{op.name}_` writes each `X_out` into `X`" + (f", except {new}" if new else "")
    return f"`{op.name}_` writes " + ", ".join(f"`{output}` into `{name}`" for output, name in op.inplace.items())


def _gradient(op: Op, by_name: Mapping[str, Op]) -> str:
    if not op.grad:
        return "" if op.grad is None else "none, and `requires_grad` is ignored"
    if (gradient := by_name[op.grad]).gradient_of is None:
        return _link(op.grad)
    return f"`{op.grad}({', '.join(spelled_inputs(gradient))})` gives `{', '.join(gradient.outputs)}`"


def _arguments(op: Op) -> list[Argument]:
    """The inputs that have a range as Python numbers, and the attributes."""
    numbers = [(name, "", f"a tensor, or {_values(spec.number)}") for name, spec in op.inputs.items() if spec.number]
    return numbers + [
        (
            name,
            "required" if spec.default is REQUIRED else f"`{spec.default!r}`",
            _values(spec.annotation) + "; per call" * spec.runtime,
        )
        for name, spec in op.attributes.items()
    ]


def _argument_table(arguments: Sequence[Argument]) -> str:
    alike = grouped(arguments, lambda each: each[1:])
    rows = ([code(name for name, *_ in those), *cells] for cells, those in alike.items())
    return table(["argument", "default", "values"], rows)


def _values(annotation: Any) -> str:
    """A type and its range, in words."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        limits = [limit for each in arguments[1:] if isinstance(each, FieldInfo) for limit in each.metadata]
        bounds = [
            f"{sign} {_number(getattr(limit, name))}"
            for name, sign in _BOUNDS.items()
            for limit in limits
            if hasattr(limit, name)
        ]
        is_finite = any(getattr(limit, "allow_inf_nan", None) is False for limit in limits) and len(bounds) < 2
        return f"{'finite ' * is_finite}{_values(arguments[0])} {' and '.join(bounds)}".strip()
    if origin in (typing.Union, types.UnionType):
        choices = {choice for each in arguments for choice in _values(each).split(", or ")}
        return ", or ".join(sorted(choices, key=lambda words: (words == "None", words)))  # typing keeps no order
    if origin is Literal:
        return ", or ".join(sorted(f"`{each!r}`" for each in arguments))
    if origin is tuple:
        return f"list of {_values(arguments[0])}"
    return _TYPE_NAMES.get(annotation) or str(annotation.__name__)


def _number(value: float) -> str:
    size = abs(value)
    if isinstance(size, int) and size > 2**16 and size.bit_count() == 1:
        return f"{'-' * (value < 0)}2^{size.bit_length() - 1}"
    return str(value)


def _link(op: str) -> str:
    return f"[`{op}`](#{op})"
