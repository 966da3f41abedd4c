"""The norm of all of a step's grads, across groups, devices and ranks."""

from collections.abc import Hashable, Sequence

import torch

from phi.core.tensor_list import TensorList, unchecked_list
from phi.optim.batches import Batch, stage_present
from phi.optim.ranks import Spread
from phi.optim.shards import norm_across_shards
from phi.registry.execute.staging import Staged


class GradNorm:
    """Hands out a tensor on each device that needs the norm, and fills them all once every call has been checked."""

    def __init__(self, is_double: bool, spread: Spread) -> None:
        self._spread = spread
        self._dtype = torch.float64 if is_double else torch.float32
        self._cells: dict[torch.device, torch.Tensor] = {}
        self._grads: dict[tuple[torch.device, Hashable, Hashable], tuple[list[torch.Tensor], list[bool]]] = {}
        self.calls: list[Staged] = []  # for all grads, those that are missing too

    def include(self, batch: Batch, grads: TensorList, present: Sequence[bool] | None) -> torch.Tensor:
        listed, counted = self._grads.setdefault((batch.device, batch.sharding, batch.fsdp_group), ([], []))
        listed += grads.items
        counted += [True] * len(grads) if present is None else present
        if batch.device not in self._cells:
            self._cells[batch.device] = torch.empty((), dtype=self._dtype, device=batch.device)
        return self._cells[batch.device]

    def measure(self) -> torch.Tensor:
        spread = self._spread
        parts: dict[Hashable, list[torch.Tensor]] = {group: [] for group in (None, *spread.fsdp_groups.values())}
        for (device, sharding, fsdp_group), (grads, present) in self._grads.items():
            call, whole = stage_present("merged_norm", {"x": unchecked_list(grads)}, None if all(present) else present)
            self.calls.append(whole)
            norm = call.run() if any(present) else torch.zeros((), dtype=self._dtype, device=device)
            parts[fsdp_group].append(norm if sharding is None else norm_across_shards(norm, sharding, spread.group))
        total = _combined(parts.pop(None) + [spread.norm_across(key, _combined(each)) for key, each in parts.items()])
        if spread.group is not None:
            total = spread.norm_across(spread.group, total)
        for cell in self._cells.values():
            cell.copy_(total)
        return next(iter(self._cells.values())) if self._cells else total.to(self._dtype)


def _combined(norms: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(norms) < 2:
        return norms[0] if norms else torch.zeros((), dtype=torch.float32, device="cpu")
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device).double() for norm in norms]))
    return total
