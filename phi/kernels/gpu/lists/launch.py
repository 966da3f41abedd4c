"""Run one bucket of a call's lists on the GPU."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from phi.compiler.blocks import is_per_block
from phi.compiler.graph import Graph
from phi.core.dtype import DataType
from phi.core.memory.allocation import allocator
from phi.core.meta import TensorMeta
from phi.core.place import HOST
from phi.core.support.picking import picker
from phi.kernels.gpu.lists.lazy_rows import LazyRowsLaunch
from phi.kernels.gpu.lists.pointer_table import PointerTables
from phi.kernels.gpu.lists.spec import NOT_IN_MEMORY, Column, Elements, Members, MemberTotals, Total
from phi.kernels.gpu.lists.standby import Standby
from phi.kernels.gpu.loop_launch import LoopLaunch
from phi.kernels.gpu.loop_spec import Extents, LoopPass, LoopSpec, SizedLaunch, back_to_back, extents_of, frame_of
from phi.kernels.gpu.torch_pow import Powers, split_at_powers
from phi.kernels.lowering.apart import Apart
from phi.kernels.lowering.buckets import Bucket, Finish, Indices, Round, first_blocks
from phi.kernels.lowering.lazy_rows import lazy_input
from phi.kernels.lowering.tiling import ceil_div
from phi.registry.define.prepared import Addresses, Binding
from phi.registry.observe.compiles import loading_a_compiler

# Elements or members, and warps. The first four are the best of sweeps on an H100 and an H200.
_STEPPING = 1024, 4
_LIGHT = 2048, 4  # where an element moves at most `_LIGHT_BYTES`, or is reduced
_DRAWING = 512, 2
_CODING, _CODING_AND_DRAWING = (1024, 2), (512, 1)  # a thread has one block of codes, so its maximum needs no exchange
_SUMMING = 8192, 4
_SCALARS = 32, 1
_TOTAL = 4096, 16
_LIGHT_BYTES = 10
# For a thread's block of codes the assembler would take 128 registers, which leave too few loads under way.
_CODING_REGISTERS, _CODING_BYTES = 80, 17  # where an element moves at most so many bytes
_TABLE, _MAILBOX, _SCRATCH, _OWN_POINTERS = range(4)

_InBetween = Callable[[Sequence[Any], Addresses, torch.Tensor], None]
"""Work between loops, given the call's tensors and addresses, and the scratch memory."""


class BucketLoops:
    """A round is a small launch for the members' scalars, and one for all flat members' elements."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        binding, place, rounds = bucket.binding, bucket.binding.lead.place, bucket.rounds
        singles = {name: slot for each in rounds for name in each.scalars.inputs if (slot := binding.inputs.get(name))}
        self._cells = {name: slot for name, slot in singles.items() if slot.meta.place != HOST}
        on_host = {name: slot for name, slot in singles.items() if name not in self._cells}
        by_value = {name: at for name, at in binding.numbers.items() if name not in binding.per_item}
        self._numbers = {name: at for at, name in enumerate((*by_value, *on_host))}
        self._pick_by_value = picker(by_value.values())
        self._pick_per_item = picker(binding.numbers[name] for name in bucket.per_item)
        self._cell_positions = [slot.position for slot in self._cells.values()]
        self._pick_on_host = picker(slot.position for slot in on_host.values())

        sizes, widths = bucket.flat_sizes()
        self._block = _block_of(bucket)
        firsts, self._blocks = first_blocks(sizes, self._block[0])
        guides, self._run_bits = _guides(firsts, self._blocks)
        first_param = None if bucket.summed else next(iter(binding.lists.values())).positions[bucket.indices[0]]
        self._tables = PointerTables(
            bucket, [sizes, firsts, widths, guides, *[bucket.seeds] * bucket.drawn], first_param
        )

        powers = [split_at_powers(each.scalars) for each in rounds]
        self._width = len(bucket.slots) + max(len(each.names) if each else 0 for each in powers)
        apart = [Apart(bucket, each, self._width, _single_loop) for each in rounds]
        self._last_apart = None if bucket.summed else apart[-1]
        self.partial_sums = self._blocks + len(apart[0])
        partials = self.partial_sums if bucket.summed else self._blocks * max(len(each.reductions) for each in rounds)
        self._allocate = allocator(TensorMeta((bucket.members * self._width + partials,), DataType.FLOAT64, place))

        first, *work = itertools.chain.from_iterable(map(self._work_of, rounds, powers, apart))
        assert isinstance(first, LoopPass)
        assert isinstance(first.spec.shape, Members)
        work.insert(0, first._replace(spec=first.spec._replace(shape=replace(first.spec.shape, fetches=True))))
        self._work: list[Any] = []
        for are_loops, run in itertools.groupby(work, lambda each: isinstance(each, LoopPass)):
            steps: list[Any] = list(run)
            self._work += [back_to_back(steps)] if are_loops else steps
        self.passes = [each for run in self._work if isinstance(run, list) for each in run]

    def loaded(self) -> "BucketLoops":
        """Compiles. That is part of planning, so that a failure leaves no half-done step."""
        with loading_a_compiler():
            from phi.kernels.gpu.loops.launchers import load_passes  # imports Triton

        device = self._bucket.binding.lead.place.device
        counts = _OWN_POINTERS + len(self._cells), len(self._numbers) + 1  # the last number tells what is mailed

        def load(passes: Sequence[LoopPass]) -> tuple[SizedLaunch, Extents]:
            return load_passes(passes, device, *counts), extents_of(passes)

        self._stages: list[Any] = [load(each) if isinstance(each, list) else (each, None) for each in self._work]
        return self

    def __call__(self, tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> torch.Tensor:
        cells, by_value, per_item = self._arguments(addresses, tensors, numbers)
        table = self._tables.take(addresses, per_item)
        scratch = table.scratch
        if scratch is None:
            scratch = self._allocate()
            table.scratch = None if self._bucket.summed else scratch  # partial sums are read after it is put back
        mailbox, mailed = table.mail or (table.address, 0)
        pointers, numbers = (table.address, mailbox, scratch.data_ptr() or mailbox, *cells), (*by_value, mailed)
        if self._last_apart:  # compiled now, before any count has advanced
            for loop, own in self._last_apart.loops(addresses, scratch):
                loop.load_for(own)
        for work, extents in self._stages:
            if extents is not None:
                work(extents, (), pointers, numbers)
            else:
                work(tensors, addresses, scratch)
        self._tables.put_back(table)
        return scratch

    def standby(self, addresses: Addresses, numbers: tuple[Any, ...], changing: str) -> Standby | None:
        """For more calls with this very array, in which the addresses of one list and of single tensors change."""
        first, *more = self._stages
        tables, column = self._tables, self._bucket.columns.get(changing)
        if more or column is None or (table := tables.unshared(addresses, self._pick_per_item(numbers))) is None:
            return None
        table.scratch, frame = self._allocate(), frame_of(*first)
        new, gpu = addresses.data.cast("B")[tables.runs[column]], self._bucket.binding.lead.place.device.index
        return Standby(table, frame, partial(self._arguments, addresses), column, new, tables.own, gpu)

    def _arguments(self, addresses: Addresses, tensors: Sequence[Any], numbers: tuple[Any, ...]) -> Any:
        by_value = (*self._pick_by_value(numbers), *map(torch.Tensor.item, self._pick_on_host(tensors)))
        return tuple(map(addresses.item, self._cell_positions)), by_value, self._pick_per_item(numbers)

    def _slots_in(self, scratch: torch.Tensor) -> torch.Tensor:
        return scratch[: self._bucket.members * self._width].view(self._bucket.members, self._width)

    def _work_of(self, turn: Round, powers: Powers | None, apart: Apart[Any]) -> list[LoopPass | _InBetween]:
        bucket, slots = self._bucket, [*self._bucket.slots, *(powers.names if powers else ())]
        for_members = partial(self._pass, Members, slots, ceil_div(bucket.members, _SCALARS[0]), *_SCALARS)

        @torch.inference_mode()  # in which the scratch memory may have been made
        def raise_to_powers(_: object, __: object, scratch: torch.Tensor) -> None:
            assert powers is not None
            own = self._slots_in(scratch)[:, len(bucket.slots) : len(slots)]
            bases, exponents, _ = own.to(powers.dtype.torch_dtype).chunk(3, dim=1)
            own.chunk(3, dim=1)[2].copy_(torch.pow(bases, exponents))

        def reduce_across_shards(_: object, __: object, scratch: torch.Tensor) -> None:
            bucket.reduce_across_shards(turn, self._slots_in(scratch))

        work: list[LoopPass | _InBetween] = [for_members(powers.before if powers else turn.scalars)]
        work += [raise_to_powers, for_members(powers.after)] if powers else ()
        maxima = tuple(turn.reductions.values())
        if self._blocks and turn.elements.outputs:
            elements = self._pass(Elements, slots, self._blocks, *self._block, turn.elements, maxima)
            work.append(self._also_given(elements, self._run_bits))
        if maxima and not bucket.summed:
            written = tuple(map(slots.index, turn.reductions))
            totals = self._pass(MemberTotals, slots, bucket.members, *_TOTAL, Graph((), ()), maxima, written)
            work.append(self._also_given(totals, self._blocks))
        work += [apart.run] if apart else ()
        return work + [reduce_across_shards] * bool(maxima and bucket.binding.attributes.get("shards"))

    def _also_given(self, work: LoopPass, number: int) -> LoopPass:
        return work._replace(spec=work.spec._replace(geometry=("i32",) * 2), geometry=(self._bucket.members, number))

    def _pass(
        self,
        loop: type[Members],
        slots: list[str],
        blocks: int,
        block: int,
        warps: int,
        program: Graph,
        maxima: tuple[bool, ...] = (),
        totals: tuple[int, ...] = (),
    ) -> LoopPass:
        bucket, addresses = self._bucket, len(self._bucket.positions)
        columns = {x: Column(at, bucket.dtypes[x].value, is_per_block(x)) for x, at in bucket.columns.items()}
        columns |= {name: Column(number, "float64") for number, name in enumerate(bucket.per_item, addresses)}
        columns |= NOT_IN_MEMORY
        sources = (columns, slots, self._cells, self._numbers)
        reads, slot_reads, cells, numbers = ([name for name in program.inputs if name in each] for each in sources)
        writes, slot_writes = ([name for name in program.output_names if name in each] for each in (columns, slots))
        if not maxima:
            computed_by = dict(program.outputs)
            program = replace(program, outputs=tuple((name, computed_by[name]) for name in (*writes, *slot_writes)))
        shape = loop(
            addresses=addresses,
            columns=addresses + len(bucket.per_item),
            slots=self._width,
            reads=tuple(columns[name] for name in reads),
            writes=tuple(columns[name] for name in writes),
            slot_reads=tuple(map(slots.index, slot_reads)),
            slot_writes=totals or tuple(map(slots.index, slot_writes)),
            block=block,
            drawn=bucket.drawn,
            has_scales=bucket.has_scales,
            maxima=maxima,
        )
        inputs, cell_types = (*reads, *slot_reads, *cells, *numbers), tuple(self._cells[x].meta.dtype for x in cells)
        by_value = (*(self._numbers[name] for name in numbers), *[len(self._numbers)] * (loop is Members))
        tables, scratch = (DataType.INT64, DataType.INT64), (DataType.FLOAT64,)
        spec = LoopSpec(program, inputs, tables, cell_types, scratch, (), len(by_value), "i32", shape, warps)
        if loop is Elements and bucket.has_scales and _bytes_moved(program, bucket) <= _CODING_BYTES:
            spec = spec._replace(registers=_CODING_REGISTERS)
        cell_pointers = tuple(_OWN_POINTERS + list(self._cells).index(name) for name in cells)
        groups = dict(zip(spec.pointer_groups, ((_TABLE, _MAILBOX), cell_pointers, (_SCRATCH,), ()), strict=True))
        return LoopPass(spec, blocks, groups, by_value, bucket.members)


def _guides(firsts: Indices, blocks: int) -> tuple[Indices, int]:
    """There are no more runs than members. Also returns the power of two that is their length."""
    bits = (blocks // len(firsts)).bit_length()
    starts = np.arange(len(firsts)) << bits
    first, last = (np.searchsorted(firsts, each, "right") - 1 for each in (starts, starts + (1 << bits) - 1))
    return first | (last - first + 1) << 32, bits


def _block_of(bucket: Bucket) -> tuple[int, int]:
    if bucket.has_scales:
        return _CODING_AND_DRAWING if bucket.drawn else _CODING
    if bucket.summed or bucket.drawn:
        return _SUMMING if bucket.summed else _DRAWING
    *reducing, (_, program, _) = bucket.rounds
    return _LIGHT if reducing or _bytes_moved(program, bucket) <= _LIGHT_BYTES else _STEPPING


def _bytes_moved(program: Graph, bucket: Bucket) -> int:
    lists = (name for name in (*program.inputs, *program.output_names) if name in bucket.dtypes)
    return sum(bucket.dtypes[name].itemsize for name in lists if not is_per_block(name))


def _single_loop(program: Graph, binding: Binding) -> LoopLaunch | LazyRowsLaunch:
    return LazyRowsLaunch(program, binding) if lazy_input(binding) else LoopLaunch.of([program], binding)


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
