"""How a merged step runs: first the norm of its grads, if it needs one and is given none."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from phi.core.memory.allocation import allocator
from phi.functor.tracing import Functor
from phi.kernels.define.lists import ListLoops, prepare_reduction
from phi.ops.merged.norm import norm_math, norm_meta
from phi.registry.define.prepared import Addresses, Binding, ListLaunch, Slot

Prepare = Callable[[Functor, ListLoops, Binding], ListLaunch]


def prepare_step(prepare: Prepare, functor: Functor, loops: ListLoops, binding: Binding) -> ListLaunch:
    has_norm = binding.inputs.get("grad_norm") or "grad_norm" in binding.numbers
    clips = binding.inputs.get("max_grad_norm") or "max_grad_norm" in binding.numbers
    if not has_norm and (clips or binding.attributes["skip_nonfinite"]):
        return _with_own_norm(prepare, functor, loops, binding)
    return prepare(functor, loops, binding)


def _with_own_norm(prepare: Prepare, functor: Functor, loops: ListLoops, binding: Binding) -> ListLaunch:
    """The norm of the call's grads goes after its tensors."""
    norm = Slot(-1, norm_meta(binding.lists["grad"].metas, binding.lead))
    grads = {"x": binding.lists["grad"]}
    measure = prepare_reduction(norm_math, loops, replace(binding, lists=grads, outputs={"out": norm}))
    step = prepare(functor, loops, replace(binding, inputs={**binding.inputs, "grad_norm": norm}, outputs={}))
    wanted, allocate = binding.outputs.get("grad_norm_out"), allocator(norm.meta)

    def launch(tensors: Sequence[torch.Tensor], addresses: Addresses, numbers: tuple[Any, ...]) -> None:
        memory = tensors[wanted.position] if wanted else allocate()
        tensors, addresses = [*tensors, memory], np.append(addresses, memory.data_ptr())
        measure(tensors, addresses, numbers)
        step(tensors, addresses, numbers)

    return launch
