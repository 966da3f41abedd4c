"""Let a loop be launched while the kernel before it ends, which saves about 1 µs from sm_90 on.

This is CUDA's programmatic dependent launch. Each loop first waits until that kernel's writes are visible, so the
stream's order holds. A profiler may show the two kernels overlapping.
"""

import triton
import triton.language as tl

NEVER, WAITS, LEADS = range(3)
_WAITS, _LEADS = tl.constexpr(WAITS), tl.constexpr(LEADS)


@triton.jit
def await_turn(overlap: tl.constexpr) -> None:
    """Only a loop that another of the same call follows lets it start early: a stranger's kernel might not wait."""
    if overlap >= _WAITS:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
    if overlap == _LEADS:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
