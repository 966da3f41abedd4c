"""What `phi.patch` has swapped, what it has left, and why."""

import re
from dataclasses import dataclass

from phi.core.support.grouping import grouped
from phi.patching.swap import Kind


@dataclass(frozen=True)
class Item:
    """One layer that `patch` swapped or skipped."""

    name: str  # the module's path
    kind: Kind
    reason: str | None = None  # why it was skipped
    runs: str | None = None  # the op that runs in its place


@dataclass(frozen=True, repr=False)
class Report:
    """The layers that `patch` swapped, and those that it skipped. Print it for a summary."""

    patched: list[Item]
    skipped: list[Item]

    def __repr__(self) -> str:
        lines = [f"Patched {len(self.patched)}:" if self.patched else "Nothing to patch: the model is unchanged."]
        lines += _lines(self.patched)
        if self.skipped:
            lines += [f"Left alone {len(self.skipped)}:", *_lines(self.skipped)]
        if any(item.runs == "linear_cross_entropy" for item in self.patched):
            lines.append("In training with labels the model returns logits=None; pass keep_logits=True to keep them.")
        return "\n".join(lines)


def without_indices(path: str) -> str:
    """What the paths of a model's like layers have in common."""
    return re.sub(r"\b\d+\b", "*", path)


def _lines(items: list[Item]) -> list[str]:
    """One for the items that differ only in their indices."""
    lines = []
    groups = grouped(items, lambda item: (item.kind, without_indices(item.name), item.reason or item.runs))
    for (kind, pattern, outcome), like in groups.items():
        name = f"{pattern} ({len(like)})" if len(like) > 1 else like[0].name or "the model"
        lines.append(f"  {kind:<4}  {name}: {outcome}")
    return lines
