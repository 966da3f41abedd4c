"""Make a CPU kernel of a functor, with machine code that is generated for it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.errors import InvalidArgumentError
from phi.core.picking import picker
from phi.functor import Functor, Program
from phi.kernels.cpu.flat_spec import FlatSpec, Memory, fixed_header
from phi.kernels.cpu.isa import InstructionSet, can_run, confuses_addresses, llvm_lock
from phi.kernels.cpu.threads import openmp, thread_count
from phi.kernels.functor_call import FunctorCall
from phi.ops.optimizer_schema import check_dtype
from phi.registry.prepared import Binding, Launch, do_nothing

# Below this many elements, waking the threads costs more than they save.
THREADED_FROM = 1 << 14
# Below this many, the tensors fit the cores' own caches, and prefetching costs up to 7%.
LARGE_FROM = 1 << 18


class FlushRule(NamedTuple):
    """Outside the compatible mode, denormal elements count as zero while a run-time attribute is large enough."""

    attribute: str
    at_least: float


def prepare_generated(
    functor: Functor, binding: Binding, isa: InstructionSet, flush: FlushRule | None = None
) -> Launch:
    """One native call does it all: the scalars, the threads and the loop."""
    if isinstance(objection := can_run(isa), str):  # a direct call has not been through `when`
        raise InvalidArgumentError(objection)
    with llvm_lock:
        from phi.kernels.cpu.jit.flat import compile_flat  # imports llvmlite

    call = FunctorCall(functor, binding)
    program = call.part(call.elements | call.scalars)
    if not program.outputs:
        return do_nothing
    spec, positions = flat_spec(program, call, binding)
    numel = binding.lead.numel
    runtime = openmp() if numel >= THREADED_FROM else None
    function, pack, fixed = compile_flat(spec, isa), spec.block.pack, fixed_header(numel, runtime)
    from_the_end = [binding.numbers[name] - len(binding.numbers) for name in spec.numbers]
    pick = picker((0, 1, 2, *(3 + position for position in positions), *from_the_end))
    flushes = flush is not None and not call.compatible
    guard, at_least = (binding.numbers[flush.attribute], flush.at_least) if flush else (0, 0.0)

    def launch(tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        threads = 1 if runtime is None else thread_count()
        flushing = flushes and numbers[guard] >= at_least
        function(pack(*pick((fixed, threads, flushing) + addresses + numbers)))  # noqa: RUF005  (unpacking is slower)

    return launch


def flat_spec(program: Program, call: FunctorCall, binding: Binding) -> tuple[FlatSpec, list[int]]:
    """The spec, and the position of each of its pointers among the call's tensors."""
    steps = program.inputs
    inputs = {name: slot for name in steps if (slot := binding.inputs.get(name))}
    outputs = {name: binding.outputs[name] for name in program.output_names}
    for name, (_, meta) in (inputs | outputs).items():
        check_dtype(name, meta, *FLOAT_TYPES, DataType.BOOL)
    positions = list(dict.fromkeys(slot.position for slot in (*inputs.values(), *outputs.values())))
    streamed = {name for name, step in steps.items() if step.per_element} | call.elements | call.filled
    memory = {
        name: Memory(positions.index(position), meta.dtype, name in streamed)
        for name, (position, meta) in (inputs | outputs).items()
    }
    large = binding.lead.numel >= LARGE_FROM
    spec = FlatSpec(
        program,
        tuple((name, memory[name]) for name in inputs),
        tuple(memory[name] for name in outputs),
        len(positions),
        tuple(name for name in steps if name not in inputs),
        prefetch=large,
        interleave=large and confuses_addresses(),
    )
    return spec, positions
