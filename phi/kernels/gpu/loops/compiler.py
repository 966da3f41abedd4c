"""Compile a loop with every specialisation spelled out, for this GPU or for any other."""

from typing import Any

from phi.core.dtype import DataType
from phi.kernels.gpu.lists.spec import Elements, LazyRows, Members, MemberTotals, Ranks, Total
from phi.kernels.gpu.loop_spec import LoopSpec, Nest
from phi.kernels.gpu.loops.device_function import device_function
from phi.kernels.gpu.loops.flat import flat_loop
from phi.kernels.gpu.loops.lists.elements import element_loop
from phi.kernels.gpu.loops.lists.lazy_rows import lazy_row_loop, rank_loop
from phi.kernels.gpu.loops.lists.members import member_loop
from phi.kernels.gpu.loops.lists.totals import member_total_loop, total_loop
from phi.kernels.gpu.loops.overlap import LEADS, NEVER, WAITS
from phi.kernels.gpu.loops.rows.loop import row_loop
from phi.kernels.gpu.loops.tiles import tile_loop
from phi.kernels.gpu.loops.triton_internals import can_overlap, compile_kernel, current_target, has_ptx
from phi.kernels.gpu.rows.spec import Rows

_POINTEE = {
    DataType.BOOL: "i1",
    DataType.FLOAT16: "fp16",
    DataType.BFLOAT16: "bf16",
    DataType.FLOAT32: "fp32",
    DataType.FLOAT64: "fp64",
    **{dtype: f"{dtype[0]}{8 * dtype.itemsize}" for dtype in DataType if dtype.is_integer},
}


def loop_of(spec: LoopSpec, has_ptx: bool = False) -> Any:
    """All take the pointer groups, the numbers, their integers, the functor, their shape and how they overlap."""
    if isinstance(spec.shape, Rows):
        return row_loop(spec.program, spec.inputs, spec.shape, has_ptx)
    loops = {int: flat_loop, Nest: tile_loop, Members: member_loop, Elements: element_loop, Total: total_loop}
    return (loops | {MemberTotals: member_total_loop, Ranks: rank_loop, LazyRows: lazy_row_loop})[type(spec.shape)]


def functor_of(spec: LoopSpec, has_ptx: bool = False) -> Any:
    """A loop over rows is printed around its functors."""
    return 0 if isinstance(spec.shape, Rows) else device_function(spec.program, spec.inputs, has_ptx)


def compile_loop(spec: LoopSpec, target: Any = None) -> Any:
    target = target or current_target()
    pointers = (tuple(f"*{_POINTEE[dtype]}" for dtype in dtypes) for dtypes in spec.pointer_groups.values())
    types = (*pointers, ("fp64",) * spec.numbers, spec.geometry)
    alignments = dict.fromkeys(spec.vectorized if spec.alignment > 1 else (), spec.alignment)
    loop, functor = loop_of(spec, has_ptx(target)), functor_of(spec, has_ptx(target))
    overlap = NEVER if not can_overlap(target) else LEADS if spec.leads else WAITS
    return compile_kernel(loop, types, (functor, spec.shape, overlap), alignments, spec.warps, target, spec.registers)
