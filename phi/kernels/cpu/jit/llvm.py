"""Turn LLVM IR into machine code, for this process or as assembly for any target."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir

from phi.kernels.cpu.isa import BASELINE, InstructionSet
from phi.kernels.cpu.jit.arithmetic.expression import I64, define, stack_memory

_OLDEST_LLVM = 20
_OLDEST_CPUS = {"x86_64": "x86-64", "aarch64": "generic", "arm64": "generic"}
# Generated code may call these. LLVM ends the process if it cannot find one.
_C_LIBRARY = ("pow", "fma", "fmaf")
WITHOUT_THE_GIL = ctypes.CFUNCTYPE(None)


class Target(NamedTuple):
    isa: InstructionSet
    triple: str

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def has_half_conversions(self) -> bool:
        return not self.is_x86 or "f16c" in self.isa.features


def host_target(isa: InstructionSet) -> Target:
    return Target(isa, binding.get_process_triple())


def start() -> frozenset[str]:
    """Raise unless code can be generated and run here. Returns the CPU's features."""
    if binding.llvm_version_info[0] < _OLDEST_LLVM:
        raise RuntimeError(f"llvmlite has LLVM {binding.llvm_version_info[0]}, and phi needs {_OLDEST_LLVM} or later")
    target = host_target(BASELINE)
    if target.architecture not in _OLDEST_CPUS:
        raise RuntimeError(f"phi generates code for x86-64 and aarch64, not for {target.architecture}")
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.check_jit_execution()
    _try_a_function(target)  # which also opens the process's symbols
    if missing := [name for name in _C_LIBRARY if not binding.address_of_symbol(name)]:
        raise RuntimeError(f"the C library's {', '.join(missing)} cannot be found")
    return frozenset(name for name, present in binding.get_host_cpu_features().items() if present)


def _try_a_function(target: Target) -> None:
    """llvmlite's untyped pointers are still changing. After a fault here, the NumPy kernels stand in."""
    module, words = ir.Module(), (ctypes.c_int64 * 2)(41, 0)
    block = define(module, "probe")
    spare = stack_memory(block.builder, 8)
    spare.store(block.load(I64))
    block.at(8).store(spare.load(I64) + 1)
    block.builder.ret_void()
    load(module, "probe", target)(words)
    if list(words) != [41, 42]:
        raise RuntimeError("a generated function gives a wrong result")


def load(module: ir.Module, name: str, target: Target, kind: Any = WITHOUT_THE_GIL) -> Callable[[Any], None]:
    """The module's function `void name(ptr)`. It keeps its code alive."""
    with binding.create_context() as context, _parsed(module, target, context) as parsed:
        code = _compiling_machine(target).emit_object(parsed)
    engine = binding.create_mcjit_compiler(_parsed(ir.Module(), target), _machine(target))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function: Any = kind(engine.get_function_address(name))  # bytes need no declared type
    function.engine = engine
    return function  # type: ignore[no-any-return]


def assembly(module: ir.Module, target: Target) -> str:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return str(_machine(target).emit_assembly(_parsed(module, target)))


def _parsed(module: ir.Module, target: Target, context: Any = None) -> Any:
    """The IR is vector code already, so no optimizer runs on it: that saves time, and keeps it in its order."""
    parsed = binding.parse_assembly(str(module), context)
    parsed.triple = target.triple
    parsed.verify()
    return parsed


@functools.cache
def _compiling_machine(target: Target) -> Any:
    """One that has compiled anything keeps 800 KB of tables. So an engine's own machine only links."""
    return _machine(target)


def _machine(target: Target) -> Any:
    """Never the host's CPU by name, which could bring in features that a virtual machine has turned off."""
    features = ",".join(f"+{feature}" for feature in target.isa.features)
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=_OLDEST_CPUS[target.architecture], features=features, jit=True
    )
