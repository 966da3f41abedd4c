"""What may make a step other than its user expects, though it is not wrong to ask for."""

from collections.abc import Iterator, Sequence

import torch

from phi.optim.ranks import IN_DOUBT, Spread
from phi.optim.step.replay import BatchCall
from phi.registry.define.prepared import prepared
from phi.registry.define.source import is_built_in
from phi.registry.define.table import registered


def cautions(optimizer: torch.optim.Optimizer, calls: Sequence[BatchCall], spread: Spread | None) -> Iterator[str]:
    if spread is not None and spread.is_in_doubt:
        yield IN_DOUBT
    kernels = {op.name: each for op, each in registered().items() if is_built_in(op.source)}
    for call in calls:
        keys = set(call.batch.keys.values()).intersection(call.batch.cohort.rule.second_moments)
        if any(optimizer.state[x][key].dtype.to_real() is torch.float16 for x in call.batch.params for key in keys):
            yield (
                "keeps float16 moments, in which the square of a grad below 0.005 vanishes and the steps then grow "
                "far too large. Pass master_weights=True, or moment_dtype=torch.float32"
            )
        ran = call.whole.executor.plan.kernel
        if ran is not None and is_built_in(ran.source):
            single = ran.op.removeprefix("merged_")
            if not all(is_built_in(kernel.source) for kernel in kernels.get(single, ())):
                yield f"calls the op {ran.op}, so your kernel for {single} does not run. Register one for {ran.op}"
        usual = call.batch.cohort.rule.op_for(call.batch.cohort.settings)
        if usual is not call.batch.op and not all(isinstance(x.function, prepared) for x in usual.definition.kernels):
            yield f"keeps state in a small form, for which your kernel for {usual.op.name} does not run"
