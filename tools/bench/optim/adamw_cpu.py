"""`adamw_` on a CPU, against torch's fused step. All contestants step the same memory."""

from collections.abc import Iterator

import numpy as np
import torch

from phi.testing.timer.timing import PreparedWork, Work
from tools.bench.cpu_races import cpu_race, instruction_sets, size_label, thread_counts, under_each_set
from tools.bench.optim.adamw_steps import LR, State, fused_step, new_state, phi_step
from tools.bench.results import Race
from tools.bench.settings import Settings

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
    yield from _in_a_row(settings, in_cache[-1])
    for elements in in_cache:
        yield from _denormals(settings, elements)


def _in_a_row(settings: Settings, elements: int) -> Iterator[Race]:
    """Tensors that follow each other in memory with a cache line between them, as malloc may leave them."""
    state: State = new_state(elements, settings.device) | {"learning_rate": LR}
    memory = torch.from_numpy(np.empty(4 * (elements + 16), "float32"))  # NumPy asks for huge pages
    memory = memory[-memory.data_ptr() % 64 // 4 :]
    for row, name in enumerate(("param", "grad", "moment1", "moment2")):
        state[name] = memory[row * (elements + 16) :][:elements].copy_(state[name])
    contestants = {"torch fused": fused_step(state), **under_each_set(phi_step(state))}
    for threads in thread_counts():
        title = f"{size_label(elements)}, float32, in a row, {threads}"
        yield Race(title=title, timings=cpu_race(contestants, elements, 3 * settings.rounds), table="`adamw_`")


def _denormals(settings: Settings, elements: int) -> Iterator[Race]:
    """Idle weights. The moments are put back before each call, since phi's first would flush them for good."""
    state: State = new_state(elements, settings.device) | {"learning_rate": LR}
    state["grad"].zero_()
    restores = {name: _restorer(state, scale) for name, scale in SCALES.items()}
    steps = {f"phi {isa}": (phi_step(state), isa) for isa in instruction_sets()}
    steps["torch fused"] = fused_step(state), "auto"
    for threads in thread_counts():
        for name, (step, isa) in steps.items():
            contestants = {label: PreparedWork(step, {"cpu_isa": isa}, restore) for label, restore in restores.items()}
            yield Race(
                title=f"{size_label(elements)}, {threads}, {name}",
                timings=cpu_race(contestants, elements, settings.rounds, most_calls=10),
                table="`adamw_` on idle float32 weights",
            )


def _restorer(state: State, scale: float) -> Work:
    moments = (torch.rand_like(state["moment1"]) + 0.1) * scale
    return lambda: (state["moment1"].copy_(moments), state["moment2"].copy_(moments))
