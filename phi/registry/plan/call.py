"""A call with its data left out: all that a plan may depend on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from phi.core.dense_tensor import NO_SIGNS, DenseTensor, Signs, lazy_sign
from phi.core.errors import item_name
from phi.core.memory.footprint import Footprint
from phi.core.memory.foreign_array import ForeignArray
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.support.distinct import distinct
from phi.core.support.lazy import lazy
from phi.registry.define.op import Op


class Operand(NamedTuple):
    """One input. Its meta has offset 0, so that a plan serves every view of the same shape."""

    meta: TensorMeta
    footprint: Footprint
    obstacle: str | None = None  # why a kernel cannot read the memory as it is
    foreign: bool = False  # only NumPy can address it
    writable: bool = True
    signs: Signs = NO_SIGNS  # an obstacle that some kernels can get over

    @classmethod
    def of(cls, source: DenseTensor | ForeignArray | TensorMeta) -> "Operand":
        if isinstance(source, ForeignArray):
            return cls(source.meta, source.footprint, source.obstacle, True, source.array.flags.writeable)
        kind = type(source) if isinstance(source, TensorMeta) else TensorMeta
        meta = kind(source.dims, source.dtype, source.place, source.strides)
        if isinstance(source, DenseTensor):
            return cls(meta, Footprint.of(meta), lazy_sign(source.data), signs=Signs.of(source.data))
        return cls(meta, Footprint.of(meta))


@dataclass(frozen=True)
class Call:
    op: Op
    inplace: bool
    operands: dict[str, Operand]  # the single inputs that were given, in the op's order
    attributes: dict[str, Any]  # validated, with defaults, and without the run-time ones
    wanted: tuple[str, ...]
    numpy_results: bool
    lists: dict[str, Sequence[Operand]] = field(default_factory=dict)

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
