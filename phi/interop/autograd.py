"""Join a call to torch's autograd graph, with the op's gradient op as its backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from phi.core.dense_tensor import DenseTensor, Signs, wrap
from phi.core.errors import InvalidArgumentError, NotFoundError, naming
from phi.core.memory.foreign_array import ForeignArray
from phi.core.meta import TensorMeta
from phi.core.place import Backend, place_of
from phi.core.support.lazy import lazy
from phi.core.torch_internals import is_lazy_zeros
from phi.registry.define.gradient_names import Wiring, wire
from phi.registry.define.op import Op
from phi.registry.define.table import find_op
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan


class Bridge:
    """For the calls of one plan that have an input which requires grad."""

    def __init__(self, form: CallForm, call: Call, plan: Plan) -> None:
        self._form = form
        self._call = call
        self._plan = plan
        named = call.op.grad_names.values()
        self._unasked = tuple(name for name in call.op.outputs if name in named and name not in call.wanted)

    def record(
        self, execute: Callable[[], Any], values: tuple[Any, ...], tensors: Sequence[Any], numbers: tuple[Any, ...]
    ) -> Any:
        """`execute` makes the call, and runs with grad mode off. Returns its result, with a history."""
        if self._unasked:
            return self._with_unasked_outputs(values)
        form, op = self._form, self._call.op
        for name, tensor in zip(form.tensor_names, tensors, strict=True):
            if tensor.requires_grad and (obstacle := self._obstacle(name)):
                raise InvalidArgumentError(
                    f"{form.name}: {name} requires grad, but {obstacle}; detach it, or use torch.no_grad()"
                )
        recorded = dict(zip(self._outputs, _function(op.name).apply(self, execute, numbers, *tensors), strict=True))
        if form.result_kind is DenseTensor:
            recorded = {name: wrap(tensor, self._outputs[name].place) for name, tensor in recorded.items()}
        return _as_result(op, recorded)

    def _with_unasked_outputs(self, values: tuple[Any, ...]) -> Any:
        """The gradient op takes them, so they are computed and saved, but not returned."""
        from phi.registry.run import run  # which imports this module

        op, wanted = self._call.op, self._call.wanted
        arguments = dict(zip(self._form.positions, values, strict=True), outputs=wanted + self._unasked)
        results = _by_name(op, run(self._form.name, **arguments))
        return _as_result(op, {name: results[name] for name in wanted})

    def forward(
        self, context: Any, execute: Callable[[], Any], numbers: tuple[Any, ...], tensors: Sequence[Any]
    ) -> tuple[torch.Tensor, ...]:
        form, wiring = self._form, self._wiring
        results = _by_name(form.op, execute())
        outputs = {name: _as_torch(results[name]) for name in self._outputs}
        given = dict(zip(form.tensor_names, tensors, strict=True)) | outputs
        unread = wiring.grad_op.unread_for(self._wanted(context).values())
        kept = {meant: given[meant] for meant in wiring.kept.values() if meant in given}
        read = {meant for name, meant in wiring.kept.items() if name not in unread}
        context.saved_names = [name for name, x in kept.items() if name in read and isinstance(x, torch.Tensor)]
        context.save_for_backward(*(kept[name] for name in context.saved_names))
        context.values = dict(zip(form.number_names, numbers, strict=True))
        for name, tensor in kept.items():
            if name in read and isinstance(tensor, ForeignArray):
                context.values[name] = tensor.array
            elif name not in read and tensor.requires_grad and tensor.is_leaf:
                context.values[name] = tensor.detach()  # the graph holds it anyway, and its gradient takes its order
        context.set_materialize_grads(False)
        return tuple(outputs.values())

    def backward(self, context: Any, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        from phi.registry.run import run  # which imports this module

        names, wiring = self._form.tensor_names, self._wiring
        arriving = {name: each for name, each in zip(self._outputs, gradients, strict=True) if each is not None}
        if not arriving:
            return [None] * len(names)
        wanted = self._wanted(context)
        with naming(self._form.name):
            arguments = self._arguments(context, arriving)
            result = run(wiring.grad_op.name, **arguments, outputs=tuple(wanted.values()))
            results = _by_name(wiring.grad_op, result)
            if missing := [output for output in wanted.values() if results[output] is None]:
                raise InvalidArgumentError(f"its gradient op {wiring.grad_op.name} gave no {missing[0]}")
        found: dict[str, torch.Tensor] = {}
        for name, output in wanted.items():
            found[name] = _unless_alias(_as_torch(results[output]), (*arguments.values(), *found.values()))
        return [found.get(name) for name in names]

    def _wanted(self, context: Any) -> dict[str, str]:
        """For each input that needs a gradient, the output of the gradient op."""
        names = self._form.tensor_names
        needs = zip(names, context.needs_input_grad[-len(names) :], strict=True)
        return {name: self._wiring.outgoing[name] for name, needed in needs if needed}

    @lazy
    def _outputs(self) -> dict[str, TensorMeta]:
        return {name: meta for name, meta in self._plan.outputs.items() if meta is not None}

    @lazy
    def _wiring(self) -> Wiring:
        op = self._call.op
        if op.grad_taken_by:
            raise NotFoundError(
                f"{self._form.name}: its gradient op {op.grad} gave up its name to the op at {op.grad_taken_by}; "
                "rename that one"
            )
        try:
            grad_op = find_op(op.grad)
        except NotFoundError as error:
            raise NotFoundError(f"{self._form.name}: its gradient op is not registered: {error}") from None
        with naming(self._form.name):
            wiring = wire(op, grad_op)
            for name, taken_as in (*zip(wiring.kept.values(), wiring.kept, strict=True), *wiring.incoming.items()):
                if name in op.outputs and name not in self._outputs and not grad_op.inputs[taken_as].optional:
                    raise InvalidArgumentError(
                        f"its gradient op {grad_op.name} needs the output {name}; ask for it too"
                    )
        return wiring

    def _obstacle(self, name: str) -> str | None:
        meta = self._call.operands[name].meta
        if not self._call.op.grad:
            return "the op has no gradient (its grad= option gives it one)"
        if self._call.inplace:
            return "an in-place call cannot join autograd"
        if self._form.result_kind is np.ndarray:
            return "the first input is a NumPy array, and so the result would be"
        check = self._call.op.grad_when
        if check and (why := check(**self._call.metas, **self._call.attributes)) is not True:
            return why or "the call has no gradient"
        if name not in self._wiring.outgoing:
            return f"the gradient op {self._wiring.grad_op.name} has no output d{name}"
        # autograd itself moves the gradient of a 0-d tensor.
        if meta.dims and meta.place.backend is Backend.CPU and self._plan.key.backend is Backend.GPU:
            return "it is on the host, and its gradient would be on the GPU"
        return None

    def _arguments(self, context: Any, arriving: dict[str, torch.Tensor]) -> dict[str, Any]:
        wiring = self._wiring
        grad_op = wiring.grad_op
        metas = {name: operand.meta for name, operand in self._call.operands.items()} | self._outputs
        known = {**self._call.attributes, **context.values}
        for name, tensor in zip(context.saved_names, context.saved_tensors, strict=True):
            known[name] = tensor if place_of(tensor) == metas[name].place else wrap(tensor, metas[name].place)
        arguments = {name: known[name] for name in wiring.attributes}
        for name, meant in wiring.kept.items():
            if meant in known:
                arguments[name] = known[meant]
            elif meta := metas.get(meant):
                arguments[name] = _one_element_as(meta, torch.empty)
        if stray := arriving.keys() - wiring.incoming:
            raise InvalidArgumentError(f"{min(stray)} has a gradient, which {grad_op.name} does not take")
        for output, name in wiring.incoming.items():
            if output in arriving and not is_lazy_zeros(arriving[output]):
                arguments[name] = arriving[output]
            elif not grad_op.inputs[name].optional:
                arguments[name] = _one_element_as(self._outputs[output], torch.zeros)
        recording = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments.values())
        if recording and not grad_op.grad:
            raise InvalidArgumentError(
                f"it has no second derivative, since {grad_op.name} has no gradient op; leave create_graph off"
            )
        return arguments


def _by_name(op: Op, result: Any) -> dict[str, Any]:
    return dict(zip(op.outputs, result if len(op.outputs) > 1 else (result,), strict=True))


def _as_torch(result: Any) -> torch.Tensor:
    return result if type(result) is torch.Tensor else DenseTensor(result).data


def _as_result(op: Op, outputs: dict[str, Any]) -> Any:
    results = [outputs.get(name) for name in op.outputs]
    return op.result_type(*results) if len(results) > 1 else results[0]


def _one_element_as(meta: TensorMeta, new: Callable[..., torch.Tensor]) -> torch.Tensor:
    return new((), dtype=meta.dtype.torch_dtype, device=meta.place.device).expand(meta.dims)


def _unless_alias(gradient: torch.Tensor, others: Sequence[object]) -> torch.Tensor:
    """autograd makes `.grad` of a tensor object that nobody else holds, even if others share its memory."""

    def view(tensor: torch.Tensor) -> object:
        return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), Signs.of(tensor)

    address = None if gradient.requires_grad else gradient.data_ptr()
    sharing = (each for each in others if isinstance(each, torch.Tensor) and each.data_ptr() == address)
    return next((each for each in sharing if view(each) == view(gradient)), gradient)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, bridge: Bridge, execute: Callable[[], Any], numbers: Any, *tensors: Any) -> Any:
        context.bridge = bridge
        return bridge.forward(context, execute, numbers, tensors)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return None, None, None, *context.bridge.backward(context, gradients)


@functools.lru_cache(maxsize=1024)
def _function(op: str) -> Any:
    """A class for each op, so that `grad_fn` and profiles name it."""
    return type(f"phi_{op}", (_Recorded,), {})
