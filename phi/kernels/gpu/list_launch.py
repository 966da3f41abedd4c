"""Run one bucket of a call's lists on the GPU."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.core.memory.allocation import allocator
from phi.core.meta import TensorMeta
from phi.core.place import HOST
from phi.core.support.picking import picker
from phi.kernels.gpu.list_spec import DRAWN, Column, Elements, Members, Total
from phi.kernels.gpu.loop_launch import LoopLaunch
from phi.kernels.gpu.loop_spec import LoopPass, LoopSpec, back_to_back, extents_of
from phi.kernels.gpu.pointer_table import PointerTables
from phi.kernels.gpu.torch_pow import split_at_powers
from phi.kernels.lowering.buckets import DRAWS, SLOT_BYTES, Bucket, Finish, first_blocks
from phi.kernels.lowering.tiling import ceil_div
from phi.registry.define.prepared import Addresses, Launch
from phi.registry.observe.compiles import loading_a_compiler

# Elements or members, and warps. The first three are the best of a sweep on an H200, in float32, bfloat16 and both.
_STEPPING = 1024, 4
_DRAWING = 512, 2
_SUMMING = 8192, 4
_SCALARS = 32, 1
_TOTAL = 4096, 16
_TABLE, _MAILBOX, _SCRATCH, _OWN_POINTERS = range(4)
_NO_MAIL = -1


class BucketLoops:
    """A small launch for the members' scalars, and one for all flat members' elements. Others have their own."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        binding, place = bucket.binding, bucket.binding.lead.place
        singles = {name: slot for name in bucket.scalars.inputs if (slot := binding.inputs.get(name))}
        self._cells = {name: slot for name, slot in singles.items() if slot.meta.place != HOST}
        on_host = {name: slot for name, slot in singles.items() if name not in self._cells}
        self._numbers = {**binding.numbers, **{name: len(binding.numbers) + at for at, name in enumerate(on_host)}}
        self._cell_positions = [slot.position for slot in self._cells.values()]
        self._pick_on_host = picker(slot.position for slot in on_host.values())

        self._powers = powers = split_at_powers(bucket.scalars)
        self._slots = [*bucket.slots, *(powers.names if powers else ())]
        sizes = bucket.flat_sizes()
        block, warps = _SUMMING if bucket.summed else _DRAWING if bucket.drawn else _STEPPING
        firsts, self._blocks = first_blocks(sizes, block)
        first_param = None if bucket.summed else next(iter(binding.lists.values())).positions[0]
        fixed_columns = [sizes, firsts, *[bucket.seeds] * bucket.drawn]
        self._tables = PointerTables(bucket.positions, fixed_columns, place, first_param)
        others = [(members, LoopLaunch.of([bucket.elements], each)) for members, each in bucket.others()]
        self._others = [(member, loop) for members, loop in others for member in members]
        self.partial_sums = self._blocks + len(self._others)
        length = self.partial_sums if bucket.summed else bucket.members * len(self._slots)
        self._allocate = allocator(TensorMeta((length,), DataType.FLOAT64, place))

        scalars = [powers.before, powers.after] if powers else [bucket.scalars]
        self.passes = [self._pass(each, Members, ceil_div(bucket.members, _SCALARS[0]), *_SCALARS) for each in scalars]
        if self._blocks:
            self.passes.append(self._pass(bucket.elements, Elements, self._blocks, block, warps))
        self.passes[bool(powers) :] = back_to_back(self.passes[bool(powers) :])  # torch's kernels follow `before`

    def loaded(self) -> "BucketLoops":
        """Compiles. That is part of planning, so that a failure leaves no half-done step."""
        with loading_a_compiler():
            from phi.kernels.gpu.loops.launchers import load_passes  # imports Triton

        device = self._bucket.binding.lead.place.device
        counts = _OWN_POINTERS + len(self._cells), len(self._numbers) + 1  # the last number is the mailed column

        def load(passes: Sequence[LoopPass]) -> Launch:
            return partial(load_passes(passes, device, *counts), extents_of(passes))

        self._write_operands = load(self.passes[:1]) if self._powers else None
        self._launch = load(self.passes[bool(self._powers) :])
        return self

    def __call__(self, tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> torch.Tensor:
        table = self._tables.take(addresses)
        scratch = table.scratch
        if scratch is None:
            scratch = self._allocate()
            table.scratch = None if self._bucket.summed else scratch  # partial sums are read after it is put back
        mailbox, mailed = table.mail or (table.address, _NO_MAIL)
        pointers = (table.address, mailbox, scratch.data_ptr() or mailbox, *map(addresses.item, self._cell_positions))
        numbers = (*numbers, *map(torch.Tensor.item, self._pick_on_host(tensors)))
        others = self._ready_others(addresses, scratch) if self._others else ()
        if self._write_operands and self._powers:
            self._write_operands((), pointers, (*numbers, mailed))
            mailed = _NO_MAIL
            with torch.inference_mode():  # in which the scratch memory may have been made
                slots = scratch.view(self._bucket.members, -1)[:, len(self._bucket.slots) :]
                bases, exponents, _ = slots.to(self._powers.dtype.torch_dtype).chunk(3, dim=1)
                slots.chunk(3, dim=1)[2].copy_(torch.pow(bases, exponents))
        self._launch((), pointers, (*numbers, mailed))
        for loop, own in others:
            loop.launch((), own, ())
        self._tables.put_back(table)
        return scratch

    def _ready_others(self, addresses: Addresses, scratch: torch.Tensor) -> list[tuple[LoopLaunch, tuple[int, ...]]]:
        """Each one's loop and addresses. A step's are compiled now, before any count has advanced."""
        bucket, width, ready = self._bucket, len(self._slots), []
        for index, (member, loop) in enumerate(self._others):
            at, columns = (
                self._blocks + index if bucket.summed else member * width,
                addresses[bucket.positions[:, member]],
            )
            first = scratch.data_ptr() + SLOT_BYTES * at
            if columns[0]:
                own = (*columns.tolist(), *range(first, first + SLOT_BYTES * max(width, 1), SLOT_BYTES))
                ready.append((loop, own))
                if not bucket.summed:
                    loop.load_for(own)
            elif bucket.summed:
                scratch[at].zero_()
        return ready

    def _pass(self, program: Graph, loop: type[Members], blocks: int, block: int, warps: int) -> LoopPass:
        bucket = self._bucket
        columns = {name: Column(number, bucket.dtypes[name].value) for name, number in bucket.columns.items()}
        columns[DRAWS] = Column(DRAWN, "uint16")
        slots = {name: number for number, name in enumerate(self._slots)}
        sources = (columns, slots, self._cells, self._numbers)
        reads, slot_reads, cells, numbers = ([name for name in program.inputs if name in each] for each in sources)
        writes, slot_writes = ([name for name in program.output_names if name in each] for each in (columns, slots))
        if not bucket.summed:
            computed_by = dict(program.outputs)
            program = replace(program, outputs=tuple((name, computed_by[name]) for name in (*writes, *slot_writes)))
        shape = loop(
            columns=len(bucket.positions),
            slots=len(slots),
            reads=tuple(columns[name] for name in reads),
            writes=tuple(columns[name] for name in writes),
            slot_reads=tuple(slots[name] for name in slot_reads),
            slot_writes=tuple(slots[name] for name in slot_writes),
            block=block,
            drawn=bucket.drawn,
        )
        inputs, cell_types = (*reads, *slot_reads, *cells, *numbers), tuple(self._cells[x].meta.dtype for x in cells)
        by_value = (*(self._numbers[name] for name in numbers), *[len(self._numbers)] * (loop is Members))
        tables, scratch = (DataType.INT64, DataType.INT64), (DataType.FLOAT64,)
        spec = LoopSpec(program, inputs, tables, cell_types, scratch, (), len(by_value), "i32", shape, warps)
        cell_pointers = tuple(_OWN_POINTERS + list(self._cells).index(name) for name in cells)
        groups = dict(zip(spec.pointer_groups, ((_TABLE, _MAILBOX), cell_pointers, (_SCRATCH,), ()), strict=True))
        return LoopPass(spec, blocks, groups, by_value, bucket.members)


def prepare_finish(program: Graph, count: int, out: TensorMeta) -> Finish:
    with loading_a_compiler():
        from phi.kernels.gpu.loops.launchers import load_passes  # imports Triton

    inputs, (block, warps) = tuple(program.inputs), _TOTAL
    spec = LoopSpec(program, inputs, (DataType.FLOAT64,), (), (out.dtype,), (), 0, "i32", Total(block), warps)
    groups = dict(zip(spec.pointer_groups, ((0,), (), (1,), ()), strict=True))
    passes = [LoopPass(spec, 1, groups, (), count)]
    launch = partial(load_passes(passes, out.place.device, 2, 0), extents_of(passes))
    # Empty memory has no address, and the interpreter needs one.
    return lambda sums, result: launch((), (sums.data_ptr() or result.data_ptr(), result.data_ptr()), ())
