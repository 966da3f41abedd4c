"""Check and time any kernel or function, with no tests to write."""

from phi.core.support.moved import keep_names
from phi.testing.calls.samples import Sample
from phi.testing.checker.checking import check, check_call
from phi.testing.checker.report import Accuracy, Failure, Report
from phi.testing.timer.bench_report import Benchmark
from phi.testing.timer.benchmark import bench
from phi.testing.timer.sweep_report import Sweep
from phi.testing.timer.sweeping import sweep

keep_names(
    {
        "testing.samples": "testing.calls.samples",
        **{f"testing.{name}": f"testing.checker.{name}" for name in ("checking", "guarded", "report")},
        **{f"testing.{name}": f"testing.timer.{name}" for name in ("bench_report", "benchmark", "timing")},
    }
)

__all__ = ["Accuracy", "Benchmark", "Failure", "Report", "Sample", "Sweep", "bench", "check", "check_call", "sweep"]
