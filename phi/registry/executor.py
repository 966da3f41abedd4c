"""Execute one plan, as often as it is called for."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from phi.core.allocation import allocator
from phi.core.dense_tensor import DenseTensor, wrap
from phi.core.errors import InvalidArgumentError
from phi.core.flags import EMULATE_GPU, Flags
from phi.core.picking import picker
from phi.core.place import Backend, Place
from phi.core.torch_internals import (
    PROFILER_IS_ON,
    current_gpu,
    forward_ad_may_be_on,
    increment_versions,
    profiler_state,
)
from phi.registry.autograd import Bridge
from phi.registry.call import Call
from phi.registry.copying import run_copies
from phi.registry.diagnostics import check_finite, no_kernel_error, refuse_copies, warn_of_fallback
from phi.registry.form import CallForm
from phi.registry.guards import MemoryGuard, host_state, refuse_tangents
from phi.registry.invocation import NamedInvocation, PreparedInvocation
from phi.registry.observer import Observer
from phi.registry.plan import Plan
from phi.registry.prepared import Launch, prepared
from phi.registry.recorder import recorder

_NONE = (None,)
_address = torch.Tensor.data_ptr
_requires_grad = operator.attrgetter("requires_grad")
AS_KIND: dict[type, Callable[[torch.Tensor, Place], Any]] = {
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
        self._minds_gradients = call.op.grad is not False
        self._checks_numbers = bool(call.op.check_number and form.number_names)
        self._checks_finite = flags.check_nan_inf
        on_real_gpu = plan.key.backend is Backend.GPU and not EMULATE_GPU
        self._gpu = plan.place.device.index if on_real_gpu and plan.place else None
        self._host_state = host_state(call, plan) if on_real_gpu else None
        self._observer = Observer(plan, on_real_gpu)

    def _refuse_capture(self) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise InvalidArgumentError(
                f"{self.form.name}: {self._host_state}, which a replay of the CUDA graph that is being captured "
                "would miss; keep every tensor on the GPU"
            )

    def _between_copies(self, kernel: Callable[..., None], tensors: list[Any], *arguments: Any) -> None:
        if recorder.logs or profiler_state[PROFILER_IS_ON]:
            self._observer.run(kernel, tensors, *arguments)
            return
        route = self.plan.route
        if route.before:
            run_copies(route.before, tensors)
        kernel(tensors, *arguments)
        if route.after:
            run_copies(route.after, tensors)


class Executor(PlanExecutor):
    """For an op without lists."""

    def __init__(self, form: CallForm, call: Call, plan: Plan, flags: Flags) -> None:
        super().__init__(form, call, plan, flags)
        kernel, route = plan.kernel, plan.route
        assert kernel is not None
        self._memory = MemoryGuard(form, call, route.targets.values())
        self._bridge = Bridge(form, call, plan)
        self._writes_inputs = bool(route.targets)
        self._pick_versioned = picker(
            position for name, position in route.targets.items() if not call.operands[name].foreign
        )
        self._buffers = [None] * (len(route.metas) - len(form.tensor_names))

        self._invoke: Callable[[list[Any], tuple[Any, ...]], None]
        self._launch: Launch | None = None  # set if there is nothing to do but allocate the results, and launch
        self._allocators: list[Callable[[], torch.Tensor]] = []
        if isinstance(kernel.function, prepared):
            self._invoke = invocation = PreparedInvocation(kernel.function, form, call, plan)
            plain_results = not route.results or (form.result_kind is torch.Tensor and not route.aliases)
            if plain_results and not plan.transforms and not self._checks_finite:
                self._launch = invocation.launch
                self._allocators = [allocator(meta) for meta in route.metas[len(form.tensor_names) :]]
        else:
            self._invoke = NamedInvocation(kernel, form, call, route)

        # Results are picked from: the caller's values, None, and the new tensors.
        nothing = len(form.positions)
        sources = {name: form.positions[partner] for name, partner in route.returned_inputs.items()}
        sources |= {name: nothing + 1 + index for index, name in enumerate(route.results)}
        self._pick_results = picker(sources.get(name, nothing) for name in call.op.outputs)
        self._result_type = call.op.result_type if len(call.op.outputs) > 1 else None

    def execute(
        self, values: tuple[Any, ...], tensors: tuple[Any, ...], addresses: tuple[int, ...], numbers: tuple[Any, ...]
    ) -> Any:
        if self._gpu is not None and self._gpu != current_gpu():
            with torch.cuda.device(self._gpu):
                return self.execute(values, tensors, addresses, numbers)
        if addresses not in self._memory.cleared:  # a training loop's allocator keeps handing out the same ones
            self._memory.check(tensors, addresses)
        if self._minds_gradients:
            if forward_ad_may_be_on():
                refuse_tangents(self.form.name, self.form.tensor_names, tensors)
            if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
                again = partial(self.execute, values, tensors, addresses, numbers)  # a closure would slow every call
                return self._bridge.record(again, values, tensors, numbers)
        if self._checks_numbers:
            self.form.check_numbers_for(self.plan.key.dtype, numbers)
        if self._host_state:
            self._refuse_capture()

        launch = self._launch
        if (recorder.logs or profiler_state[PROFILER_IS_ON]) and launch is not None:
            launch = partial(self._observer.run, launch)
        if self._writes_inputs:
            increment_versions(self._pick_versioned(tensors))  # first, since a kernel that raises may have written
        if self._allocators and launch is not None:
            new = (*map(operator.call, self._allocators),)
            launch(tensors + new, (*addresses, *map(_address, new)), numbers)
            results = self._pick_results(values + _NONE + new)
        elif launch is not None:
            launch(tensors, addresses, numbers)
            results = self._pick_results(values + _NONE)
        else:
            results = self._pick_results((*values, None, *self._execute_with_buffers(tensors, numbers)))
        return results[0] if self._result_type is None else tuple.__new__(self._result_type, results)

    def _execute_with_buffers(self, given: tuple[Any, ...], numbers: tuple[Any, ...]) -> list[Any]:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
            with torch.no_grad():
                return self._execute_with_buffers(given, numbers)
        route = self.plan.route
        tensors: list[Any] = [*given, *self._buffers]
        self._between_copies(self._invoke, tensors, numbers)
        if self._checks_finite:
            check_finite(self.form.name, self.plan, tensors)
        as_kind = AS_KIND[self.form.result_kind]
        return [as_kind(tensors[position], route.metas[position].place) for position in route.results.values()]
