"""Every op as a call of `torch.ops.phi.run`, which is how compilers, tracers and dispatch modes see it.

Exported programs name these ops, so their names and schemas must stay. `run` gives new tensors, and `run.seeded` is the
same for a kernel that may draw random numbers. `run_` writes in place, and `run_.one` also gives one new tensor.

Calls that may draw have different `serial`s, so that no compiler takes two of them for one. `beside` is on the device
whose generator a compiler must restore before it repeats one.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

from phi.core.dtype import dtype_of
from phi.core.errors import InvalidArgumentError, NotFoundError
from phi.core.meta import TensorMeta
from phi.core.strides import Dims, packed, same_walk
from phi.core.torch_internals import is_recording_a_graph
from phi.interop import spelling
from phi.interop.in_torch_ops import BEING_FUSED, is_worth_fusing, run_in_torch_ops
from phi.interop.planning import Planned, planned_without_data, with_few_symbols
from phi.interop.spelling import Promise, Unspellable
from phi.interop.torch_internals import below_autograd, example_of, is_compiling_here, is_sole_owner
from phi.registry.define.definition import Definition
from phi.registry.define.op import Op
from phi.registry.define.table import built_in, find_definition
from phi.registry.execute.diagnostics import no_kernel_error
from phi.registry.execute.executor import Bridges, results_of
from phi.registry.execute.guards import check_numbers, with_tangent
from phi.registry.hooks import MISS
from phi.registry.plan.cache import cache
from phi.registry.plan.form import CallForm, form_of
from phi.registry.plan.route import Plan
from phi.registry.run import dispatch

_serials = itertools.count(1)

own_spellings: dict[Op, Callable[[dict[str, Any]], Any]] = {}
"""For an op that graphs know by a torch op of its own: makes a call from its arguments that way, or gives MISS."""


def run_through_library(form: CallForm, values: tuple[Any, ...], must: bool) -> Any:
    """Unless it `must`, a call that no text can spell gives MISS."""
    _, call, plan, unknown = checked_plan(form, values)
    assert plan.kernel is not None
    route, tensors = plan.route, form.tensors(values)
    if not unknown and is_worth_fusing(call, plan):
        return run_in_torch_ops(*with_few_symbols(form, values, keeps_numbers=False), BEING_FUSED)
    bridge = Bridges(form, call, plan).of(tensors)  # or it raises, before the graph holds anything
    if bridge is not None and bridge.unasked:
        return bridge.run_with_unasked(values)
    own = own_spellings.get(form.op)
    if own and (result := own(dict(zip(form.positions, values, strict=True)))) is not MISS:
        return result

    views = {at: source for at, source in route.aliases.items() if source < len(tensors) and bridge is None}
    new = {at: place for at, place in _new_results(plan).items() if at not in views}
    targets = sorted(chain(route.targets.values(), *route.lists.targets.values()))
    if targets and len(new) > 1:
        return _by_way_of_new_tensors(form, values, plan)
    order = targets + sorted(set(range(len(tensors))).difference(targets))
    promises = [_promise(*place, route.metas[at]) for at, place in new.items()]
    pins = is_compiling_here() or not _is_current(form.definition)
    holds = (must or is_recording_a_graph()) and not torch.compiler.is_exporting()
    try:
        text = spelling.spell(form, values, order, promises, pins, holds)
    except Unspellable:
        if must:
            raise
        return MISS

    listed, ops = [tensors[at] for at in order], torch.ops.phi
    rest = [each for each in values if isinstance(each, torch.SymInt)], next(_serials) if plan.kernel.may_draw else 0
    if targets:
        made = (ops.run_.one if new else ops.run_.default)(
            form.name, text, listed[: len(targets)], listed[len(targets) :], *rest
        )
        results = [made] * len(new)
    elif new and plan.kernel.may_draw:
        beside = next((each for each in listed if not each.is_cpu), listed[0])
        results = ops.run.seeded(form.name, text, listed, *rest, beside)
    else:
        results = ops.run.default(form.name, text, listed, *rest) if new else []
    aliases = {at: tensors[source].detach() for at, source in views.items()}
    return results_of(form, plan, values, dict(zip(new, results, strict=True)) | aliases)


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


def _is_current(definition: Definition) -> bool:
    try:
        current = find_definition(definition.name)
    except NotFoundError:
        return False
    return (current.op, current.kernels) == (definition.op, definition.kernels)


def _new_results(plan: Plan) -> dict[int, tuple[str, int | None]]:
    """By their positions in the route: the output, and the index in its list."""
    route = plan.route
    items = {at: (name, index) for name, positions in route.lists.results.items() for index, at in enumerate(positions)}
    return {**{at: (name, None) for name, at in route.results.items()}, **items}


def _promise(output: str, index: int | None, meta: TensorMeta) -> Promise:
    return Promise(output, index, meta.dtype.value, fastest_first(meta.strides), f"{meta.place} {meta.dims}")


def fastest_first(strides: Dims) -> tuple[int, ...]:
    now = [example_of(each) if isinstance(each, torch.SymInt) else each for each in strides]
    return tuple(sorted(range(len(now)), key=lambda axis: (now[axis], -axis)))


def _by_way_of_new_tensors(form: CallForm, values: tuple[Any, ...], plan: Plan) -> Any:
    """torch cannot functionalise an op that writes in place and also gives a list. So the graph holds the copies."""
    arguments, route = dict(zip(form.positions, values, strict=True)), plan.route
    results = dispatch(form.definition.others[form.op.name], (), arguments)._asdict()
    with torch.no_grad():
        for output, partner in route.returned_inputs.items():
            if partner in route.targets:
                arguments[partner].copy_(results[output])
            for target, result in (
                zip(arguments[partner], results[output], strict=True) if partner in route.lists.targets else ()
            ):
                target.copy_(result)
            results[output] = arguments[partner]
    return form.op.result_type(**results)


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
        tensor = getattr(result, promise.output) if isinstance(result, tuple) else result
        tensor = tensor if promise.item is None else tensor[promise.item]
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
    if not torch.is_grad_enabled():
        return below_autograd(overload, keys, op, text, *rest)
    if any(tensor.requires_grad for tensor in tensors):
        form, values = _call_of(op, text, tensors, numbers)
        bridge = Bridges(*checked_plan(form, values)[:3]).of(form.tensors(values))
    if bridge is not None and (bridge.unasked or len(spelling.read(text).promises) < bridge.output_count):
        # It was traced without gradients, and so lacks results that the backward pass needs.
        result = dispatch(form.definition, (), dict(zip(form.positions, values, strict=True)))
        return [
            getattr(result, each.output) if isinstance(result, tuple) else result
            for each in spelling.read(text).promises
        ]
    with torch.no_grad():
        results = below_autograd(overload, keys, op, text, *rest)
    if bridge is None:
        return results
    return list(bridge.record_outputs(tuple(results), given_numbers(form, values), tensors))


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


LIBRARY = torch.library.Library("phi", "FRAGMENT")
_READ = "Tensor[] tensors, SymInt[] numbers, int serial"
for _name, _schema in {
    "run": f"(str op, str call, {_READ}) -> Tensor[]",
    "run.seeded": f"(str op, str call, {_READ}, Tensor beside) -> Tensor[]",
    "run_": f"(str op, str call, Tensor(a!)[] written, {_READ}) -> ()",
    "run_.one": f"(str op, str call, Tensor(a!)[] written, {_READ}) -> Tensor",
}.items():
    _tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
    LIBRARY.define(_name + _schema, tags=(*_tags, torch.Tag.nondeterministic_seeded) if "seeded" in _name else _tags)
    _writes = _name.startswith("run_")
    LIBRARY.impl(_name, partial(_in_place, _real) if _writes else _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"phi::{_name}", partial(_in_place, _fake) if _writes else _fake, lib=LIBRARY)
    _overload = attrgetter(_name if "." in _name else f"{_name}.default")(torch.ops.phi)
    LIBRARY.impl(_name, partial(_with_autograd, _overload), "Autograd", with_keyset=True)
    for _key in ("Conjugate", "Negative"):  # or torch would resolve a lazy sign by a copy that no trace shows
        LIBRARY.impl(_name, torch.library.fallthrough_kernel, _key)
