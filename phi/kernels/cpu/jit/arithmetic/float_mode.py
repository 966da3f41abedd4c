"""Set a thread's floating-point mode for a stretch of generated code."""

from collections.abc import Iterator
from contextlib import contextmanager

from phi.kernels.cpu.jit.arithmetic.expression import I32, I64, VOID, Expr, call, constant, select, stack_memory
from phi.kernels.cpu.jit.llvm import Target

_MXCSR_IEEE = 0x1F80  # round to nearest, and trap on nothing
_MXCSR_FLUSH = 0x8040  # denormal results, and denormal operands
_FPCR_FLUSH = 1 << 24


@contextmanager
def float_mode(flush: Expr, target: Target) -> Iterator[None]:
    """IEEE arithmetic, with denormals as zeros if `flush`. The thread gets its own mode and status flags back.

    The whole mode is set, since a caller's `torch.set_flush_denormal` reaches only some of the threads. LLVM keeps
    loads and stores on their side of each switch, so what is computed inside must be loaded and stored inside.
    """
    builder = flush.builder
    if target.is_x86:
        saved, wanted = stack_memory(builder, 4), stack_memory(builder, 4)
        call(builder, "llvm.x86.sse.stmxcsr", VOID, saved)
        wanted.store(select(flush, constant(builder, I32, _MXCSR_IEEE | _MXCSR_FLUSH), _MXCSR_IEEE))
        call(builder, "llvm.x86.sse.ldmxcsr", VOID, wanted)
        yield
        call(builder, "llvm.x86.sse.ldmxcsr", VOID, saved)
    else:
        registers = {name: call(builder, f"llvm.aarch64.get.{name}", I64) for name in ("fpcr", "fpsr")}
        call(builder, "llvm.aarch64.set.fpcr", VOID, select(flush, constant(builder, I64, _FPCR_FLUSH), 0))
        yield
        for name, value in registers.items():
            call(builder, f"llvm.aarch64.set.{name}", VOID, value)
