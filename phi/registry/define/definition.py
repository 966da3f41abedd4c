"""An op with its kernels, as they stood at one moment. No later registration changes it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from phi.core.dtype import DataType
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op


@dataclass(frozen=True, eq=False, repr=False)
class Definition:
    op: Op
    inplace: bool
    kernels: Mapping[Kernel, tuple[DataType, ...]]  # each with the dtypes that it served
    others: Mapping[str, "Definition"]  # all of that moment, among them its gradient op

    @property
    def name(self) -> str:
        """As a call spells it."""
        return self.op.name + "_" * self.inplace

    @cached_property
    def saving(self) -> "Definition":
        """For an op that has one, its `saving` form, with the gradient op of this moment."""
        assert self.op.saving is not None
        own: Definition = self.op.saving()
        return replace(own, others=self.others)


def definitions_of(table: Mapping[Op, Iterable[Kernel]]) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for op, kernels in table.items():
        served = {kernel: kernel.dtypes for kernel in kernels}
        for inplace in (False, True) if op.inplace else (False,):
            definition = Definition(op, inplace, served, found)
            found[definition.name] = definition
    return found
