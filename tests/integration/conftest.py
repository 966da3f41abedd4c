"""phi inside other libraries. Run with `make integration`; no test needs the network."""

import os
from unittest import mock

import pytest

from tests.integration.ranks import Ranks


def pytest_terminal_summary(terminalreporter):
    """What a worker prints is lost."""
    for outcome in ("passed", "failed"):
        for report in terminalreporter.stats.get(outcome, ()):
            if summary := dict(report.user_properties).get("summary"):
                terminalreporter.write_line(summary)


@pytest.fixture(scope="session")
def on_two_ranks(tmp_path_factory):
    """Calls a module's function on both ranks, and returns both results."""
    ranks = Ranks(lambda: tmp_path_factory.mktemp("ranks") / "rendezvous")
    yield ranks.call
    ranks.stop()


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps the first precision that it is given for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    with mock.patch.dict(os.environ):  # where transformers 4 puts it
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
