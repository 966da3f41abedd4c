"""The README's chart, as SVG. It is printed directly, so that the same runs always give the same file."""

from collections.abc import Iterator, Mapping
from html import escape

from tools.bench.results import Results
from tools.bench.targets import CLIPPED, RADAM, STEP, TRAINING, Ratio

_PEER, _COMPILED = "`?torch(?!'s|.compile)", "torch.compile"
_VIEWS = "Views .*bfloat16: "
# For each run: the heading, and each row's label with the pattern of its race.
_ROWS = {
    "h100": (
        "NVIDIA H100, forward and backward",
        {
            "a whole step of Llama-1B": TRAINING + "Llama.*2,048$",
            "a whole step of Qwen3-0.6B": TRAINING + "Qwen.*2,048$",
            "RMS norm": "Layers: RMS norm.* 4,096$",
            "layer norm": "Layers: layer norm.* 4,096$",
            "cross-entropy": "Layers: cross",
            "RoPE": "Layers: RoPE",
            "SwiGLU": "Layers: SwiGLU",
        },
    ),
    "h200": (
        "NVIDIA H200",
        {
            "AdamW step, GPT-2": STEP + "GPT",
            "AdamW step, ResNet-50": STEP + r"ResNet-50 \(",
            "the same with clipping": CLIPPED + r"ResNet-50 \(",
            "RAdam step, GPT-2": RADAM + "GPT",
            "dropout(gelu(x + b)) and its backward": "Dropout, forward and backward: .*bfloat16",
            "gradients of x * row": _VIEWS + "`multiply_grad`, `y` a row, `dout` dense",
            "x + d.T": _VIEWS + r"`x \+ d\.T",
            "x + d": _VIEWS + r"`x \+ d`",
            "x + d on 1,024 elements, host time": "Host time of one `add`",
        },
    ),
    "xeon": (
        "16 Xeon cores",
        {
            "AdamW step, GPT-2": STEP + "GPT",
            "RAdam step, GPT-2": RADAM + "GPT",
            "x + d.T": r"Views .*: `x \+ d\.T.*threads",
        },
    ),
}
_PEERS = {  # each one's colour, its legend and where that starts
    _PEER: ("#2563eb", "torch, fused where it can be", 290),
    _COMPILED: ("#f59e0b", "torch.compile", 520),
    "Liger": ("#059669", "Liger", 660),
}
_WIDTH, _LEFT, _LONGEST_BAR, _BAR, _GAP = 780, 290, 430, 14, 8


def chart(runs: Mapping[str, Results]) -> str:
    groups = {heading: dict(_speeds(runs[name], rows)) for name, (heading, rows) in _ROWS.items()}
    scale = _LONGEST_BAR / max(speed for rows in groups.values() for row in rows.values() for speed in row.values())
    shapes = [_text(16, 26, "phi's speed, against", 'font-weight="bold" font-size="16"')]
    for colour, legend, left in _PEERS.values():
        shapes += _bar(left, 14, _BAR, colour, legend)
    y = 44
    for heading, rows in groups.items():
        shapes.append(_text(16, y + _BAR, heading, 'font-weight="bold"'))
        y += _BAR + _GAP
        for label, speeds in rows.items():
            shapes.append(_text(_LEFT - 10, y + _BAR * len(speeds) / 2 + 4, label, 'text-anchor="end"'))
            for peer, speed in speeds.items():
                shapes += _bar(_LEFT, y, scale * speed, _PEERS[peer][0], f"{speed:.2f}x", _LEFT + scale)
                y += _BAR
            y += _GAP
    shapes.append(f'<path d="M{_LEFT + scale:.0f} 58V{y}" stroke="#111" stroke-dasharray="3 3"/>')
    shapes.append(_text(_LEFT + scale, y + _BAR, "the peer", 'text-anchor="middle"'))
    size, font = f'width="{_WIDTH}" height="{y + 2 * _BAR}"', 'font-family="sans-serif" font-size="13" fill="#111"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', f'<rect {size} rx="8" fill="#fff"/>'
    return "\n".join((*opening, *shapes, "</svg>\n"))


def _speeds(results: Results, rows: Mapping[str, str]) -> Iterator[tuple[str, dict[str, float]]]:
    """Of phi's first contestant in each race."""
    for label, race in rows.items():
        found = {peer: next(Ratio(race, peer).speeds(results), None) for peer in _PEERS}
        if found[_PEER] is None:
            raise LookupError(f"the run on {results.machine} has no race for the chart's row {label!r}")
        yield label, {peer: speed for peer, speed in found.items() if speed is not None}


def _bar(x: float, y: float, length: float, colour: str, label: str, label_from: float = 0) -> list[str]:
    bar = f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="{_BAR - 1}" rx="2" fill="{colour}"/>'
    return [bar, _text(max(x + length, label_from) + 6, y + _BAR - 3, label)]


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'
