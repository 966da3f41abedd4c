"""`phi explain`."""

from typing import Annotated

import typer

from phi.cli import specs
from phi.cli.loading import Imports, load_all
from phi.cli.output import FAILED, AsJson, show_text
from phi.debug.explain import explain
from phi.registry.table import find_spelling


def command(
    op: Annotated[str, typer.Argument(metavar="OP", help="Such as add, or adamw_ for the call in place.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="NAME=VALUE", help="Its arguments.")] = None,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    load_all(imports)
    args, kwargs = specs.parse_call(find_spelling(op)[0], arguments or ())
    plan = explain(op, *args, **kwargs)
    show_text(plan.model_dump_json(indent=1) if as_json else str(plan))
    if plan.kernel is None:
        raise typer.Exit(FAILED)


command.__doc__ = f"""Show a call's kernel, and the copies it would cost.

Nothing runs, and no GPU is needed. It exits with 1 if no kernel fits.

\b
  phi explain add x=f32[64,32].T@gpu y=f32[64]@gpu
  FLAGS_use_stride_kernel=0 phi explain add f32[64,32].T f32[64]

{specs.HELP}
"""
