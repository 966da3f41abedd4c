"""Hand a call's tensors to its kernel, in the way that the kernel takes them."""

from typing import Any

import torch

from phi.core.dense_tensor import wrap
from phi.core.memory.allocation import allocator
from phi.core.meta import TensorMeta
from phi.registry.define.kernel import Kernel
from phi.registry.define.prepared import Binding, Launch, Slot, Slots, prepared
from phi.registry.execute.output import OutputTensor
from phi.registry.plan.attribute_values import CONTAINERS, snapshot
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan, Route

_NO_LISTS: dict[str, Any] = {}


def binding_of(form: CallForm, call: Call, plan: Plan) -> Binding:
    route = plan.route
    inputs = {name: Slot(position, route.metas[position]) for name, position in route.inputs.items()}
    singles = (name for name in call.op.inputs if name not in form.number_metas and name not in call.lists)
    lists = route.lists.inputs | route.lists.outputs
    first = next(meta for name in call.op.key for meta in call.distinct_metas.get(name, ()))
    return Binding(
        inputs={name: inputs.get(name) for name in singles},
        outputs={name: Slot(at, route.metas[at]) for name, at in route.outputs.items() if at not in route.aliases},
        numbers={name: position for position, name in enumerate(form.number_names)},
        number_inputs=form.number_metas,
        attributes=call.attributes,
        lead=TensorMeta(first.dims, plan.key.dtype, plan.place or first.place),
        signs=route.signs,
        lists={name: Slots(positions, [route.metas[at] for at in positions]) for name, positions in lists.items()},
    )


class PreparedInvocation:
    """For a prepared kernel, which takes tensors and addresses by position."""

    def __init__(self, prepare: prepared, form: CallForm, call: Call, plan: Plan) -> None:
        binding = binding_of(form, call, plan)
        self.launch: Launch = prepare(binding)
        written = sorted(binding.outputs.values(), key=lambda slot: slot.position)
        self.new = [(at, allocator(meta)) for at, meta in written if at >= len(form.tensor_names)]
        self._aliases = plan.route.aliases

    def __call__(self, tensors: list[Any], numbers: tuple[Any, ...]) -> None:
        for position, source in self._aliases.items():
            tensors[position] = tensors[source].detach()
        for position, allocate in self.new:
            if tensors[position] is None:
                tensors[position] = allocate()
        self.launch(tensors, tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors]), numbers)


class NamedInvocation:
    """For a plain function, which takes DenseTensors by name."""

    def __init__(self, kernel: Kernel, form: CallForm, call: Call, route: Route) -> None:
        self._function = kernel.function
        self._number_names = form.number_names
        self._fixed = {**dict.fromkeys((*call.op.inputs, *call.op.outputs)), **call.attributes}
        self._mutable = [name for name, value in call.attributes.items() if type(value) in CONTAINERS]
        self._inputs = []
        for name, position in route.inputs.items():
            meta = route.metas[position]
            if name in call.op.meta_only and call.operands[name].foreign:
                self._fixed[name] = wrap(shape_only(meta), meta.place)
            else:
                self._inputs.append((name, position, meta.place))
        self._outputs = [
            (name, position, f"{form.name}: output {name} of kernel {kernel.name}", route.metas[position])
            for name, position in route.outputs.items()
        ]
        self._in_place = route.returned_inputs

    def __call__(self, tensors: list[Any], numbers: tuple[Any, ...], lists: dict[str, Any] = _NO_LISTS) -> None:
        arguments = self._fixed | lists
        arguments.update(zip(self._number_names, numbers, strict=True))
        for name in self._mutable:
            arguments[name] = snapshot(arguments[name])
        for name, position, place in self._inputs:
            arguments[name] = wrap(tensors[position], place)
        for name, position, label, meta in self._outputs:
            arguments[name] = OutputTensor(label, meta, tensors[position], name in self._in_place)
        self._function(**arguments)
        for name, position, _, _ in self._outputs:
            tensors[position] = arguments[name].written(name)


def shape_only(meta: TensorMeta) -> torch.Tensor:
    """Stands in for a meta_only array that torch cannot view."""
    return torch.zeros((), dtype=meta.dtype.torch_dtype, device="cpu").expand(meta.dims)
