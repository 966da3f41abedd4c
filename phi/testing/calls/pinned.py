"""Plan a call for one kernel, whichever kernel the registry would choose."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.core.errors import naming
from phi.core.flags import Flags
from phi.core.meta import TensorMeta
from phi.registry.define.kernel import Kernel
from phi.registry.execute.executor import Executor
from phi.registry.execute.guards import check_numbers
from phi.registry.execute.invocation import as_invoke, invocation_of
from phi.registry.execute.shortcut import shortcut_to
from phi.registry.execute.staging import Found, checked
from phi.registry.hooks import MISS
from phi.registry.plan.cache import cache
from phi.registry.plan.call import Call, describe
from phi.registry.plan.form import CallForm, form_of
from phi.registry.plan.planner import make_plan
from phi.registry.plan.route import Plan
from phi.registry.plan.torch_internals import tensor_matcher
from phi.testing.calls.samples import Arguments

_FLAGS = Flags(enable_api_kernel_fallback=False)


class Pinned(NamedTuple):
    form: CallForm
    call: Call
    plan: Plan
    values: tuple[Any, ...]
    numbers: tuple[Any, ...]

    @property
    def objection(self) -> str | None:
        """Why the kernel does not take the call."""
        return self.plan.candidates[0].reason

    @property
    def tensors(self) -> list[Any]:
        return self.form.tensors(self.values)

    def invoke(self, tensors: list[Any]) -> None:
        """The kernel alone, on a tensor for each position of the route."""
        given = len(self.call.tensor_operands)
        addresses = _addresses(tensors[:given])
        invoke = as_invoke(invocation_of(self.form, self.call, self.plan), given)
        invoke(tensors, addresses if self.call.lists else tuple(addresses.tolist()), self.numbers)

    def whole_call(self) -> Callable[[], object]:
        """All that `phi.run` does once it has found the plan."""
        values, tensors, numbers = self.values, self.tensors, self.numbers
        executor = Executor(self.form, self.call, self.plan, _FLAGS)
        in_full = checked(cache.shelves, Found(executor, tensors, _addresses(tensors)), values, numbers).run
        if self.form.torch_lead is None or (matches := tensor_matcher(tensors)) is None:
            return in_full
        shortcut = shortcut_to(executor, matches, lambda _: in_full())
        return lambda: shortcut(values, numbers) is not MISS or in_full()


def pin(kernel: Kernel, inplace: bool, arguments: Arguments, meta_of: Callable[[Any], TensorMeta]) -> Pinned:
    """Raises if the op refuses the arguments. No flag stands in the kernel's way but through its own `when`."""
    values = tuple(arguments.values())
    form = form_of(cache.shelves, kernel.op + "_" * inplace, arguments, values)
    numbers = form.numbers(values)
    with naming(form.name):
        call = describe(form, values, list(map(meta_of, form.tensors(values))))
        plan = make_plan(call, _FLAGS, kernel)
    check_numbers(form, plan.key.dtype, numbers)
    return Pinned(form, call, plan, values, numbers)


def _addresses(tensors: Sequence[torch.Tensor]) -> Any:
    return np.array([tensor.data_ptr() for tensor in tensors], np.int64)
