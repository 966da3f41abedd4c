"""The instruction sets that code is generated for, and whether this process can use each."""

import functools
import threading
from collections.abc import Callable, Set
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from phi.core.flags import current_flags
from phi.core.support.locks import fork_safe_lock
from phi.registry.define.kernel import Unavailable
from phi.registry.observe.compiles import loading_a_compiler


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    features: tuple[str, ...]  # in LLVM's spelling: all that the code may use beyond its architecture's baseline


BASELINE = InstructionSet("baseline", 16, ())  # SSE2 on x86-64, NEON on aarch64
AVX2 = InstructionSet("avx2", 32, ("avx2", "fma", "f16c"))
AVX512 = InstructionSet("avx512", 64, ("avx512f", "avx512bw", "avx512dq", "avx512vl", *AVX2.features))
INSTRUCTION_SETS = (BASELINE, AVX2, AVX512)  # each is preferred to those before it

llvm_lock = fork_safe_lock()
_Result = TypeVar("_Result")


def with_llvm(work: Callable[[], _Result]) -> _Result:
    """Do `work` under the lock, which the caller must not hold, and where no signal's handler can interrupt it.

    An exception between two of llvmlite's lines can leave an object with two owners, and then it is freed twice.
    """
    if threading.current_thread() is not threading.main_thread():  # the only one that runs handlers
        with llvm_lock:
            return work()
    outcome: Future[_Result] = Future()

    def attempt() -> None:
        try:
            with llvm_lock:
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    helper = threading.Thread(target=attempt, name="phi compiler")
    try:
        helper.start()
    except RuntimeError:  # there are no new threads while Python exits
        attempt()
    else:
        outcome.exception()  # waits; an interrupted `join` may mark the thread as done, and Python would exit under it
        helper.join()
    return outcome.result()


def can_use(isa: InstructionSet) -> bool | str:
    """True, or a sentence that says why not."""
    cap = current_flags().cpu_isa
    names = [each.name for each in INSTRUCTION_SETS]
    if cap != "auto" and isa.name not in names[: ["off", *names].index(cap)]:
        return Unavailable(f"the flag cpu_isa is {cap}")
    return can_run(isa)


def can_run(isa: InstructionSet) -> bool | str:
    """The same, whatever the flags say."""
    features = host_features()
    if isinstance(features, str):
        return Unavailable(features)
    missing = [feature for feature in isa.features if feature not in features]
    return Unavailable(f"this CPU lacks {', '.join(missing)}") if missing else True


def confuses_addresses() -> bool:
    """Whether this is an Intel CPU, where a load may wait for a store that only shares its low address bits.

    Tensors of whole MiB that were allocated in a row lie just so, and then each step of a loop waits for the last.
    """
    features = host_features()
    return not isinstance(features, str) and "sse2" in features and "sse4a" not in features


@functools.cache
def host_features() -> Set[str] | str:
    """What the CPU has and the operating system allows, or a sentence that says why no code can be generated."""

    def start() -> Set[str]:
        from phi.kernels.cpu.jit import llvm

        return llvm.start()

    try:
        with loading_a_compiler():
            return with_llvm(start)
    except MemoryError:
        raise  # so that the answer is not kept
    except Exception as error:  # a missing, broken or outdated llvmlite can fail in any way
        return f"LLVM cannot be used: {type(error).__name__}: {error}"
