"""A trace's totals, ranked: as a model, and as text."""

from collections.abc import Mapping

from pydantic import BaseModel

from phi.debug.records import TensorRecord
from phi.debug.reports.summary_text import summary_text, unseen_notes
from phi.debug.step.report import Step, Timing, Unseen, module_name
from phi.debug.tally import Calls, Copies, CopyKey, Tally
from phi.debug.text import GainsFields, Printable, counted
from phi.debug.watching.unseen import ADVICE
from phi.registry.define.kernel import Kernel
from phi.registry.observe.event import Times

ROWS = 8


class CopySite(GainsFields, BaseModel):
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
    # Only a trace of all copies has these. The last three are of the step that was timed.
    module: str | None = None
    function: str | None = None
    step_bytes: int | None = None
    microseconds: float | None = None
    share: float | None = None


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


class Summary(GainsFields, Printable, BaseModel):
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
    steps: int = 0  # this and the next only in a trace of all copies
    step: Step | None = None
    unseen: list[Unseen] = []

    def text(self, rows: int = ROWS) -> str:
        """With at most so many rows in each table."""
        return summary_text(self, rows)

    def notes(self) -> list[str]:
        """What a reader of the figures must know."""
        notes = []
        if not (self.gpu_is_timed or self.step) and any(each.backend == "GPU" for each in self.call_sites):
            notes.append("GPU times are those of the launches; trace with time_gpu to wait for the GPU")
        dropped = [counted(self.dropped_calls, "call")] * bool(self.dropped_calls)
        dropped += [f"{self.dropped_torch_copies:,} of torch's copies"] * bool(self.dropped_torch_copies)
        if dropped:
            notes.append(f"the trace was full and dropped the last {' and '.join(dropped)}; these totals include them")
        return notes + unseen_notes(self)


def summarise(
    tally: Tally,
    dropped_calls: int,
    dropped_torch_copies: int,
    gpu_is_timed: bool,
    unseen: Mapping[tuple[str, str], int],
    timing: Timing | None,
    is_being_timed: bool,
) -> Summary:
    waits = [Unseen(what="the step's times, which come when the block ends", caller=None, count=1)] * is_being_timed
    timing = timing or Timing(0, None, {}, waits)
    copies = sorted((_copy_site(*item, timing) for item in tally.copies.items()), key=lambda each: -each.nbytes)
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
        steps=timing.steps,
        step=timing.step,
        unseen=[Unseen(what=x, caller=line, count=n, advice=ADVICE.get(x)) for (x, line), n in unseen.items()]
        + timing.unseen,
    )


def _copy_site(key: CopyKey, row: Copies, timing: Timing) -> CopySite:
    copy, step = row.largest, timing.step
    time, nbytes = timing.copies.get(key, (0.0, 0))
    name = getattr(copy, "argument", key.argument)
    return CopySite(
        **key._asdict(),
        count=row.count,
        nbytes=row.nbytes,
        reason=copy.reason if name == key.argument else f"{name}: {copy.reason}",
        advice=copy.advice,
        source=TensorRecord.of(copy.source),
        target=TensorRecord.of(copy.target),
        module=module_name(key.like, row.modules),
        function=row.function,
        step_bytes=nbytes if step else None,
        microseconds=time if step else None,
        share=time / step.microseconds if step else None,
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
