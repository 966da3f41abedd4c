"""Write docs/reference.md from the registry: `python -m tools.reference`, or `make docs`.

It reads only what ops and kernels declare, and runs no `when`, so the page is the same on every machine.
"""

import inspect
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic.fields import FieldInfo

from phi import Arg, Backend, DataType, Kernel, KernelKey, Layout
from phi.cli.specs import spelled_inputs
from phi.core.dtype import FLOAT_TYPES
from phi.core.support.grouping import grouped
from phi.registry.define.op import Op
from phi.registry.define.schema import REQUIRED, AttributeSpec
from phi.registry.define.source import is_built_in
from phi.registry.define.table import registered

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

Table = Mapping[Op, Sequence[Kernel]]

_DTYPES = tuple(dict.fromkeys((*FLOAT_TYPES, *DataType)))
_MOST_IN_A_HEADING = 4
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_TYPE_NAMES = {complex: "number", DataType: "dtype", types.NoneType: "None"}

_TEMPLATE = """\
# Op reference

<!-- `make docs` writes this page from the registry. To change it, change an op or tools/reference.py. -->

Every built-in op, as [`phi.run`](calling.md) takes it. [Optimizer ops](ops.md), [Arithmetic ops](arithmetic.md) and
[Fused dropout](dropout.md) say what the arguments mean. `phi kernels` lists your own ops and those of plugins too.

## Support matrix

A call's dtype is that of the inputs that its op is keyed on. `STRIDED` kernels read any view in place, and `ALL_LAYOUT`
kernels are handed row-major tensors.

{matrix}

## Kernels

Of those that can take a call, [the highest priority wins](registering.md#selection), and then the `STRIDED` one.
`OP` stands for the op's name.

{kernels}

## Ops

Inputs are in the order of their positions. `?` marks an optional one, and `[]` a list. An attribute marked *per call*
may change on every call without a new plan. An [override](registering.md#overrides) is the dtype or backend in which a
kernel wants an argument; its table names kernels by the ends of their names.

{ops}
"""


def page() -> str:
    table = {
        op: [kernel for kernel in kernels if is_built_in(kernel.source)]
        for op, kernels in sorted(registered().items(), key=lambda entry: entry[0].name)
        if is_built_in(op.source)
    }
    sections = (_section(op, kernels) for op, kernels in table.items())
    return _TEMPLATE.format(matrix=_matrix(table), kernels=_kernels(table), ops="\n\n".join(sections))


def _matrix(table: Table) -> str:
    """Backends and layouts with the same dtypes share a row, and dtypes with the same rows a column."""
    rows = [(op, *row) for op, kernels in table.items() for row in _support(kernels)]
    columns = list(grouped(_DTYPES, lambda dtype: tuple(dtype in row[-1] for row in rows)).values())
    columns.sort(key=lambda dtypes: -sum(dtypes[0] in row[-1] for row in rows))
    *named, last = (", ".join(dtypes) for dtypes in columns)
    is_long = len(columns[-1]) > _MOST_IN_A_HEADING
    cells = (
        [_link(op.name), backends, layouts, *("✓" * (dtypes[0] in served) for dtypes in columns)]
        for op, backends, layouts, served in rows
    )
    matrix = _table(["op", "backends", "layouts", *named, "others" if is_long else last], cells)
    return f"{matrix}\n\nThe others are {last}." if is_long else matrix


def _support(kernels: Sequence[Kernel]) -> Iterator[tuple[str, str, frozenset[DataType]]]:
    def served(backend: Backend, layout: Layout) -> frozenset[DataType]:
        serving = (each for each in kernels if each.layout is layout and each.backend in (backend, Backend.ALL_BACKEND))
        return frozenset(dtype for kernel in serving for dtype in kernel.dtypes)

    devices = (backend for backend in Backend if backend not in (Backend.ALL_BACKEND, Backend.UNDEFINED))
    for backends in grouped(devices, lambda backend: tuple(served(backend, layout) for layout in Layout)).values():
        for dtypes, layouts in grouped(Layout, partial(served, backends[0])).items():
            if dtypes:
                yield ", ".join(backends), ", ".join(layouts), dtypes


def _kernels(table: Table) -> str:
    kernels = sorted((kernel for each in table.values() for kernel in each), key=lambda kernel: -kernel.priority)
    rows = []
    for (name, backend, layout, priority), alike in grouped(
        kernels, lambda each: (_pattern(each), each.backend, each.layout, each.priority)
    ).items():
        ops = [kernel.op for kernel in alike]
        rows.append([f"`{name}`", backend, layout, f"{priority:g}", "all" if len(ops) == len(table) else _code(ops)])
    rows.sort(key=lambda row: (-float(row[3]), row[2] != Layout.STRIDED))
    return _table(["kernel", "backend", "layout", "priority", "ops"], rows)


def _pattern(kernel: Kernel) -> str:
    return kernel.name.replace(kernel.op, "OP", 1)


def _section(op: Op, kernels: Sequence[Kernel]) -> str:
    ranged = (name for name, spec in op.inputs.items() if spec.number)
    ranges = grouped(ranged, lambda name: _values(op.inputs[name].number))
    facts = {
        "Inputs": f"`{', '.join(spelled_inputs(op))}`; keyed on {' and '.join(f'`{name}`' for name in op.key)}",
        "Given as Python numbers": "; ".join(f"{_code(names)}: {values}" for values, names in ranges.items()),
        "Read only for their dims and dtype": _code(name for name in op.inputs if name in op.meta_only),
        "Outputs": f"`{', '.join(op.outputs)}`",
        "In place": _in_place(op),
        "Gradient": _gradient(op),
    }
    listed = "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact)
    parts = f"### `{op.name}`", inspect.getdoc(op.function), listed, _attributes(op), _overrides(kernels)
    return "\n\n".join(filter(None, parts))


def _in_place(op: Op) -> str:
    if not op.inplace:
        return ""
    if all(output == f"{name}_out" for output, name in op.inplace.items()):
        new = _code(output for output in op.outputs if output not in op.inplace)
        return f"`{op.name}_` writes each `X_out` into `X`" + (f", except {new}" if new else "")
    return f"`{op.name}_` writes " + ", ".join(f"`{output}` into `{name}`" for output, name in op.inplace.items())


def _gradient(op: Op) -> str:
    if op.grad:
        return _link(op.grad)
    return "none; it refuses an input that requires grad" if op.grad is None else "none; it ignores `requires_grad`"


def _attributes(op: Op) -> str:
    def described(spec: AttributeSpec) -> tuple[str, str]:
        default = "required" if spec.default is REQUIRED else f"`{spec.default!r}`"
        return default, _values(spec.annotation) + "; per call" * spec.runtime

    alike = grouped(op.attributes, lambda name: described(op.attributes[name]))
    return _table(["attribute", "default", "values"], ([_code(names), *cells] for cells, names in alike.items()))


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
        # typing's cache does not keep a union's order.
        return ", or ".join(sorted(map(_values, arguments), key=lambda words: (words == "None", words)))
    if origin is tuple:
        return f"list of {_values(arguments[0])}"
    return _TYPE_NAMES.get(annotation) or str(annotation.__name__)


def _number(value: float) -> str:
    size = abs(value)
    if isinstance(size, int) and size > 2**16 and size.bit_count() == 1:
        return f"{'-' * (value < 0)}2^{size.bit_length() - 1}"
    return str(value)


def _overrides(kernels: Sequence[Kernel]) -> str:
    def declared(kernel: Kernel) -> tuple[tuple[str, str, str], ...]:
        dtypes: dict[tuple[str, str], list[DataType]] = {}
        for dtype in kernel.dtypes:
            inputs, outputs = kernel.overrides(KernelKey(kernel.op, kernel.backend, kernel.layout, dtype))
            for name, override in (inputs | outputs).items():
                dtypes.setdefault((name, _override(override)), []).append(dtype)
        keys = {pair: "all" if len(each) == len(kernel.dtypes) else ", ".join(each) for pair, each in dtypes.items()}
        alike = grouped(keys, lambda pair: (keys[pair], pair[1]))
        return tuple((key, _code(name for name, _ in pairs), override) for (key, override), pairs in alike.items())

    rows = (
        [_code(dict.fromkeys(kernel.name.rpartition("_")[2] for kernel in alike)), *row]
        for overrides, alike in grouped(sorted(kernels, key=lambda kernel: -kernel.priority), declared).items()
        for row in overrides
    )
    return _table(["kernels", "key dtypes", "argument", "override"], rows)


def _override(override: Arg) -> str:
    dtypes = override.dtype if isinstance(override.dtype, tuple) else filter(None, [override.dtype])
    return "; ".join(filter(None, (" or ".join(dict.fromkeys(dtypes)), override.backend)))


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _link(op: str) -> str:
    return f"[`{op}`](#{op})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if there are no rows."""
    first, *others = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join((first, "|---" * len(header) + "|", *others)) if others else ""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
