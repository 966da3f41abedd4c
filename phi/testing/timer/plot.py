"""Draw a sweep with matplotlib, which is imported only then."""

import os
from itertools import cycle, product
from pathlib import Path
from typing import Any

from phi.core.errors import InvalidArgumentError, UnsupportedError
from phi.core.support.paths import writable
from phi.debug.text import visible
from phi.testing.timer.bench_report import INTERPRETED
from phi.testing.timer.sweep_report import Sweep

_SUFFIXES = ".png", ".svg", ".pdf"
_MOST_TICKS = 16
_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}  # a name may have a $


def plot_path(path: str | os.PathLike[str]) -> Path:
    """Raises if no plot could be written there. It writes nothing itself."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in _SUFFIXES:
        raise InvalidArgumentError(f"cannot write a plot to {str(path)!r:.200}; end the name in .png, .svg or .pdf")
    target = writable(path, "write a plot to")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise UnsupportedError(f"a plot needs matplotlib, which comes with phi's `plot` extra ({error})") from None
    return target


def save_plot(sweep: Sweep, path: str | os.PathLike[str]) -> None:
    target = plot_path(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_PLAIN_TEXT):
        figure = Figure(figsize=(13, 4.8), dpi=120, layout="constrained")
        _draw(sweep, figure)
        target.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(target)


def _draw(sweep: Sweep, figure: Any) -> None:
    times, speeds = figure.subplots(1, 2, sharex=True)
    results, series = sweep.results, sweep.series()
    peers = {
        timing.name: {"color": color, "linestyle": dashes, "marker": "."}
        for each in results.values()
        for timing, color, dashes in (
            (each.copy_limit, "gray", ":"),
            (each.reference, "black", "-."),
            (each.compiled, "black", "--"),
        )
        if timing
    }
    styles = cycle({"marker": marker, "color": f"C{color}"} for marker, color in product("os^", range(10)))
    for name, timings in series.items():
        style = peers.get(name) or next(styles)
        taken = [timings.get(size) for size in results]  # a line has a gap where its kernel declined
        medians, lows, highs = (
            [getattr(each, part, float("nan")) for each in taken] for part in ("median", "low", "high")
        )
        rates = [each.bytes_moved / median / 1e3 for each, median in zip(results.values(), medians, strict=True)]
        times.plot(list(results), medians, markersize=4, **style)
        times.fill_between(list(results), lows, highs, color=style["color"], alpha=0.12, linewidth=0)
        speeds.plot(list(results), rates, markersize=4, **style)

    times.set(xscale="log", yscale="log", ylabel="µs per call, with the 10th to 90th percentile")
    times.yaxis.set_major_formatter("{x:,.10g}")
    low, high = times.get_ylim()
    times.yaxis.set_minor_formatter("{x:,.10g}" if high < 10 * low else "")
    speeds.set(ylabel="GB/s", ylim=(0, None))
    ticks = list(results)[:: -(-len(results) // _MOST_TICKS)]
    for axes in (times, speeds):
        axes.set_xticks(ticks, [f"{size:,}" for size in ticks], rotation=45, ha="right", rotation_mode="anchor")
        axes.set_xticks([], minor=True)
        axes.set_xlabel(visible(sweep.name))
        axes.grid(alpha=0.3)
    is_emulated = any(each.emulated for each in results.values())
    figure.suptitle(visible(sweep.title()) + f"\n{INTERPRETED}" * is_emulated)
    legend = figure.legend(times.lines, ["-"] * len(series), loc="outside right center", frameon=False)
    for label, name in zip(legend.get_texts(), series, strict=True):
        label.set_text(visible(name))  # only now, or a leading underscore would hide it
