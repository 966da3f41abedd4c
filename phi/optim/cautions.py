"""What may make a step other than its user expects, though it is not wrong to ask for."""

from collections.abc import Iterator, Sequence

import torch

from phi.optim.ranks import Spread
from phi.optim.replay import BatchCall
from phi.registry.define.source import is_built_in
from phi.registry.define.table import registered


def cautions(optimizer: torch.optim.Optimizer, calls: Sequence[BatchCall], spread: Spread | None) -> Iterator[str]:
    if spread is not None and spread.is_in_doubt:
        yield (
            "cannot tell whether other ranks hold other parts of this model, which the grads' norm would leave out. "
            "If so, pass their process group as norm_group. If they hold copies, as under DDP, pass norm_group=False"
        )
    kernels = {op.name: each for op, each in registered().items()}
    for call in calls:
        if any(optimizer.state[param]["exp_avg_sq"].dtype.to_real() is torch.float16 for param in call.batch.params):
            yield (
                "keeps float16 moments, in which the square of a grad below 0.005 vanishes and the steps then grow "
                "far too large. Pass master_weights=True, or moment_dtype=torch.float32"
            )
        ran = call.whole.executor.plan.kernel
        if ran is not None and is_built_in(ran.source):
            single = ran.op.removeprefix("merged_")
            if not all(is_built_in(kernel.source) for kernel in kernels.get(single, ())):
                yield f"calls the op {ran.op}, so your kernel for {single} does not run. Register one for {ran.op}"
