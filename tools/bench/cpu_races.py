"""What the CPU suites share: thread counts, instruction sets, and the length of a sample."""

from collections.abc import Iterator, Mapping

import torch

from phi.kernels.cpu.isa import AVX2, AVX512, BASELINE, can_use
from phi.testing.timer.timing import PreparedWork, Timing, Work, cpu_clock, race

_ELEMENTS_PER_SAMPLE = 1 << 22  # for each thread: a few milliseconds


def instruction_sets() -> list[str]:
    return [isa.name for isa in (AVX512, AVX2) if can_use(isa) is True] or [BASELINE.name]


def under_each_set(work: Work) -> dict[str, Work]:
    return {f"phi {name}": PreparedWork(work, {"cpu_isa": name}) for name in instruction_sets()}


def thread_counts() -> Iterator[str]:
    """Set one thread and then all of them, and yield a label for each."""
    everything = torch.get_num_threads()
    try:
        for threads in sorted({1, everything}):
            torch.set_num_threads(threads)
            yield "1 thread" if threads == 1 else f"{threads} threads"
    finally:
        torch.set_num_threads(everything)


def cpu_race(contestants: Mapping[str, Work], elements: int, rounds: int, most_calls: int = 200) -> list[Timing]:
    calls = min(max(_ELEMENTS_PER_SAMPLE * torch.get_num_threads() // elements, 1), most_calls)
    return race(contestants, cpu_clock(calls), rounds)


def size_label(elements: int) -> str:
    return f"2^{elements.bit_length() - 1}" if elements.bit_count() == 1 else f"{elements:,}"
