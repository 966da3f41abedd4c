"""Hand the tensors of a call with lists to its kernel."""

from typing import Any

import numpy as np

from phi.core.errors import item_name
from phi.core.memory.allocation import allocate, allocator
from phi.core.memory.foreign_array import ForeignArray
from phi.core.tensor_list import unchecked_list
from phi.registry.define.kernel import Kernel
from phi.registry.define.prepared import Addresses, ListLaunch, prepared
from phi.registry.execute.invocation import NamedInvocation, binding_of, shape_only
from phi.registry.execute.output import OutputTensor
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan, Route


class PreparedListInvocation:
    def __init__(self, prepare: prepared, form: CallForm, call: Call, plan: Plan) -> None:
        route, given = plan.route, len(call.tensor_operands)
        self._launch: ListLaunch = prepare(binding_of(form, call, plan))
        written = (*route.outputs.values(), *(at for each in route.lists.outputs.values() for at in each))
        self._new = [(at, allocator(route.metas[at])) for at in written if at >= given]

    def __call__(self, tensors: list[Any], addresses: Addresses, numbers: tuple[Any, ...]) -> None:
        if len(tensors) > len(addresses):
            for position, new in self._new:
                if tensors[position] is None:
                    tensors[position] = new()
            buffers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors[len(addresses) :]]
            addresses = np.concatenate((addresses, buffers))
        self._launch(tensors, addresses, numbers)


class NamedListInvocation:
    """Each list arrives as a `TensorList`. The items of a new one are `OutputTensor`s."""

    def __init__(self, kernel: Kernel, form: CallForm, call: Call, route: Route) -> None:
        self._invoke = NamedInvocation(kernel, form, call, route)
        self._metas = route.metas
        self._op, self._kernel = form.name, kernel.name
        lists = route.lists.inputs | route.lists.outputs
        self._new = {name: positions for name, positions in lists.items() if name in route.lists.results}
        self._existing = [
            (name, positions, [route.metas[at].place for at in positions])
            for name, positions in lists.items()
            if name not in self._new
        ]
        self._meta_only = [name for name in route.lists.inputs if name in call.op.meta_only]
        self._inputs = route.lists.inputs

    def __call__(self, tensors: list[Any], _: Addresses, numbers: tuple[Any, ...]) -> None:
        for at in (at for name in self._meta_only for at in self._inputs[name]):
            if isinstance(tensors[at], ForeignArray):
                tensors[at] = shape_only(self._metas[at])
        lists = {}
        for name, positions, places in self._existing:
            for at in positions:
                if tensors[at] is None:  # it stands in for a target, and is not read
                    tensors[at] = allocate(self._metas[at])
            lists[name] = unchecked_list([tensors[at] for at in positions], places)
        for name, positions in self._new.items():
            labels = (f"{self._op}: output {name}[{i}] of kernel {self._kernel}" for i in range(len(positions)))
            labelled = zip(labels, positions, strict=True)
            items = [OutputTensor(label, self._metas[at], tensors[at], in_place=False) for label, at in labelled]
            lists[name] = unchecked_list(items)
        self._invoke(tensors, numbers, lists)
        for name, positions in self._new.items():
            for index, at in enumerate(positions):
                tensors[at] = lists[name].items[index].written(item_name(name, index))
