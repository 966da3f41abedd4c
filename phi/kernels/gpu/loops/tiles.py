"""The tile loop: any functor over any views, with each output summed over the axes that it lacks."""

import triton
import triton.language as tl

from phi.kernels.gpu import loop_spec
from phi.kernels.gpu.loops.conversions import load_scalars
from phi.kernels.gpu.loops.draws import draw_tile
from phi.kernels.gpu.loops.tile_addresses import STILL, access_of, inside, load_tile, store_tile

_TILES, _TASKS = tl.constexpr(1), tl.constexpr(2)  # of an axis


@triton.jit
def tile_loop(
    elements: tl.tuple,
    cells: tl.tuple,
    outputs: tl.tuple,
    cell_outputs: tl.tuple,
    numbers: tl.tuple,
    geometry: tl.tuple,
    functor: tl.constexpr,
    nest: tl.constexpr,
) -> None:
    """Its arguments are like the flat loop's, but `cell_outputs` must be empty."""
    axes, task_strides, steps = geometry
    block = tl.program_id(0)
    if nest.wide:
        block = block.to(tl.int64)
    row_and_layer = block // axes[0][_TASKS]
    task = (block % axes[0][_TASKS], row_and_layer % axes[1][_TASKS], row_and_layer // axes[1][_TASKS])
    scalars = load_scalars(cells, numbers)
    own: tl.tuple = ()
    totals: tl.tuple = ()
    for i in tl.static_range(len(outputs)):
        if _sum_type(nest, i) is None:
            own += (outputs[i],)
        else:
            own += (outputs[i] + _task_offset(task, task_strides[i], access_of(nest, len(elements) + i).vector),)
        if _is_carried(nest, i):
            totals += (tl.full((nest.height, nest.width), 0, _sum_type(nest, i)),)
        else:
            totals += (tl.full((), 0, tl.int32),)

    if nest.along < 0:
        _run_tile(elements, scalars, own, totals, axes, task, functor, nest)
    else:
        tile = task[nest.along] * steps
        end = tl.minimum(tile + steps, axes[nest.along][_TILES])
        while tile < end:
            totals = _run_tile(elements, scalars, own, totals, axes, _moved(task, tile, nest.along), functor, nest)
            tile += 1
        for i in tl.static_range(len(outputs)):
            if _is_carried(nest, i):
                _store_sums(own[i], totals[i], axes, task, len(elements) + i, nest)


@triton.jit
def _run_tile(
    elements: tl.tuple,
    scalars: tl.tuple,
    outputs: tl.tuple,
    totals: tl.tuple,
    axes: tl.tuple,
    at: tl.tuple,
    functor: tl.constexpr,
    nest: tl.constexpr,
) -> tl.tuple:
    skip, results = _compute(elements, scalars, axes, at, functor, nest)
    updated: tl.tuple = ()
    for i in tl.static_range(len(outputs)):
        if _sum_type(nest, i) is None:
            if not skip:
                store_tile(outputs[i], results[i], axes, at, len(elements) + i, nest)
            updated += (totals[i],)
        elif _is_carried(nest, i):
            updated += (totals[i] + _terms(results[i], axes, at, i, nest),)
        else:
            _store_sums(outputs[i], _terms(results[i], axes, at, i, nest), axes, at, len(elements) + i, nest)
            updated += (totals[i],)
    return updated


@triton.jit
def _compute(
    elements: tl.tuple, scalars: tl.tuple, axes: tl.tuple, at: tl.tuple, functor: tl.constexpr, nest: tl.constexpr
) -> tl.tuple:
    inputs: tl.tuple = ()
    for i in tl.static_range(len(elements)):
        if access_of(nest, i).drawn:
            inputs += (draw_tile(elements[i], axes, at, i, nest),)
        else:
            inputs += (load_tile(elements[i], axes, at, i, nest),)
    skip, results = functor(inputs + scalars)
    whole: tl.tuple = ()
    for i in tl.static_range(len(results)):
        whole += (tl.broadcast_to(results[i], (nest.height, nest.width)),)
    return skip, whole


@triton.jit
def _terms(values: tl.tensor, axes: tl.tuple, at: tl.tuple, output: tl.constexpr, nest: tl.constexpr) -> tl.tensor:
    return tl.where(inside(axes, at, nest), values.to(_sum_type(nest, output)), 0)


@triton.jit
def _store_sums(
    output: tl.tensor, terms: tl.tensor, axes: tl.tuple, at: tl.tuple, stream: tl.constexpr, nest: tl.constexpr
) -> None:
    if access_of(nest, stream).columns == STILL:
        terms = tl.sum(terms, 1, keep_dims=True)
    if access_of(nest, stream).rows == STILL:
        terms = tl.sum(terms, 0, keep_dims=True)
    store_tile(output, terms, axes, at, stream, nest)


@triton.jit
def _task_offset(task: tl.tuple, strides: tl.tuple, vector: tl.constexpr) -> tl.tensor:
    return (task[0] * strides[0] + task[1] * strides[1] + task[2] * strides[2]) // vector * vector


@triton.jit
def _moved(at: tl.tuple, tile: tl.tensor, axis: tl.constexpr) -> tl.tuple:
    return tile if axis == 0 else at[0], tile if axis == 1 else at[1], tile if axis == 2 else at[2]


@triton.constexpr_function
def _is_carried(nest: loop_spec.Nest, output: int) -> bool:
    """Whether it is summed along the task's axis, and so stays in registers until the last tile."""
    access = nest.writes[output]
    return nest.along >= 0 and bool((access.columns, access.rows, access.layers)[nest.along] == STILL)


@triton.constexpr_function
def _sum_type(nest: loop_spec.Nest, output: int) -> tl.dtype | None:
    return getattr(tl, nest.sum_types[output], None)
