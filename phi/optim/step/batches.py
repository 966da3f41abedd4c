"""Share an optimizer's params among the fewest calls. A batch holds no state, so what the user lets go of is freed."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter, is_, itemgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.compiler.blocks import is_per_block
from phi.core.errors import UnsupportedError
from phi.core.per_item import PerItem
from phi.core.shards import Shards
from phi.core.support.grouping import grouped
from phi.core.tensor_list import TensorList, unchecked_list
from phi.optim.define.list_op import ListOp
from phi.optim.define.probing import needs_whole_params
from phi.optim.define.rule import MASTER, Rule
from phi.optim.options import Group, offloads
from phi.optim.state.keys import State, has_codes, is_one_number, lists_of, refuse_cut_blocks
from phi.optim.step.cohorts import Cohort
from phi.optim.step.guards import beside
from phi.optim.views import identity_of, reachable, reachable_grads, sharding_of
from phi.registry.define.definition import Definition
from phi.registry.define.prepared import prepared
from phi.registry.execute.staging import Staged
from phi.registry.plan.route import Plan
from phi.registry.run import stage

Scope = frozenset[int] | None
"""The ids of the params that a step is for, unless it is for all."""

grad_of = attrgetter("grad")
_params_of = itemgetter("params")
_is_sparse = attrgetter("is_sparse")


class Member(NamedTuple):
    param: torch.Tensor
    owner: int  # its group, among the cohort's
    number: int  # among all of the optimizer's params


class Batch:
    """Params of one cohort, device, dtype, sharding and form of state."""

    def __init__(self, cohort: Cohort, members: Sequence[Member], fsdp_group: Hashable) -> None:
        self.params, owners, numbers = zip(*members, strict=True)
        first, rule, settings = self.params[0], cohort.rule, cohort.settings
        self.cohort, self.fsdp_group, self._owners = cohort, fsdp_group, np.array(owners)
        self.device, self.dtype, self.sharding = first.device, first.dtype, sharding_of(first)
        lists = lists_of(first, rule, cohort.groups[0])
        self.has_codes, self.is_offloaded = any(map(is_per_block, lists)), offloads(settings, self.device)
        self.op: ListOp = rule.op_for(settings).small if list(lists) != list(lists.values()) else rule.op_for(settings)
        self.plan: Plan | None = None  # under which the params and their state were last inspected
        self.keys = {self.op.names.get(name, name): key for name, key in lists.items()}
        options = {name: settings[name] for name, option in rule.options.items() if not option.numbers}
        zeros = {name: None for name, values in cohort.numbers.items() if values is None}
        self.needs_whole = needs_whole_params(rule, options | zeros)
        self._fixed = {name: value for name, value in options.items() if name in self.op.op.attributes}
        if MASTER in self.keys:
            self._fixed |= {"multi_precision": True, "follow_param": True}
        if settings["stochastic_rounding"]:
            self._fixed |= {"stochastic_rounding": True, "seeds": numbers}
        if self.needs_whole and self.sharding is not None:
            self._fixed["shards"] = Shards(*self.sharding, tuple(tuple(param.shape) for param in self.params))
        self._version, self._numbers = 0, dict[str, Any]()

    def numbers(self) -> dict[str, Any]:
        """The same dict for as long as none has changed, unless one is a tensor."""
        if self._version != self.cohort.version:
            earlier, self._version, self._numbers, op = self._numbers, self.cohort.version, {}, self.op.op
            for own, values in self.cohort.numbers.items():
                name = self.op.names.get(own, own)
                if values is None:
                    continue
                if len(values) > 1:
                    held = earlier.get(name)
                    self._numbers[name] = held if held and held.values is values else PerItem(values, self._owners)
                elif type(values[0]) is float or name in op.inputs:
                    self._numbers[name] = beside(values[0], self.device)
                elif f"{name}_tensor" in op.inputs:
                    self._numbers[f"{name}_tensor"] = beside(values[0], self.device)
                else:
                    self._numbers[name] = float(values[0])
        return self._numbers

    def laziness(self) -> list[bool]:
        """Whether each param has a grad of which just the rows are stepped. Raises for one that the rule refuses."""
        rule, groups, grads = self.cohort.rule, self.cohort.groups, map(grad_of, self.params)
        owners = zip(grads, self._owners.tolist(), strict=True)
        return [grad is not None and check_grad(grad, rule, groups[at], self.has_codes) for grad, at in owners]

    def arguments(self, state: Mapping[Any, State]) -> tuple[dict[str, Any], list[bool] | None]:
        """The lists and the settings. A param stands in for its missing grad, so that the plan still holds.

        Then it also returns which ones have a grad.
        """
        params, rule = self.params, self.cohort.rule
        grads, present = list(map(grad_of, params)), None
        if NoneType in map(type, grads):
            present = [grad is not None for grad in grads]
            grads = [param.detach() if grad is None else grad for param, grad in zip(params, grads, strict=True)]
        lazy = self.laziness() if rule.sparse == "only" or any(map(_is_sparse, grads)) else None
        arguments = {"param": reachable(params), "grad": reachable_grads(grads, params, lazy), **self._fixed}
        states, seen_by = list(map(state.get, params)), self.device if self.is_offloaded else None
        for name, key in self.keys.items():
            tensors = list(map(itemgetter(key), states))  # type: ignore[arg-type]
            arguments[name] = unchecked_list(tensors) if is_one_number(key, rule) else reachable(tensors, seen_by)
        return arguments, present


def in_scope(params: Sequence[torch.Tensor], scope: Scope) -> list[int]:
    return [index for index, param in enumerate(params) if scope is None or id(param) in scope]


def check_grad(grad: torch.Tensor, rule: Rule, group: Group, has_codes: bool = False) -> bool:
    """Raise unless the rule takes its layout. Whether just its rows are stepped."""
    if rule.sparse == "only" and not grad.is_sparse:
        raise UnsupportedError("its grad is dense, and this optimizer does not support dense gradients; see Adam")
    is_lazy = grad.is_sparse and rule.is_lazy(group)
    if is_lazy and has_codes:
        refuse_cut_blocks(grad)
    return is_lazy


class Roster:
    """The batches of the `chosen` params of each group. Unless it `merges`, each group is a cohort of its own.

    The other params must have no grad, as far as they are in its `scope`.
    """

    def __init__(
        self, optimizer: Any, chosen: list[list[int]], scope: Scope, fsdp_groups: Mapping[int, Hashable], merges: bool
    ) -> None:
        self._groups = groups = list(optimizer.param_groups)
        self._lengths = list(map(len, map(_params_of, groups)))
        self.params = list(chain.from_iterable(map(_params_of, groups)))
        alone = [Cohort(optimizer._phi_rule_for(group), [group], optimizer._phi_choosing) for group in groups]
        self.cohorts: list[Cohort] = []
        places: dict[int, tuple[Cohort, int]] = {}
        for numbers in grouped(
            range(len(groups)), lambda at: alone[at].kind if merges and _is_generated(alone[at]) else at
        ).values():
            first = alone[numbers[0]]
            self.cohorts.append(
                Cohort(first.rule, [groups[at] for at in numbers], optimizer._phi_choosing) if numbers[1:] else first
            )
            places |= {number: (self.cohorts[-1], owner) for owner, number in enumerate(numbers)}

        members: dict[tuple[Any, ...], list[Member]] = {}
        seen: Counter[int] = Counter()
        self._idle: list[torch.Tensor] = []
        start = 0
        for number, (group, indices) in enumerate(zip(groups, chosen, strict=True)):
            params, (cohort, owner) = group["params"], places[number]
            self._idle += [params[index] for index in set(in_scope(params, scope)).difference(indices)]
            for index, param in ((index, params[index]) for index in indices):
                sharding, grad = sharding_of(param), param.grad
                # torch steps a param that is listed twice, or tied through `.data`, once for each.
                identity = identity_of(param)
                seen[identity] += 1
                is_lazy = grad is not None and check_grad(grad, cohort.rule, group)
                key = seen[identity], cohort, fsdp_groups.get(id(param)), param.device, param.dtype, sharding, is_lazy
                members.setdefault((*key, has_codes(param, group)), []).append(Member(param, owner, start + index))
            start += len(params)
        in_turns = sorted(members, key=itemgetter(0))
        self.batches = [Batch(key[1], members[key], key[2]) for key in in_turns]

    def serves(self, groups: Sequence[Group]) -> bool:
        """It also brings the cohorts' numbers up to date."""
        if len(groups) != len(self._groups) or not all(map(is_, groups, self._groups)):
            return False
        listed = list(map(_params_of, groups))
        if list(map(len, listed)) != self._lengths or not all(map(is_, chain.from_iterable(listed), self.params)):
            return False
        return self._others_are_idle() and all(map(Cohort.refresh, self.cohorts))

    def refresh(self) -> bool:
        """The same for a replay, which itself compares the groups with the cohorts' copies, and their params."""
        return (not self._idle or self._others_are_idle()) and all(map(Cohort.refresh_moving, self.cohorts))

    def _others_are_idle(self) -> bool:
        return set(map(type, map(grad_of, self._idle))) <= {NoneType}


def _is_generated(cohort: Cohort) -> bool:
    """A kernel that is written by hand, and its `when`, get one group at a time."""
    return all(
        isinstance(kernel.function, prepared) for kernel in cohort.rule.op_for(cohort.settings).definition.kernels
    )


def stage_present(op: Definition, arguments: dict[str, Any], present: Sequence[bool] | None) -> tuple[Staged, Staged]:
    """The call for the params that have a grad, and that for all of them. They are one if the kernel `leaves_out`."""
    call = whole = stage(op, arguments, present)
    if present is not None and any(present) and not call.executor.leaves_out:
        call = stage(op, {name: _only(value, present, name == "seeds") for name, value in arguments.items()})
    return call, whole


def _only(value: Any, present: Sequence[bool], is_listed: bool) -> Any:
    if isinstance(value, TensorList):
        return list(compress(value.items, present))
    if isinstance(value, PerItem):
        return PerItem(tuple(value.column.tolist()), np.flatnonzero(present))
    if isinstance(value, Shards):
        return Shards(value.mesh, value.placements, tuple(compress(value.dims, present)))
    return tuple(compress(value, present)) if is_listed else value
