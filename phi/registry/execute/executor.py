"""Execute one plan, as often as it is called for."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from phi.core.dense_tensor import DenseTensor, wrap
from phi.core.errors import InvalidArgumentError
from phi.core.flags import EMULATE_GPU, Flags
from phi.core.place import Backend, Place
from phi.core.support.picking import picker
from phi.core.torch_internals import PROFILER_IS_ON, current_gpu, increment_versions, is_capturing, profiler_state
from phi.registry import hooks
from phi.registry.define.prepared import Addresses, Mask, prepared
from phi.registry.execute.copying import run_copies
from phi.registry.execute.diagnostics import check_finite, check_runnable
from phi.registry.execute.guards import MemoryGuard, check_numbers, host_state, with_tangent
from phi.registry.execute.invocation import Invoke, as_invoke, invocation_of
from phi.registry.observe.observer import Observer
from phi.registry.observe.recorder import recorder
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan

_requires_grad = attrgetter("requires_grad")

_AS_KIND: dict[type, Callable[[torch.Tensor, Place], Any]] = {
    torch.Tensor: lambda tensor, _: tensor,
    np.ndarray: lambda tensor, _: tensor.numpy(),
    DenseTensor: wrap,
}


class Bridges(dict[tuple[bool, ...], Any]):
    """Into autograd, by which of a call's tensors require grad. Asking raises if a gradient would be dropped."""

    def __init__(self, form: CallForm, call: Call, plan: Plan) -> None:
        self._make = partial(hooks.bridge, form, call, plan)
        self._are_wanted = call.op.grad is not False

    def __missing__(self, needs: tuple[bool, ...]) -> Any:
        return self.setdefault(needs, self._make(needs))

    def of(self, tensors: Sequence[Any]) -> Any:
        """None if the call is not to be recorded."""
        records = self._are_wanted and torch.is_grad_enabled() and any(map(_requires_grad, tensors))
        return self[tuple(map(_requires_grad, tensors))] if records else None


class Executor:
    """Raises on construction if the plan may not run. It serves any call of its plan: a `check`, and then an `execute`.

    `tensors` are the single ones and then each list's items. What it does for each item on each call runs in C.
    """

    def __init__(self, form: CallForm, call: Call, plan: Plan, flags: Flags) -> None:
        check_runnable(form.name, call.op, plan, flags)
        self.form, self.call, self.plan = form, call, plan
        route, operands = plan.route, call.tensor_operands
        on_real_gpu = plan.key.backend is Backend.GPU and not EMULATE_GPU
        self.gpu = plan.place.device.index if on_real_gpu and plan.place else None
        self.observer = Observer(plan, on_real_gpu, run_copies)
        self.memory = MemoryGuard(form.name, call, route)
        self.bridges = Bridges(form, call, plan)
        self.minds_gradients = call.op.grad is not False
        self.checks_finite = flags.check_nan_inf
        self._host_state = host_state(call, plan) if on_real_gpu else None
        takes_any = call.op.math is not None and plan.key.dtype.is_floating and form.has_only_floats
        self.has_call_checks = bool(self._host_state or (call.op.check_number and form.number_names and not takes_any))
        self._buffers = [None] * (len(route.metas) - len(operands))
        self._versioned = sorted(at for at in self.memory.targets if not operands[at].foreign)
        self._pick_versioned = picker(self._versioned)
        self.invocation = invocation_of(form, call, plan, may_be_direct=not (self.checks_finite or call.lists))
        self.invoke = as_invoke(self.invocation, len(operands))
        self.has_foreign = any(operand.foreign for operand in operands)
        in_place = not (plan.transforms or route.lists.results or self.checks_finite)
        # Then its kernel needs no dense item but by its address, and leaves out those at 0.
        self.leaves_out = in_place and plan.kernel is not None and isinstance(plan.kernel.function, prepared)

    def check(
        self, tensors: Sequence[Any], addresses: Addresses, numbers: tuple[Any, ...], taking_part: Mask | None
    ) -> Any:
        """Raises for all that the plan could not know, and writes nothing. Returns the bridge, if it needs one."""
        self.memory.check(tensors, addresses, taking_part)
        if self.minds_gradients and (at := with_tangent(tensors)) is not None:
            name = f"{self.form.name}: {self.call.tensor_names[at]}"
            raise InvalidArgumentError(f"{name} carries a forward-mode tangent, which the op would drop")
        bridge = self.bridges.of(tensors)
        if self.has_call_checks:
            self.check_call(numbers)
        return bridge

    def check_call(self, numbers: tuple[Any, ...]) -> None:
        """The op's own check of its numbers, and that a graph which is being captured would miss nothing."""
        check_numbers(self.form, self.plan.key.dtype, numbers)
        if self._host_state and is_capturing():
            raise InvalidArgumentError(
                f"{self.form.name}: {self._host_state}, which a replay of the CUDA graph that is being captured "
                "would miss; keep every tensor on the GPU"
            )

    def execute(
        self,
        invoke: Invoke,
        values: tuple[Any, ...],
        tensors: Sequence[Any],
        addresses: Any,
        numbers: tuple[Any, ...],
        taking_part: Mask | None = None,
    ) -> Any:
        """`invoke` is its own, or that of a generic plan for other sizes."""
        assert taking_part is None or self.leaves_out
        records = torch.is_grad_enabled()
        try:
            if records:
                torch.set_grad_enabled(False)
            everything = self.launch(invoke, list(tensors), addresses, numbers)
        finally:  # a kernel that raises may have written. It comes after the launch, so that the GPU need not wait
            if records:
                torch.set_grad_enabled(True)
            if taking_part is not None:
                increment_versions(
                    [tensors[at] for at in compress(self._versioned, taking_part[self._versioned].tolist())]
                )
            elif self._versioned:
                increment_versions(self._pick_versioned(tensors))
        if self.checks_finite:
            check_finite(self.form.name, self.plan, everything)
        return results_of(self.form, self.plan, values, everything, self.call.result_kind)

    def launch(self, invoke: Invoke, tensors: list[Any], addresses: Any, numbers: tuple[Any, ...]) -> list[Any]:
        """The copies and the kernel. Returns a tensor for each position of the route."""
        if self.gpu is not None and self.gpu != current_gpu():
            with torch.cuda.device(self.gpu):
                return self.launch(invoke, tensors, addresses, numbers)
        everything, route = tensors + self._buffers if self._buffers else tensors, self.plan.route
        if route.before or route.after or recorder.logs or profiler_state[PROFILER_IS_ON]:
            self.observer.run(invoke, everything, addresses, numbers)
        else:
            invoke(everything, addresses, numbers)
        return everything


def results_of(form: CallForm, plan: Plan, values: tuple[Any, ...], tensors: Any, kind: type = torch.Tensor) -> Any:
    """What the caller gets, given the tensors by their positions in the route."""
    route, as_kind = plan.route, _AS_KIND[kind]
    results: dict[str, Any] = dict.fromkeys(form.op.outputs)
    for name, partner in route.returned_inputs.items():
        results[name] = values[form.positions[partner]]
    for name, at in route.results.items():
        results[name] = as_kind(tensors[at], route.metas[at].place)
    for name, positions in route.lists.results.items():
        results[name] = [as_kind(tensors[at], route.metas[at].place) for at in positions]
    return form.op.result_type._make(results.values()) if len(results) > 1 else results.popitem()[1]
