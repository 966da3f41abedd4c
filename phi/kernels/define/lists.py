"""Register the kernels of an op over lists, for both backends."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from phi.compiler.blocks import is_per_block
from phi.compiler.graph import Graph
from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.meta import TensorMeta
from phi.functor import Functor
from phi.kernels.cpu.generated import FlushRule
from phi.kernels.cpu.isa import INSTRUCTION_SETS, InstructionSet, can_use
from phi.kernels.cpu.lists import launch as cpu_lists
from phi.kernels.define.optimizers import ON_VIEWS, ROW_MAJOR
from phi.kernels.define.variant import GPU_PRIORITY, Variant, priority_of
from phi.kernels.gpu.functor_kernel import triton_is_installed
from phi.kernels.gpu.lists import launch as gpu_lists
from phi.kernels.lowering.buckets import Bucket, BucketLaunch, Finish, buckets_of
from phi.kernels.lowering.functor_call import named
from phi.kernels.lowering.lazy_rows import with_absent_rows_kept
from phi.registry.define.kernel import Arg
from phi.registry.define.prepared import Addresses, Binding, ListLaunch
from phi.registry.define.table import find_op


class ListLoops(NamedTuple):
    bucket: Callable[[Bucket], BucketLaunch]
    finish: Callable[[Graph, int, TensorMeta], Finish]


def prepare_reduction(functor: Functor, loops: ListLoops, binding: Binding) -> ListLaunch:
    if not binding.outputs:
        return lambda *_: None
    buckets = buckets_of(functor, binding, DataType.FLOAT64)  # which holds the square of any float32
    launches, out = list(map(loops.bucket, buckets)), binding.outputs["out"]
    assert buckets[0].finish is not None
    finish = loops.finish(buckets[0].finish, sum(each.partial_sums for each in launches), out.meta)

    def launch(tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> None:
        sums = [each(tensors, addresses, numbers) for each in launches]
        finish(sums[0] if len(sums) == 1 else torch.cat(sums), tensors[out.position])

    return launch


def _on_cpu(isa: InstructionSet | None, flush: FlushRule | None) -> ListLoops:
    return ListLoops(
        lambda each: cpu_lists.BucketLoops(each, isa, None if each.summed else flush), cpu_lists.prepare_finish
    )


_ON_GPU = ListLoops(lambda bucket: gpu_lists.BucketLoops(bucket).loaded(), gpu_lists.prepare_finish)


def prepare_members(
    functor: Functor, loops: ListLoops, binding: Binding, only: Sequence[int] | None = None
) -> ListLaunch:
    """For a functor whose outputs are lists. It runs at all indices, or `only` at some."""
    if not any(name.endswith("out") for name in binding.lists):
        return lambda *_: None
    launches: list[Any] = list(map(loops.bucket, buckets_of(functor, binding, only=only)))

    def launch(tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> None:
        for each in launches:
            each(tensors, addresses, numbers)

    return with_absent_rows_kept(binding, launch if launches[1:] else launches[0])


def _has_no_scales(**arguments: Any) -> bool | str:
    has_some = any(is_per_block(name) and isinstance(given, list) for name, given in arguments.items())
    return not has_some or "the blocks of 8-bit moments are in row-major order"


def register_over_lists(
    op: str,
    functor: Functor,
    prepare: Callable[[Functor, ListLoops, Binding], ListLaunch],
    flush: FlushRule | None = None,
) -> None:
    def register(
        variant: Variant, suffix: str, loops: ListLoops, usable: Callable[[], bool | str], **options: Any
    ) -> None:
        kernel = named(
            variant.name(op, suffix), functor, partial(prepare, functor, loops), reads_rows=variant.reads_rows
        )
        variant.add(op, kernel, usable, dtypes=FLOAT_TYPES, **options)

    anywhere = {name: Arg(backend="ALL_BACKEND") for name, spec in find_op(op).inputs.items() if not spec.many}
    for variant in (ROW_MAJOR, replace(ON_VIEWS, conditions=(*ON_VIEWS.conditions, _has_no_scales))):
        register(variant, "reference", _on_cpu(None, flush), lambda: True, backend="CPU", priority=priority_of(None))
        for isa in INSTRUCTION_SETS:
            register(
                variant, isa.name, _on_cpu(isa, flush), partial(can_use, isa), backend="CPU", priority=priority_of(isa)
            )
        register(variant, "triton", _ON_GPU, triton_is_installed, backend="GPU", priority=GPU_PRIORITY, inputs=anywhere)
