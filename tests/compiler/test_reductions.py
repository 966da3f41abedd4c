"""Reverse mode and scheduling, on programs with sums over rows and over the whole call."""

import random

import pytest
import torch

from phi import functor as fn
from phi.compiler.graph import Level
from phi.compiler.primitives import summed
from phi.compiler.reverse import pullback
from phi.compiler.schedule import schedule
from phi.core.dtype import DataType
from phi.kernels.torch_ops import evaluate

CPU, ELEMENT = torch.device("cpu"), fn.Input(DataType.FLOAT64, True)
STEPS = [
    (lambda x, y: x * y, torch.mul),
    (lambda x, y: x - fn.tanh(y), lambda x, y: x - y.tanh()),
    (lambda x, y: x / (2 + y * y), lambda x, y: x / (2 + y * y)),
    (lambda x, y: summed(fn.sin(x), Level.ROW) * y, lambda x, y: x.sin().expand(3, 5).sum(-1, keepdim=True) * y),
    (lambda x, y: summed(x, Level.CALL) / 9 + y, lambda x, y: x.expand(3, 5).sum() / 9 + y),
]


def random_program(seed, which):
    def program(x, y):
        rng, known = random.Random(seed), [x, y]
        for _ in range(6):
            known.append(rng.choice(STEPS)[which](known[-1], rng.choice(known)))
        return known[-1] * x * x * y

    return program


def graph_of(body):
    return fn.Functor(body).graph(DataType.FLOAT64, dict.fromkeys(("x", "y", "dout"), ELEMENT))


def tensors():
    return {name: torch.randn(3, 5, dtype=torch.float64, requires_grad=True) for name in ("x", "y", "dout")}


@pytest.mark.parametrize("seed", range(12))
def test_reverse_mode_applied_twice_agrees_with_autograd(seed):
    def derivatives(x, y, dout):
        dx, dy = pullback([(random_program(seed, 0)(x, y), dout)], [x, y])
        return {"dx": dx, "dy": dy, "second": pullback([(dx, y)], [x])[0]}

    given = tensors()
    x, y, dout = given.values()
    dx, dy = torch.autograd.grad(random_program(seed, 1)(x, y), (x, y), dout, create_graph=True)
    expected = {"dx": dx, "dy": dy, "second": torch.autograd.grad(dx, x, y)[0]}
    torch.testing.assert_close(evaluate(graph_of(derivatives), given, CPU), expected)


@pytest.mark.parametrize("seed", range(12))
def test_the_passes_do_the_programs_work_and_hand_on_no_element(seed):
    graph, known = graph_of(lambda x, y: {"out": random_program(seed, 0)(x, y)}), tensors()
    expected, passes = random_program(seed, 1)(known["x"], known["y"]), schedule(graph)
    for index, each in enumerate(passes):
        assert not any(node.operation == "sum" for node in each.instructions)
        assert index % 2 or not any(node.per_element for node in each.instructions)
        for name, value in evaluate(each, known, CPU).items():
            if name.startswith("sum "):
                terms, is_of_rows = value.expand(3, 5), graph.instructions[int(name[4:])].level is Level.ROW
                value = terms.sum(-1, keepdim=True) if is_of_rows else terms.sum()
            known[name] = value
    torch.testing.assert_close(known["out"], expected)
