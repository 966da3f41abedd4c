"""`phi kernels`."""

from collections.abc import Iterable
from typing import Annotated

import typer
from pydantic import RootModel

from phi.cli.loading import Imports, load_all
from phi.cli.names import kernels_named
from phi.cli.output import AsJson, show_text
from phi.cli.specs import signature
from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.layout import Layout
from phi.core.place import Backend
from phi.debug.records import KernelRecord
from phi.debug.text import columns, short_path
from phi.registry.define.kernel import Kernel
from phi.registry.define.table import find_definition

_SHORT = {"bfloat": "bf", "float8_": "", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def command(
    op: Annotated[str | None, typer.Argument(metavar="OP", help="List this op's kernels, or a file's.")] = None,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    """Show the support matrix, or one op's arguments and kernels.

    \b
      phi kernels
      phi kernels adamw
    """
    load_all(imports)
    kernels = kernels_named(op)
    if as_json:
        show_text(RootModel[list[KernelRecord]](list(map(KernelRecord.of, kernels))).model_dump_json(indent=1))
    elif op is None:
        show_text("\n".join(columns(_matrix(kernels), indent="")))
    else:
        ops = dict.fromkeys(kernel.schema for kernel in kernels) or [find_definition(op).op]
        table = columns(_listing(kernels), indent="") if kernels else ["it has no kernels"]
        show_text("\n".join((*map(signature, ops), "", *table)))


def _matrix(kernels: list[Kernel]) -> list[list[str]]:
    rows = [["op", "CPU", "GPU", "reads views"]]
    for op in sorted({kernel.op for kernel in kernels}):
        backends = {
            backend: [each for each in kernels if each.op == op and each.backend in (backend, Backend.ALL_BACKEND)]
            for backend in (Backend.CPU, Backend.GPU)
        }
        dtypes = (_dtypes(dtype for each in served for dtype in each.dtypes) for served in backends.values())
        strided = (name for name, served in backends.items() if any(each.layout is Layout.STRIDED for each in served))
        rows.append([op, *dtypes, " ".join(strided) or "-"])
    return rows


def _listing(kernels: list[Kernel]) -> list[list[str]]:
    rows = [["kernel", "backend", "layout", "priority", "dtypes", "source"]]
    for each in sorted(kernels, key=lambda each: (each.op, each.backend, -each.priority)):
        dtypes = _dtypes(each.dtypes)
        rows.append([each.name, each.backend, each.layout, f"{each.priority:g}", dtypes, short_path(each.source)])
    return rows


def _dtypes(dtypes: Iterable[DataType]) -> str:
    served = set(dtypes)
    if len(served) == len(DataType):
        return "all"
    return " ".join(_short(dtype) for dtype in dict.fromkeys((*FLOAT_TYPES, *DataType)) if dtype in served) or "-"


def _short(dtype: DataType) -> str:
    return next((short + dtype.removeprefix(long) for long, short in _SHORT.items() if dtype.startswith(long)), dtype)
