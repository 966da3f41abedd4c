"""`adamw_` on a CPU, against torch's fused step. All contestants step the same memory."""

from collections.abc import Iterator

import torch

from tools.bench.adamw_steps import LR, State, fused_step, new_state, phi_step
from tools.bench.cpu_races import cpu_race, instruction_sets, size_label, thread_counts, under_each_set
from tools.bench.results import Race
from tools.bench.settings import Settings
from tools.bench.timing import CpuWork, Work

IN_CACHE = (1 << 16, 1 << 20)
SCALES = {"normal moments": 1.0, "denormal moments": 1e-39}


def suite(settings: Settings) -> Iterator[Race]:
    in_cache = sorted({min(elements, settings.elements) for elements in IN_CACHE})
    for precision in ("float32", "all bfloat16"):
        for elements in sorted({*in_cache, settings.elements}):
            state = new_state(elements, settings.device, precision) | {"learning_rate": LR}
            contestants = {"torch fused": fused_step(state), **under_each_set(phi_step(state))}
            rounds = settings.rounds * (3 if elements in IN_CACHE else 1)
            for threads in thread_counts():
                title = f"{size_label(elements)}, {precision}, {threads}"
                yield Race(title=title, timings=cpu_race(contestants, elements, rounds), table="`adamw_`")
    for elements in in_cache:
        yield from _denormals(settings, elements)


def _denormals(settings: Settings, elements: int) -> Iterator[Race]:
    """Idle weights. The moments are put back before each call, since phi's first would flush them for good."""
    state: State = new_state(elements, settings.device) | {"learning_rate": LR}
    state["grad"].zero_()
    restores = {name: _restorer(state, scale) for name, scale in SCALES.items()}
    steps = {f"phi {isa}": (phi_step(state), isa) for isa in instruction_sets()}
    steps["torch fused"] = fused_step(state), "auto"
    for threads in thread_counts():
        for name, (step, isa) in steps.items():
            contestants = {label: CpuWork(step, {"cpu_isa": isa}, restore) for label, restore in restores.items()}
            yield Race(
                title=f"{size_label(elements)}, {threads}, {name}",
                timings=cpu_race(contestants, elements, settings.rounds, most_calls=10),
                table="`adamw_` on idle float32 weights",
            )


def _restorer(state: State, scale: float) -> Work:
    moments = (torch.rand_like(state["moment1"]) + 0.1) * scale
    return lambda: (state["moment1"].copy_(moments), state["moment2"].copy_(moments))
