"""`adamw_` on a GPU, against torch's fused and compiled steps.

The rate and the powers are on the GPU, and each contestant's time includes advancing its powers or its step count.
"""

from collections.abc import Iterator

import torch

import phi
from phi.testing.timer.timing import Work, copy_of, device_clock, host_clock, race
from tools.bench.optim.adamw_steps import (
    BETA1,
    BETA2,
    DECAY,
    EPSILON,
    LR,
    PRECISIONS,
    State,
    compiled_step,
    fused_step,
    new_state,
    phi_step,
)
from tools.bench.results import Fact, Race
from tools.bench.settings import Settings
from tools.bench.training.measures import extra_bytes

SMALL_SIZES = (1024, 65_536)  # one launch, and two
NEW_ADDRESSES = 2000
COMPATIBLE_STEPS = 1500


def suite(settings: Settings) -> Iterator[Race | Fact]:
    for precision in PRECISIONS:
        yield _bandwidth(settings, precision)
    for elements in SMALL_SIZES:
        yield _host_time(settings, min(elements, settings.elements))
    yield _compatible_bits(settings.device)
    yield _extra_memory(settings)


def phi_step_on_new_addresses(state: State) -> Work:
    """Each call gets a grad that phi has not seen lately, so that it must check for overlap anew."""
    numel = state["grad"].numel()
    grads = torch.randn(numel + 4 * (NEW_ADDRESSES - 1), device=state["grad"].device).unfold(0, numel, 4).unbind()
    return phi_step(state, grads)


def _bandwidth(settings: Settings, precision: str) -> Race:
    device, elements = settings.device, settings.elements
    moved = elements * PRECISIONS[precision][2]
    steps = {"phi": phi_step, "torch fused": fused_step, "torch.compile": compiled_step}
    contestants = {name: step(new_state(elements, device, precision)) for name, step in steps.items()}
    timings = race({"plain copy": copy_of(moved, device), **contestants}, device_clock(), settings.rounds)
    return Race(title=f"`adamw_`, {elements:,} elements, {precision}", timings=timings, bytes_moved=moved)


def _host_time(settings: Settings, elements: int) -> Race:
    device = settings.device
    by_number = {"learning_rate": LR}
    on_host = {**by_number, "beta1_pow": torch.tensor([BETA1]), "beta2_pow": torch.tensor([BETA2])}
    contestants = {
        "torch `_foreach_add_` + `_fused_adamw_`": fused_step(new_state(elements, device)),
        "phi, rate a number": phi_step(new_state(elements, device) | by_number),
        "phi, rate a number, each grad at a new address": phi_step_on_new_addresses(
            new_state(elements, device) | by_number
        ),
        "phi, rate a GPU tensor": phi_step(new_state(elements, device)),
        "phi, rate a number, powers on the host": phi_step(new_state(elements, device) | on_host),
    }
    timings = race(contestants, host_clock(), 5 * settings.rounds)
    return Race(title=f"Host time of one `adamw_` call, {elements:,} float32 elements", timings=timings)


def _compatible_bits(device: torch.device) -> Fact:
    state = new_state(1 << 16, device)
    state["moment1"].zero_()
    state["moment2"].zero_()
    twin = state["param"].clone()
    twin.grad = state["grad"]
    optimizer = torch.optim.AdamW([twin], LR, (BETA1, BETA2), EPSILON, DECAY, fused=True)
    step, differing = phi_step(state), torch.zeros((), dtype=torch.int64, device=device)
    with phi.flags(use_accuracy_compatible_kernel=True):
        for _ in range(COMPATIBLE_STEPS):
            state["grad"].normal_()
            step()
            optimizer.step()
            theirs = twin, optimizer.state[twin]["exp_avg"], optimizer.state[twin]["exp_avg_sq"]
            for name, tensor in zip(("param", "moment1", "moment2"), theirs, strict=True):
                differing += (state[name].view(torch.int32) != tensor.view(torch.int32)).sum()
    return Fact(
        name=f"Compatible mode: values whose bits differ from `AdamW(fused=True)`, over {COMPATIBLE_STEPS:,} steps",
        value=f"{int(differing):,} of {3 * COMPATIBLE_STEPS * twin.numel():,}",
    )


def _extra_memory(settings: Settings) -> Fact:
    extra = extra_bytes(phi_step(new_state(settings.elements, settings.device)), settings.device)
    return Fact(name=f"Extra GPU memory of one `adamw_` on {settings.elements:,} elements", value=f"{extra:,} bytes")
