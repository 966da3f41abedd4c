"""Run a program whose `power` instructions must have torch's bits, which Triton's own `pow` does not give."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.core.sizes import require_fixed_sizes
from phi.kernels.gpu.loop_launch import LoopLaunch
from phi.kernels.gpu.scratch import Scratch
from phi.registry.define.prepared import Binding, Launch, in_sequence


class Powers(NamedTuple):
    """A program in two parts, between which `torch.pow` runs."""

    names: list[str]  # all bases and all exponents, which `before` gives; and all powers, which `after` takes
    dtype: DataType
    before: Graph
    after: Graph


def split_at_powers(program: Graph) -> Powers | None:
    powers = {index: step for index, step in enumerate(program.instructions) if step.operation == "power"}
    if not powers:
        return None
    dtype = max((step.dtype for step in powers.values()), key=lambda each: each.itemsize)
    names = [f"{row} {index}" for row in ("base", "exponent", "power") for index in powers]
    operands = [step.operands[side] for side in (0, 1) for step in powers.values()]
    before = Graph(program.instructions, tuple(zip(names, operands, strict=False))).pruned()
    return Powers(names, dtype, before, program.with_inputs({index: f"power {index}" for index in powers}))


def prepare_with_torch_pow(programs: Sequence[Graph], binding: Binding) -> Launch:
    """Powers cost two more launches and no sync: their operands go into scratch memory, and `torch.pow` runs there."""
    program, *later = programs
    if any(step.operation == "power" for each in later for step in each.instructions):
        return in_sequence([prepare_with_torch_pow([each], binding) for each in programs])
    powers = split_at_powers(program)
    if powers is None:
        return LoopLaunch.of(programs, binding).launch

    require_fixed_sizes()
    scratch = Scratch(powers.names, powers.dtype, binding)
    write_operands = prepare_with_torch_pow([powers.before], scratch.binding)
    finish = LoopLaunch.of([powers.after, *later], scratch.binding).launch

    def launch(tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        memory, arguments = scratch.allocate(tensors, addresses, numbers)
        write_operands(*arguments)
        bases, exponents, results = memory.chunk(3)
        torch.pow(bases, exponents, out=results)
        finish(*arguments)

    return launch
