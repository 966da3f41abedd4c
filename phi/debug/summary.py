"""A trace's totals, ranked: as a model, and as text."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from phi.debug.records import TensorRecord
from phi.debug.tally import Calls, Copies, CopyKey, Tally
from phi.debug.text import Printable, columns, counted, duration, short_path, size
from phi.registry.define.kernel import Kernel
from phi.registry.observe.event import Times

ROWS = 8


class CopySite(BaseModel):
    """The copies of one argument at one line. `reason`, `advice`, `source` and `target` are those of the largest."""

    caller: str
    by: str
    op: str
    argument: str
    kind: str
    forward_caller: str | None = None
    count: int
    nbytes: int
    reason: str
    advice: str
    source: TensorRecord
    target: TensorRecord


class CallSite(BaseModel):
    caller: str
    op: str
    kernel: str
    backend: str
    count: int
    fallbacks: int
    aliased_outputs: int
    microseconds: dict[str, float]


class CompileRecord(BaseModel):
    caller: str
    kernel: str
    what: str
    cause: str
    microseconds: float


class Summary(Printable, BaseModel):
    """It covers every call, the dropped ones too. `copies` are ranked by bytes, and `call_sites` by time."""

    calls: int
    dropped_calls: int
    dropped_torch_copies: int
    gpu_is_timed: bool
    microseconds: dict[str, float]
    copied_bytes: int
    copies: list[CopySite]
    call_sites: list[CallSite]
    compile_count: int
    compiles: list[CompileRecord]

    def text(self, rows: int = ROWS) -> str:
        """With at most so many rows in each table."""
        made = counted(sum(each.count for each in self.copies), "copy", "copies")
        parts = ", ".join(f"{part} {duration(spent)}" for part, spent in self.microseconds.items() if spent)
        lines = [f"{counted(self.calls, 'call')}, {made} of {size(self.copied_bytes)} in all"]
        lines += [f"time: {parts}"] * bool(parts) + self.notes()
        for title, total, table in (
            ("copies, by bytes written", len(self.copies), self._copy_lines(self.copies[:rows])),
            ("calls, by time", len(self.call_sites), self._call_lines(self.call_sites[:rows])),
            ("compiles", self.compile_count, self._compile_lines(self.compiles[:rows])),
        ):
            if total:
                lines += ["", title, *table] + [f"  and {total - rows:,} more"] * (total > rows)
        return "\n".join(lines)

    def notes(self) -> list[str]:
        """What a reader of the figures must know."""
        notes = []
        if not self.gpu_is_timed and any(each.backend == "GPU" for each in self.call_sites):
            notes.append("GPU times are those of the launches; trace with time_gpu to wait for the GPU")
        dropped = [counted(self.dropped_calls, "call")] * bool(self.dropped_calls)
        dropped += [f"{self.dropped_torch_copies:,} of torch's copies"] * bool(self.dropped_torch_copies)
        if dropped:
            notes.append(f"the trace was full and dropped the last {' and '.join(dropped)}; these totals include them")
        return notes

    @staticmethod
    def _copy_lines(sites: Sequence[CopySite]) -> Iterator[str]:
        heads = [
            [size(each.nbytes), f"{each.count:,}x", short_path(each.caller), f"{_subject(each)} ({each.kind})"]
            for each in sites
        ]
        for head, each in zip(columns(heads, right=(0, 1)), sites, strict=True):
            yield head
            yield f"      {each.source.dtype} {each.source.dims}: {each.reason}"
            yield f"      to avoid it, {each.advice}"

    @staticmethod
    def _call_lines(sites: Sequence[CallSite]) -> list[str]:
        rows = [["calls", *Times._fields, "on", "at"]]
        for each in sites:
            remarks = [f"{each.fallbacks:,} fell back"] * bool(each.fallbacks)
            remarks += [f"{each.aliased_outputs:,} aliased"] * bool(each.aliased_outputs)
            kernel = each.kernel + f" ({', '.join(remarks)})" * bool(remarks)
            rows.append(
                [f"{each.count:,}", *map(duration, each.microseconds.values()), kernel, short_path(each.caller)]
            )
        return columns(rows, right=range(5))

    @staticmethod
    def _compile_lines(compiles: Sequence[CompileRecord]) -> list[str]:
        rows = [[duration(each.microseconds), each.kernel, short_path(each.caller), each.cause] for each in compiles]
        return columns(rows, right=(0,))


def _subject(site: CopySite) -> str:
    return f"{site.op}: {site.argument}" if site.by == "phi" else f"torch's {site.op}"


def summarise(tally: Tally, dropped_calls: int, dropped_torch_copies: int, gpu_is_timed: bool) -> Summary:
    copies = sorted((_copy_site(*item) for item in tally.copies.items()), key=lambda each: -each.nbytes)
    sites = [_call_site(*key, row) for key, row in tally.calls.items()]
    compiles = [CompileRecord(caller=line, kernel=by.name, **each._asdict()) for line, by, each in tally.compiles]
    return Summary(
        calls=sum(each.count for each in sites),
        dropped_calls=dropped_calls,
        dropped_torch_copies=dropped_torch_copies,
        gpu_is_timed=gpu_is_timed,
        microseconds={part: sum(each.microseconds[part] for each in sites) for part in Times._fields},
        copied_bytes=sum(each.nbytes for each in copies),
        copies=copies,
        call_sites=sorted(sites, key=lambda each: -sum(each.microseconds.values())),
        compile_count=tally.compile_count,
        compiles=sorted(compiles, key=lambda each: -each.microseconds),
    )


def _copy_site(key: CopyKey, row: Copies) -> CopySite:
    copy = row.largest
    name = getattr(copy, "argument", key.argument)
    return CopySite(
        **key._asdict(),
        count=row.count,
        nbytes=row.nbytes,
        reason=copy.reason if name == key.argument else f"{name}: {copy.reason}",
        advice=copy.advice,
        source=TensorRecord.of(copy.source),
        target=TensorRecord.of(copy.target),
    )


def _call_site(caller: str, kernel: Kernel, row: Calls) -> CallSite:
    return CallSite(
        caller=caller,
        op=kernel.op,
        kernel=kernel.name,
        backend=kernel.backend,
        count=row.count,
        fallbacks=row.fallbacks,
        aliased_outputs=row.aliased,
        microseconds={part: row.nanoseconds[part] / 1e3 for part in Times._fields},
    )
