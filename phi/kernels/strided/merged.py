"""The kernels of the merged ops, for both backends."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.core.allocation import allocator
from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.meta import TensorMeta
from phi.functor import Functor
from phi.kernels.buckets import Bucket, BucketLaunch, Finish, buckets_of
from phi.kernels.cpu import list_launch as cpu_lists
from phi.kernels.cpu.isa import INSTRUCTION_SETS, InstructionSet, can_use
from phi.kernels.cpu.optimizers import FLUSH
from phi.kernels.cpu.pool import priority_of
from phi.kernels.functor_call import named
from phi.kernels.gpu import list_launch as gpu_lists
from phi.kernels.gpu.functor_kernel import PRIORITY, triton_is_installed
from phi.kernels.strided.optimizers import ON_VIEWS
from phi.kernels.variant import DENSE, Variant
from phi.ops import MERGED_OPTIMIZERS
from phi.ops.merged import norm_meta
from phi.ops.merged_math import squares
from phi.registry.kernel import Arg
from phi.registry.prepared import Addresses, Binding, ListLaunch, Slot
from phi.registry.table import find_op


class Backend(NamedTuple):
    bucket: Callable[[Bucket], BucketLaunch]
    finish: Callable[[int, TensorMeta], Finish]


def _prepare_norm(functor: Functor, backend: Backend, binding: Binding) -> ListLaunch:
    if not binding.outputs:
        return lambda *_: None
    buckets = buckets_of(functor, binding, DataType.FLOAT64)  # which holds the square of any float32
    launches, out = list(map(backend.bucket, buckets)), binding.outputs["out"]
    finish = backend.finish(sum(each.partial_sums for each in launches), out.meta)

    def launch(tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> None:
        sums = [each(tensors, addresses, numbers) for each in launches]
        finish(sums[0] if len(sums) == 1 else torch.cat(sums), tensors[out.position])

    return launch


def _prepare_step(functor: Functor, backend: Backend, binding: Binding) -> ListLaunch:
    has_norm = binding.inputs.get("grad_norm") or "grad_norm" in binding.numbers
    clips = binding.inputs.get("max_grad_norm") or "max_grad_norm" in binding.numbers
    if not has_norm and (clips or binding.attributes["skip_nonfinite"]):
        return _with_own_norm(functor, backend, binding)
    writes = any(name.endswith("_out") for name in binding.lists)
    launches = list(map(backend.bucket, buckets_of(functor, binding))) if writes else []

    def launch(tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> None:
        for each in launches:
            each(tensors, addresses, numbers)

    return launch


def _with_own_norm(functor: Functor, backend: Backend, binding: Binding) -> ListLaunch:
    """The norm of the call's grads goes after its tensors."""
    norm = Slot(-1, norm_meta(binding.lists["grad"].metas, binding.lead))
    grads = {"x": binding.lists["grad"]}
    measure = _prepare_norm(squares, backend, replace(binding, lists=grads, outputs={"out": norm}))
    step = _prepare_step(functor, backend, replace(binding, inputs={**binding.inputs, "grad_norm": norm}, outputs={}))
    wanted, allocate = binding.outputs.get("grad_norm_out"), allocator(norm.meta)

    def launch(tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> None:
        memory = tensors[wanted.position] if wanted else allocate()
        tensors, addresses = [*tensors, memory], np.append(addresses, memory.data_ptr())
        measure(tensors, addresses, numbers)
        step(tensors, addresses, numbers)

    return launch


def _on_cpu(isa: InstructionSet | None) -> Backend:
    return Backend(
        lambda each: cpu_lists.ListLaunch(each, isa, None if each.summed else FLUSH), cpu_lists.prepare_finish
    )


_ON_GPU = Backend(lambda bucket: gpu_lists.ListLaunch(bucket).loaded(), gpu_lists.prepare_finish)


def _register(op: str, functor: Functor, prepare: Callable[..., ListLaunch], variant: Variant) -> None:
    def register(suffix: str, loops: Backend, usable: Callable[[], bool | str], **options: Any) -> None:
        kernel = named(variant.name(op, suffix), functor, partial(prepare, functor, loops))
        variant.add(op, kernel, usable, dtypes=FLOAT_TYPES, **options)

    register("reference", _on_cpu(None), lambda: True, backend="CPU", priority=priority_of(None))
    for isa in INSTRUCTION_SETS:
        register(isa.name, _on_cpu(isa), partial(can_use, isa), backend="CPU", priority=priority_of(isa))
    anywhere = {name: Arg(backend="ALL_BACKEND") for name, spec in find_op(op).inputs.items() if not spec.many}
    register("triton", _ON_GPU, triton_is_installed, backend="GPU", priority=PRIORITY, inputs=anywhere)


for _variant in (DENSE, ON_VIEWS):
    _register("merged_norm", squares, _prepare_norm, _variant)
    for _op, _functor in MERGED_OPTIMIZERS.items():
        _register(_op, _functor, _prepare_step, _variant)
