"""A call with its data left out: all that a plan may depend on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from phi.core.dense_tensor import NO_SIGNS, DenseTensor, Signs, lazy_sign
from phi.core.errors import InvalidArgumentError
from phi.core.footprint import Footprint
from phi.core.foreign_array import ForeignArray
from phi.core.meta import TensorMeta
from phi.registry.op import Op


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
    operands: dict[str, Operand]  # the inputs that were given, in the op's order
    attributes: dict[str, Any]  # validated, with defaults, and without the run-time ones
    wanted: tuple[str, ...]
    numpy_results: bool

    @cached_property
    def metas(self) -> dict[str, TensorMeta | None]:
        return {name: self.operands[name].meta if name in self.operands else None for name in self.op.inputs}


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put the op or argument that is being worked on in front of any complaint about it."""
    try:
        yield
    except InvalidArgumentError as error:
        if not str(error).startswith(f"{subject}: "):
            error.args = (f"{subject}: {error}",)
        raise
