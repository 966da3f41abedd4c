"""Random formats of an optimizer's state, and what a param's state must hold in any of them."""

import math

import torch

from tests.properties.programs import assert_within
from tests.small_support import assert_is_a_neighbour, in_floats
from tests.support import EMULATED


def draw_format(rng, dtype, has_moments=True):
    """A group's options."""
    masters = (False, True) if dtype is torch.float16 else (False, True, "compact", "compact")
    return {
        "moment_dtype": rng.choice((None, None, torch.float32, torch.bfloat16, *[torch.int8] * 4 * has_moments)),
        "master_weights": rng.choice(masters),
        "stochastic_rounding": rng.random() < 0.25,
        "offload": rng.random() < 0.35,
    }


def draw_shape(rng, large):
    """With that chance it is about large enough for codes, or spans many blocks of a launch."""
    if rng.random() > large:
        return rng.choice(((), (1,), (5,), (0, 4), (64,), (3, 7), (33, 35), (2, 3, 16), (1031,)))
    sizes = (129, 512) if EMULATED else (1, 3, 15, 16, 17, 48, 129, 512)  # the interpreter is slow on short rows
    inner = [rng.choice(sizes) for _ in range(rng.choice((0, 1, 1, 1, 2 - EMULATED)))]
    count = 70_000 if rng.random() < 0.1 and not EMULATED else 4096 if inner else 8192
    inner = inner[:1] if math.prod(inner) > 10_000 else inner
    return (max(1, count // math.prod(inner) + rng.randint(0, 3)), *inner)


def assert_stores(param, state, expected):
    """`expected` has the value and its spread for "param", and for each state under the rule's name."""
    found = in_floats(param, state)
    assert found.keys() == expected.keys()
    for name, (exact, spread) in expected.items():
        label = f"{name} of {param.dtype} {tuple(param.shape)}"
        if (codes := state.get(f"{name}_codes")) is not None:
            nearest = found[name].clamp(exact - spread, exact + spread)
            assert_is_a_neighbour(found[name], nearest, state[f"{name}_scales"], codes.dtype is torch.int8)
        elif name != "param":
            assert_within(state[name], exact, spread, label)
        elif "master_bits" in state:
            assert_within(found[name], exact, spread, f"the compact master {label}", last_place=2**-15)
        else:
            assert_within(state.get("master_param", param), exact, spread, label)
    if "master_param" in state or "master_bits" in state:
        assert_within(param, found["param"], 0, "the param beside its master", torch.finfo(param.dtype).eps / 2)
