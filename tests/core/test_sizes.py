import operator
import random

import pytest

from phi.core.sizes import NeedsFixedSizes, sizing_plans
from phi.core.support.printed_code import define_function

STEPS = [
    operator.add,
    operator.sub,
    operator.mul,
    min,
    max,
    lambda x, y: x // (y or 1),
    lambda x, y: x % (y or 1),
    lambda x, y: x if x == y else -y,
    lambda x, y: x + 1 if x >= y else y,
    lambda x, y: x.bit_length() + y,
]


def random_arithmetic(seed, first, second):
    rng, known = random.Random(seed), [first, second, 1, 7, 16]
    for _ in range(5):
        known.append(rng.choice(STEPS)(rng.choice(known), rng.choice(known)))
    return tuple(known)


def test_recorded_lines_give_the_right_numbers_or_decline():
    served = 0
    for seed in range(200):
        with sizing_plans() as sizing:
            result = sizing.spelled(random_arithmetic(seed, sizing.step("m", 12), sizing.step("n", 20)))
            lines = "".join(f"    {line}\n" for line in (*sizing.close(), f"return {result}"))
        again = define_function("again", f"def again(m, n):\n{lines}", sizing.objects)
        assert again(12, 20) == random_arithmetic(seed, 12, 20)
        for m, n in ((13, 21), (7, 16), (16, 7), (20, 20), (0, 1), (8, 99)):
            assert again(m, n) in (None, random_arithmetic(seed, m, n))
            served += again(m, n) is not None
    assert served > 600


def test_a_size_that_outlives_its_plan_cannot_be_used():
    with sizing_plans() as sizing:
        size = sizing.step("m", 12)
    with pytest.raises(NeedsFixedSizes):
        range(size)
