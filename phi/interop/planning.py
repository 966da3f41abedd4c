"""Plan a call whose tensors have no memory that phi may look at. Their sizes may be symbolic."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from phi.core.dtype import dtype_of
from phi.core.errors import InvalidArgumentError, naming
from phi.core.flags import current_flags
from phi.core.meta import TensorMeta
from phi.core.place import HOST, OtherPlace, place_of
from phi.interop.torch_internals import depends_on_data, unseen_by_jit
from phi.registry.plan.cache import Shelves, cache
from phi.registry.plan.call import Call, describe
from phi.registry.plan.form import CallForm, form_of
from phi.registry.plan.planner import make_plan
from phi.registry.plan.route import Plan


class Planned(NamedTuple):
    form: CallForm
    call: Call
    plan: Plan
    unknown: Mapping[int, Any] = {}  # the sizes that depend on data, by the numbers that stand for them in the plan


DEPENDS_ON_DATA = "a size depends on data, and the plan on that size; pad the tensor, or call the op outside the graph"
_STAND_INS = 100_003, 5  # the first of each trial


def planned_without_data(form: CallForm, values: tuple[Any, ...], opaque: str = "") -> Planned:
    """If the call is `opaque`, for that reason, the plan has the kernel that runs as torch's own ops."""
    tensors, shelves = form.tensors(values), cache.shelves
    with naming(form.name), unseen_by_jit():
        if any(depends_on_data(size) for tensor in tensors for size in (*tensor.shape, *tensor.stride())):
            return _with_stand_ins(form, values, opaque)
        metas = [_meta_of(tensor, tensor.shape, tensor.stride()) for tensor in tensors]
        if any(isinstance(size, torch.SymInt) for meta in metas for size in (*meta.dims, *meta.strides)):
            return _with_symbols(form, values, metas, opaque)
        on_meta = any(tensor.is_meta for tensor in tensors)
        key = form, form.static_key(values), *map(len, form.pick_lists(values)), opaque, on_meta, *metas
        planned: Planned | None = shelves.plans.get(key)
        if planned is None:
            planned = _plan(form, values, metas, opaque)
            if planned.plan.kernel is None and on_meta:  # which stands for any device
                on_gpu = _plan(form, values, [TensorMeta(x.dims, x.dtype, "gpu:0", x.strides) for x in metas], opaque)
                planned = on_gpu if on_gpu.plan.kernel else planned
            shelves.plans.keep(key, planned, 1 + len(metas) // Shelves.ITEMS_PER_PLAN)
        return planned


def _with_symbols(form: CallForm, values: tuple[Any, ...], metas: list[TensorMeta], opaque: str) -> Planned:
    try:
        return _plan(form, values, metas, opaque)
    except Exception:
        # The op's own code needs real ints, or refuses the call. Asking for them specialises the graph.
        fixed = [TensorMeta(map(int, x.dims), x.dtype, x.place, map(int, x.strides)) for x in metas]
        return _plan(form, values, fixed, opaque)


def _with_stand_ins(form: CallForm, values: tuple[Any, ...], opaque: str) -> Planned:
    """Two trials show which of the results' sizes are those unknown ones. When the graph runs, it plans for real."""
    tensors, trials = form.tensors(values), []
    unknown = {str(size): size for tensor in tensors for size in tensor.shape if depends_on_data(size)}
    for first in _STAND_INS:
        numbers = {name: first + 2 * at for at, name in enumerate(unknown)}
        dims = [[numbers.get(str(size), size) for size in tensor.shape] for tensor in tensors]
        try:
            planned = _with_symbols(form, values, list(map(_meta_of, tensors, dims)), opaque)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{error} (with {first} for a size that depends on data)") from error
        trials.append((planned, [str(size) for meta in planned.plan.route.metas for size in meta.dims], numbers))
    (planned, large, first_numbers), (_, small, numbers) = trials
    renamed = {str(first_numbers[name]): str(numbers[name]) for name in unknown}
    if [renamed.get(size, size) for size in large] != small:
        raise InvalidArgumentError(DEPENDS_ON_DATA)
    return planned._replace(unknown={first_numbers[name]: size for name, size in unknown.items()})


def _plan(form: CallForm, values: tuple[Any, ...], metas: list[TensorMeta], opaque: str) -> Planned:
    call = describe(form, values, metas, opaque)
    return Planned(form, call, make_plan(call, current_flags()))


def _meta_of(tensor: torch.Tensor, dims: Sequence[int], strides: Sequence[int] | None = None) -> TensorMeta:
    """A meta tensor counts as the host's."""
    device = tensor.device
    place = place_of(tensor) if device.type in ("cpu", "cuda") else HOST if tensor.is_meta else OtherPlace(device)
    return TensorMeta(dims, dtype_of(tensor.dtype), place, strides)


def with_few_symbols(form: CallForm, values: tuple[Any, ...], keeps_numbers: bool) -> tuple[CallForm, tuple[Any, ...]]:
    """Only an integer on which no plan depends can stay open. The graph is specialised on any other."""
    numbers = {form.positions[name] for name in form.number_names if keeps_numbers and name in form.positions}
    values = tuple(
        value if at in numbers and isinstance(value, torch.SymInt) else _fixed(value) for at, value in enumerate(values)
    )
    return form_of(cache.shelves, form.origin, form.positions, values), values


def _fixed(value: Any) -> Any:
    """With Python's numbers for any symbolic ones, on which that specialises the graph."""
    if type(value) in (tuple, list, torch.Size):
        items = [_fixed(item) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    return kind(value) if kind else value
