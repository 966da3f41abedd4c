"""Adam's and RAdam's ops are declared in `phi/ops`, and spell their arguments as Paddle does."""

from collections.abc import Callable

from phi.kernels.define.optimizers import FLUSH
from phi.optim.define.functor import Arguments, functor_of
from phi.optim.define.list_op import ListOp, Ops, add_kernels
from phi.optim.define.rule import Rule
from phi.registry.define.op import Op

NAMES = {"exp_avg": "moment1", "exp_avg_sq": "moment2", "max_exp_avg_sq": "moment2_max", "lr": "learning_rate"}
NAMES |= {"betas_0": "beta1", "betas_1": "beta2", "eps": "epsilon", "weight_decay": "coeff"}


def paddle_ops(coupled: Op, decoupled: Op) -> Callable[[Rule], Ops]:
    """One for each kind of weight decay."""

    def register(rule: Rule) -> Ops:
        ops = {}
        for op in dict.fromkeys((coupled, decoupled)):
            add_kernels(op.name, rule, functor_of(rule, op.argument_names, NAMES, _adapted), FLUSH)
            ops[op] = ListOp(op, rule, NAMES)
        return lambda options: ops[decoupled if options["decoupled_weight_decay"] else coupled]

    return register


def _adapted(given: Arguments) -> Arguments:
    for name in ("betas_0", "betas_1"):
        if (tensor := given.get(f"{NAMES[name]}_tensor")) is not None:
            given[name] = tensor
    if "lr_ratio" in given:  # `merged_adamw`
        given |= {"lr": given["lr"] * given["lr_ratio"], "decoupled_weight_decay": True}
        given["weight_decay"] = given["weight_decay"] if given["with_decay"] else None
    return given
