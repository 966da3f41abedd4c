"""Run one bucket of a call's lists on the CPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.core.memory.footprint import array_at
from phi.core.meta import TensorMeta
from phi.kernels.cpu.generated import THREADED_FROM, FlushRule, memory_hints, prepare_program
from phi.kernels.cpu.isa import InstructionSet, llvm_lock
from phi.kernels.cpu.loop_spec import ListSpec, LoopSpec, Memory
from phi.kernels.cpu.numpy_function import numpy_function
from phi.kernels.cpu.reference import prepare_elements
from phi.kernels.cpu.scalars import scalar_reader
from phi.kernels.cpu.storage import Array, store, view_at
from phi.kernels.cpu.threads import OpenMP, openmp, thread_count
from phi.kernels.lowering.buckets import DRAW_OFFSET, DRAWS, SLOT_BYTES, Bucket, Finish, first_blocks
from phi.registry.define.prepared import Addresses, Binding, Launch
from phi.registry.observe.compiles import loading_a_compiler

# A block's elements follow from the shapes alone, so that no sum depends on the number of threads.
_BLOCKS_WANTED, _SMALLEST_BLOCK, _LARGEST_BLOCK = 64, 1 << 12, 1 << 16
_NO_THREADS = OpenMP()


class BucketLoops:
    """One native call takes the members' scalars and all flat members. Without an `isa`, NumPy takes each in turn."""

    def __init__(self, bucket: Bucket, isa: InstructionSet | None, flush: FlushRule | None) -> None:
        self._bucket, self._isa = bucket, isa
        self._flush = None if bucket.compatible else flush
        self._singles = tuple(name for name in bucket.scalars.inputs if name not in bucket.columns)
        self._read_singles = scalar_reader(self._singles, bucket.binding)
        others = [(members, self._prepare_other(each)) for members, each in bucket.others(everything=isa is None)]
        self._others = [(member, launch) for members, launch in others for member in members]

        sizes = bucket.flat_sizes() * (isa is not None)
        total = int(sizes.sum())
        self._block = min(max(1 << (total // _BLOCKS_WANTED).bit_length(), _SMALLEST_BLOCK), _LARGEST_BLOCK)
        firsts, self._blocks = first_blocks(sizes, self._block)
        self.partial_sums = self._blocks + len(self._others)
        self._scratch_shape = (self.partial_sums,) if bucket.summed else (bucket.members, len(bucket.slots))
        self._fixed_columns = np.stack((sizes, firsts, bucket.seeds))
        self._runtime = openmp() if total >= THREADED_FROM else None
        if isa is not None:
            with loading_a_compiler(), llvm_lock:
                from phi.kernels.cpu.jit.lists import compile_list_kernel  # imports llvmlite
            spec = self._spec(total)
            self._function, self._pack = compile_list_kernel(spec, isa), spec.block.pack

    def __call__(self, tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> torch.Tensor:
        bucket, flush = self._bucket, self._flush
        columns, scratch = addresses.take(bucket.positions), np.zeros(self._scratch_shape)
        start, singles = scratch.ctypes.data, self._read_singles(tensors, numbers)
        guard = numbers[bucket.binding.numbers[flush.attribute]] if flush else 0.0
        if self._isa is not None:
            table = np.concatenate((self._fixed_columns, columns))
            threads = 1 if self._runtime is None else thread_count()
            header = self._blocks, *(self._runtime or _NO_THREADS), threads, bool(flush and guard >= flush.at_least)
            self._function(self._pack(*header, table.ctypes.data, start, bucket.members, self._block, *singles))
        elif not bucket.summed:
            self._scalars_with_numpy(columns, singles, scratch)
        for index, (member, launch) in enumerate(self._others):
            own = start + SLOT_BYTES * (self._blocks + index if bucket.summed else member * len(bucket.slots))
            if columns[0, member]:
                slots = () if bucket.summed else scratch[member].tolist()
                launch((), (*columns[:, member].tolist(), own), (*slots, guard))
        return torch.from_numpy(scratch)

    def _scalars_with_numpy(self, columns: Array, singles: tuple[Any, ...], slots: Array) -> None:
        """Fills each member's slots. Also writes the outputs that have one element in each member."""
        bucket = self._bucket
        members = np.flatnonzero(columns[-1])  # the others are left out
        if not len(members):
            return
        columns = columns[:, members]
        values = dict(zip(self._singles, singles, strict=True))
        for name in bucket.scalars.inputs.keys() - values:
            memory, indices = _cells_at(columns[bucket.columns[name]], bucket.dtypes[name])
            values[name] = memory[indices].astype(np.float64)
        _, results = numpy_function(bucket.scalars)([values[name] for name in bucket.scalars.inputs])
        for name, result in zip(bucket.scalars.output_names, results, strict=True):
            if name in bucket.columns:
                memory, indices = _cells_at(columns[bucket.columns[name]], bucket.dtypes[name])
                memory[indices] = result
            elif name == DRAW_OFFSET:
                slots.view(np.int64)[members, :2] = np.stack((bucket.seeds[members], result.astype(np.int64)), axis=1)
            else:
                slots[members, bucket.slots.index(name)] = result

    def _prepare_other(self, binding: Binding) -> Launch:
        """The slots are on the host, so the loops take them as numbers."""
        bucket = self._bucket
        names = [*bucket.slots, self._flush.attribute if self._flush else ""]
        inputs = {name: slot for name, slot in binding.inputs.items() if name not in names}
        binding = replace(binding, inputs=inputs, numbers={name: at for at, name in enumerate(names)})
        if self._isa is None:
            return prepare_elements(bucket.elements, binding)
        return prepare_program(bucket.elements, binding, self._isa, self._flush)

    def _spec(self, total: int) -> ListSpec:
        bucket, program = self._bucket, self._bucket.elements
        streams = {name: Memory(column, bucket.dtypes[name], True) for name, column in bucket.columns.items()}
        streams[DRAWS] = Memory(-1, DataType.UINT16, True, drawn=True)
        partial_sum = Memory(-1, DataType.FLOAT64, True, summed=(True, True, True))
        inputs = tuple((name, streams[name]) for name in program.inputs if name in streams)
        outputs = tuple(streams.get(name, partial_sum) for name in program.output_names)
        prefetch, interleave = memory_hints(total, len(inputs), tiled=False)
        elements = LoopSpec(program, inputs, outputs, 0, tuple(bucket.slots), prefetch, interleave and not bucket.drawn)
        cells = {name: streams[name]._replace(streamed=False) for name in bucket.columns}
        inputs = tuple((name, cells[name]) for name in bucket.scalars.inputs if name in cells)
        outputs = tuple(cells[name] for name in bucket.scalars.output_names if name in cells)
        return ListSpec(LoopSpec(bucket.scalars, inputs, outputs, 0, self._singles, False, False), elements)


def prepare_finish(program: Graph, count: int, out: TensorMeta) -> Finish:
    function = numpy_function(program)

    def finish(sums: torch.Tensor, result: torch.Tensor) -> None:
        _, (value,) = function([sums.sum().item()])
        store(view_at(result.data_ptr(), (), (), out.dtype), value, out.dtype)

    return finish


def _cells_at(addresses: Addresses, dtype: DataType) -> tuple[Array, Addresses]:
    """An array that spans scattered cells, and each one's index. All that lies between them stays untouched."""
    lowest = int(addresses.min())
    offsets = addresses - lowest
    return array_at(lowest, (int(offsets.max()) + 1,), dtype.value, (1,)), offsets
