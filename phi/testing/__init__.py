"""Check and time any registered kernel, with no tests to write."""

from phi.testing.bench_report import Benchmark
from phi.testing.benchmark import bench
from phi.testing.checking import check, check_call
from phi.testing.report import Failure, Report
from phi.testing.samples import Sample

__all__ = ["Benchmark", "Failure", "Report", "Sample", "bench", "check", "check_call"]
