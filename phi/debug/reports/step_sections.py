"""The parts of a page that say where a step's time goes."""

from phi.debug.reports.markup import bar, left_out, place, remark, sentence, table, text
from phi.debug.reports.summary_text import limit_words, op_names
from phi.debug.step.report import Step
from phi.debug.text import duration, percent
from phi.debug.watching.ops import Part

MAX_LINES = 15
_STYLES: dict[str, str] = {
    Part.PRODUCTS: "kernel",
    Part.ATTENTION: "compile",
    Part.OTHER: "other",
    Part.COPIES: "torch",
}


def split(step: Step, longest: float = 0) -> str:
    """The bar is as wide as the page for a step that takes `longest`."""
    parts = [(_STYLES.get(name, "dispatch"), name, time) for name, time in step.parts.items()]
    legend = "".join(
        f'<li class="{style}">{text(name)} <b>{percent(time / step.microseconds)}</b> {duration(time)}</li>'
        for style, name, time in parts
        if time
    )
    shares = bar(((style, time) for style, _, time in parts), longest or step.microseconds)
    return f'{shares}<ul class="legend">{legend}</ul>'


def syncs(step: Step) -> str:
    rows = (
        [f"{each.count:,}", duration(each.waited), duration(each.idle), text(each.op), place(each.caller, each.module)]
        for each in step.syncs[:MAX_LINES]
    )
    shown = table(["times", "the host waits", "the GPU then idles"], ["for", "at"], rows)
    return shown + left_out(len(step.syncs) - MAX_LINES, "other line")


def remedies(step: Step) -> str:
    most = max(step.remedies.values(), default=0)
    rows = ([*_cost(time, step, most), sentence(remedy)] for remedy, time in step.remedies.items())
    return table(["time now", "of the step"], ["what to do"], rows)


def lines(step: Step) -> str:
    if not step.lines:
        return ""
    rows = (
        [
            *_cost(each.microseconds, step, step.lines[0].microseconds),
            f"{each.share_of_limit:.0%}" if each.share_of_limit else "-",
            place(each.caller, each.module),
            f"{each.count:,}x {text(op_names(each))}",
            sentence(each.advice),
        ]
        for each in step.lines[:MAX_LINES]
    )
    key = remark(f"Each line's kernels and copies, forward and backward. The limit: {text(limit_words(step))}.")
    shown = table(["time", "of the step", "of the limit"], ["at", "ops", "advice"], rows)
    return key + shown + left_out(len(step.lines) - MAX_LINES, "quicker line")


def _cost(time: float, step: Step, most: float) -> tuple[str, str]:
    return f"<b>{duration(time)}</b>{bar([('other', time)], most)}", text(percent(time / step.microseconds))
