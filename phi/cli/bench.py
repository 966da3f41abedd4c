"""`phi bench`."""

import re
from typing import Annotated, Any

import typer

from phi.cli import specs
from phi.cli.loading import Imports, load_all
from phi.cli.names import Reference, files_among, function_for, kernels_named, op_named
from phi.cli.output import AsJson, others_print_to_stderr, progress_bar, show
from phi.cli.tensor_spec import dtype_named
from phi.core.errors import InvalidArgumentError, NotFoundError
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Place
from phi.testing.calls.samples import Sample
from phi.testing.timer.benchmark import ROUNDS, bench_with


def command(
    op: Annotated[
        str, typer.Argument(metavar="OP", help="An op, with _ for in place; a kernel; or a file with one op.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="NAME=VALUE", help="Else generated.")] = None,
    elements: Annotated[str | None, typer.Option(help="Such as 4096 or 2^20. Default: 2^24, or 2^26 on a GPU.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Of generated arguments. Default: float32.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu or gpu. Default: the GPU, if there is one.")] = None,
    rounds: Annotated[int, typer.Option(min=2, help="Samples of each kernel.")] = ROUNDS,
    reference: Reference = None,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    load_all(imports)
    files, op = files_among(imports, op), op_named(op)
    kernels = kernels_named(op)
    if len(ops := dict.fromkeys(kernel.op for kernel in kernels)) != 1:
        raise NotFoundError(f"{op} matches {', '.join(ops)}; name one of these" if ops else f"{op} has no kernels")
    args, kwargs = specs.parse_call(kernels[0].schema, arguments or (), Place(device or HOST))
    places: set[Place] = set()
    args, kwargs = _sampled(args, places), dict(zip(kwargs, _sampled(list(kwargs.values()), places), strict=True))
    if len(places | ({Place(device)} if device else set())) > 1:
        raise InvalidArgumentError(
            f"the tensors are on {' and '.join(sorted(places))}; give them, and --device, one place"
        )
    target = op if op.removesuffix("_") in ops else kernels[0] if op == kernels[0].name else kernels[0].op
    options: dict[str, Any] = {
        "elements": None if elements is None else _count(elements),
        "dtype": dtype and dtype_named(dtype),
        "rounds": rounds,
        "reference": function_for(kernels[0].op, "reference", reference, files),
    }
    with others_print_to_stderr(as_json), progress_bar(f"Timing {op}") as update:
        result = bench_with(target, args, kwargs, **options, device=min(places, default=device), progress=update)
    show(result, as_json)


def _sampled(value: Any, places: set[Place]) -> Any:
    """Values in (0, 1) suit every built-in op's state."""
    if isinstance(value, list):
        return [_sampled(each, places) for each in value]
    if not isinstance(value, TensorMeta):
        return value
    places.add(value.place)
    low, high = (0.1, 0.9) if value.dtype.real_type.is_floating else (0, 0 if value.numel == 1 else 1)
    return Sample(value.dims, value.dtype, low, high, value.strides, value.offset)


def _count(text: str) -> int:
    match = re.fullmatch(
        r"2 ?(?:\^|\*\*) ?(\d\d?)|(\d{1,3}(?:[,_]?\d{3}){0,5}|\d{1,18})|(\d+(?:\.\d+)?e\d\d?)", text.strip().lower()
    )
    if match is None:
        raise InvalidArgumentError(f"--elements is {text!r:.40}; expected a count such as 4096, 1e6 or 2^20")
    return 1 << int(match[1]) if match[1] else int(re.sub("[,_]", "", match[2])) if match[2] else int(float(match[3]))


command.__doc__ = f"""Time an op's kernels against each other, a plain copy and a reference.

\b
  phi bench adamw_ --dtype bf16
  phi bench add x=f32[4096,4096] y=f32[4096,4096].T --device gpu
  phi bench my_kernels.py --reference torch.tanh

{specs.HELP}
"""
