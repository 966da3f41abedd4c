"""The flat loop: any functor over tensors that lie in memory in the same order, with no gaps."""

import triton
import triton.language as tl

from phi.kernels.gpu.loops.conversions import load, load_scalars, store
from phi.kernels.gpu.loops.overlap import await_turn


@triton.jit
def flat_loop(
    elements: tl.tuple,
    cells: tl.tuple,
    outputs: tl.tuple,
    cell_outputs: tl.tuple,
    numbers: tl.tuple,
    numel: tl.int64,
    functor: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """With `cell_outputs`, which may overwrite `cells`, launch one block only."""
    await_turn(overlap)
    start = tl.program_id(0).to(tl.int64) * block
    lanes = tl.arange(0, block)
    # A mask of unknown length would split every 16-byte access, so only the last block has one.
    if start + block <= numel:
        _run_block(elements, cells, outputs, cell_outputs, numbers, start, lanes, None, functor)
    else:
        mask = lanes < (numel - start).to(tl.int32)
        _run_block(elements, cells, outputs, cell_outputs, numbers, start, lanes, mask, functor)


@triton.jit
def _run_block(
    elements: tl.tuple,
    cells: tl.tuple,
    outputs: tl.tuple,
    cell_outputs: tl.tuple,
    numbers: tl.tuple,
    start: tl.tensor,
    lanes: tl.tensor,
    mask: tl.tensor,
    functor: tl.constexpr,
) -> None:
    inputs: tl.tuple = ()
    for i in tl.static_range(len(elements)):
        inputs += (load(elements[i] + start + lanes, mask),)
    skip, results = functor(inputs + load_scalars(cells, numbers))
    if not skip:
        for i in tl.static_range(len(outputs)):
            store(outputs[i] + start + lanes, results[i], mask)
    if len(cell_outputs) > 0:
        tl.debug_barrier()  # every warp has read the cells by now
        if not skip:
            for i in tl.static_range(len(cell_outputs)):
                store(cell_outputs[i], results[len(outputs) + i], None)
