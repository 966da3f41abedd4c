"""Call the CPU's many-tensor loop. `jit/lists.py` describes its table."""

from collections.abc import Mapping, Sequence

from phi.compiler.blocks import is_per_block
from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.kernels.cpu.generated import memory_hints
from phi.kernels.cpu.isa import InstructionSet, llvm_lock
from phi.kernels.cpu.loop_spec import ListSpec, LoopSpec, Memory, Reach
from phi.kernels.cpu.storage import Array
from phi.kernels.cpu.threads import OpenMP, openmp, thread_count
from phi.kernels.lowering.buckets import DRAWS
from phi.registry.observe.compiles import loading_a_compiler

LARGEST_BLOCK = 1 << 16
_NO_THREADS = OpenMP()


class ListKernel:
    def __init__(self, spec: ListSpec, isa: InstructionSet) -> None:
        with loading_a_compiler(), llvm_lock:
            from phi.kernels.cpu.jit.lists import compile_list_kernel  # imports llvmlite
        self._function, self._pack = compile_list_kernel(spec, isa), spec.block.pack

    def __call__(
        self,
        table: Array,
        scratch: Array,
        blocks: int,
        block: int,
        threaded: bool,
        flushing: bool = False,
        numbers: Sequence[float] = (),
    ) -> None:
        runtime = openmp() if threaded else None
        header = blocks, *(runtime or _NO_THREADS), 1 if runtime is None else thread_count(), flushing
        self._function(self._pack(*header, table.ctypes.data, scratch.ctypes.data, table.shape[1], block, *numbers))


def elements_spec(program: Graph, columns: Mapping[str, Memory], slots: Sequence[str], numel: int) -> LoopSpec:
    """An output that has no column is reduced."""
    columns = {name: x._replace(reach=Reach.PER_BLOCK) if is_per_block(name) else x for name, x in columns.items()}
    streams = {**columns, DRAWS: Memory(-1, DataType.UINT16, True, drawn=True)}
    inputs = tuple((name, streams[name]) for name in program.inputs if name in streams)
    outputs = tuple(
        streams.get(name) or Memory(-1 - at, DataType.FLOAT64, True, summed=(True, True, True))
        for at, name in enumerate(program.output_names)
    )
    prefetch, interleave = memory_hints(numel, len(inputs), tiled=False)
    prefetch &= bool(inputs)
    return LoopSpec(program, inputs, outputs, 0, tuple(slots), prefetch, interleave and DRAWS not in program.inputs)
