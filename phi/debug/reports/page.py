"""A trace as one self-contained HTML page."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import TYPE_CHECKING

from phi.core.strides import same_walk
from phi.debug.records import TensorRecord
from phi.debug.reports.stride_picture import pattern_name, stride_pictures
from phi.debug.reports.timeline_data import TimelineData
from phi.debug.summary import CallSite, CompileRecord, CopySite, Summary
from phi.debug.text import counted, duration, short_path, size, visible
from phi.debug.torch_copies import TorchCopy
from phi.registry.observe.event import Event, Times
from phi.registry.plan.route import TransformKind

if TYPE_CHECKING:
    from phi.debug.trace import Trace

MAX_COPY_ROWS = 50
MAX_TABLE_ROWS = 100


def page(trace: "Trace") -> str:
    summary, events, torch_copies = trace.summary(), list(trace.events), list(trace.torch_copies)
    style, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8") for name in ("page.css", "page.js")
    )
    policy = f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>phi trace: {counted(summary.calls, "call")}</title>
<style>{style}</style>
</head>
<body>
{_totals(summary)}
{_section("timeline", "Timeline", _timeline(trace.start_ns, events, torch_copies))}
{_section("copies", "Copies, by bytes written", _copies(summary.copies))}
{_section("calls", "Call sites, by time", _call_sites(summary.call_sites))}
{_section("compiles", "Compiles", _compiles(summary))}
<script>{script}</script>
</body>
</html>
"""


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _text(text: str) -> str:
    return html.escape(visible(text))


def _code(text: str) -> str:
    return f"<code>{_text(text)}</code>"


def _remark(text: str) -> str:
    return f'<p class="remark">{text}</p>'


def _section(name: str, title: str, body: str) -> str:
    return f'<section id="{name}"><h2>{title}</h2>\n{body}</section>'


def _left_out(count: int, singular: str) -> str:
    return _remark(f"Left out: {counted(count, singular)}.") if count > 0 else ""


def _bar(amounts: Iterable[tuple[str, float]], whole: float) -> str:
    """In SVG, since the page's policy allows no style attributes."""
    boxes, left = [], 0.0
    for style, amount in amounts:
        share = 100 * amount / (whole or 1)
        boxes.append(f'<rect class="{style}" x="{left:.2f}%" width="{share:.2f}%" height="100%"/>')
        left += share
    return f'<svg class="bar" aria-hidden="true">{"".join(boxes)}</svg>'


def _totals(summary: Summary) -> str:
    spent = summary.microseconds
    figures = {
        "calls": f"{summary.calls:,}",
        "copies": f"{sum(each.count for each in summary.copies):,}",
        "bytes copied": size(summary.copied_bytes),
        "time in calls": duration(sum(spent.values())),
    }
    tiles = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())
    split = "".join(f'<li class="{part}">{part} <b>{duration(time)}</b></li>' for part, time in spent.items())
    notes = "".join(f'<p class="note">{_text(note[:1].upper() + note[1:])}.</p>' for note in summary.notes())
    return (
        f'<header><h1>phi trace</h1><dl class="totals">{tiles}</dl>'
        f'{_bar(spent.items(), sum(spent.values()))}<ul class="legend">{split}</ul>{notes}</header>'
    )


# The copies.


def _copies(sites: Sequence[CopySite]) -> str:
    if not sites:
        return _remark("No copies were recorded.")
    key = _remark(
        "A picture is a miniature of two dimensions of the largest copy. Its line starts at the dot and follows "
        "memory order. Hollow cells are skipped, and faint ones repeat an element."
    )
    rows = "\n".join(_copy_row(each, sites[0].nbytes) for each in sites[:MAX_COPY_ROWS])
    return f'{key}<ol class="copies">{rows}</ol>{_left_out(len(sites) - MAX_COPY_ROWS, "smaller row")}'


def _copy_row(site: CopySite, most_bytes: int) -> str:
    tags = "".join(f'<span class="tag">{_text(each)}</span>' for each in (f"by {site.by}", site.kind.replace("_", " ")))
    return (
        f'<li><div class="amount"><b>{size(site.nbytes)}</b>'
        f"{_bar([('copy' if site.by == 'phi' else 'torch', site.nbytes)], most_bytes)}"
        f"<span>{counted(site.count, 'copy', 'copies')}</span></div>"
        f'<div class="story"><h3>{_text(site.op)}: {_text(site.argument)} {tags}</h3>'
        f'<p class="caller">{_code(short_path(site.caller))}</p>'
        f"<p>{_code(f'{site.source.dtype} {site.source.dims}')}: {_text(site.reason)}</p>"
        f"<p><b>To avoid it,</b> {_text(site.advice)}</p></div>"
        f'<div class="change">{_change(site)}</div></li>'
    )


def _change(site: CopySite) -> str:
    """The user's tensor is always on the left, so the arrow of a write-back points to it."""
    if site.kind == TransformKind.WRITE_BACK:
        given, other, label, arrow = site.target, site.source, "kernel wrote", "←"
    else:
        given, other, label, arrow = site.source, site.target, "needs" if site.by == "phi" else "becomes", "→"
    fields = [name for name in ("place", "dtype") if getattr(given, name) != getattr(other, name)]
    reordered = given.dims == other.dims and not same_walk(given.dims, given.strides, other.strides)
    # A cast packs a view in passing, even for a kernel that would have taken its strides.
    strides_offend = reordered and (not fields or f"strides {given.strides}" in site.reason)
    if not fields and not strides_offend:
        return _remark("The strides, dtype and place stay the same.")
    pictures = stride_pictures(given.dims, given.strides, other.strides) if strides_offend else ("", "")
    left, right = _figure("is", given, pictures[0], fields), _figure(label, other, pictures[1], fields)
    return f'{left}<span class="arrow">{arrow}</span>{right}'


def _figure(label: str, tensor: TensorRecord, picture: str, fields: Sequence[str]) -> str:
    values = "".join(f'<span class="value">{_text(getattr(tensor, name))}</span>' for name in fields)
    name = f" <b>{pattern_name(tensor.dims, tensor.strides)}</b>" if picture else ""
    strides = _code(str(tensor.strides)) if picture else ""
    return f"<figure><figcaption>{label}{name}</figcaption>{picture}{strides}{values}</figure>"


# The tables.


def _table(numbers: Sequence[str], words: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Each row's cells are HTML: first those under the headings `numbers`, then those under `words`."""

    def line(tag: str, cells: Sequence[str]) -> str:
        styles = [' class="number"'] * len(numbers) + [""] * len(words)
        return f"<tr>{''.join(f'<{tag}{style}>{cell}</{tag}>' for style, cell in zip(styles, cells, strict=True))}</tr>"

    head, body = line("th", [*numbers, *words]), "\n".join(line("td", row) for row in rows)
    return f'<div class="scrolls" tabindex="0"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _call_sites(sites: Sequence[CallSite]) -> str:
    if not sites:
        return _remark("No calls were recorded.")
    longest = sum(sites[0].microseconds.values())

    def row(site: CallSite) -> list[str]:
        spent = site.microseconds
        counts = {"fell back": site.fallbacks, "aliased": site.aliased_outputs}
        tags = "".join(f' <span class="tag">{count:,} {what}</span>' for what, count in counts.items() if count)
        total = f"<b>{duration(sum(spent.values()))}</b>{_bar(spent.items(), longest)}"
        names = _text(site.op), _code(site.kernel) + tags, _code(short_path(site.caller))
        return [total, f"{site.count:,}", *map(duration, spent.values()), *names]

    table = _table(["total", "calls", *Times._fields], ["op", "kernel", "called at"], map(row, sites[:MAX_TABLE_ROWS]))
    return table + _left_out(len(sites) - MAX_TABLE_ROWS, "quicker call site")


def _compiles(summary: Summary) -> str:
    if not summary.compiles:
        return _remark("Nothing was compiled.")

    def row(built: CompileRecord) -> list[str]:
        names = _text(built.cause), _text(built.what), _code(built.kernel), _code(short_path(built.caller))
        return [duration(built.microseconds), *names]

    shown = summary.compiles[:MAX_TABLE_ROWS]
    table = _table(["time"], ["cause", "built", "kernel", "called at"], map(row, shown))
    loading = _remark("Loading a compiler counts as compile time too, and has no row.")
    return table + _left_out(summary.compile_count - len(shown), "compile") + loading


# The timeline, which page.js draws.


def _timeline(start_ns: int, events: Sequence[Event], torch_copies: Sequence[TorchCopy]) -> str:
    if not events and not torch_copies:
        return _remark("The trace holds no events.")
    data = json.dumps(TimelineData(start_ns, events, torch_copies).fields(), separators=(",", ":"))
    data = data.replace("<", "\\u003c")  # or a name could end the script element
    names = {part: part for part in Times._fields} | ({"torch": "torch's copy"} if torch_copies else {})
    legend = "".join(f'<li class="{part}">{name}</li>' for part, name in names.items())
    return f"""<noscript>{_remark("The timeline needs JavaScript.")}</noscript>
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
