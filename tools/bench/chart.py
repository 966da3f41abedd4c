"""The README's chart of whole steps, as SVG. It is printed directly, so that one run always gives the same file."""

from collections.abc import Iterator
from html import escape

from tools.bench.results import Race, Results

_JOBS = ".*, 4 x 2,048(, LoRA)?$"
# Each one's heading, races, unit, factor and decimals, and where its bars start.
_PANELS = (
    ("time of a step", "A training step: ", "ms", 1e-3, 0, 230),
    ("peak memory", "Its peak memory: ", "GiB", 1, 1, 550),
)
_WIDTH, _TOP, _LONGEST_BAR, _BAR, _GAP = 800, 66, 175, 17, 14
_OURS, _THEIRS = "#2563eb", "#b6bdc9"


def chart(results: Results) -> str:
    title = f"A training step in bfloat16, on an {results.machine}. Shorter is better."
    shapes, bottom = [_text(16, 26, title, 'font-weight="bold" font-size="15"')], _TOP
    for heading, table, unit, factor, digits, left in _PANELS:
        races, bottom = results.matching(table + _JOBS), _TOP
        scale = _LONGEST_BAR / max(each.median for race in races for each in race.timings)
        shapes.append(_text(left, _TOP - 10, heading, 'font-weight="bold"'))
        for race in races:
            shapes += _labels(race, bottom) if left == _PANELS[0][-1] else ()
            for each in race.timings:
                length, colour = scale * each.median, _OURS if each.name == "phi" else _THEIRS
                shapes.append(f'<rect x="{left}" y="{bottom}" width="{length:.0f}" height="14" fill="{colour}"/>')
                shapes.append(_text(left + length + 6, bottom + 12, f"{factor * each.median:.{digits}f} {unit}"))
                bottom += _BAR
            bottom += _GAP
    size, font = f'width="{_WIDTH}" height="{bottom}"', 'font-family="sans-serif" font-size="13" fill="#111"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', f'<rect {size} rx="8" fill="#fff"/>'
    return "\n".join((*opening, *shapes, "</svg>\n"))


def _labels(race: Race, top: int) -> Iterator[str]:
    for line, part in enumerate(race.title.split(", ")):
        yield _text(16, top + 12 + _BAR * line, part, 'font-weight="bold"' * (line != 1))
    for line, each in enumerate(race.timings):
        yield _text(_PANELS[0][-1] - 8, top + 12 + _BAR * line, each.name, 'text-anchor="end"')


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'
