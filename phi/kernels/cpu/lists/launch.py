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
from phi.kernels.cpu.generated import THREADED_FROM, FlushRule, prepare_program
from phi.kernels.cpu.isa import InstructionSet
from phi.kernels.cpu.lists.in_numpy import prepare_all_blocks
from phi.kernels.cpu.lists.kernel import LARGEST_BLOCK, ListKernel, elements_spec
from phi.kernels.cpu.lists.lazy_rows import LazyRowsLaunch
from phi.kernels.cpu.loop_spec import ListSpec, LoopSpec, Memory
from phi.kernels.cpu.numpy_function import numpy_function
from phi.kernels.cpu.reference import prepare_elements
from phi.kernels.cpu.scalars import scalar_reader
from phi.kernels.cpu.storage import Array, store, view_at
from phi.kernels.lowering.apart import Apart, SingleLoop
from phi.kernels.lowering.buckets import DRAW_OFFSET, Bucket, Finish, Round, first_blocks
from phi.kernels.lowering.lazy_rows import lazy_input
from phi.registry.define.prepared import Addresses, Binding

# A block's elements follow from the shapes alone, so that no sum depends on the number of threads.
_BLOCKS_WANTED, _SMALLEST_BLOCK = 64, 1 << 12
_GUARD = "guard of flushing"


class BucketLoops:
    """One native call takes a round's scalars and all flat members. Without an `isa`, NumPy takes each in turn."""

    def __init__(self, bucket: Bucket, isa: InstructionSet | None, flush: FlushRule | None) -> None:
        self._bucket, self._isa = bucket, isa
        self._flush = None if bucket.compatible else flush
        self._slots = [*bucket.slots, *bucket.per_item]
        read = dict.fromkeys(name for each in bucket.rounds for name in each.scalars.inputs)
        self._singles = tuple(name for name in read if name not in bucket.columns and name not in self._slots)
        self._read_singles = scalar_reader(self._singles, bucket.binding)

        sizes, widths = bucket.flat_sizes()
        self._sizes = sizes = sizes * (isa is not None)
        self._total = int(sizes.sum())
        self._block = min(max(1 << (self._total // _BLOCKS_WANTED).bit_length(), _SMALLEST_BLOCK), LARGEST_BLOCK)
        self._firsts, self._blocks = first_blocks(sizes, self._block)
        self._fixed_columns = np.stack((sizes, self._firsts, bucket.seeds, widths))
        self._rounds: list[Any] = [
            (
                each,
                isa and ListKernel(self._spec(each), isa),
                Apart(bucket, each, len(self._slots), self._single_loop, isa is None) or None,
            )
            for each in bucket.rounds
        ]
        self.partial_sums = self._blocks + len(self._rounds[0][2] or ())
        self._in_slots = bucket.members * len(self._slots)
        self._scratch_size = self._in_slots + self.partial_sums * max(len(each.reductions) for each in bucket.rounds)

    def __call__(self, tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> torch.Tensor:
        bucket, flush, places = self._bucket, self._flush, self._bucket.binding.numbers
        columns, scratch = addresses.take(bucket.positions), np.zeros(self._scratch_size)
        slots, partials = scratch[: self._in_slots].reshape(bucket.members, -1), scratch[self._in_slots :]
        for at, name in enumerate(bucket.per_item, len(bucket.slots)):
            slots[:, at] = numbers[places[name]].column[bucket.indices]
        table = np.concatenate((self._fixed_columns, columns))
        singles = self._singles and self._read_singles(tensors, numbers)
        guard: Any = numbers[places[flush.attribute]] if flush else 0.0
        guard = min(guard.values) if flush and flush.attribute in bucket.per_item else guard
        for turn, kernel, apart in self._rounds:
            if kernel is not None:
                flushing = bool(flush and guard >= flush.at_least)
                kernel(table, scratch, self._blocks, self._block, self._total >= THREADED_FROM, flushing, singles)
            else:
                self._scalars_with_numpy(turn.scalars, columns, singles, slots)
            reduces = bool(turn.reductions) and not bucket.summed
            if reduces:
                self._reduce_members(turn, partials, slots)
            if apart:
                apart.run(
                    tensors, addresses, torch.from_numpy(scratch), lambda member: (*slots[member].tolist(), guard)
                )
            if reduces:
                bucket.reduce_across_shards(turn, torch.from_numpy(slots))
        return torch.from_numpy(scratch)

    def _reduce_members(self, turn: Round, partials: Array, slots: Array) -> None:
        by_block = partials[: self._blocks * len(turn.reductions)].reshape(-1, len(turn.reductions))
        flat = np.flatnonzero(self._sizes)
        for (name, is_maximum), terms in zip(turn.reductions.items(), by_block.T, strict=True):
            totals = slots[:, self._slots.index(name)]
            totals[:] = -np.inf if is_maximum else 0
            with np.errstate(all="ignore"):
                totals[flat] = (np.maximum if is_maximum else np.add).reduceat(terms, self._firsts[flat])

    def _scalars_with_numpy(self, program: Graph, columns: Array, singles: tuple[Any, ...], slots: Array) -> None:
        """Fills each member's slots. Also writes the outputs that have one element in each member."""
        bucket = self._bucket
        members = np.flatnonzero(columns[-1])  # the others are left out
        if not (len(members) and program.outputs):
            return
        columns = columns[:, members]
        values = dict(zip((*self._singles, *self._slots), (*singles, *slots[members].T), strict=True))
        for name in program.inputs.keys() - values:
            memory, indices = _cells_at(columns[bucket.columns[name]], bucket.dtypes[name])
            values[name] = memory[indices]
        _, results = numpy_function(program)(
            [np.asarray(values[x], node.dtype.value) for x, node in program.inputs.items()]
        )
        for name, result in zip(program.output_names, results, strict=True):
            if name in bucket.columns:
                memory, indices = _cells_at(columns[bucket.columns[name]], bucket.dtypes[name])
                memory[indices] = result
            elif name == DRAW_OFFSET:
                slots.view(np.int64)[members, :2] = np.stack((bucket.seeds[members], result.astype(np.int64)), axis=1)
            else:
                slots[members, self._slots.index(name)] = result

    def _single_loop(self, program: Graph, binding: Binding) -> SingleLoop:
        """The slots are on the host, so the loops take them as numbers."""
        names, flush = [*self._slots, _GUARD], self._flush and self._flush._replace(attribute=_GUARD)
        inputs = {name: slot for name, slot in binding.inputs.items() if name not in names}
        binding = replace(binding, inputs=inputs, numbers={name: at for at, name in enumerate(names)})
        if lazy_input(binding):
            return LazyRowsLaunch(program, binding, self._isa)
        if self._isa is None:
            return (prepare_all_blocks if self._bucket.has_scales else prepare_elements)(program, binding)
        return prepare_program(program, binding, self._isa, flush)

    def _spec(self, turn: Round) -> ListSpec:
        bucket, columns = self._bucket, len(self._bucket.positions)
        streams = {name: Memory(column, bucket.dtypes[name], True) for name, column in bucket.columns.items()}
        cells = {name: memory._replace(streamed=False) for name, memory in streams.items()}
        outputs = tuple(cells[name] for name in turn.scalars.output_names if name in cells)
        cells |= {name: Memory(at, DataType.FLOAT64, False) for at, name in enumerate(self._slots, columns)}
        inputs = tuple((name, cells[name]) for name in turn.scalars.inputs if name in cells)
        scalars = LoopSpec(turn.scalars, inputs, outputs, 0, self._singles, False, False)
        elements = elements_spec(turn.elements, streams, self._slots, self._total)
        return ListSpec(scalars, elements, columns, bucket.has_scales)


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
