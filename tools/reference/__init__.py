"""The generated pages of docs/reference. `make docs` writes them.

They hold only what phi's own source declares, so they are the same on every machine and with any version of torch.
"""

from pathlib import Path

from tools.reference import api, command, flags, ops

FOLDER = Path(__file__).parents[2] / "docs" / "reference"
_NOTE = "<!-- `make docs` writes this page from the code. To change it, change the code or tools/reference/{}.py. -->"


def pages() -> dict[Path, str]:
    texts = {"api": api.page(), "command": command.page(), "flags": flags.page(), "ops": ops.page()}
    return {FOLDER / f"{name}.md": f"{_NOTE.format(name)}\n\n{text.strip()}\n" for name, text in texts.items()}
