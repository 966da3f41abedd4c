"""The loop over rows. A task takes one row at a time through all passes, while that stays in the core's cache."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from phi.compiler.graph import REDUCTIONS, Graph, Node
from phi.compiler.rows import COLUMN, WIDTH, partner_name
from phi.compiler.schedule import schedule
from phi.core.dtype import DataType
from phi.kernels.cpu.isa import InstructionSet
from phi.kernels.cpu.jit.arithmetic.conversions import COMPUTED_AS, cast, to_memory
from phi.kernels.cpu.jit.arithmetic.draws import DrawCache
from phi.kernels.cpu.jit.arithmetic.expression import (
    CACHE_LINE,
    F64,
    I1,
    I16,
    I64,
    POINTER,
    Expr,
    constant,
    counting,
    define,
    folding,
    prefetch_line,
    select,
    stack_memory,
)
from phi.kernels.cpu.jit.arithmetic.float_mode import float_mode
from phi.kernels.cpu.jit.arithmetic.operations import apply
from phi.kernels.cpu.jit.kernel import ENTRY, compile_for_host, load_header
from phi.kernels.cpu.jit.llvm import Target
from phi.kernels.cpu.jit.row_access import Lanes, RowView
from phi.kernels.cpu.jit.team import Grain, Team
from phi.kernels.cpu.loop_spec import HEADER
from phi.kernels.cpu.rows.spec import RowCounts, RowSpec
from phi.registry.observe.compiles import compiling

_TASKS = Grain(share_multiple=1, smallest_share=1, chunk=1, help_from=4)
_STEPS_IN_A_SUM = 32  # before it is added to the row's total, which keeps the error of a long row small
_COSTLY = "exp", "fast_exp2", "log", "sin", "cos"
_NEUTRAL = {"sum": 0.0, "max": -math.inf}


@functools.lru_cache(maxsize=512)
def compile_rows(spec: RowSpec, isa: InstructionSet) -> Callable[[bytes], None]:
    with compiling("a loop with LLVM", ("CPU", spec.program.family), {"instruction set": isa.name, **spec.traits}):
        return compile_for_host(functools.partial(row_module, spec), isa)


def row_module(spec: RowSpec, target: Target) -> ir.Module:
    module = ir.Module()
    block = define(module, ENTRY)
    team = Team(load_header(block.at(8 * spec.integers)), capacity=1)
    with float_mode(constant(team.builder, I1, False), target):
        loop = _RowLoop(spec, team.carry(block), target)
        with team.chunks(_TASKS) as (task, _, _):
            loop.run(task)
    team.run()
    block.builder.ret_void()
    return module


def _worth_keeping(program: Graph) -> list[int]:
    """The last costly value that several passes use. It waits on the stack, and is not computed again."""
    depths, nodes = program.depths, program.instructions
    passes: list[set[int]] = [set() for _ in nodes]
    for _, at in program.outputs:
        passes[at].add(depths[at])
    for at, node in reversed(list(enumerate(nodes))):
        if node.per_element and node.operation in _COSTLY and len(passes[at]) > 1:
            return [at]
        for operand in node.operands:
            passes[operand] |= {depths[at] - 1} if node.operation in REDUCTIONS else passes[at]
    return []


def _combined(kind: str, first: Expr, second: Expr) -> Expr:
    return first + second if kind == "sum" else select((first > second) | (first != first), first, second)


def _across(kind: str, vector: Expr) -> Expr:
    while vector.lanes != 1:
        vector = _combined(kind, *vector.halves())
    return vector.emit("bitcast", vector.element)


class _RowLoop:
    def __init__(self, spec: RowSpec, block: Expr, target: Target) -> None:
        self._spec, self._target, self._builder = spec, target, block.builder
        slots = (block.at(8 * slot) for slot in itertools.count())
        self._counts = RowCounts(*(next(slots).load(I64) for _ in RowCounts._fields))
        self._sizes = [next(slots).load(I64) for _ in range(spec.rank)]
        self._strides = [[next(slots).load(I64) for _ in range(2 + spec.rank)] for _ in spec.tensors]
        pointers = block.at(8 * (spec.integers + len(HEADER)))
        self._bases = [pointers.at(8 * at).load(POINTER) for at in range(len(spec.tensors))]
        self._given = {
            name: pointers.at(8 * (len(spec.tensors) + at)).load(F64) for at, name in enumerate(spec.numbers)
        }
        self._given[WIDTH] = self._counts.whole_width

        program, count = spec.program, len(spec.inputs)
        self._inputs = {name: at for at, name in enumerate(spec.inputs)}
        self._outputs = {name: count + at for at, name in enumerate(program.output_names)}
        wide = any(node.per_element and node.dtype.itemsize == 8 for node in program.instructions)
        gathers = any(memory.column is None for memory in spec.tensors)  # each lane then has code of its own
        self._lanes = (1 if gathers else 2) * target.isa.vector_bytes // (8 if wide else 4)
        kept = _worth_keeping(program)
        # Elements are stored last, since in place a later pass would read them.
        per_row = {name for name, at in program.outputs if not program.instructions[at].per_element}
        self._passes = schedule(program, per_row, kept)
        longest = self._counts.width.intrinsic("smin", self._counts.part_width) + self._lanes
        self._kept = stack_memory(self._builder, longest * (8 if wide else 4)) if kept else None
        drawn = (at for at, memory in enumerate(spec.tensors) if memory.drawn)
        self._draws = {at: DrawCache(self._bases[at], longest, target) for at in drawn}

    def run(self, unit: Expr) -> None:
        parts, tasks, span = self._counts.parts, self._counts.tasks, self._counts.span
        self._part, task, group = unit % parts, unit // parts % tasks, unit // parts // tasks
        self._start = self._part * self._counts.part_width
        self._stop = (self._start + self._counts.part_width).intrinsic("smin", self._counts.width)
        sums = [at for at, memory in enumerate(self._spec.tensors) if memory.accumulated]
        if sums:
            views = self._views(group * span, task)
            self._over_columns([], lambda lanes, _: self._clear([views[at] for at in sums], lanes))
        with counting(group * span + span * task // tasks, group * span + span * (task + 1) // tasks) as row:
            self._one_row(self._views(row, task))

    def _clear(self, views: Sequence[RowView], lanes: Lanes) -> list[Expr]:
        for view in views:
            view.store(lanes, constant(self._builder, ir.VectorType(COMPUTED_AS[view.memory.dtype], lanes.number), 0))
        return []

    def _views(self, row: Expr, task: Expr) -> list[RowView]:
        indices, views = [task], []
        for size in self._sizes[:-1]:
            indices.append(row % size)
            row = row // size
        indices += [row] * bool(self._sizes)
        for memory, base, (column, *strides) in zip(self._spec.tensors, self._bases, self._strides, strict=True):
            offset = sum(
                (index * stride for index, stride in zip(indices, strides, strict=True)), row.like(memory.offset)
            )
            views.append(
                RowView(memory, base.at(offset * (2 if memory.drawn else memory.dtype.itemsize)), column, self._target)
            )
        return views

    def _one_row(self, views: list[RowView]) -> None:
        known, program = dict(self._given), self._spec.program
        for name, at in self._inputs.items():
            if views[at].memory.column == 0:
                known[name] = views[at].scalar(program.inputs[name].dtype)
        drawn = {
            at: cache.run(views[at].start.at(self._start * 2), self._stop - self._start).at(self._start * -2)
            for at, cache in self._draws.items()
        }
        for turn, each in enumerate(self._passes):
            if turn % 2 and each.outputs:
                known |= self._over_elements(each, known, views, drawn, each is self._passes[-1])
            elif each.outputs:
                self._on_scalars(each, known, views)

    def _on_scalars(self, program: Graph, known: dict[str, Expr], views: list[RowView]) -> None:
        for name, value in self._evaluate(program, lambda node: known[node.text], None).items():
            if (at := self._outputs.get(name)) is None:
                known[name] = value
            else:
                dtype = views[at].memory.dtype
                address = views[at].start.at(self._part * self._strides[at][0] * dtype.itemsize)
                address.store(to_memory(value, dtype, self._target))

    def _over_elements(
        self, program: Graph, known: dict[str, Expr], views: list[RowView], drawn: dict[int, Expr], is_last: bool
    ) -> dict[str, Expr]:
        """Returns the pass's reductions."""
        spread = {name: known[name].splat(self._lanes) for name in program.inputs if name in known}
        types = {name: program.instructions[at].dtype for name, at in program.outputs}
        kinds = {name: kind for name in types if (kind := name.partition(" ")[0]) in _NEUTRAL and " " in name}

        def step(lanes: Lanes, totals: list[Expr]) -> list[Expr]:
            if is_last:
                self._prefetch_next_row(views, lanes)
            results = self._evaluate(
                program, lambda node: spread.get(node.text) or self._load(node, views, drawn, lanes), lanes.number
            )
            for name, value in results.items():
                if name in self._outputs:
                    view = views[self._outputs[name]]
                    view.store(lanes, view.load(lanes, types[name]) + value if view.memory.accumulated else value)
                elif name not in kinds:
                    self._kept_at(lanes, types[name]).store(value)
            terms = (
                results[name] if lanes.mask is None else select(lanes.mask, results[name], _NEUTRAL[kind])
                for name, kind in kinds.items()
            )
            return list(map(_combined, kinds.values(), totals, terms))

        totals = self._over_columns([(kind, types[name]) for name, kind in kinds.items()], step)
        return dict(zip(kinds, map(_across, kinds.values(), totals), strict=True))

    def _over_columns(
        self, reductions: list[tuple[str, DataType]], step: Callable[[Lanes, list[Expr]], list[Expr]]
    ) -> list[Expr]:
        lanes, start, stop = self._lanes, self._start, self._stop
        tail, kinds = stop - ((stop - start) & (lanes - 1)), [kind for kind, _ in reductions]
        neutral = [
            constant(self._builder, ir.VectorType(COMPUTED_AS[dtype], lanes), _NEUTRAL[kind])
            for kind, dtype in reductions
        ]

        def stretch(first: Expr, totals: list[Expr]) -> list[Expr]:
            end = (first + lanes * _STEPS_IN_A_SUM).intrinsic("smin", tail)
            own = folding(first, end, lanes, neutral, lambda index, sums: step(Lanes(index, lanes), sums))
            return list(map(_combined, kinds, totals, own))

        totals = folding(start, tail, lanes * _STEPS_IN_A_SUM, neutral, stretch)
        return folding(tail, stop, lanes, totals, lambda index, sums: step(Lanes(index, lanes).below(stop), sums))

    def _load(self, node: Node, views: list[RowView], drawn: dict[int, Expr], lanes: Lanes) -> Expr:
        if node.text in (COLUMN, partner_name(COLUMN)):
            return lanes.columns if node.text == COLUMN else lanes.partners(self._spec.distance)
        if (at := self._inputs.get(node.text)) is None:
            return self._kept_at(lanes, node.dtype).load(ir.VectorType(COMPUTED_AS[node.dtype], lanes.number))
        if at in drawn:
            draws = drawn[at].at(lanes.first * 2).load(ir.VectorType(I16, lanes.number))
            return cast(draws, COMPUTED_AS[node.dtype], unsigned=True)
        if views[at].memory.swapped:
            return views[at].load_partners(lanes, self._spec.distance, self._counts.width, node.dtype)
        return views[at].load(lanes, node.dtype)

    def _kept_at(self, lanes: Lanes, dtype: DataType) -> Expr:
        assert self._kept is not None
        return self._kept.at((lanes.first - self._start) * dtype.itemsize)

    def _prefetch_next_row(self, views: list[RowView], lanes: Lanes) -> None:
        """Memory would otherwise idle during the passes that read from the cache."""
        for at in self._inputs.values() if len(self._passes) > 2 and self._sizes else ():
            memory = views[at].memory
            if memory.column == 1 and not (memory.drawn or memory.swapped):
                address = views[at].start.at((self._strides[at][2] + lanes.first) * memory.dtype.itemsize)
                for line in range(0, lanes.number * memory.dtype.itemsize, CACHE_LINE):
                    prefetch_line(address.at(line))

    def _evaluate(self, program: Graph, read: Callable[[Node], Expr], lanes: int | None) -> dict[str, Expr]:
        values: list[Expr] = []
        for node in program.instructions:
            if node.operation == "constant":
                element = COMPUTED_AS[node.dtype]
                values.append(constant(self._builder, ir.VectorType(element, lanes) if lanes else element, node.number))
            elif node.operation == "input":
                values.append(cast(read(node), COMPUTED_AS[node.dtype]))
            else:
                values.append(apply(node, [values[at] for at in node.operands], self._target))
        return {name: values[at] for name, at in program.outputs}
