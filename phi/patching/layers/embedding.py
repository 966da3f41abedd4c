"""An embedding that shares its weight with the head. Its gradient is added to the head's, in the rows that were read.

torch would fill a second table with zeros, and then add up the two.
"""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from phi.core.torch_internals import version_of
from phi.interop.autograd import without_functorch
from phi.patching.internals import records_plainly
from phi.registry.plan.form import PLAIN_TYPES

Tensor = torch.Tensor
_ROWS_FOR_AN_ID = 4  # on a GPU an id costs as much as so many rows of a second table


class SharedTable(TorchFunctionMode):
    """It takes over the first plain lookup in the weight. The embedding's code may do anything around that."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._weight, self._version = weight, version_of(weight)
        self._alias: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_first = func is functional.embedding and args[1] is self._weight and self._alias is None
        if not (is_first and _is_plain(*args, **kwargs)):
            return func(*args, **kwargs)
        out, self._alias = _look_up(*args, kwargs["padding_idx"])
        return out

    def for_head(self, weight: Tensor) -> Tensor:
        """An alias of it whose gradient goes by way of the lookup, unless it has been changed since."""
        if self._alias is None or weight is not self._weight or version_of(weight) != self._version:
            return weight
        return self._alias if self._alias.is_set_to(weight) else weight


def _is_plain(ids: Tensor, weight: Tensor, *, padding_idx: int | None, norm_type: float, **options: Any) -> bool:
    are_plain = type(ids) in PLAIN_TYPES and not ids.is_nested and ids.device == weight.device
    return are_plain and records_plainly(weight) and all(each is None or each is False for each in options.values())


class _LookUp(torch.autograd.Function):
    """Only the head has the second result, so nobody else holds its gradient."""

    @staticmethod
    def forward(context: Any, ids: Tensor, weight: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        out = functional.embedding(ids, weight, padding)
        context.save_for_backward(ids)  # a checkpoint recomputes with torch's lookup, and counts what both save
        # The head's gradient may pass alone and first, which frees what is saved.
        context.ids = ids.to(torch.int64, copy=True, memory_format=torch.contiguous_format).view(-1)
        context.table = len(weight), -1 if padding is None else padding % len(weight)
        context.set_materialize_grads(False)
        return out.detach(), weight  # the first is a view, which nobody could change in place

    @staticmethod
    def backward(context: Any, dout: Tensor | None, of_head: Tensor | None) -> Any:
        if dout is None:
            return None, of_head, None
        ids, count, (rows, padding) = context.ids, len(context.ids), context.table
        dout = dout.reshape(count, dout.shape[-1])
        if of_head is None or torch.is_grad_enabled() or count * _ROWS_FOR_AN_ID > rows:
            table = _sums_by_id(dout, ids, rows, padding)
            return None, table if of_head is None else table.add_(of_head), None

        # An id's sum goes to any one of its places, and the others stay zero. So it is rounded just as in torch.
        places = torch.arange(count, dtype=torch.int32, device=ids.device)
        chosen = places.new_empty(rows).scatter_(0, ids, places)[ids].masked_fill_(ids == padding, count)
        sums = _sums_by_id(dout, chosen, count + 1, count)
        return None, of_head.index_add_(0, ids, sums[:count]), None


def _sums_by_id(terms: Tensor, ids: Tensor, rows: int, skipped: int) -> Any:
    return torch.ops.aten.embedding_dense_backward(terms, ids, rows, skipped, False)


_look_up = without_functorch(_LookUp)


def tied_embeddings(model: torch.nn.Module, weight: object) -> list[torch.nn.Module]:
    embeddings = (each for each in model.modules() if isinstance(each, torch.nn.Embedding))
    return [each for each in embeddings if any(own is weight for own in each.parameters(recurse=False))]
