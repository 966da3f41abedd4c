"""Hand a call's tensors to its kernel, in the way that the kernel takes them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.core.dense_tensor import wrap
from phi.core.errors import InvalidArgumentError, item_name
from phi.core.memory.allocation import allocate, allocator
from phi.core.meta import TensorMeta, meta_per_size
from phi.core.sizes import per_size
from phi.core.tensor_list import unchecked_list
from phi.core.torch_internals import autocast_is_on
from phi.registry.define.kernel import Kernel
from phi.registry.define.prepared import Addresses, Binding, Launch, Slot, Slots, prepared
from phi.registry.execute.output import OutputTensor
from phi.registry.plan.attribute_values import CONTAINERS, snapshot
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.route import Plan, Route

Invoke = Callable[[list[Any], Any, tuple[Any, ...]], None]
"""Given a tensor or None for each position of the route, the addresses of the call's own, and its numbers."""


class Invocation(NamedTuple):
    """Either the kernel's launch, if there is nothing to do but allocate the results first; or else `invoke`."""

    invoke: Invoke | None = None
    launch: Launch | None = None
    allocators: Sequence[Callable[[], torch.Tensor]] = ()
    standby: Callable[..., Any] | None = None  # if the launch offers one; see `ListLaunch`


def invocation_of(form: CallForm, call: Call, plan: Plan, may_be_direct: bool = False) -> Invocation:
    kernel, route, given = plan.kernel, plan.route, len(call.tensor_operands)
    assert kernel is not None
    written = sorted(chain(route.outputs.values(), *route.lists.outputs.values()))
    if not isinstance(kernel.function, prepared):
        if form.per_item:
            raise InvalidArgumentError(f"{kernel.name} takes one {form.per_item[0]} for all items")
        metas = [(at, meta_per_size(route.metas[at])) for at in written] if not call.lists else ()
        return Invocation(per_size(partial, _NamedKernel(form.name, kernel, call, route, form.number_names), metas))
    launch = kernel.function(binding_of(form, call, plan))
    new = [(at, allocator(route.metas[at])) for at in written if at >= given and at not in route.aliases]
    if may_be_direct and not (route.aliases or plan.transforms):
        return Invocation(None, launch, [allocate for _, allocate in new])
    standby = getattr(launch, "standby", None) if call.lists and not new else None
    return Invocation(per_size(partial, _invoke_prepared, launch, new, route.aliases), standby=standby)


def as_invoke(invocation: Invocation, given: int) -> Invoke:
    """For a call with so many tensors of its own."""
    new = list(enumerate(invocation.allocators, given))
    return invocation.invoke or partial(_invoke_prepared, invocation.launch, new, {})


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
        per_item=form.per_item,
    )


def _invoke_prepared(
    launch: Any,
    new: Sequence[tuple[int, Callable[[], torch.Tensor]]],
    aliases: Mapping[int, int],
    tensors: list[Any],
    addresses: tuple[int, ...] | Addresses,
    numbers: tuple[Any, ...],
) -> None:
    if len(tensors) > len(addresses):
        for position, source in aliases.items():
            tensors[position] = tensors[source].detach()
        for position, make in new:
            if tensors[position] is None:
                tensors[position] = make()
        buffers = tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors[len(addresses) :]])
        addresses = addresses + buffers if isinstance(addresses, tuple) else np.concatenate((addresses, buffers))
    launch(tensors, addresses, numbers)


class _NamedKernel:
    """A plain function, which takes DenseTensors by name. A list arrives as a `TensorList`."""

    def __init__(self, name: str, kernel: Kernel, call: Call, route: Route, number_names: Sequence[str]) -> None:
        self._function, self._number_names, self._route = kernel.function, number_names, route
        self._op, self._kernel = name, kernel.name
        self._fixed = {**dict.fromkeys((*call.op.inputs, *call.op.outputs)), **call.attributes}
        self._mutable = [name for name, value in call.attributes.items() if type(value) in CONTAINERS]
        self._inputs = [(name, at, route.metas[at].place) for name, at in route.inputs.items()]
        self._outputs = [
            (name, at, self._labelled(name), name in route.returned_inputs) for name, at in route.outputs.items()
        ]
        self._lists = [
            (name, positions, [route.metas[at].place for at in positions])
            for name, positions in (route.lists.inputs | route.lists.outputs).items()
        ]
        operands = call.tensor_operands
        self._unviewable = [at for at in route.read.values() if at < len(operands) and operands[at].foreign]

    def __call__(self, metas: Sequence[Any], tensors: list[Any], _: object, numbers: tuple[Any, ...]) -> None:
        """`metas` has those of the outputs by position, unless they are the route's own."""
        planned: Any = dict(metas) or self._route.metas
        arguments = self._fixed | dict(zip(self._number_names, numbers, strict=True))
        for name in self._mutable:
            arguments[name] = snapshot(arguments[name])
        for at in self._unviewable:
            tensors[at] = _shape_only(self._route.metas[at])
        for name, at, place in self._inputs:
            arguments[name] = wrap(tensors[at], place)
        outputs = [
            (name, at, OutputTensor(label, planned[at], tensors[at], in_place))
            for name, at, label, in_place in self._outputs
        ]
        arguments.update((name, output) for name, _, output in outputs)
        for name, positions, places in self._lists:
            if name in self._route.lists.results:
                names = [item_name(name, index) for index in range(len(positions))]
                items = [
                    OutputTensor(self._labelled(each), planned[at], tensors[at], False)
                    for each, at in zip(names, positions, strict=True)
                ]
                outputs += zip(names, positions, items, strict=True)
                arguments[name] = unchecked_list(items)
            else:
                for at in positions:
                    if tensors[at] is None:  # it stands in for a target, and is not read
                        tensors[at] = allocate(planned[at])
                arguments[name] = unchecked_list([tensors[at] for at in positions], places)
        if autocast_is_on():  # as for torch's own kernels, the dtypes are the plan's
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                self._function(**arguments)
        else:
            self._function(**arguments)
        for name, at, output in outputs:
            tensors[at] = output.written(name)

    def _labelled(self, output: str) -> str:
        return f"{self._op}: output {output} of kernel {self._kernel}"


def _shape_only(meta: TensorMeta) -> torch.Tensor:
    """Stands in for a meta_only array that torch cannot view."""
    return torch.zeros((), dtype=meta.dtype.torch_dtype, device="cpu").expand(meta.dims)
