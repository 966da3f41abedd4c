"""Share a group's params among the fewest calls. A batch holds no state, so what the user lets go of is freed."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import compress
from operator import attrgetter, is_, itemgetter
from types import NoneType
from typing import Any

import torch

from phi.core.support.picking import picker
from phi.core.tensor_list import TensorList, unchecked_list
from phi.optim.options import GLOBAL_OPTIONS, GROUP_OPTIONS, Group
from phi.optim.shards import placed_like, sharding_of
from phi.optim.state import ARGUMENTS, MASTER, STEP, State, keys_of
from phi.registry.execute.staging import Staged
from phi.registry.plan.route import Plan
from phi.registry.run import run, stage

Tensors = Sequence[torch.Tensor]
CallOf = Callable[[Group, torch.device, torch.Tensor | None], tuple[str, dict[str, Any]]]
"""The op for a group's params on one device, and its arguments that are not lists, given the grads' norm."""

grad_of = attrgetter("grad")
_DECIDING = (*GROUP_OPTIONS, *GLOBAL_OPTIONS, "amsgrad", "differentiable")


class Batch:
    """Params of one device, dtype and sharding."""

    def __init__(
        self, params: Tensors, indices: list[int], group: Group, numbers: Sequence[int], fsdp_group: Hashable
    ) -> None:
        first, self.fsdp_group = params[indices[0]], fsdp_group
        self.device, self.dtype, self.sharding = first.device, first.dtype, sharding_of(first)
        self.pick = picker(indices) if len(indices) < len(params) else tuple
        self.params = self.pick(params)
        self.plan: Plan | None = None  # under which the params and their state were last inspected
        keys = keys_of(first, group)
        self._fetchers = [(ARGUMENTS[key], itemgetter(key), key != STEP) for key in keys]
        self._options: dict[str, Any] = {}
        if MASTER in keys:
            self._options |= {"multi_precision": True, "follow_param": True}
        if group.get("stochastic_rounding"):
            self._options |= {"stochastic_rounding": True, "seeds": self.pick(numbers)}

    def arguments(self, grads: Tensors, states: Sequence[State]) -> dict[str, Any]:
        """From the lists of all its group's batches."""
        params, grads, states = self.params, self.pick(grads), self.pick(states)
        if self.sharding is not None:
            grads = list(map(placed_like, grads, params))
        if self.dtype.is_complex:
            grads = [run("contiguous", grad) if grad.is_conj() and not self.sharding else grad for grad in grads]
        arguments = {"param": self._dense(params), "grad": self._dense(grads), **self._options}
        for name, fetch, like_param in self._fetchers:
            tensors = list(map(fetch, states))
            arguments[name] = self._dense(tensors) if like_param else unchecked_list(tensors)
        return arguments

    def _dense(self, tensors: Sequence[Any]) -> TensorList:
        """Real views of this rank's part."""
        if self.sharding is not None:
            tensors = [tensor.to_local() for tensor in tensors]
        return unchecked_list(list(map(torch.view_as_real, tensors)) if self.dtype.is_complex else tensors)


class Batches:
    """Of some params of one group, which is stepped with `options`. `first` counts the params of earlier groups."""

    def __init__(
        self, group: Group, options: Group, chosen: list[int], first: int, fsdp_groups: Mapping[int, Hashable]
    ) -> None:
        self._members = list(group["params"])
        self.params = params = picker(chosen)(self._members)
        self._rest = picker(set(range(len(self._members))).difference(chosen))(self._members)
        self._made_for = self._settings(group)
        numbers = [first + index for index in chosen]
        indices: dict[tuple[Hashable, ...], list[int]] = {}
        seen: Counter[int] = Counter()
        for index, param in enumerate(params):
            sharding = sharding_of(param)
            # torch steps a param that is listed twice, or tied through `.data`, once for each.
            identity = id(param) if sharding or not param.numel() else param.data_ptr()
            seen[identity] += 1
            key = fsdp_groups.get(id(param)), param.device, param.dtype, sharding, seen[identity]
            indices.setdefault(key, []).append(index)
        self.batches = [Batch(params, each, options, numbers, key[0]) for key, each in indices.items()]

    def serve(self, group: Group) -> bool:
        same_params = len(group["params"]) == len(self._members) and all(map(is_, group["params"], self._members))
        others_are_idle = not self._rest or set(map(type, map(grad_of, self._rest))) == {NoneType}
        return same_params and others_are_idle and self._made_for == self._settings(group)

    @staticmethod
    def _settings(group: Group) -> tuple[Any, ...]:
        return tuple(map(group.get, _DECIDING))


def serve_all(known: Sequence[Batches], groups: Sequence[Group]) -> bool:
    return len(known) == len(groups) and all(map(Batches.serve, known, groups))


def stage_present(op: str, arguments: dict[str, Any], present: Sequence[bool] | None) -> tuple[Staged, Staged]:
    """The call for the params that have a grad, and that for all of them. They are one if the kernel `leaves_out`."""
    call = whole = stage(op, arguments, present)
    if present is not None and any(present) and not call.executor.leaves_out:
        fewer = {name: list(compress(x.items, present)) for name, x in arguments.items() if isinstance(x, TensorList)}
        seeds = {"seeds": tuple(compress(arguments["seeds"], present))} if "seeds" in arguments else {}
        call = stage(op, arguments | fewer | seeds)
    return call, whole
