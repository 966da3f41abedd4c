"""At the end of a long run, say how many cases ran in all workers, and how to replay each that failed."""

import os
from collections import Counter

from tests.support import ROOT


def pytest_terminal_summary(terminalreporter, config):
    if not os.environ.get("FUZZ_SECONDS") or hasattr(config, "workerinput"):
        return
    ran, replays = Counter(), []
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if outcome := dict(report.user_properties).get("fuzz"):
            test, count, failed = outcome
            ran[test] += count
            replays += failed
    for note in (ROOT / "build" / "fuzz").glob("worker*.txt"):  # from workers that crashed
        replays += note.read_text().splitlines()
        note.unlink()
    terminalreporter.section(f"{ran.total()} random cases, {len(replays)} failed")
    for line in [*(f"{test}: {count}" for test, count in ran.items()), *sorted(replays)]:
        terminalreporter.line(line)
