"""The page of flags, from their definitions."""

from phi.core.flags import Flags
from tools.markdown import paragraphs
from tools.reference import docstrings

_INTRODUCTION = """\
# Flags

A flag holds for the whole process. There are three ways to set one:

- `FLAGS_forbid_copies=1` in the environment, before phi is imported
- `phi.set_flags(forbid_copies=True)`
- `with phi.flags(forbid_copies=True):`, until the block ends

`phi.get_flags()` returns the current values."""


def page() -> str:
    described = docstrings.of_attributes(Flags)
    sections = (
        paragraphs(f"## `{name}`", f"Default: `{field.default!r}`", described[name])
        for name, field in sorted(Flags.model_fields.items())
    )
    return paragraphs(_INTRODUCTION, *sections)
