"""A call with its data left out: all that a plan may depend on."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from phi.core.dense_tensor import NO_SIGNS, DenseTensor, Signs, lazy_sign
from phi.core.errors import item_name
from phi.core.memory.footprint import Footprint
from phi.core.memory.foreign import Foreign, Hindrance
from phi.core.memory.selected_rows import RowsMeta, SelectedRows, lazily
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.support.distinct import distinct, map_distinct
from phi.core.support.lazy import lazy
from phi.registry.define.definition import Definition
from phi.registry.define.op import Op, as_names
from phi.registry.define.schema import validated
from phi.registry.plan.attribute_values import snapshot
from phi.registry.plan.form import CallForm


class Operand(NamedTuple):
    """One input. Its meta has offset 0, so that a plan serves every view of the same shape."""

    meta: TensorMeta
    footprint: Footprint
    obstacle: str | None = None  # why a kernel cannot read the memory as it is
    foreign: Hindrance | None = None  # why not even torch can address it
    writable: bool = True
    signs: Signs = NO_SIGNS  # an obstacle that some kernels can get over

    @classmethod
    def of(cls, source: DenseTensor | Foreign | TensorMeta) -> "Operand":
        if isinstance(source, Foreign):
            return cls(source.meta, source.footprint, None, source.hindrance, source.writable)
        kind = type(source) if isinstance(source, TensorMeta) else TensorMeta
        meta = kind(source.dims, source.dtype, source.place, source.strides)
        if isinstance(source, DenseTensor):
            return cls(meta, Footprint.of(meta), lazy_sign(source.data), signs=Signs.of(source.data))
        return cls(meta, Footprint.of(meta))


@dataclass(frozen=True)
class Call:
    definition: Definition
    operands: dict[str, Operand]  # the single inputs that were given, in the op's order
    attributes: dict[str, Any]  # validated, with defaults, and without the run-time ones
    wanted: tuple[str, ...]
    result_kind: type
    lists: dict[str, Sequence[Operand]]
    opaque: str = ""  # why only torch's own ops can reach its tensors

    @property
    def op(self) -> Op:
        return self.definition.op

    @property
    def inplace(self) -> bool:
        return self.definition.inplace

    def touched_spans(self, unread: Container[str]) -> list[int]:
        """For each tensor, the bytes from its first to its last; 0 if it is empty or never read."""
        spans = map_distinct(lambda operand: operand.footprint.span, self.tensor_operands)
        if not unread:
            return spans
        return [
            0 if name.partition("[")[0] in unread else span for name, span in zip(self.tensor_names, spans, strict=True)
        ]

    @lazy
    def metas(self) -> dict[str, Any]:
        """For each of the op's inputs a meta, a list of them, or None."""
        singles = {name: operand.meta for name, operand in self.operands.items()}
        lists = {name: [item.meta for item in items] for name, items in self.lists.items()}
        return dict.fromkeys(self.op.inputs) | singles | lists

    @lazy
    def distinct_metas(self) -> dict[str, list[TensorMeta]]:
        """For each input that was given, its metas without repeats."""
        given = {name: meta for name, meta in self.metas.items() if meta is not None}
        return {name: distinct(meta) if name in self.lists else [meta] for name, meta in given.items()}

    @lazy
    def has_lazy_rows(self) -> bool:
        return any(isinstance(meta, RowsMeta) for name in self.op.sparse for meta in self.distinct_metas.get(name, ()))

    @lazy
    def tensor_operands(self) -> list[Operand]:
        """In the order of a call's tensors: the single ones, and then each list's items."""
        operands = [each for each in self.operands.values() if not isinstance(each.meta, NumberMeta)]
        for items in self.lists.values():
            operands += items
        return operands

    @lazy
    def tensor_names(self) -> list[str]:
        singles = [name for name, each in self.operands.items() if not isinstance(each.meta, NumberMeta)]
        return singles + [item_name(name, index) for name, items in self.lists.items() for index in range(len(items))]


def describe(form: CallForm, values: tuple[Any, ...], sources: Sequence[Any], opaque: str = "") -> Call:
    """`sources` stand for the call's tensors: what `form.adopt` gives, their metas, or their `Operand`s."""
    op, positions = form.op, form.positions
    operands = iter(map_distinct(lambda each: each if isinstance(each, Operand) else Operand.of(each), sources))
    given = {name: Operand.of(meta) for name, meta in form.number_metas.items()}
    given |= zip(form.tensor_names, operands, strict=False)
    lists = {name: list(islice(operands, len(values[positions[name]]))) for name in form.list_names}
    attributes = {
        name: snapshot(validated(name, spec.check, values[positions[name]]) if name in positions else spec.default)
        for name, spec in op.attributes.items()
        if not spec.runtime
    }
    for name in op.sparse.intersection(given) if attributes.get("lazy_mode") else ():
        if given[name].foreign is SelectedRows.hindrance:
            given[name] = given[name]._replace(meta=lazily(given[name].meta))
    asked = values[positions["outputs"]] if "outputs" in positions else None
    wanted = op.outputs if asked is None else as_names(asked, op.outputs, "output")
    return Call(
        form.definition,
        {name: given[name] for name in op.inputs if name in given},
        attributes,
        tuple(name for name in op.outputs if name in wanted),
        form.result_kind(values),
        dict(lists),
        opaque,
    )
