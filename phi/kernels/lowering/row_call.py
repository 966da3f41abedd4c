"""Trace a functor over rows for one plan, and line its tensors up with the rows."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from phi.compiler.graph import Graph, Level
from phi.compiler.primitives import expanded, requirement, summed
from phi.compiler.rows import Role, partner_name, row_value_name, with_swapped_inputs
from phi.compiler.value import Tracer
from phi.compiler.wide_rows import over_no_columns
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.core.strides import Dims, broadcast_strides, row_major
from phi.functor import Functor, Input, Output
from phi.kernels.lowering.functor_call import Align, number_input, write_zeros
from phi.registry.define.prepared import Binding, Launch, Slot


class RowStream(NamedTuple):
    """A tensor that a loop over rows walks through. An output is summed over the rows on which its stride is 0."""

    position: int  # of its address
    dtype: DataType
    strides: Dims  # over the dimensions before the last
    column: int  # the stride along a row; for a per-row output, from one part of the row to the next
    offset: int = 0
    length: int | None = None  # if it is shorter than a row
    swapped: int = 0  # an element reads its partner, at this distance
    drawn: bool = False  # its address leads to a seed and an offset, and its elements are Philox's draws
    task: int = 0  # for partial sums over rows: from those of one task to the next

    @property
    def is_still(self) -> bool:
        """Whether it has one value for the whole row."""
        return self.column == 0 and self.length is None


RowStreams = dict[str, RowStream]


def role_of(functor: Functor, name: str, meta: TensorMeta, rank: int) -> Role:
    assert functor.roles is not None
    role = functor.roles[name]
    return role if role is not Role.RESULT else Role.ELEMENTS if len(meta.dims) == rank else Role.PER_ROW


def trace_rows(functor: Functor, binding: Binding, unexpanded: frozenset[str] = frozenset()) -> Graph:
    """`binding.lead` has the dims of the whole call. Numbers come as float64."""
    compute_type, rank = binding.lead.dtype.arithmetic_type, len(binding.lead.dims)
    arguments: dict[str, Any] = {**binding.attributes, **dict.fromkeys(binding.inputs)}
    arguments |= {name: number_input(name, binding, compute_type) for name in binding.numbers}
    levels, lengths, outputs = {}, {}, {}
    for name, slot in binding.inputs.items():
        if slot:
            role = role_of(functor, name, slot.meta, rank)
            arguments[name] = Input(slot.meta.dtype, True, binding.signs_of(slot))
            if role is Role.PREFIX:
                lengths[name] = int(slot.meta.dims[-1])
            elif role is Role.PER_ROW:
                levels[name] = Level.ROW
    for name, slot in binding.outputs.items():
        if role_of(functor, name, slot.meta, rank) in (Role.ELEMENTS, Role.PREFIX):
            outputs[name] = Output(slot.meta.dtype, binding.signs_of(slot))
    return functor.graph(compute_type, arguments, outputs, levels, unexpanded, lengths)


class RowCall:
    """A program with no `swap`, and a stream for each of its tensors. It has rows, though they may be empty."""

    def __init__(self, functor: Functor, binding: Binding) -> None:
        self.binding, self._functor = binding, functor
        *leading, self.width = binding.lead.dims
        self.leading, compute_type = tuple(leading), binding.lead.dtype.arithmetic_type
        self.inputs = self._streams(binding.inputs)
        self.outputs = self._streams({name: slot for name, slot in binding.outputs.items() if slot.meta.numel})

        whole = trace_rows(functor, binding, frozenset({requirement.name})).only(self.outputs)
        self.requirements = _requirements(whole, compute_type)
        over_columns = frozenset(name for name, each in self.outputs.items() if each.is_still)
        stored = tuple((name, each.dtype) for name, each in self.outputs.items())
        program = _as_stored(expanded(whole, compute_type, frozenset()), compute_type, stored, over_columns)
        program, self.distance = with_swapped_inputs(program, compute_type)
        self.program = program if self.width != 0 else over_no_columns(program, compute_type)

        written = {each.position for each in self.outputs.values()}
        for name, stream in list(self.inputs.items()):
            if partner_name(name) in program.inputs:
                if stream.drawn or stream.position in written:
                    raise InvalidArgumentError(f"{name} is swapped, so it cannot be draws, nor be written in place")
                self.inputs[partner_name(name)] = stream._replace(swapped=self.distance)

    def _streams(self, slots: Mapping[str, Slot | None]) -> RowStreams:
        dims, streams = self.binding.lead.dims, {}
        for name, (position, meta) in ((name, slot) for name, slot in slots.items() if slot):
            role = role_of(self._functor, name, meta, len(dims))
            if role is Role.DRAWS:
                streams[name] = RowStream(position, DataType.INT64, row_major(dims)[:-1], 1, drawn=True)
                if meta.strides != (1,):
                    raise InvalidArgumentError(f"{name} has a gap between its seed and its offset")
                continue
            own, strides = ((*meta.dims, 1), (*meta.strides, 0)) if role is Role.PER_ROW else (meta.dims, meta.strides)
            own, strides = own or (1,), strides or (0,)
            stream = RowStream(position, meta.dtype, broadcast_strides(own[:-1], strides[:-1], self.leading), 0)
            if role is Role.SAVED:
                streams |= {row_value_name(at): stream._replace(offset=at * int(strides[-1])) for at in range(own[-1])}
            elif role is Role.PREFIX and own[-1] != self.width:
                streams[name] = stream._replace(column=strides[-1] if own[-1] > 1 else 1, length=int(own[-1]))
            elif role is not Role.PER_ROW and own[-1] == self.width:
                streams[name] = stream._replace(column=strides[-1] if self.width > 1 else 1)
            else:
                streams[name] = stream
        return streams


def prepare_rows(functor: Functor, prepare: Callable[[Any], Launch], view: Align | None, binding: Binding) -> Launch:
    """A `Wrapper`."""
    binding = view(binding) if view else binding
    written = [at for at, meta in binding.outputs.values() if meta.numel]
    if not written or 0 in binding.lead.dims[:-1]:
        return partial(write_zeros, written)
    return prepare(RowCall(functor, binding))


@lru_cache(maxsize=1024)
def _requirements(graph: Graph, compute_type: DataType) -> Graph:
    """Each message, with a value that is NaN where it applies."""
    tests = tuple((node.text, at) for at, node in graph.nodes_of(requirement.name).items())
    named = tuple((f"{index} {text}", at) for index, (text, at) in enumerate(tests))
    return expanded(Graph(graph.instructions, named), compute_type, frozenset())


@lru_cache(maxsize=1024)
def _as_stored(
    graph: Graph, compute_type: DataType, dtypes: tuple[tuple[str, DataType], ...], over_columns: frozenset[str]
) -> Graph:
    """An output that lacks the columns is summed over them. A store rounds by itself."""
    tracer = Tracer(compute_type)
    values, outputs = tracer.copy(graph.instructions, lambda *_: None), {}
    for name, at in graph.outputs:
        node = graph.instructions[at]
        if node.per_element and name in over_columns:
            outputs[name] = summed(values[at], Level.ROW)
        else:
            is_repeated = node.operation == "round" and node.text == dict(dtypes)[name].value
            outputs[name] = values[node.operands[0] if is_repeated else at]
    return tracer.graph(outputs)
