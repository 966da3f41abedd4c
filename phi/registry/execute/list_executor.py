"""Execute a plan that has lists. What it does for each item on each call runs in C."""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from phi.core.errors import InvalidArgumentError, naming
from phi.core.flags import Flags
from phi.core.memory.backing import check_can_allocate
from phi.core.support.distinct import map_distinct
from phi.core.support.picking import picker
from phi.core.torch_internals import current_gpu, forward_ad_may_be_on, func_transform_is_on, increment_versions
from phi.registry.define.prepared import Addresses, Mask, prepared
from phi.registry.execute.diagnostics import check_finite
from phi.registry.execute.executor import AS_KIND, PlanExecutor
from phi.registry.execute.guards import ListMemoryGuard, refuse_tangents
from phi.registry.execute.list_invocation import NamedListInvocation, PreparedListInvocation
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan

_requires_grad = attrgetter("requires_grad")


class ListExecutor(PlanExecutor):
    """`tensors` are the single ones and then each list's items. A call is a `check`, and then an `execute`."""

    def __init__(self, form: CallForm, call: Call, plan: Plan, flags: Flags, result_kind: type) -> None:
        super().__init__(form, call, plan, flags)
        route = plan.route
        self._call = call
        self._as_kind = AS_KIND[result_kind]
        operands = call.tensor_operands
        self._buffers = [None] * (len(route.metas) - len(operands))

        written = np.zeros(len(operands), bool)
        for positions in (list(route.targets.values()), *route.lists.targets.values()):
            written[np.asarray(positions, int)] = True
        self._memory = ListMemoryGuard(form, call, route, written)
        self.spans = self._memory.all_spans
        foreign = np.array(map_distinct(attrgetter("foreign"), operands), bool)
        self._versioned = written & ~foreign
        self._pick_versioned = picker(np.flatnonzero(self._versioned).tolist())

        assert plan.kernel is not None
        self._invoke: PreparedListInvocation | NamedListInvocation
        if isinstance(plan.kernel.function, prepared):
            self._invoke = PreparedListInvocation(plan.kernel.function, form, call, plan)
        else:
            self._invoke = NamedListInvocation(plan.kernel, form, call, route)
        in_place = not (plan.transforms or route.lists.results or self._checks_finite)
        self.leaves_out = in_place and isinstance(self._invoke, PreparedListInvocation)

    def check(
        self, tensors: Sequence[Any], addresses: Addresses, numbers: tuple[Any, ...], taking_part: Mask | None
    ) -> None:
        """Raises for all that the plan could not know. Writes nothing."""
        self._memory.check_all(tensors, addresses, taking_part)
        if func_transform_is_on():
            with naming(self.form.name):
                check_can_allocate()
        if self.minds_gradients:
            self._refuse_gradients(tensors)
        if self.has_call_checks:
            self.check_call(numbers)

    def execute(
        self,
        values: tuple[Any, ...],
        tensors: Sequence[Any],
        addresses: Addresses,
        numbers: tuple[Any, ...],
        taking_part: Mask | None,
    ) -> Any:
        assert taking_part is None or self.leaves_out
        if self.gpu is not None and self.gpu != current_gpu():
            with torch.cuda.device(self.gpu):
                return self.execute(values, tensors, addresses, numbers, taking_part)
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.execute(values, tensors, addresses, numbers, taking_part)
        everything: Any = [*tensors, *self._buffers] if self._buffers else tensors
        try:
            self._between_copies(self._invoke, everything, addresses, numbers)
        finally:  # after the launch, so that the GPU need not wait for it
            if taking_part is None:
                increment_versions(self._pick_versioned(tensors))
            else:
                increment_versions(list(compress(tensors, (self._versioned & taking_part).tolist())))
        if self._checks_finite:
            check_finite(self.form.name, self.plan, everything)
        return self._results(values, everything, self._as_kind)

    def launch(self, tensors: list[Any], addresses: Addresses, numbers: tuple[Any, ...]) -> list[torch.Tensor]:
        """The kernel alone, if it `leaves_out`: then it needs no item but by its address. Returns the new tensors."""
        if self.gpu is not None and self.gpu != current_gpu():
            with torch.cuda.device(self.gpu):
                return self.launch(tensors, addresses, numbers)
        everything = tensors + self._buffers if self._buffers else tensors
        self._between_copies(self._invoke, everything, addresses, numbers)
        return everything[len(tensors) :]

    def _refuse_gradients(self, tensors: Sequence[Any]) -> None:
        if forward_ad_may_be_on():
            refuse_tangents(self.form.name, self._call.tensor_names, tensors)
        if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
            name = next(compress(self._call.tensor_names, map(_requires_grad, tensors)))
            raise InvalidArgumentError(
                f"{self.form.name}: {name} requires grad, but the op has no gradient; detach it, or use torch.no_grad()"
            )
