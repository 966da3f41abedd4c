"""What the pages have in common. Users' text goes in through `text` and `code` alone."""

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from importlib import resources

from phi.debug.text import counted, short_path, visible

MAX_TABLE_ROWS = 100


def document(title: str, parts: Iterable[str]) -> str:
    """One page that loads nothing, and runs no script but its own."""
    style, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8") for name in ("page.css", "page.js")
    )
    policy = f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}"
    body = "\n".join(filter(None, parts))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{text(title)}</title>
<style>{style}</style>
</head>
<body>
{body}
<script>{script}</script>
</body>
</html>
"""


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def text(words: str) -> str:
    return html.escape(visible(words))


def sentence(words: str) -> str:
    return f"{text(words[:1].upper() + words[1:])}." if words else ""


def code(words: str) -> str:
    return f"<code>{text(words)}</code>"


def place(caller: str, module: str | None) -> str:
    return code(short_path(caller)) + f'<span class="module">{code(module or "")}</span>' * bool(module)


def remark(markup: str) -> str:
    return f'<p class="remark">{markup}</p>'


def notes(sentences: Iterable[str]) -> str:
    return "".join(f'<p class="note">{sentence(each)}</p>' for each in sentences)


def tiles(figures: dict[str, str]) -> str:
    cells = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())
    return f'<dl class="totals">{cells}</dl>'


def section(name: str, title: str, body: str) -> str:
    return f'<section id="{name}"><h2>{title}</h2>\n{body}</section>' if body else ""


def left_out(count: int, singular: str) -> str:
    return remark(f"Left out: {counted(count, singular)}.") if count > 0 else ""


def bar(amounts: Iterable[tuple[str, float]], whole: float) -> str:
    """In SVG, since the page's policy allows no style attributes."""
    boxes, left = [], 0.0
    for style, amount in amounts:
        share = 100 * amount / (whole or 1)
        boxes.append(f'<rect class="{style}" x="{left:.2f}%" width="{share:.2f}%" height="100%"/>')
        left += share
    return f'<svg class="bar" aria-hidden="true">{"".join(boxes)}</svg>'


def table(numbers: Sequence[str], words: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Each row's cells are HTML: first those under the headings `numbers`, then those under `words`."""

    def line(tag: str, cells: Sequence[str]) -> str:
        styles = [' class="number"'] * len(numbers) + [""] * len(words)
        return f"<tr>{''.join(f'<{tag}{style}>{cell}</{tag}>' for style, cell in zip(styles, cells, strict=True))}</tr>"

    head, body = line("th", [*numbers, *words]), "\n".join(line("td", row) for row in rows)
    whole = f'<div class="scrolls" tabindex="0"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'
    return whole if body else ""
