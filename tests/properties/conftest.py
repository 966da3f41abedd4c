"""At the end of a long run, say how many cases ran in all workers, and how to replay each that failed."""

import os
from collections import Counter

from tests.support import ROOT


def pytest_terminal_summary(terminalreporter):
    ran, replays = Counter(), []
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if outcome := dict(report.user_properties).get("fuzz"):
            test, count, failed = outcome
            ran[test] += count
            replays += failed
    for note in (ROOT / "build" / "fuzz").glob("worker*.txt") if os.environ.get("FUZZ_SECONDS") else ():
        replays.append(f"crashed: {note.read_text()}")
        note.unlink()
    if ran or replays:
        terminalreporter.section(f"{ran.total()} random cases, {len(replays)} failed")
        for line in [*(f"{test}: {count}" for test, count in ran.items()), *sorted(replays)]:
            terminalreporter.line(line)
