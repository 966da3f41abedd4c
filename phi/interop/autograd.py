"""Join a call to torch's autograd graph, with the gradient op of the definition that ran as its backward."""

from collections.abc import Callable, Container, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, cast

import numpy as np
import torch

from phi.compiler.rows import ROW_VALUES
from phi.core.dense_tensor import DenseTensor, Signs, wrap
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, naming
from phi.core.flags import EMULATE_GPU
from phi.core.memory.foreign import ForeignArray
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Backend
from phi.core.strides import Dims
from phi.core.support.picking import picker
from phi.core.torch_internals import func_transform_is_on, is_lazy_zeros
from phi.interop.torch_internals import has_storage
from phi.registry.define.definition import Definition
from phi.registry.define.prepared import prepared
from phi.registry.define.wiring import Wiring, wiring_of
from phi.registry.plan.call import Call
from phi.registry.plan.form import PLAIN_TYPES, CallForm
from phi.registry.plan.route import Plan
from phi.registry.run import dispatch


class Bridge:
    """For the calls of one plan, at any sizes, whose tensors require grad as `needs` says.

    It raises on construction if a gradient would be dropped. All that can be worked out ahead of a call is, here.
    """

    def __init__(self, form: CallForm, call: Call, plan: Plan, needs: Sequence[bool]) -> None:
        self._form, self._wanted = form, call.wanted
        needed = list(compress(call.tensor_names, needs))
        _refuse(form, needed[0], _obstacle(call))
        self.unasked = unasked_outputs(call)
        self.detours = bool(self.unasked or _may_save(call, plan))  # a call that can is to `run_with_unasked`
        if self.unasked:
            return
        outputs = {name: plan.outputs[name] for name in call.op.outputs if plan.outputs[name] is not None}
        with naming(form.name):
            wiring = _wiring_for(form.definition, outputs)
        grad_op = wiring.gradient.op
        for name in needed:
            _refuse(form, name, _obstacle_for(name, call, plan, wiring))

        self.output_count = len(outputs)
        self._pick_outputs = picker(map(call.op.outputs.index, outputs))
        self._as_given = (
            partial(_as_result, call, outputs) if len(call.op.outputs) > 1 or call.result_kind is DenseTensor else None
        )
        gives_all = len(outputs) == len(call.op.outputs) > 1 and call.result_kind is torch.Tensor
        self._whole_result = call.op.result_type if gives_all else None
        self._apply = _apply_of(call.op.name)
        self.has_row_values = call.op.math is not None and ROW_VALUES in call.op.grad_names

        # What the gradient op is given: saved tensors, stand-ins for unread ones, numbers, constants and gradients.
        metas = {name: call.metas[name] for name in form.tensor_names} | outputs
        twins = call.op.twins(call.metas | call.attributes)
        outgoing = {name: wiring.outgoing[twins.get(name, name)] for name in needed}
        self.gradients = tuple(dict.fromkeys(outgoing.values()))
        unread = grad_op.unread_for(self.gradients)
        if grad_op.math is call.op.math and all(isinstance(x.function, prepared) for x in wiring.gradient.kernels):
            unread |= call.op.unread_by(self.gradients, call.metas | call.attributes)
        kept = {name: list(metas).index(meant) for name, meant in wiring.kept.items() if meant in metas}
        foreign = {at for at, operand in enumerate(call.tensor_operands) if operand.foreign}
        saved = {name: at for name, at in kept.items() if name not in unread and at not in foreign}
        self._pick_saved = picker(saved.values())
        self._noted = [
            (name, at, list(metas.values())[at], name in unread) for name, at in kept.items() if name not in saved
        ]
        self._on_host = [name for name, at in saved.items() if EMULATE_GPU and list(metas.values())[at].place == HOST]
        meanings = wiring.kept | {name: name for name in wiring.attributes}
        numbers = {
            name: form.number_names.index(meant) for name, meant in meanings.items() if meant in form.number_names
        }
        self._pick_numbers, self._names = picker(numbers.values()), (*saved, *numbers)
        self._constants = {name: call.attributes[name] for name in wiring.attributes if name in call.attributes}
        if set(self.gradients) != set(grad_op.outputs):
            self._constants["outputs"] = self.gradients
        self._incoming = [(output, wiring.incoming.get(output), meta) for output, meta in outputs.items()]
        needs_each = any(not grad_op.inputs[name].optional for name in wiring.incoming.values())
        self._may_lack_one = needs_each and len(outputs.keys() & wiring.incoming.keys()) > 1

        self._gradient = wiring.gradient
        self.returned = [grad_op.outputs.index(name) for name in self.gradients]
        found = {name: grad_op.outputs.index(gradient) for name, gradient in outgoing.items()}
        self.pick_gradients = picker([-1, *(found.get(name, -1) for name in form.tensor_names)])
        self._are_new = not (self._on_host or foreign) and all(
            isinstance(kernel.function, prepared) and not kernel.function.aliases for kernel in wiring.gradient.kernels
        )

    def run_with_unasked(self, values: tuple[Any, ...]) -> Any:
        """The call, with the outputs that only its gradient wants: the op's own, or its saving form's."""
        form = self._form
        if self.unasked:
            return run_with_outputs(form, values, self._wanted, self.unasked)
        arguments = dict(zip(form.positions, values))  # noqa: B905  (strict= costs time)
        if "outputs" in arguments:
            arguments["outputs"] = (*self._wanted, ROW_VALUES)
        results = dispatch(form.definition.saving, (), arguments)
        return results[0] if len(results) == 2 else tuple.__new__(form.op.result_type, results[:-1])

    def record(self, result: Any, numbers: tuple[Any, ...], tensors: Sequence[Any]) -> Any:
        """The result of a call that has run, with a history."""
        if self._as_given is None:
            return self._apply((self, numbers, (result,)), *tensors)[0]
        if self._whole_result is not None:
            return tuple.__new__(self._whole_result, self.record_outputs(result[:], numbers, tensors))
        outputs = self._pick_outputs(result if isinstance(result, tuple) else (result,))
        return self._as_given(self.record_outputs(tuple(map(_as_torch, outputs)), numbers, tensors))

    def record_outputs(
        self, outputs: tuple[torch.Tensor, ...], numbers: tuple[Any, ...], tensors: Sequence[Any]
    ) -> Any:
        """The same for the bare tensors of those outputs that the plan has."""
        recorded = self._apply((self, numbers, outputs), *tensors)
        return recorded + outputs[-1:] if self.has_row_values else recorded

    def kept(self, tensors: tuple[Any, ...], keeps_leaves: bool = True) -> tuple[tuple[Any, ...], Any]:
        """Of the inputs and then the outputs: those to save, and what is noted of others."""
        if not (self._noted or self._may_lack_one):
            return self._pick_saved(tensors), None
        notes = [_note(tensors[at], is_unread, keeps_leaves) for _, at, _, is_unread in self._noted]
        return self._pick_saved(tensors), (notes, [each.shape for each in tensors[-self.output_count :]])

    def pull(
        self, saved: Sequence[Any], noted: Any, numbers: tuple[Any, ...], gradients: Sequence[Any], wanted: "Bridge"
    ) -> tuple[torch.Tensor | None, ...]:
        """None, and then the gradient of each tensor that `wanted` needs: this bridge, or one that needs fewer."""
        arguments = dict(zip(self._names, (*saved, *self._pick_numbers(numbers))), **self._constants)  # noqa: B905
        if wanted is not self:
            arguments["outputs"] = wanted.gradients
        try:
            if not self._add_gradients(arguments, gradients, noted):
                return wanted.pick_gradients((None,) * (1 + len(self._gradient.op.outputs)))
            if self._noted or self._on_host:
                self._add_noted(arguments, gradients[0], noted)
            if torch.is_grad_enabled() and not self._gradient.op.has_gradient:
                self._refuse_second_derivative(arguments)
            result = dispatch(self._gradient, (), arguments)
            results = (*result, None) if isinstance(result, tuple) else (result, None)
            for at in wanted.returned:
                if results[at] is None:
                    raise InvalidArgumentError(
                        f"its gradient op {self._gradient.name} gave no {self._gradient.op.outputs[at]}"
                    )
        except InvalidArgumentError:
            with naming(self._form.name):
                raise
        return wanted.pick_gradients(results if self._are_new else _apart(results, arguments))

    def push(
        self, saved: Sequence[Any], noted: Any, numbers: tuple[Any, ...], tangents: Sequence[Any], results: Any
    ) -> tuple[torch.Tensor | None, ...]:
        """The outputs' tangents, given the dims, dtype and device of each of these `results`.

        The gradient op is linear in the gradients that it is given, so its own gradient by those pushes forwards.
        """
        first = wiring_of(self._form.definition)
        second = wiring_of(self._gradient) if self._gradient.op.has_gradient else None
        taken = [name if meta.dtype.real_type.is_floating else None for _, name, meta in self._incoming]
        given = {first.outgoing[x]: t for x, t in zip(self._form.tensor_names, tangents, strict=True) if t is not None}
        if second is None or {*taken} - {None, *second.outgoing} or given.keys() - second.incoming.keys():
            raise InvalidArgumentError(f"{self._form.name}: it has no forward-mode derivative")
        zeros = [
            torch.zeros((), dtype=dtype, device=device).expand(dims) if name else None
            for name, (dims, dtype, device) in zip(taken, results, strict=True)
        ]
        known = dict(zip(self._names, (*saved, *self._pick_numbers(numbers)), strict=True), **self._constants)
        if not self._add_gradients(known, zeros, noted):
            return tuple(zeros)
        self._add_noted(known, next(iter(given.values())), noted)
        meanings = second.kept | {name: name for name in second.attributes}
        arguments = {name: known[meant] for name, meant in meanings.items() if meant in known}
        arguments |= {second.incoming[name]: tangent for name, tangent in given.items()}
        pushed = [name and second.outgoing[name] for name in taken]
        found = dispatch(second.gradient, (), arguments | {"outputs": tuple(filter(None, pushed))})
        return tuple((getattr(found, name) if isinstance(found, tuple) else found) if name else None for name in pushed)

    def _add_gradients(self, arguments: dict[str, Any], gradients: Sequence[Any], noted: Any) -> bool:
        """Whether any has arrived."""
        arrived = False
        for (output, name, meta), gradient in zip(self._incoming, gradients):  # noqa: B905  (strict= costs time)
            if gradient is not None:
                arrived = True
                if name is None:
                    raise InvalidArgumentError(f"{output} has a gradient, which {self._gradient.name} does not take")
                is_zero = is_lazy_zeros(gradient)
                arguments[name] = (
                    _one_element(torch.zeros, gradient.shape, meta.dtype, gradient.device) if is_zero else gradient
                )
        if arrived and self._may_lack_one:
            for (_, name, meta), dims in zip(self._incoming, noted[1], strict=True):
                if name and name not in arguments and not self._gradient.op.inputs[name].optional:
                    arguments[name] = _one_element(torch.zeros, dims, meta.dtype, _device_of(meta, gradients))
        return arrived

    def _add_noted(self, arguments: dict[str, Any], gradient: Any, noted: Any) -> None:
        for (name, _, meta, _), note in zip(self._noted, noted[0] if self._noted else (), strict=True):
            is_dims = isinstance(note, tuple)
            arguments[name] = (
                _one_element(torch.empty, note, meta.dtype, _device_of(meta, (gradient,))) if is_dims else note
            )
        for name in self._on_host:  # under emulation, where a bare tensor counts as the GPU's
            if type(arguments[name]) is torch.Tensor and not arguments[name].is_meta:
                arguments[name] = wrap(arguments[name], HOST)

    def _refuse_second_derivative(self, arguments: dict[str, Any]) -> None:
        if not func_transform_is_on() and any(getattr(each, "requires_grad", False) for each in arguments.values()):
            raise InvalidArgumentError(
                f"it has no second derivative, since {self._gradient.name} has no gradient op; leave create_graph off"
            )


def unasked_outputs(call: Call) -> tuple[str, ...]:
    """Those that the gradient op takes, though the caller has not asked for them."""
    named = call.op.grad_names.values()
    return tuple(name for name in call.op.outputs if name in named and name not in call.wanted)


def _may_save(call: Call, plan: Plan) -> bool:
    """Whether the op's `saving` form has this very kernel, and something to save."""
    if call.op.saving is None or call.op.recomputes or plan.kernel is None or plan.kernel.in_torch_ops:
        return False
    saving = call.definition.saving
    is_generated = any((each.name, each.source) == (plan.kernel.name, plan.kernel.source) for each in saving.kernels)
    return is_generated and saving.op.infer(call.metas, call.attributes)[ROW_VALUES] is not None


def run_with_outputs(form: CallForm, values: tuple[Any, ...], wanted: tuple[str, ...], unasked: tuple[str, ...]) -> Any:
    """The `unasked` ones are computed and saved, but not returned."""
    result = dispatch(form.definition, (), dict(zip(form.positions, values, strict=True), outputs=wanted + unasked))
    return result._replace(**dict.fromkeys(unasked)) if len(form.op.outputs) > 1 else None


def _refuse(form: CallForm, name: str, obstacle: str | None) -> None:
    if obstacle:
        raise InvalidArgumentError(
            f"{form.name}: {name} requires grad, but {obstacle}; detach it, or use torch.no_grad()"
        )


def _obstacle(call: Call) -> str | None:
    op = call.op
    if not op.has_gradient:
        how = "" if op.math is None else ": write grad=True in its decorator"
        return "the op has no gradient" + f" (its grad= option gives it one{how})" * (not op.takes_lists)
    if call.inplace:
        return "an in-place call cannot join autograd"
    if call.result_kind is np.ndarray:
        return "the first input is a NumPy array, and so the result would be"
    if op.grad_when and (why := op.grad_when(**call.metas, **call.attributes)) is not True:
        return why or "the call has no gradient"
    return None


def _obstacle_for(name: str, call: Call, plan: Plan, wiring: Wiring) -> str | None:
    if name not in wiring.outgoing:
        return f"the gradient op {wiring.gradient.name} has no output d{name}"
    # autograd itself moves the gradient of a 0-d tensor.
    if call.metas[name].dims and call.metas[name].place == HOST and plan.key.backend is Backend.GPU:
        return "it is on the host, and its gradient would be on the GPU"
    return None


def _wiring_for(definition: Definition, outputs: Container[str]) -> Wiring:
    wiring = wiring_of(definition)
    grad_op = wiring.gradient.op
    for name, taken_as in (*zip(wiring.kept.values(), wiring.kept, strict=True), *wiring.incoming.items()):
        if name in definition.op.outputs and name not in outputs and not grad_op.inputs[taken_as].optional:
            raise InvalidArgumentError(f"its gradient op {grad_op.name} needs the output {name}; ask for it too")
    return wiring


def _note(tensor: Any, is_unread: bool, keeps_leaves: bool) -> Any:
    """An array that torch cannot save, or the dims of an unread tensor."""
    if isinstance(tensor, ForeignArray):
        return tensor.meta.dims if is_unread else tensor.array
    if keeps_leaves and tensor.requires_grad and tensor.is_leaf:
        return tensor.detach()  # the graph holds it anyway, and its gradient takes its order
    return tensor.shape


def _device_of(meta: TensorMeta, gradients: Sequence[Any]) -> Any:
    return "meta" if any(each is not None and each.is_meta for each in gradients) else meta.place.device


def _one_element(new: Callable[..., torch.Tensor], dims: Dims, dtype: DataType, device: Any) -> torch.Tensor:
    if new is torch.empty:
        return torch.empty_strided(dims, (0,) * len(dims), dtype=dtype.torch_dtype, device=device)
    return new((), dtype=dtype.torch_dtype, device=device).expand(dims)


def _as_torch(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else DenseTensor(result).data


def _as_result(call: Call, metas: dict[str, TensorMeta], outputs: Sequence[torch.Tensor]) -> Any:
    given: dict[str, Any] = dict(zip(metas, outputs, strict=True))
    if call.result_kind is DenseTensor:
        given = {name: wrap(tensor, metas[name].place) for name, tensor in given.items()}
    return (
        call.op.result_type._make(map(given.get, call.op.outputs)) if len(call.op.outputs) > 1 else given.popitem()[1]
    )


def _apart(results: Sequence[Any], arguments: dict[str, Any]) -> tuple[torch.Tensor | None, ...]:
    """autograd makes `.grad` of a tensor object that nobody else holds, even if others share its memory.

    So a gradient that is just another name for an argument, or for an earlier gradient, is replaced by that tensor.
    """
    others = [each for each in arguments.values() if _has_address(each)]
    found: list[torch.Tensor | None] = []
    for result in results:
        gradient = None if result is None else _as_torch(result)
        if gradient is not None and _has_address(gradient) and not gradient.requires_grad:
            address = gradient.data_ptr()
            gradient = next((x for x in others if x.data_ptr() == address and _view(x) == _view(gradient)), gradient)
            others.append(gradient)
        found.append(gradient)
    return tuple(found)


def _has_address(value: object) -> bool:
    return type(value) in PLAIN_TYPES and has_storage(cast(torch.Tensor, value)) and not func_transform_is_on()


def _view(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), Signs.of(tensor)


class _Recorded(torch.autograd.Function):
    """The call has run already, so its outputs are handed in."""

    @staticmethod
    def forward(context: Any, call: tuple[Bridge, Any, Any], *tensors: Any) -> Any:
        bridge, numbers, outputs = call
        saved, noted = bridge.kept(tensors + outputs)
        context.save_for_backward(*saved)
        context.call = bridge, noted, numbers
        context.set_materialize_grads(False)
        return outputs[:-1] if bridge.has_row_values else outputs  # those are saved, and have no history

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        bridge, noted, numbers = context.call
        return bridge.pull(context.saved_tensors, noted, numbers, gradients, bridge)


@lru_cache(maxsize=1024)
def _apply_of(op: str) -> Any:
    """Of a class for each op, so that `grad_fn` and profiles name it."""
    return without_functorch(type(f"phi_{op}", (_Recorded,), {}))


def without_functorch(function: type[torch.autograd.Function]) -> Any:
    """Its `apply`, without what that does for torch.func. No transform may be on when it is called."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
