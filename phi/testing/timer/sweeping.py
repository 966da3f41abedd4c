"""`sweep`: `bench` at each of several sizes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from phi.core.errors import InvalidArgumentError, NotFoundError, naming
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.testing.timer.bench_report import Benchmark
from phi.testing.timer.benchmark import OPTIONS, bench_with, options_among
from phi.testing.timer.contest import Progress
from phi.testing.timer.plot import plot_path
from phi.testing.timer.sizes import read_sizes
from phi.testing.timer.sweep_report import Sweep

ELEMENTS = "elements"


def sweep(
    kernel: Kernel | Op | str,
    sizes: Iterable[int] | str,
    arguments: Callable[[int], Any] | None = None,
    /,
    **kwargs: Any,
) -> Sweep:
    """Run `bench` at each of up to 64 sizes, and return a `Sweep`.

    - `sizes`: numbers, or text such as "256,1k" or "2^10..2^20". A range doubles from end to end.
    - `arguments`: `arguments(size)` returns a call's tensor, a tuple of its inputs, or a dict by name. Without it, a
      size is the count of generated elements.
    - `plot`: the path of a .png, .svg or .pdf file to draw into.

    The other keywords are those of `bench`.
    """
    options = options_among(kwargs, kernel, (*OPTIONS, "plot"))
    with naming("sweep"):
        listed, plot = read_sizes(sizes), options.pop("plot", None)
        target = None if plot is None else plot_path(plot)
        if arguments is None and ELEMENTS in options:
            raise InvalidArgumentError("the sizes are the counts of elements, so leave out elements=")
        if arguments is not None and not callable(arguments):
            raise InvalidArgumentError(f"expected a function from a size to the arguments, not {arguments!r:.100}")

    def bench_at(size: int) -> Benchmark:
        if arguments is None:
            return bench_with(kernel, (), kwargs, **options, elements=size)
        given = arguments(size)
        if isinstance(given, Mapping):
            return bench_with(kernel, (), {**kwargs, **given}, **options)
        return bench_with(kernel, given if isinstance(given, tuple) else (given,), kwargs, **options)

    result = sweep_with(ELEMENTS if arguments is None else "size", listed, bench_at)
    if target is not None:
        result.plot(target)
    return result


def sweep_with(
    name: str, sizes: list[int], bench_at: Callable[[int], Benchmark], progress: Progress | None = None
) -> Sweep:
    """The largest goes first, so that one which is too large for the memory is refused at once."""
    results, refusals = {}, {}
    for done, size in enumerate(reversed(sizes)):
        if progress is not None:
            progress(done, len(sizes))
        try:
            with naming(f"{name} = {size}"):
                results[size] = bench_at(size)
        except NotFoundError as error:
            refusals[size] = error
    if not results:
        raise refusals[sizes[-1]]
    not_timed = {size: str(refusals[size]).removeprefix("bench: ") for size in sorted(refusals)}
    return Sweep(name=name, results=dict(sorted(results.items())), not_timed=not_timed)
