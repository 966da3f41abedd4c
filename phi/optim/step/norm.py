"""The norm of many grads, across groups, devices and ranks."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from phi.core.memory.selected_rows import SelectedRows
from phi.core.shards import Shards
from phi.core.tensor_list import TensorList, unchecked_list
from phi.optim.ranks import Spread
from phi.optim.step.batches import stage_present
from phi.registry.define.table import built_in
from phi.registry.execute.staging import Staged


class Home(NamedTuple):
    device: torch.device
    sharding: Any
    fsdp_group: Hashable


class GradNorm:
    """Hands out a tensor on each device that needs the norm, and fills them all once every call has been checked."""

    def __init__(self, is_double: bool, spread: Spread) -> None:
        self._spread = spread
        self._dtype = torch.float64 if is_double else torch.float32
        self._cells: dict[torch.device, torch.Tensor] = {}
        self._grads: dict[Home, tuple[list[Any], list[bool]]] = {}
        self.calls: list[Staged] = []  # for all dense grads, those that are missing too

    def include(self, home: Home, grads: TensorList, present: Sequence[bool] | None) -> torch.Tensor:
        listed, counted = self._grads.setdefault(home, ([], []))
        listed += grads.items
        counted += [True] * len(grads) if present is None else present
        if home.device not in self._cells:
            self._cells[home.device] = torch.empty((), dtype=self._dtype, device=home.device)
        return self._cells[home.device]

    def measure(self) -> torch.Tensor:
        spread = self._spread
        parts: dict[Hashable, list[torch.Tensor]] = {group: [] for group in (None, *spread.fsdp_groups.values())}
        for (device, sharding, fsdp_group), (grads, present) in self._grads.items():
            norm = _combined(self._norms(grads, present) or [torch.zeros((), dtype=self._dtype, device=device)])
            parts[fsdp_group].append(norm if sharding is None else _across_shards(norm, sharding, spread.group))
        total = _combined(parts.pop(None) + [spread.norm_across(key, _combined(each)) for key, each in parts.items()])
        if spread.group is not None:
            total = spread.norm_across(spread.group, total)
        for cell in self._cells.values():
            cell.copy_(total)
        return next(iter(self._cells.values())) if self._cells else total.to(self._dtype)

    def _norms(self, grads: list[Any], present: list[bool]) -> list[torch.Tensor]:
        """A sparse grad has another size each time, and would need a new plan."""
        norms = []
        if SelectedRows in map(type, grads):
            sparse = [grad.summed()[1] for grad in grads if type(grad) is SelectedRows]
            norms = [torch.linalg.vector_norm(rows, dtype=torch.float64) for rows in sparse]
            present = [counts for grad, counts in zip(grads, present, strict=True) if type(grad) is not SelectedRows]
            grads = [grad for grad in grads if type(grad) is not SelectedRows]
        if grads:
            arguments = {"x": unchecked_list(grads)}
            call, whole = stage_present(built_in("merged_norm"), arguments, None if all(present) else present)
            self.calls.append(whole)
            norms += [call.run()] if any(present) else []
        return norms


def _across_shards(local_norm: torch.Tensor, sharding: Any, later: Any) -> torch.Tensor:
    """Replicas count once. So does the mesh, if its ranks sum their norms again in the process group `later`."""
    squares = Shards(*sharding).reduced(local_norm.double().square())
    if later is not None:
        ranks = set(sharding[0].mesh.flatten().tolist())
        squares /= len(ranks.intersection(torch.distributed.get_process_group_ranks(later)))
    return squares.sqrt()


def _combined(norms: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(norms) < 2:
        return norms[0] if norms else torch.zeros((), dtype=torch.float32, device="cpu")
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device).double() for norm in norms]))
    return total
