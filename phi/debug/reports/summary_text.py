"""A trace's summary as text. The page uses the same words."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from phi.core.support.grouping import grouped
from phi.debug.step.report import Line, Step
from phi.debug.text import columns, counted, duration, percent, short_path, size
from phi.registry.observe.event import Times

if TYPE_CHECKING:
    from phi.debug.summary import CallSite, CompileRecord, CopySite, Summary

_MOST_OPS_NAMED = 4


def summary_text(summary: "Summary", rows: int) -> str:
    step, copies = summary.step, ranked(summary.copies)
    parts = ", ".join(f"{part} {duration(spent)}" for part, spent in summary.microseconds.items() if spent)
    lines = [*_step_lines(step, rows), ""] if step else []
    lines += [f"{counted(summary.calls, 'call')}, {totals(summary)}"]
    lines += [f"time: {parts}"] * bool(parts and not step) + summary.notes()
    lines += titled(f"copies, by {'time' if step else 'bytes written'}", copies, rows, _copy_lines(copies[:rows]))
    if step:
        title = f"memory-bound lines, by time; {limit_words(step)}"
        lines += titled(title, step.lines, rows, _line_lines(step.lines[:rows]))
    title = "calls, by the host's time under the trace" if step else "calls, by time"
    lines += titled(title, summary.call_sites, rows, _call_lines(summary.call_sites[:rows]))
    return "\n".join(
        lines + titled("compiles", range(summary.compile_count), rows, _compile_lines(summary.compiles[:rows]))
    )


def ranked(copies: Sequence["CopySite"]) -> list["CopySite"]:
    """By time, and else by bytes."""
    return sorted(copies, key=lambda each: -(each.microseconds or 0))


def totals(summary: "Summary") -> str:
    count = sum(each.count for each in summary.copies)
    if summary.unseen and not count:
        return "and the copies are unknown: there were none in what the trace could see"
    kinds = ", ".join(f"{kind} {size(nbytes)}" for kind, nbytes in bytes_by_kind(summary.copies).items())
    made = f"{counted(count, 'copy', 'copies')} of {size(summary.copied_bytes)}"
    made += " in what the trace could see" if summary.unseen else " in all"
    return f"{made}: {kinds}" if summary.step and count else made


def bytes_by_kind(copies: Sequence["CopySite"]) -> dict[str, int]:
    sums = {kind: sum(each.nbytes for each in alike) for kind, alike in grouped(copies, lambda each: each.kind).items()}
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def unseen_notes(summary: "Summary") -> list[str]:
    notes = []
    for what, alike in grouped(summary.unseen, lambda each: each.what).items():
        most = max(alike, key=lambda each: each.count)
        note = f"not seen: {what}"
        if most.caller:
            others = f" and {counted(len(alike) - 1, 'other line')}" * (len(alike) > 1)
            note += f", {sum(each.count for each in alike):,}x, as at {short_path(most.caller)}{others}"
        if most.microseconds and summary.step:
            share = most.microseconds / summary.step.microseconds
            note += f"; {duration(most.microseconds)}, {percent(share)} of the step"
        notes.append(note + f"; to avoid it, {most.advice}" * bool(most.advice))
    return notes


def step_words(step: Step) -> str:
    return f"{step.covers}: {duration(step.microseconds)} on {step.device}, without the trace's own time"


def limit_words(step: Step) -> str:
    return f"a plain copy moves {step.memory_limit / 1e9:,.0f} GB/s" if step.memory_limit else "the limit is unknown"


def op_names(line: Line) -> str:
    return ", ".join(line.ops[:_MOST_OPS_NAMED]) + ", ..." * (len(line.ops) > _MOST_OPS_NAMED)


def titled(title: str, items: Sequence[object], rows: int, lines: Iterator[str] | list[str]) -> list[str]:
    return ["", title, *lines] + [f"  and {len(items) - rows:,} more"] * (len(items) > rows) if items else []


def where(row: Any) -> str:
    return short_path(row.caller) + f" in {row.module}" * bool(row.module)


def _step_lines(step: Step, rows: int) -> Iterator[str]:
    def shares(times: dict[str, float]) -> list[str]:
        cells = [[duration(time), percent(time / step.microseconds), name] for name, time in times.items()]
        return columns(cells, right=(0, 1))

    yield step_words(step)
    yield from shares(step.parts)
    syncs = [
        [f"{each.count:,}x", duration(each.waited), duration(each.idle), each.op, where(each)]
        for each in step.syncs[:rows]
    ]
    table = columns([["", "host waits", "GPU idles", "for", "at"], *syncs], right=range(3))
    yield from titled("lines that force a sync", step.syncs, rows, table)
    yield from titled("what phi can take over", list(step.remedies), len(step.remedies), shares(step.remedies))


def _copy_lines(sites: Sequence["CopySite"]) -> Iterator[str]:
    is_timed = any(each.share is not None for each in sites)
    heads = [
        [duration(each.microseconds or 0), percent(each.share)] * is_timed
        + [size(each.nbytes), f"{each.count:,}x"]
        + ([f"{subject(each)} ({each.kind})"] if is_timed else [where(each), f"{subject(each)} ({each.kind})"])
        for each in sites
    ]
    for head, each in zip(columns(heads, right=range(4 if is_timed else 2)), sites, strict=True):
        yield head + f" at {where(each)}" * is_timed
        yield f"      {each.source.dtype} {each.source.dims}: {each.reason}"
        yield f"      to avoid it, {each.advice}"


def subject(site: "CopySite") -> str:
    return f"{site.op}: {site.argument}" if site.by == "phi" else f"torch's {site.op}"


def _line_lines(lines: Sequence[Line]) -> Iterator[str]:
    heads = [
        [
            duration(each.microseconds),
            percent(each.share),
            f"{each.share_of_limit:.0%} of the limit" if each.share_of_limit else "-",
            where(each),
        ]
        for each in lines
    ]
    for head, each in zip(columns(heads, right=range(3)), lines, strict=True):
        yield head
        yield f"      {each.count:,}x {op_names(each)}" + f": {each.advice}" * bool(each.advice)


def _call_lines(sites: Sequence["CallSite"]) -> list[str]:
    rows = [["calls", *Times._fields, "on", "at"]]
    for each in sites:
        remarks = [f"{each.fallbacks:,} fell back"] * bool(each.fallbacks)
        remarks += [f"{each.aliased_outputs:,} aliased"] * bool(each.aliased_outputs)
        kernel = each.kernel + f" ({', '.join(remarks)})" * bool(remarks)
        rows.append([f"{each.count:,}", *map(duration, each.microseconds.values()), kernel, short_path(each.caller)])
    return columns(rows, right=range(5))


def _compile_lines(compiles: Sequence["CompileRecord"]) -> list[str]:
    rows = [[duration(each.microseconds), each.kernel, short_path(each.caller), each.cause] for each in compiles]
    return columns(rows, right=(0,))
