"""A trace as one self-contained HTML page."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from phi.core.strides import same_walk
from phi.debug.records import TensorRecord
from phi.debug.reports import step_sections
from phi.debug.reports.markup import (
    MAX_TABLE_ROWS,
    bar,
    code,
    document,
    left_out,
    notes,
    place,
    remark,
    section,
    sentence,
    table,
    text,
    tiles,
)
from phi.debug.reports.stride_picture import pattern_name, stride_pictures
from phi.debug.reports.summary_text import bytes_by_kind, ranked, step_words
from phi.debug.reports.timeline_data import TimelineData
from phi.debug.summary import CallSite, CompileRecord, CopySite, Summary
from phi.debug.text import counted, duration, percent, short_path, size
from phi.debug.torch_copies import TorchCopy
from phi.registry.observe.event import Event, Times
from phi.registry.plan.route import TransformKind

if TYPE_CHECKING:
    from phi.debug.trace import Trace

MAX_COPY_ROWS = 50


def page(trace: "Trace") -> str:
    summary, events, torch_copies = trace.summary(), list(trace.events), list(trace.torch_copies)
    step, timeline = summary.step, section("timeline", "Timeline", _timeline(trace.start_ns, events, torch_copies))
    copies = section("copies", f"Copies, by {'time' if step else 'bytes written'}", _copies(summary))
    main = [timeline, copies]
    if step:
        main = [
            section("syncs", "Lines that force a sync", step_sections.syncs(step)),
            section("remedies", "What phi can take over", step_sections.remedies(step)),
            section("lines", "Memory-bound lines, by time", step_sections.lines(step)),
            copies,
            timeline,
        ]
    if summary.calls or not step:
        title = "Call sites, by the host's time under the trace" if step else "Call sites, by time"
        main += (
            section("calls", title, _call_sites(summary.call_sites)),
            section("compiles", "Compiles", _compiles(summary)),
        )
    return document(f"phi trace: {counted(summary.calls, 'call')}", [_totals(summary), *main])


def _totals(summary: Summary) -> str:
    spent, step, count = summary.microseconds, summary.step, sum(each.count for each in summary.copies)
    seen = " seen" * bool(summary.unseen)
    figures = {
        "calls": f"{summary.calls:,}",
        f"copies{seen}": f"{count:,}",
        f"bytes copied{seen}": size(summary.copied_bytes),
    }
    if summary.unseen and not count:
        figures = {"calls": f"{summary.calls:,}", "copies": "unknown"}
    if step:
        top = tiles({"a step": duration(step.microseconds)} | figures) + step_sections.split(step)
        top += remark(sentence(step_words(step)))
    else:
        split = "".join(f'<li class="{part}">{part} <b>{duration(time)}</b></li>' for part, time in spent.items())
        top = tiles(figures | {"time in calls": duration(sum(spent.values()))})
        top += f'{bar(spent.items(), sum(spent.values()))}<ul class="legend">{split}</ul>'
    return f"<header><h1>phi trace</h1>{top}{notes(summary.notes())}</header>"


# The copies.


def _copies(summary: Summary) -> str:
    if not (sites := ranked(summary.copies)):
        return remark("There were none in what the trace could see." if summary.unseen else "No copies were recorded.")
    kinds = ", ".join(f"{text(kind)} <b>{size(nbytes)}</b>" for kind, nbytes in bytes_by_kind(sites).items())
    key = remark(f"By kind: {kinds}. Bytes are those of the whole trace, and times those of the step.") * bool(
        summary.step
    )
    key += remark(
        "A picture is a miniature of two dimensions of the largest copy. Its line starts at the dot and follows "
        "memory order. Hollow cells are skipped, and faint ones repeat an element."
    )
    rows = "\n".join(_copy_row(each, sites[0]) for each in sites[:MAX_COPY_ROWS])
    return f'{key}<ol class="copies">{rows}</ol>{left_out(len(sites) - MAX_COPY_ROWS, "smaller row")}'


def _copy_row(site: CopySite, first: CopySite) -> str:
    style, made = "copy" if site.by == "phi" else "torch", counted(site.count, "copy", "copies")
    if first.microseconds:
        amount = (
            f"<b>{duration(site.microseconds or 0)}</b>{bar([(style, site.microseconds or 0)], first.microseconds)}"
        )
        amount += f"<span>{text(percent(site.share))} of the step</span><span>{size(site.nbytes)}</span>"
    else:
        amount = f"<b>{size(site.nbytes)}</b>{bar([(style, site.nbytes)], first.nbytes)}"
    tags = "".join(f'<span class="tag">{text(each)}</span>' for each in (f"by {site.by}", site.kind.replace("_", " ")))
    return (
        f'<li><div class="amount">{amount}<span>{made}</span></div>'
        f'<div class="story"><h3>{text(site.op)}: {text(site.argument)} {tags}</h3>'
        f'<p class="caller">{place(site.caller, site.module)}</p>'
        f"<p>{code(f'{site.source.dtype} {site.source.dims}')}: {text(site.reason)}</p>"
        f"<p><b>To avoid it,</b> {text(site.advice)}</p></div>"
        f'<div class="change">{_change(site)}</div></li>'
    )


def _change(site: CopySite) -> str:
    """The user's tensor is always on the left, so the arrow of a write-back points to it."""
    if site.kind == TransformKind.WRITE_BACK:
        given, other, label, arrow = site.target, site.source, "kernel wrote", "←"
    else:
        given, other, label, arrow = site.source, site.target, "needs" if site.by == "phi" else "becomes", "→"
    fields = [name for name in ("place", "dtype", "dims") if getattr(given, name) != getattr(other, name)]
    reordered = given.dims == other.dims and not same_walk(given.dims, given.strides, other.strides)
    # A cast packs a view in passing, even for a kernel that would have taken its strides.
    strides_offend = reordered and (not fields or f"strides {given.strides}" in site.reason)
    if not fields and not strides_offend:
        return remark("The strides, dtype and place stay the same.")
    pictures = stride_pictures(given.dims, given.strides, other.strides) if strides_offend else ("", "")
    left, right = _figure("is", given, pictures[0], fields), _figure(label, other, pictures[1], fields)
    return f'{left}<span class="arrow">{arrow}</span>{right}'


def _figure(label: str, tensor: TensorRecord, picture: str, fields: Sequence[str]) -> str:
    values = "".join(f'<span class="value">{text(str(getattr(tensor, name)))}</span>' for name in fields)
    name = f" <b>{pattern_name(tensor.dims, tensor.strides)}</b>" if picture else ""
    strides = code(str(tensor.strides)) if picture else ""
    return f"<figure><figcaption>{label}{name}</figcaption>{picture}{strides}{values}</figure>"


# The tables.


def _call_sites(sites: Sequence[CallSite]) -> str:
    if not sites:
        return remark("No calls were recorded.")
    longest = sum(sites[0].microseconds.values())

    def row(site: CallSite) -> list[str]:
        spent = site.microseconds
        counts = {"fell back": site.fallbacks, "aliased": site.aliased_outputs}
        tags = "".join(f' <span class="tag">{count:,} {what}</span>' for what, count in counts.items() if count)
        total = f"<b>{duration(sum(spent.values()))}</b>{bar(spent.items(), longest)}"
        names = text(site.op), code(site.kernel) + tags, code(short_path(site.caller))
        return [total, f"{site.count:,}", *map(duration, spent.values()), *names]

    shown_rows = table(
        ["total", "calls", *Times._fields], ["op", "kernel", "called at"], map(row, sites[:MAX_TABLE_ROWS])
    )
    return shown_rows + left_out(len(sites) - MAX_TABLE_ROWS, "quicker call site")


def _compiles(summary: Summary) -> str:
    if not summary.compiles:
        return remark("Nothing was compiled.")

    def row(built: CompileRecord) -> list[str]:
        names = text(built.cause), text(built.what), code(built.kernel), code(short_path(built.caller))
        return [duration(built.microseconds), *names]

    shown = summary.compiles[:MAX_TABLE_ROWS]
    shown_rows = table(["time"], ["cause", "built", "kernel", "called at"], map(row, shown))
    loading = remark("Loading a compiler counts as compile time too, and has no row.")
    return shown_rows + left_out(summary.compile_count - len(shown), "compile") + loading


# The timeline, which page.js draws.


def _timeline(start_ns: int, events: Sequence[Event], torch_copies: Sequence[TorchCopy]) -> str:
    if not events and not torch_copies:
        return remark("The trace holds no events.")
    data = json.dumps(TimelineData(start_ns, events, torch_copies).fields(), separators=(",", ":"))
    data = data.replace("<", "\\u003c")  # or a name could end the script element
    names = {part: part for part in Times._fields} | ({"torch": "torch's copy"} if torch_copies else {})
    legend = "".join(f'<li class="{part}">{name}</li>' for part, name in names.items())
    return f"""<noscript>{remark("The timeline needs JavaScript.")}</noscript>
<div id="viewer" hidden>
<div class="controls"><ul class="legend">{legend}</ul>
<label><input type="checkbox" id="shorten" autocomplete="off"> Shorten long spans</label>
<span><button id="previous">Previous call</button><button id="next">Next call</button></span>
<span><button id="zoom-out" aria-label="Zoom out">&minus;</button><button id="zoom-in" aria-label="Zoom in">+</button>\
<button id="whole">All</button></span></div>
<div id="plot"><canvas tabindex="0" role="img" aria-label="The calls of each thread over time"></canvas></div>
<p class="remark"><output id="range"></output> Drag to pan. Scroll with Ctrl held, or pinch, to zoom. \
Click a call to keep its details, and double-click to zoom to it.</p>
<div id="selected" class="details" aria-live="polite" hidden></div><div id="tip" class="details" hidden></div>
</div>
<script type="application/json" id="data">{data}</script>"""
