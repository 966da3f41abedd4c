"""Hand a call's tensors to its kernel, in the way that the kernel takes them."""

from typing import Any

import torch

from phi.core.allocation import allocate
from phi.core.dense_tensor import wrap
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.registry.attribute_values import CONTAINERS, snapshot
from phi.registry.call import Call
from phi.registry.form import CallForm
from phi.registry.kernel import Kernel
from phi.registry.output import OutputTensor
from phi.registry.plan import Plan, Route
from phi.registry.prepared import Binding, Slot, prepared


class PreparedInvocation:
    """For a prepared kernel, which takes tensors and addresses by position."""

    def __init__(self, prepare: prepared, form: CallForm, call: Call, plan: Plan) -> None:
        route = plan.route
        inputs = {name: Slot(position, route.metas[position]) for name, position in route.inputs.items()}
        outputs = {name: Slot(at, route.metas[at]) for name, at in route.outputs.items() if at not in route.aliases}
        first = next(meta for name in call.op.key if (meta := call.metas[name]))
        binding = Binding(
            inputs={name: inputs.get(name) for name in call.op.inputs if name not in form.number_metas},
            outputs=outputs,
            numbers={name: position for position, name in enumerate(form.number_names)},
            number_inputs=form.number_metas,
            attributes=call.attributes,
            lead=TensorMeta(first.dims, plan.key.dtype, plan.place or first.place),
            signs=route.signs,
        )
        self.launch = prepare(binding)
        self._outputs = tuple(outputs.values())
        self._aliases = route.aliases

    def __call__(self, tensors: list[Any], numbers: tuple[Any, ...]) -> None:
        for position, source in self._aliases.items():
            tensors[position] = tensors[source].detach()
        for position, meta in self._outputs:
            if tensors[position] is None:
                tensors[position] = allocate(meta)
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
                shape_only = torch.zeros((), dtype=meta.dtype.torch_dtype, device="cpu").expand(meta.dims)
                self._fixed[name] = wrap(shape_only, meta.place)
            else:
                self._inputs.append((name, position, meta.place))
        self._outputs = [
            (name, position, f"{form.name}: output {name} of kernel {kernel.name}", route.metas[position])
            for name, position in route.outputs.items()
        ]

    def __call__(self, tensors: list[Any], numbers: tuple[Any, ...]) -> None:
        arguments = self._fixed.copy()
        arguments.update(zip(self._number_names, numbers, strict=True))
        for name in self._mutable:
            arguments[name] = snapshot(arguments[name])
        for name, position, place in self._inputs:
            arguments[name] = wrap(tensors[position], place)
        for name, position, label, meta in self._outputs:
            arguments[name] = OutputTensor(label, meta, tensors[position])
        self._function(**arguments)
        for name, position, label, meta in self._outputs:
            output = arguments[name]
            if output.memory is None and meta.numel:
                raise InvalidArgumentError(f"{label} was never written; write into {name}.data, or call {name}.share")
            tensors[position] = output.data
