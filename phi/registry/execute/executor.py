"""Execute one plan, as often as it is called for."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from phi.core.dense_tensor import DenseTensor, wrap
from phi.core.errors import InvalidArgumentError
from phi.core.flags import EMULATE_GPU, Flags
from phi.core.place import Backend, Place
from phi.core.torch_internals import (
    PROFILER_IS_ON,
    current_gpu,
    forward_ad_may_be_on,
    increment_versions,
    is_capturing,
    profiler_state,
)
from phi.interop.autograd import Bridge
from phi.registry.define.prepared import prepared
from phi.registry.execute.copying import run_copies
from phi.registry.execute.diagnostics import check_finite, no_kernel_error, refuse_copies, warn_of_fallback
from phi.registry.execute.guards import MemoryGuard, host_state, refuse_tangents
from phi.registry.execute.invocation import NamedInvocation, PreparedInvocation
from phi.registry.observe.observer import Observer
from phi.registry.observe.recorder import recorder
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan

_requires_grad = operator.attrgetter("requires_grad")
AsKind = Callable[[torch.Tensor, Place], Any]
AS_KIND: dict[type, AsKind] = {
    torch.Tensor: lambda tensor, _: tensor,
    np.ndarray: lambda tensor, _: tensor.numpy(),
    DenseTensor: wrap,
}


class PlanExecutor:
    """Raises on construction if the plan may not run. All that can be worked out ahead of a call is, here."""

    def __init__(self, form: CallForm, call: Call, plan: Plan, flags: Flags) -> None:
        if plan.kernel is None:
            raise no_kernel_error(form.name, plan)
        if flags.forbid_copies:
            refuse_copies(form.name, plan)
        if plan.fallback:
            warn_of_fallback(form.name, form.op, plan)
        self.form = form
        self.plan = plan
        self.minds_gradients = call.op.grad is not False
        on_real_gpu = plan.key.backend is Backend.GPU and not EMULATE_GPU
        self.gpu = plan.place.device.index if on_real_gpu and plan.place else None
        self.observer = Observer(plan, on_real_gpu)
        self._checks_finite = flags.check_nan_inf
        self._host_state = host_state(call, plan) if on_real_gpu else None
        self.has_call_checks = bool(self._host_state or (call.op.check_number and form.number_names))

    def check_call(self, numbers: tuple[Any, ...]) -> None:
        """The op's own check of its numbers, and that a graph which is being captured would miss nothing."""
        self.form.check_numbers_for(self.plan.key.dtype, numbers)
        if self._host_state and is_capturing():
            raise InvalidArgumentError(
                f"{self.form.name}: {self._host_state}, which a replay of the CUDA graph that is being captured "
                "would miss; keep every tensor on the GPU"
            )

    def _between_copies(self, kernel: Callable[..., None], tensors: list[Any], *arguments: Any) -> None:
        if recorder.logs or profiler_state[PROFILER_IS_ON]:
            self.observer.run(kernel, tensors, *arguments)
            return
        route = self.plan.route
        if route.before:
            run_copies(route.before, tensors)
        kernel(tensors, *arguments)
        if route.after:
            run_copies(route.after, tensors)

    def _results(self, values: tuple[Any, ...], tensors: Sequence[Any], as_kind: AsKind) -> Any:
        op, route = self.form.op, self.plan.route
        results: dict[str, Any] = dict.fromkeys(op.outputs)
        for name, partner in route.returned_inputs.items():
            results[name] = values[self.form.positions[partner]]
        for name, at in route.results.items():
            results[name] = as_kind(tensors[at], route.metas[at].place)
        for name, positions in route.lists.results.items():
            results[name] = [as_kind(tensors[at], route.metas[at].place) for at in positions]
        return op.result_type._make(results.values()) if len(results) > 1 else results.popitem()[1]


class Executor(PlanExecutor):
    """For an op without lists. It serves any call of its plan; `shortcut.py` is quicker for the usual ones."""

    def __init__(self, form: CallForm, call: Call, plan: Plan, flags: Flags) -> None:
        super().__init__(form, call, plan, flags)
        kernel, route = plan.kernel, plan.route
        assert kernel is not None
        self.memory = MemoryGuard(form, call, route, route.targets.values())
        self._bridge = Bridge(form, call, plan)
        self._versioned = [at for name, at in route.targets.items() if not call.operands[name].foreign]
        self._buffers = [None] * (len(route.metas) - len(form.tensor_names))

        self._invoke: Callable[[list[Any], tuple[Any, ...]], None]
        self.direct: PreparedInvocation | None = None  # if there is nothing to do but allocate the results, and launch
        if isinstance(kernel.function, prepared):
            self._invoke = invocation = PreparedInvocation(kernel.function, form, call, plan)
            if not (route.aliases or plan.transforms or self._checks_finite):
                self.direct = invocation
        else:
            self._invoke = NamedInvocation(kernel, form, call, route)

    def execute(
        self, values: tuple[Any, ...], tensors: tuple[Any, ...], addresses: tuple[int, ...], numbers: tuple[Any, ...]
    ) -> Any:
        again = partial(self.execute, values, tensors, addresses, numbers)
        if self.gpu is not None and self.gpu != current_gpu():
            with torch.cuda.device(self.gpu):
                return again()
        self.memory.check(tensors, addresses)
        if self.minds_gradients and forward_ad_may_be_on():
            refuse_tangents(self.form.name, self.form.tensor_names, tensors)
        if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
            if self.minds_gradients:
                return self._bridge.record(again, values, tensors, numbers)
            with torch.no_grad():
                return again()
        if self.has_call_checks:
            self.check_call(numbers)

        if self._versioned:  # first, since a kernel that raises may have written
            increment_versions([tensors[at] for at in self._versioned])
        everything: list[Any] = [*tensors, *self._buffers]
        self._between_copies(self._invoke, everything, numbers)
        if self._checks_finite:
            check_finite(self.form.name, self.plan, everything)
        return self._results(values, everything, AS_KIND[self.form.result_kind])
