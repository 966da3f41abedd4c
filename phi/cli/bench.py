"""`phi bench`."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from phi.cli import specs
from phi.cli.loading import Imports, load_all
from phi.cli.names import Reference, files_among, function_for, kernels_named, op_named
from phi.cli.output import AsJson, note, others_print_to_stderr, progress_bar, show
from phi.cli.tensor_spec import dtype_named
from phi.core.errors import InvalidArgumentError, NotFoundError, naming
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Place
from phi.registry.define.op import Op
from phi.testing.calls.samples import Arguments, Sample
from phi.testing.timer.bench_report import Benchmark
from phi.testing.timer.benchmark import ROUNDS, bench_with
from phi.testing.timer.plot import plot_path
from phi.testing.timer.sizes import MOST_SIZES, read_count, read_sizes
from phi.testing.timer.sweeping import ELEMENTS, sweep_with


class _Call(NamedTuple):
    args: list[Any]
    kwargs: Arguments
    device: str | None


def command(
    op: Annotated[
        str, typer.Argument(metavar="OP", help="An op, with _ for in place; a kernel; or a file with one op.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="NAME=VALUE", help="Its arguments. Default: generated ones.")
    ] = None,
    elements: Annotated[str | None, typer.Option(help="Elements to generate. Default: 2^24, 2^26 on a GPU.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The dtype of generated arguments. Default: float32.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu or gpu. Default: the GPU, if there is one.")] = None,
    rounds: Annotated[int, typer.Option(min=2, help="Samples of each kernel.")] = ROUNDS,
    reference: Reference = None,
    backward: Annotated[bool, typer.Option("--backward", help="Time forward and backward, through autograd.")] = False,
    compiles: Annotated[
        bool | None,
        typer.Option("--compile/--no-compile", help="Time torch.compile too. Default: if there is a reference."),
    ] = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="[N=]SIZES", help=f"Vary N, or the elements: 256,1k or 2^10..2^24. At most {MOST_SIZES}."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the sweep: .png, .svg or .pdf.")] = None,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    if plot is not None and not sweep:
        raise InvalidArgumentError("--plot draws a sweep; add one, such as --sweep 2^10..2^20")
    picture = plot and plot_path(plot)
    load_all(imports)
    files, op = files_among(imports, op), op_named(op)
    kernels = kernels_named(op)
    if len(ops := dict.fromkeys(kernel.op for kernel in kernels)) != 1:
        raise NotFoundError(f"{op} matches {', '.join(ops)}; name one of these" if ops else f"{op} has no kernels")
    schema, words = kernels[0].schema, arguments or []
    target = op if op.removesuffix("_") in ops else kernels[0] if op == kernels[0].name else kernels[0].op
    options: dict[str, Any] = {
        "elements": None if elements is None else read_count(elements, "--elements"),
        "dtype": dtype and dtype_named(dtype),
        "rounds": rounds,
        "reference": function_for(kernels[0].op, "reference", reference, files),
        "backward": backward,
        "compile": compiles,
    }

    def timed(call: _Call, **more: Any) -> Benchmark:
        return bench_with(target, call.args, call.kwargs, device=call.device, **options | more)

    if not sweep:
        call = _read_call(schema, words, device)
        with others_print_to_stderr(as_json), progress_bar(f"Timing {op}") as update:
            result = timed(call, progress=update)
        show(result, as_json)
        return

    with naming("--sweep"):
        name, calls = _read_sweep(sweep, schema, words, device)
        if name is None and elements is not None:
            raise InvalidArgumentError("it varies the count of elements, so leave out --elements")

    def timed_at(size: int) -> Benchmark:
        return timed(calls[size]) if name else timed(calls[size], elements=size)

    with others_print_to_stderr(as_json), progress_bar(f"Timing {op}") as update:
        swept = sweep_with(name or ELEMENTS, list(calls), timed_at, update)
    show(swept, as_json)
    if picture is not None:
        swept.plot(picture)
        note(f"phi: wrote {picture}")


def _read_call(op: Op, words: list[str], device: str | None) -> _Call:
    args, kwargs = specs.parse_call(op, words, Place(device or HOST))
    places: set[Place] = set()
    args, kwargs = _sampled(args, places), dict(zip(kwargs, _sampled(list(kwargs.values()), places), strict=True))
    if len(places | ({Place(device)} if device else set())) > 1:
        raise InvalidArgumentError(
            f"the tensors are on {' and '.join(sorted(places))}; give them, and --device, one place"
        )
    return _Call(args, kwargs, min(places, default=device))


def _read_sweep(given: list[str], op: Op, words: list[str], device: str | None) -> tuple[str | None, dict[int, _Call]]:
    """The name that varies, or None if the count of generated elements does; and the call at each size."""
    if len(given) > 1:
        raise InvalidArgumentError("it is given twice, but only one size can vary")
    name, _, spelled = (part.strip() for part in given[0].rpartition("="))
    if name and not name.isidentifier():
        raise InvalidArgumentError(f"{name!r:.40} is no name; write it as N=256,1024")
    sizes, text = read_sizes(spelled), " ".join(words)
    # Not a view such as .T, a place, or an argument's own name. Dims may be written 64xN.
    use = rf"(?:(?<![\w.@])|(?<=\dx)){name}(?=x\d|(?!\w|\s*=))"
    if name and re.search(use, text):
        if re.search(rf"[*/+^]\s*{use}|{use}\s*[*/+^]|{use}-", text):  # in dims, 4*N would be read as 4 by N
            raise InvalidArgumentError(f"{name} must stand alone, as in f32[4096,{name}]; there is no arithmetic")
        return name, {size: _read_call(op, [re.sub(use, str(size), text)], device) for size in sizes}
    if name in op.attributes:
        raise InvalidArgumentError(f"to vary the attribute {name}, also give the argument {name}={name}")
    if re.search(r"\w\s*[\[(]", text):
        problem = f"no argument has {name} in it" if name else "tensors are given, so name the size that varies"
        raise InvalidArgumentError(f"{problem}; write it as in f32[4096,N] --sweep N=256,1024")
    return None, dict.fromkeys(sizes, _read_call(op, words, device))


def _sampled(value: Any, places: set[Place]) -> Any:
    """Values in (0, 1) suit every built-in op's state."""
    if isinstance(value, list):
        return [_sampled(each, places) for each in value]
    if not isinstance(value, TensorMeta):
        return value
    places.add(value.place)
    low, high = (0.1, 0.9) if value.dtype.real_type.is_floating else (0, 0 if value.numel == 1 else 1)
    return Sample(value.dims, value.dtype, low, high, value.strides, value.offset)


command.__doc__ = f"""Time an op's kernels against each other, a plain copy, a reference and torch.compile.

\b
  phi bench adamw_ --dtype bf16
  phi bench add x=f32[4096,4096] y=f32[4096,4096].T --device gpu
  phi bench my_kernels.py --reference torch.tanh
  phi bench rms_norm bf16[4096,N] bf16[N] --backward --sweep N=256..8k --plot norm.png

A size is written as 4096, 4k, 2^12 or 1e6, where k, M and G are powers of 1,024. The range 256..8k doubles from end
to end. The name that varies stands alone for a number, with no arithmetic on it.

{specs.HELP}
"""
