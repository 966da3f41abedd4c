"""For tests of the checker: the kinds of fault, and what holds of every report."""

import pytest

WRONG, UNWRITTEN, RAISES = "wrong values", "leaves an output unwritten", "raises"
OUT_OF_BOUNDS, INPUT_WRITTEN = "writes out of bounds", "writes to an input"
UNREPEATABLE, SECOND_PASS = "differs from run to run", "differs in a second backward pass"
NARROWED = "rounds a float32 input"


def slow_but(cases, *quick):
    return [pytest.param(each, marks=[pytest.mark.slow] * (each not in quick)) for each in cases]


def assert_clean(report):
    assert (report.status, report.warnings) == ("passed", []), report


def caught(faults, kind, case, **scope):
    """The fault of this kind. Its smallest case has the words `case`, and its code raises."""
    fault = next((each for each in faults if each.kind == kind), None)
    assert fault is not None, faults
    assert case in fault.case, fault
    with pytest.raises(AssertionError):
        exec(fault.code, scope)
    return fault
