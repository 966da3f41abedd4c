"""Plan a call for one kernel, whichever kernel the registry would choose."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.core.errors import naming
from phi.core.flags import Flags
from phi.core.meta import TensorMeta
from phi.core.torch_internals import tensor_matcher
from phi.registry.define.kernel import Kernel
from phi.registry.define.prepared import prepared
from phi.registry.execute.executor import Executor
from phi.registry.execute.invocation import NamedInvocation, PreparedInvocation
from phi.registry.execute.list_executor import ListExecutor
from phi.registry.execute.list_invocation import NamedListInvocation, PreparedListInvocation
from phi.registry.execute.shortcut import MISS, shortcut_to
from phi.registry.plan.cache import cache
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.planner import make_plan
from phi.registry.plan.route import Plan
from phi.registry.run import form_of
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
        return tensors_of(self.form, self.values)

    def invoke(self, tensors: list[Any]) -> None:
        """The kernel alone, on a tensor for each position of the route."""
        form, call, plan, kernel = self.form, self.call, self.plan, self.plan.candidates[0].kernel
        function = kernel.function
        if not call.op.takes_lists:
            if isinstance(function, prepared):
                PreparedInvocation(function, form, call, plan)(tensors, self.numbers)
            else:
                NamedInvocation(kernel, form, call, plan.route)(tensors, self.numbers)
        elif isinstance(function, prepared):
            PreparedListInvocation(function, form, call, plan)(tensors, _addresses(tensors), self.numbers)
        else:
            NamedListInvocation(kernel, form, call, plan.route)(tensors, _addresses(tensors), self.numbers)

    def whole_call(self) -> Callable[[], object]:
        """All that `phi.run` does once it has found the plan."""
        values, tensors, numbers = self.values, tuple(self.tensors), self.numbers
        addresses = _addresses(tensors)
        if self.call.op.takes_lists:
            lists = ListExecutor(self.form, self.call, self.plan, _FLAGS, torch.Tensor)
            lists.check(tensors, addresses, numbers, None)
            return lambda: lists.execute(values, tensors, addresses, numbers, None)
        executor, plain = Executor(self.form, self.call, self.plan, _FLAGS), tuple(addresses.tolist())
        in_full = partial(executor.execute, values, tensors, plain, numbers)
        if self.form.torch_lead is None or (matches := tensor_matcher(tensors)) is None:
            return in_full
        shortcut = shortcut_to(executor, matches)
        return lambda: shortcut(values, numbers) is not MISS or in_full()


def pin(kernel: Kernel, inplace: bool, arguments: Arguments, meta_of: Callable[[Any], TensorMeta]) -> Pinned:
    """Raises if the op refuses the arguments. No flag stands in the kernel's way but through its own `when`."""
    form, values = form_of(cache.entries, kernel.op + "_" * inplace, arguments), tuple(arguments.values())
    numbers = form.numbers(values)
    with naming(form.name):
        call = form.describe(values, list(map(meta_of, tensors_of(form, values))))
        plan = make_plan(call, _FLAGS, [kernel])
    form.check_numbers_for(plan.key.dtype, numbers)
    return Pinned(form, call, plan, values, numbers)


def tensors_of(form: CallForm, values: tuple[Any, ...]) -> list[Any]:
    return list(chain(form.pick_tensors(values), *form.pick_lists(values)))


def _addresses(tensors: Sequence[torch.Tensor]) -> Any:
    return np.array([tensor.data_ptr() for tensor in tensors], np.int64)
