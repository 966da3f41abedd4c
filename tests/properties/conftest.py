"""At the end of a long run, say how many cases ran in all workers, and how to replay each that failed."""

import functools
from collections import Counter

import pytest

from tests.properties.fuzzing import NOTES, SECONDS, run_seeds


@pytest.fixture
def fuzz(request):
    """`fuzz(check, fixed_seeds)`. The tests that ask for it share a long run's time."""
    return functools.partial(run_seeds, request.node)


def pytest_terminal_summary(terminalreporter, config):
    if not SECONDS or hasattr(config, "workerinput"):
        return
    ran, replays = Counter(), []
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if outcome := dict(report.user_properties).get("fuzz"):
            test, count, failed = outcome
            ran[test] += count
            replays += failed
    for note in NOTES.glob("worker*.txt"):  # from workers that crashed
        replays += note.read_text().splitlines()
        note.unlink()
    terminalreporter.section(f"{ran.total()} random cases, {len(replays)} failed")
    for line in [*(f"{test}: {count}" for test, count in ran.items()), *sorted(replays)]:
        terminalreporter.line(line)
