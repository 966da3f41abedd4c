"""Register a functor's kernels for one layout, on each backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.layout import Layout
from phi.functor import Functor
from phi.kernels.cpu.generated import FlushRule, prepare_generated
from phi.kernels.cpu.isa import INSTRUCTION_SETS, InstructionSet, can_use
from phi.kernels.cpu.lists.lazy_rows import or_on_lazy_rows
from phi.kernels.cpu.reference import prepare_reference
from phi.kernels.cpu.rows.launch import prepare_generated_rows
from phi.kernels.cpu.rows.reference import prepare_row_reference
from phi.kernels.gpu.functor_kernel import prepare_functor, triton_is_installed
from phi.kernels.gpu.rows.launch import prepare_rows_on_gpu
from phi.kernels.lowering.functor_call import Align, Wrapper, named_kernel
from phi.registry.define.kernel import Condition, Overrides
from phi.registry.define.prepared import Aliases, Launch, prepared
from phi.registry.define.table import register_kernel


@dataclass(frozen=True)
class Variant:
    layout: Layout = Layout.ALL_LAYOUT
    view: Align | None = None
    conditions: tuple[Condition, ...] = ()  # each is given all of the call's metas and attributes
    reads_signs: bool = False
    aliases: Aliases | None = None
    wrapper: Wrapper | None = None
    draws: bool = False
    reads_rows: bool = False

    def register(
        self,
        op: str,
        functor: Functor,
        suffix: str,
        prepare: Callable[[Any], Launch],
        usable: Callable[[], bool | str] = lambda: True,
        **options: Any,
    ) -> None:
        name = self.name(op, suffix)
        kernel = named_kernel(
            name,
            functor,
            prepare,
            self.view,
            self.wrapper,
            reads_signs=self.reads_signs,
            aliases=self.aliases,
            draws=self.draws,
            reads_rows=self.reads_rows,
        )
        self.add(op, kernel, usable, **options)

    def name(self, op: str, suffix: str) -> str:
        return f"{op}_strided_{suffix}" if self.layout is Layout.STRIDED else f"{op}_{suffix}"

    def add(self, op: str, kernel: prepared, usable: Callable[[], bool | str], **options: Any) -> None:
        def when(**arguments: Any) -> bool | str:
            verdicts = (condition(**arguments) for condition in self.conditions)
            return next((verdict for verdict in verdicts if verdict is not True), None) or usable()

        register_kernel(op, layout=self.layout, when=when, **options)(kernel)


DENSE = Variant()


_REFERENCE_PRIORITY = -100
GPU_PRIORITY = -10


def priority_of(isa: InstructionSet | None) -> float:
    """Tenths above the reference, so that a user's kernel just above that is above these as well."""
    return _REFERENCE_PRIORITY if isa is None else _REFERENCE_PRIORITY + (1 + INSTRUCTION_SETS.index(isa)) / 10


def register_pool(
    op: str,
    functor: Functor,
    inputs: Overrides = None,
    flush: FlushRule | None = None,
    dtypes: Sequence[DataType] = FLOAT_TYPES,
    variant: Variant = DENSE,
) -> None:
    """The CPU's: a generated kernel for each instruction set, and the reference below them. `inputs` are overrides."""
    register = partial(variant.register, op, functor, backend="CPU", dtypes=dtypes)
    on_rows = functor.roles is not None
    reference = prepare_row_reference if on_rows else partial(or_on_lazy_rows, prepare_reference, None)
    register("reference", reference, priority=priority_of(None))
    for isa in INSTRUCTION_SETS:
        on_elements = partial(or_on_lazy_rows, partial(prepare_generated, isa=isa, flush=flush), isa)
        prepare = partial(prepare_generated_rows, isa=isa) if on_rows else on_elements
        register(isa.name, prepare, partial(can_use, isa), inputs=inputs, priority=priority_of(isa))


def register_triton(
    op: str, functor: Functor, dtypes: Sequence[DataType], variant: Variant, **overrides: Overrides
) -> None:
    options = {"backend": "GPU", "dtypes": dtypes, "priority": GPU_PRIORITY, **overrides}
    prepare = prepare_functor if functor.roles is None else prepare_rows_on_gpu
    variant.register(op, functor, "triton", prepare, triton_is_installed, **options)
