"""A call and its backward pass as one piece of work, through autograd."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import torch

from phi.compiler.rows import ROW_VALUES
from phi.core.errors import InvalidArgumentError
from phi.core.flags import EMULATE_GPU
from phi.core.place import HOST
from phi.debug.trace import trace
from phi.registry.define.definition import Definition
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.registry.define.wiring import wiring_of
from phi.registry.plan.route import Plan
from phi.registry.run import dispatch
from phi.testing.calls.pinned import Pinned
from phi.testing.checker.references import NoAnswer
from phi.testing.timer.bench_data import Copies
from phi.testing.timer.timing import Work
from phi.testing.timer.traffic import bytes_moved


def check_has_backward(op: Op, inplace: bool) -> None:
    if not op.has_gradient:
        hint = "; its grad= option gives it one" * (not op.takes_lists)
        raise InvalidArgumentError(f"{op.name} has no gradient, and so no backward pass to time{hint}")
    if inplace:
        raise InvalidArgumentError(f"a call in place cannot join autograd; time the backward pass of {op.name} itself")


class Backward:
    """Gives every contestant the same leaves. `autograd.grad` returns their gradients, so none accumulates."""

    def __init__(self, definition: Definition, data: Copies) -> None:
        self._definition, self._wiring = definition, wiring_of(definition)
        tensors = {name: x for name, x in data.arguments.items() if isinstance(x, torch.Tensor)}
        tensors = {name: tensors[name] for name in definition.op.inputs if name in tensors}
        if EMULATE_GPU and any(data.meta_of(x).place == HOST for x in tensors.values()):
            raise InvalidArgumentError("under FLAGS_emulate_gpu a backward pass can be timed only on the GPU")
        possible = self._wiring.outgoing.keys() - definition.op.meta_only
        floats = [name for name, x in tensors.items() if name in possible and (x.is_floating_point() or x.is_complex())]
        self.inputs = [name for name in tensors if name in data.requiring_grad] or floats
        if not self.inputs:
            raise InvalidArgumentError("no input can have a gradient; a backward pass needs a tensor of floats")
        self.arguments = data.arguments | {name: tensors[name].detach().requires_grad_() for name in self.inputs}
        self._incoming: dict[tuple[object, ...], torch.Tensor] = {}

    def after_kernel(self, kernel: Kernel) -> Work:
        """The registry chooses the gradient op's kernel, as in a user's step."""
        whole = self._definition
        alone = _Narrowed(whole.op, False, {kernel: kernel.dtypes}, whole.others)
        return self.after(partial(dispatch, alone, (), self.arguments))

    def after(self, forward: Work) -> Work:
        """`forward` takes `self.arguments`. It runs once here, to show which of its results have a history."""
        result = forward()
        pickers = _pickers(result, self._definition.op.outputs)
        outputs = {name: pick(result) for name, pick in pickers.items() if name in self._wiring.incoming}
        outputs = {name: x for name, x in outputs.items() if isinstance(x, torch.Tensor) and x.requires_grad}
        if not outputs:
            raise NoAnswer("none of its results requires grad")
        picks, leaves = [pickers[name] for name in outputs], [self.arguments[name] for name in self.inputs]
        incoming = [self._gradient_for(name, output) for name, output in outputs.items()]

        def both_passes() -> object:
            result = forward()
            return torch.autograd.grad([pick(result) for pick in picks], leaves, incoming)

        return both_passes

    def plan_in(self, both_passes: Work) -> Plan:
        """That of the gradient op."""
        with trace() as seen:
            both_passes()
        return next(event.plan for event in seen.events if event.op == self._wiring.gradient.op.name)

    def bytes_moved(self, forward: Pinned, plan: Plan) -> int:
        """By the gradient op. A gradient that is a view costs nothing, and the rows' values only spare it work."""
        call, op = forward.call, self._wiring.gradient.op
        computed = [name for name in plan.route.outputs if name not in plan.aliases]
        unread = op.unread_for(computed)
        if op.math is call.op.math:
            unread |= call.op.unread_by(computed, call.metas | call.attributes)
        return bytes_moved(plan, {*unread, *plan.aliases, ROW_VALUES}) if computed else 0

    def _gradient_for(self, name: str, output: torch.Tensor) -> torch.Tensor:
        """Laid out as the output is, so that no contestant pays for a cast or a copy of it."""
        key = name, output.shape, output.stride(), output.dtype, output.device
        if key not in self._incoming:
            self._incoming[key] = torch.randn_like(output)
        return self._incoming[key]


class _Narrowed(Definition):
    """An op with only some of its kernels, also in the form that autograd runs to save the rows' values."""

    @cached_property
    def saving(self) -> Definition:
        whole, mine = super().saving, {(each.name, each.source) for each in self.kernels}
        kernels = {each: dtypes for each, dtypes in whole.kernels.items() if (each.name, each.source) in mine}
        return Definition(whole.op, False, kernels, whole.others)


def _pickers(result: Any, names: tuple[str, ...]) -> dict[str, Callable[[Any], Any]]:
    """For each output, what takes it from a result that is bare, a tuple or a dict."""
    if isinstance(result, Mapping):
        return {name: itemgetter(name) for name in result}
    if isinstance(result, tuple | list):
        return {name: itemgetter(at) for at, name in enumerate(names[: len(result)])}
    return {names[0]: lambda bare: bare}
