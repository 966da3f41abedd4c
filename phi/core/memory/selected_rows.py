"""A sparse gradient, which PHI calls SelectedRows: the ids of some rows, and values for each."""

import math

import torch

from phi.core.dtype import dtype_of
from phi.core.errors import InvalidArgumentError
from phi.core.memory.foreign import ForeignTensor, Hindrance
from phi.core.meta import TensorMeta
from phi.core.torch_internals import sparse_parts


class RowsMeta(TensorMeta):
    """Describes a sparse tensor whose absent rows a call leaves alone. Its kernel gets the `SelectedRows` itself."""

    __slots__ = ()


class SelectedRows(ForeignTensor):
    """A COO tensor, whose sparse dimensions count as one. Unless it is `lazy`, a kernel gets a dense copy."""

    hindrance = Hindrance("it is sparse", "make it dense where it is made, or step its rows alone with lazy_mode=True")
    writable = False

    def __init__(self, tensor: torch.Tensor, lazy: bool = False) -> None:
        self.tensor, self._is_lazy = tensor.detach() if tensor.requires_grad else tensor, lazy
        self._sizes = tensor.shape[: tensor.sparse_dim()]
        self.height, self.width = math.prod(self._sizes), math.prod(tensor.shape[len(self._sizes) :])
        if tensor.is_cpu:  # on a GPU the host would have to wait
            for ids, size in zip(sparse_parts(self.tensor)[0], self._sizes, strict=True):
                if len(ids) and not 0 <= ids.min() <= ids.max() < size:
                    raise InvalidArgumentError(f"the sparse tensor has an index outside its {size} rows")

    @property
    def meta(self) -> TensorMeta:  # type: ignore[override]
        return lazily(super().meta) if self._is_lazy else super().meta

    def listed(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids and the rows, in any order and with repeats."""
        return self._flat(self.tensor)

    def summed(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each id once, with the sum of its rows in the compute type. The host waits for a GPU."""
        return self._flat(self.tensor.to(dtype_of(self.tensor.dtype).compute_type.torch_dtype).coalesce())

    def copy_to(self, target: torch.Tensor) -> None:
        ids, rows = self.summed()
        target.zero_().view(self.height, self.width).index_copy_(0, ids, rows.to(target.dtype))

    def _flat(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        indices, values = sparse_parts(tensor)
        ids = indices[0] if self._sizes else indices.new_zeros(indices.shape[1])
        for dim, size in enumerate(self._sizes[1:], 1):
            ids = ids * size + indices[dim]
        values = values.resolve_neg()
        return ids, values if values.ndim == 2 else values.reshape(len(ids), self.width)


def lazily(meta: TensorMeta) -> RowsMeta:
    return RowsMeta(meta.dims, meta.dtype, meta.place)
