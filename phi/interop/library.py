"""Every op as a call of `torch.ops.phi.run`, which is how compilers, tracers and dispatch modes see it.

Exported programs name these ops, so their names and schemas must stay. `run` gives new tensors, and `run.seeded` is the
same for a kernel that may draw random numbers. `run_` writes in place, and `run_.one` also gives one new tensor.
`run_with_host` has the same four forms, for GPU calls that a CUDA graph could not repeat.

Calls that may draw have different `serial`s, so that no compiler takes two of them for one. `beside` is on the device
whose generator a compiler must restore before it repeats one.

These few ops serve all of phi's. So defining an op registers nothing with torch, and redefining one leaves nothing
stale there.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

from phi.core.dtype import dtype_of
from phi.core.errors import InvalidArgumentError
from phi.core.strides import Dims, packed, same_walk
from phi.core.torch_internals import increment_versions
from phi.interop import spelling
from phi.interop.planning import Planned, planned_without_data
from phi.interop.spelling import Promise
from phi.interop.torch_internals import below_autograd, example_of, is_sole_owner
from phi.registry.define.table import built_in
from phi.registry.execute.diagnostics import no_kernel_error
from phi.registry.execute.executor import Bridges
from phi.registry.execute.guards import check_numbers, with_tangent
from phi.registry.plan.cache import cache
from phi.registry.plan.form import CallForm, form_of
from phi.registry.run import dispatch


def checked_plan(form: CallForm, values: tuple[Any, ...]) -> Planned:
    """With every check that needs no data. A symbolic number is checked with the value that it has now."""
    if form.has_symbols:
        values = tuple(example_of(each) if isinstance(each, torch.SymInt) else each for each in values)
        form = form_of(cache.shelves, form.definition, form.positions, values)
    numbers = form.numbers(values)
    planned = planned_without_data(form, values)
    if planned.plan.kernel is None:
        raise no_kernel_error(form.name, planned.plan)
    check_numbers(form, planned.plan.key.dtype, numbers)
    return planned


def fastest_first(strides: Dims) -> tuple[int, ...]:
    now = [example_of(each) if isinstance(each, torch.SymInt) else each for each in strides]
    return tuple(sorted(range(len(now)), key=lambda axis: (now[axis], -axis)))


def _call_of(
    op: str, text: str, tensors: Sequence[torch.Tensor], numbers: Sequence[int]
) -> tuple[CallForm, tuple[Any, ...]]:
    spelled = spelling.read(text)
    arguments = spelled.arguments(tensors, numbers)
    values = tuple(arguments.values())
    return form_of(cache.shelves, spelled.definition or op, arguments, values), values


def _real(
    op: str, text: str, tensors: Sequence[torch.Tensor], numbers: Sequence[int], *_: object
) -> list[torch.Tensor]:
    spelled = spelling.read(text)
    result = dispatch(spelled.definition or op, (), spelled.arguments(tensors, numbers), False)
    kept = []
    for promise in spelled.promises:
        tensor = _promised(result, promise)
        if tensor is None or (spelled.definition and dtype_of(tensor.dtype) != promise.dtype):
            raise InvalidArgumentError(
                f"{op}: it was traced when its {promise.output} was {promise.dtype}; trace it again"
            )
        kept.append(as_promised(tensor, promise.fastest_first))
    return kept


def as_promised(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """A graph may reuse a result's memory, so one that a kernel has shared is copied, by a call that a trace shows."""
    if len(order) != tensor.ndim:
        order = range(tensor.ndim - 1, -1, -1)
    is_plain = not (tensor.storage_offset() or tensor.is_conj() or tensor.is_neg())
    if is_plain and is_sole_owner(tensor) and _has_order(tensor.shape, tensor.stride(), order):
        return tensor
    slowest_first = list(reversed(order))
    copied: torch.Tensor = dispatch(built_in("contiguous"), (tensor.detach().permute(slowest_first),), {}, False)
    return copied.as_strided(tensor.shape, packed(tensor.shape, order))


@lru_cache(maxsize=4096)
def _has_order(dims: Dims, strides: Dims, order: Sequence[int]) -> bool:
    return same_walk(dims, strides, packed(dims, order))


def _fake(
    op: str, text: str, tensors: Sequence[torch.Tensor], numbers: Sequence[int], *_: object
) -> list[torch.Tensor]:
    planned, results = checked_plan(*_call_of(op, text, tensors, numbers)), []
    for output, item, _dtype, order, _where in spelling.read(text).promises:
        meta = planned.plan.outputs[output] if item is None else planned.plan.outputs[output][item]
        dims = [planned.unknown.get(size, size) if type(size) is int else size for size in meta.dims]
        order = order if len(order) == len(dims) else fastest_first(meta.strides)
        device = "meta" if any(tensor.is_meta for tensor in tensors) else meta.place.device
        results.append(torch.empty_permuted(dims, [*reversed(order)], dtype=meta.dtype.torch_dtype, device=device))
    return results


def _with_autograd(overload: Any, keys: Any, op: str, text: str, *rest: Any) -> Any:
    *lists, numbers = (each for each in rest if isinstance(each, list))
    tensors, bridge = list(chain(*lists)), None
    refuse_tangents(op, tensors)
    increment_versions(lists[0] if len(lists) > 1 else ())  # those that are written; a stand-in's kernel would not
    if not torch.is_grad_enabled():
        return below_autograd(overload, keys, op, text, *rest)
    if any(tensor.requires_grad for tensor in tensors):
        form, values = _call_of(op, text, tensors, numbers)
        bridge = Bridges(*checked_plan(form, values)[:3]).of(form.tensors(values))
    if bridge is not None and (bridge.unasked or len(spelling.read(text).promises) < bridge.output_count):
        # It was traced without gradients, and so lacks results that the backward pass needs.
        return _afresh(op, text, tensors, numbers)
    with torch.no_grad():
        results = below_autograd(overload, keys, op, text, *rest)
    if bridge is None:
        return results
    return list(bridge.record_outputs(tuple(results), given_numbers(form, values), tensors))


def _afresh(op: str, text: str, tensors: Sequence[torch.Tensor], numbers: Sequence[int], *_: object) -> list[Any]:
    """As a call from outside any graph, which may go any way."""
    spelled = spelling.read(text)
    result = dispatch(spelled.definition or op, (), spelled.arguments(tensors, numbers))
    return [_promised(result, promise) for promise in spelled.promises]


def _promised(result: Any, promise: Promise) -> Any:
    output = getattr(result, promise.output) if isinstance(result, tuple) else result
    return output if promise.item is None else output[promise.item]


def refuse_tangents(op: str, tensors: Sequence[Any]) -> None:
    if with_tangent(tensors) is not None:
        raise InvalidArgumentError(f"{op}: in a graph it has no forward-mode derivative")


def given_numbers(form: CallForm, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """As they were given, since the gradient op checks them again."""
    return tuple(
        values[form.positions[name]] if name in form.positions else form.op.attributes[name].default
        for name in form.number_names
    )


def _in_place(
    kernel: Callable[..., list[torch.Tensor]], op: str, text: str, written: Any, read: Any, *rest: Any
) -> Any:
    return next(iter(kernel(op, text, [*written, *read], *rest)), None)


def overload_named(name: str) -> Any:
    return attrgetter(name if "." in name else f"{name}.default")(torch.ops.phi)


def _define(name: str, schema: str, *tags: torch.Tag) -> None:
    writes = "written" in schema
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags))
    LIBRARY.impl(name, partial(_in_place, _real) if writes else _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"phi::{name}", partial(_in_place, _fake) if writes else _fake, lib=LIBRARY)
    LIBRARY.impl(name, partial(_with_autograd, overload_named(name)), "Autograd", with_keyset=True)
    LIBRARY.impl(name, partial(_in_place, _afresh) if writes else _afresh, UNDER_A_TRANSFORM)
    for key in ("Conjugate", "Negative"):  # or torch would resolve a lazy sign by a copy that no trace shows
        LIBRARY.impl(name, torch.library.fallthrough_kernel, key)


LIBRARY = torch.library.Library("phi", "FRAGMENT")
UNDER_A_TRANSFORM = "FuncTorchDynamicLayerFrontMode"  # the dispatch key that torch.func puts first
_READ = "Tensor[] tensors, SymInt[] numbers, int serial"
_SEEDED = torch.Tag.nondeterministic_seeded
for _family, _tags in {"run": (), "run_with_host": (torch.Tag.cudagraph_unsafe,)}.items():
    _define(_family, f"(str op, str call, {_READ}) -> Tensor[]", *_tags)
    _define(f"{_family}.seeded", f"(str op, str call, {_READ}, Tensor beside) -> Tensor[]", _SEEDED, *_tags)
    _define(f"{_family}_", f"(str op, str call, Tensor(a!)[] written, {_READ}) -> ()", *_tags)
    _define(f"{_family}_.one", f"(str op, str call, Tensor(a!)[] written, {_READ}) -> Tensor", *_tags)
