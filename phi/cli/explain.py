"""`phi explain`."""

from typing import Annotated

import typer

from phi.cli import specs
from phi.cli.loading import Imports, load_all
from phi.cli.names import op_named
from phi.cli.output import FAILED, AsJson, show_text
from phi.core.errors import InvalidArgumentError
from phi.core.place import Place
from phi.debug.explain import explain
from phi.registry.define.table import find_definition


def command(
    op: Annotated[str, typer.Argument(metavar="OP", help="An op, with _ for in place; or a file with one op.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="NAME=VALUE", help="Its arguments.")] = None,
    device: Annotated[str, typer.Option(help="The device of the tensors that name none.")] = "cpu",
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    load_all(imports)
    op = op_named(op)
    schema = find_definition(op).op
    args, kwargs = specs.parse_call(schema, arguments or (), Place(device))
    try:
        plan = explain(op, *args, **kwargs)
    except InvalidArgumentError as error:
        needed = {name for name, spec in schema.inputs.items() if not spec.optional}
        given = {*list(schema.inputs)[: len(args)], *kwargs}
        if needed <= given <= {*schema.argument_names, "outputs"}:
            raise
        raise InvalidArgumentError(f"{error} (the op is {specs.signature(schema)})") from None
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
