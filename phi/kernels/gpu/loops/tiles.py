"""The tile loop: any functor over any views, with each output summed over the axes that it lacks.

Sizes and strides are arguments. A binary is specialised on the tile, on the number of dimensions of each axis, and on
how each tensor is reached. A task of several tiles loads a broadcast row only once.
"""

import triton
import triton.language as tl

from phi.kernels.gpu import loop_spec
from phi.kernels.gpu.loops.conversions import load_scalars
from phi.kernels.gpu.loops.draws import draw_tile
from phi.kernels.gpu.loops.overlap import await_turn
from phi.kernels.gpu.loops.tile_addresses import STILL, access_of, inside, load_tile, quotient, store_tile

_TILES, _TASKS, _DIMS = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)  # of an axis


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
    overlap: tl.constexpr,
) -> None:
    """Its arguments are like the flat loop's, but `cell_outputs` must be empty."""
    await_turn(overlap)
    axes, task_strides, steps = geometry
    block = tl.program_id(0)
    if nest.wide:
        block = block.to(tl.int64)
    task = _task_of(block, axes, nest)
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

    fixed = _load_inputs(elements, axes, task, nest, True)
    if nest.along < 0:
        _run_tile(
            fixed, _load_inputs(elements, axes, task, nest, False), scalars, own, totals, axes, task, functor, nest
        )
    else:
        tile = task[nest.along] * steps
        end = tl.minimum(tile + steps, axes[nest.along][_TILES])
        if nest.loads_ahead:  # left alone, the assembler puts each load just before its use
            loaded = _load_inputs(elements, axes, _moved(task, tile, nest.along), nest, False)
            while tile < end:
                ahead = tl.where(tile + 1 < end, tile + 1, axes[nest.along][_TILES])  # which is all masked
                following = _load_inputs(elements, axes, _moved(task, ahead, nest.along), nest, False)
                totals = _run_tile(
                    fixed, loaded, scalars, own, totals, axes, _moved(task, tile, nest.along), functor, nest
                )
                loaded = following
                tile += 1
        else:
            while tile < end:
                at = _moved(task, tile, nest.along)
                totals = _run_tile(
                    fixed, _load_inputs(elements, axes, at, nest, False), scalars, own, totals, axes, at, functor, nest
                )
                tile += 1
        for i in tl.static_range(len(outputs)):
            if _is_carried(nest, i):
                _store_sums(own[i], totals[i], axes, task, len(elements) + i, nest)


@triton.jit
def _task_of(block: tl.tensor, axes: tl.tuple, nest: tl.constexpr) -> tl.tuple:
    """Its index on each axis."""
    task: tl.tuple = ()
    for axis in tl.static_range(2):
        if len(axes[axis + 1][_DIMS]) + len(axes[2][_DIMS]) > 0:
            rest = quotient(block, axes[axis][_TASKS], nest.wide)
            task += (block - rest * axes[axis][_TASKS][0],)
            block = rest
        else:
            task += (block,)
            block *= 0
    return task[0], task[1], block


@triton.jit
def _load_inputs(elements: tl.tuple, axes: tl.tuple, at: tl.tuple, nest: tl.constexpr, fixed: tl.constexpr) -> tl.tuple:
    """Those that are `fixed` throughout a task, or the others; with 0 for the rest. Draws have a fixed seed."""
    # Triton computes in the layout of the last load. Were that a transposed one, all else would be transposed twice.
    transposed: tl.tuple = ()
    for i in tl.static_range(len(elements)):
        if _is_fixed(nest, i) == fixed and access_of(nest, i).transposed and not access_of(nest, i).drawn:
            transposed += (load_tile(elements[i], axes, at, i, nest),)
        else:
            transposed += (tl.full((), 0, tl.int32),)
    inputs: tl.tuple = ()
    for i in tl.static_range(len(elements)):
        if _is_fixed(nest, i) != fixed:
            inputs += (tl.full((), 0, tl.int32),)
        elif access_of(nest, i).drawn:
            inputs += ((tl.load(elements[i]), tl.load(elements[i] + 1)),)
        elif access_of(nest, i).transposed:
            inputs += (transposed[i],)
        else:
            inputs += (load_tile(elements[i], axes, at, i, nest),)
    return inputs


@triton.jit
def _run_tile(
    fixed: tl.tuple,
    loaded: tl.tuple,
    scalars: tl.tuple,
    outputs: tl.tuple,
    totals: tl.tuple,
    axes: tl.tuple,
    at: tl.tuple,
    functor: tl.constexpr,
    nest: tl.constexpr,
) -> tl.tuple:
    skip, results = _compute(fixed, loaded, scalars, axes, at, functor, nest)
    updated: tl.tuple = ()
    for i in tl.static_range(len(outputs)):
        if _sum_type(nest, i) is None:
            if not skip:
                store_tile(outputs[i], results[i], axes, at, len(loaded) + i, nest)
            updated += (totals[i],)
        elif _is_carried(nest, i):
            updated += (totals[i] + _terms(results[i], axes, at, i, nest),)
        else:
            _store_sums(outputs[i], _terms(results[i], axes, at, i, nest), axes, at, len(loaded) + i, nest)
            updated += (totals[i],)
    return updated


@triton.jit
def _compute(
    fixed: tl.tuple,
    loaded: tl.tuple,
    scalars: tl.tuple,
    axes: tl.tuple,
    at: tl.tuple,
    functor: tl.constexpr,
    nest: tl.constexpr,
) -> tl.tuple:
    inputs: tl.tuple = ()
    for i in tl.static_range(len(loaded)):
        if access_of(nest, i).drawn:
            inputs += (draw_tile(fixed[i][0], fixed[i][1], axes, at, i, nest),)
        else:
            inputs += (fixed[i] if _is_fixed(nest, i) else loaded[i],)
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
def _is_fixed(nest: loop_spec.Nest, stream: int) -> bool:
    return bool(nest.reads[stream].drawn) or nest.stays(nest.reads[stream])


@triton.constexpr_function
def _is_carried(nest: loop_spec.Nest, output: int) -> bool:
    """Whether it is summed along the task's axis, and so stays in registers until the last tile."""
    return nest.stays(nest.writes[output])


@triton.constexpr_function
def _sum_type(nest: loop_spec.Nest, output: int) -> tl.dtype | None:
    return getattr(tl, nest.sum_types[output], None)
