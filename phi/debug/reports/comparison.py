"""What a change did: two summaries side by side."""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from phi.core.errors import InvalidArgumentError
from phi.core.support.grouping import grouped
from phi.debug.reports import markup, step_sections
from phi.debug.reports.summary_text import step_words, subject, titled, unseen_notes, where
from phi.debug.summary import ROWS, CopySite, Summary
from phi.debug.text import Printable, columns, duration, size

# Of a module's name, what a change may alter in passing: the count of its like, its indices, and wrappers.
_PASSING = re.compile(r" \(.*|\b\d+\b|\*|\b(base_model\.model|module|_orig_mod|_\w+_wrapped_module)\.")
_NOISE = 0.002  # of a step; a row that has changed by less time than this is not listed for it


class Change(BaseModel):
    """Of the rows of one function in like modules, since an edit moves their lines. Pairs are before and after."""

    caller: str
    module: str | None
    what: str
    microseconds: tuple[float, float]
    nbytes: tuple[int, int] = (0, 0)
    counts: tuple[int, int] = (0, 0)


class Comparison(Printable, BaseModel):
    """Its figures are those of one step if both traces have timed one, and else of the whole traces."""

    names: tuple[str, str]
    before: Summary
    after: Summary
    copied_bytes: tuple[int, int]
    syncs: list[Change]
    copies: list[Change]
    lines: list[Change]
    notes: list[str]

    def text(self, rows: int = ROWS) -> str:
        lines = [f"{side}: {words}" for side, words in self._sides()]
        lines += ["", *columns([["before", "after", "change", ""], *self._totals()], right=range(3)), *self.notes]
        for title, changes, cells in self._tables():
            table = [[*cells(each), f"{each.what} at {where(each)}".removeprefix(" at ")] for each in changes[:rows]]
            lines += titled(title, changes, rows, columns(table, right=range(len(table[0]) - 1) if table else ()))
        return "\n".join(lines)

    def page(self) -> str:
        steps = [each.step for each in (self.before, self.after)]
        longest = max(each.microseconds if each else 0 for each in steps)
        sides = "".join(
            f"<h2>{side.title()}</h2>{markup.remark(markup.text(words))}"
            + (step_sections.split(step, longest) if step else "")
            for (side, words), step in zip(self._sides(), steps, strict=True)
        )
        totals = markup.table(["before", "after", "change"], [""], (list(map(markup.text, x)) for x in self._totals()))
        parts = [f"<header><h1>phi trace: what changed</h1>{sides}{markup.notes(self.notes)}</header>"]
        parts.append(markup.section("totals", "In all", totals))
        for title, changes, cells in self._tables():
            shown = changes[: markup.MAX_TABLE_ROWS]
            rows = [[*map(markup.text, (*cells(x), x.what)), markup.place(x.caller, x.module)] for x in shown]
            headings = ["before", "after", "change", "time"][: len(rows[0]) - 2 if rows else 0]
            body = markup.table(headings, ["what", "at"], rows) + markup.left_out(len(changes) - len(shown), "row")
            parts.append(markup.section(title.split()[0], title.capitalize(), body))
        return markup.document("phi trace: what changed", parts)

    def _sides(self) -> Iterator[tuple[str, str]]:
        for side, name, summary in zip(("before", "after"), self.names, (self.before, self.after), strict=True):
            yield side, f"{name}, {step_words(summary.step)}" if summary.step else name

    def _totals(self) -> Iterator[list[str]]:
        old, new = self.before.step, self.after.step
        if old and new:
            yield [*_times((old.microseconds, new.microseconds)), "the step"]
            for part in {**old.parts, **new.parts}:
                yield [*_times((old.parts.get(part, 0), new.parts.get(part, 0))), part]
        else:
            yield [*_changed((self.before.calls, self.after.calls), "{:,}".format), "calls"]
        yield [*_changed(self.copied_bytes, size), "copied, in what the traces could see" if self.notes else "copied"]

    def _tables(self) -> Iterator[tuple[str, list[Change], Callable[[Change], list[str]]]]:
        def of_a_copy(row: Change) -> list[str]:
            return _changed(row.nbytes, size) + _times(row.microseconds)[2:] * bool(
                self.before.step and self.after.step
            )

        yield "syncs that changed", self.syncs, lambda row: _changed(row.counts, "{:,}x".format)
        yield "copies that changed", self.copies, of_a_copy
        yield "memory-bound functions that changed", self.lines, lambda row: _times(row.microseconds)


def _changed(pair: tuple[Any, Any], spelled: Callable[[Any], str]) -> list[str]:
    before, after = pair
    change = "same" if after == before else "-+"[after > before] + spelled(abs(after - before))
    return [*(spelled(each) if each else "-" for each in pair), change]


def _times(pair: tuple[float, float]) -> list[str]:
    return _changed(pair, duration)


def compare(before: Summary, after: Summary, names: tuple[str, str] = ("A", "B")) -> Comparison:
    old, new = before.step, after.step
    notes = [f"{side}: {note}" for side, each in (("before", before), ("after", after)) for note in unseen_notes(each)]
    if (old is None) != (new is None):
        notes.append("only one is a trace of all copies with a timed step, so the two have not seen the same")
    if old and new and old.covers != new.covers and not (before.steps and after.steps):
        notes.append("a trace without an optimizer's step is timed whole, so the two may not cover the same work")
    if old and new and old.device != new.device:
        notes.append("the two ran on different devices")

    def bytes_of(row: CopySite) -> int:
        return (row.step_bytes or 0) if old and new else row.nbytes

    copies = _changes(before.copies, after.copies, lambda row: f"{subject(row)} ({row.kind})", bytes_of)
    syncs = _changes(old.syncs, new.syncs, lambda row: row.op) if old and new else []
    lines = _changes(old.lines, new.lines, lambda row: "") if old and new else []
    noise = _NOISE * max(old.microseconds, new.microseconds) if old and new else 0
    return Comparison(
        names=names,
        before=before,
        after=after,
        copied_bytes=(sum(map(bytes_of, before.copies)), sum(map(bytes_of, after.copies))),
        syncs=[each for each in syncs if each.counts[0] != each.counts[1]],
        copies=[each for each in copies if each.nbytes[0] != each.nbytes[1]],
        lines=[each for each in lines if _by(each.microseconds) > noise],
        notes=notes,
    )


def _by(pair: tuple[float, float]) -> float:
    return abs(pair[1] - pair[0])


def _changes(
    before: Sequence[Any],
    after: Sequence[Any],
    name: Callable[[Any], str],
    bytes_of: Callable[[Any], int] = lambda _: 0,
) -> list[Change]:
    def identity(row: Any) -> Hashable:
        file = re.split(r"[/\\]", row.caller.rpartition(":")[0] or row.caller)[-1]
        return file, getattr(row, "function", None), _PASSING.sub("", row.module or ""), name(row)

    sides, changes = (grouped(before, identity), grouped(after, identity)), []
    for key, (first, *_) in (sides[0] | sides[1]).items():
        old, new = (side.get(key, []) for side in sides)

        def sums(figure: Callable[[Any], Any], old: list[Any] = old, new: list[Any] = new) -> tuple[Any, Any]:
            return sum(map(figure, old)), sum(map(figure, new))

        times, counts = sums(lambda row: getattr(row, "microseconds", None) or 0), sums(lambda row: row.count)
        about = {"caller": first.caller, "module": first.module, "what": name(first) or first.function}
        changes.append(Change(**about, microseconds=times, nbytes=sums(bytes_of), counts=counts))
    return sorted(changes, key=lambda each: (-_by(each.microseconds), -_by(each.nbytes)))


def saved_summary(path: Path) -> Summary:
    """From a Chrome trace of `Trace.save`, or from what `phi trace --json` has printed."""
    how = "save one with `phi trace --all-copies --save NAME.json SCRIPT`"
    try:
        stored = json.loads(path.expanduser().read_bytes())
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise InvalidArgumentError(f"{path} is not JSON; {how}") from None
    if isinstance(stored, dict) and "traceEvents" in stored:
        if "summary" not in stored:
            raise InvalidArgumentError(
                f"{path} is a timeline without a summary, as from an older phi or a profiler; {how}"
            )
        stored = stored["summary"]
    try:
        return Summary.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "the whole"
        raise InvalidArgumentError(f"{path} is not a trace of phi's ({field}: {problem['msg']}); {how}") from None
