"""`@phi.optimizer`: a whole optimizer from the function that steps one element."""

import inspect
from collections.abc import Callable
from typing import Any, overload

import torch

from phi.core.errors import InvalidArgumentError, naming
from phi.kernels.define.from_function import Function
from phi.optim.base import MergedOptimizer
from phi.optim.define.list_op import Ops, register_rule
from phi.optim.define.rule import Rule, Sparse
from phi.optim.options import OWN_ARGUMENTS, TORCHS_SWITCHES
from phi.registry.define.schema import REQUIRED
from phi.registry.define.source import name_of
from phi.registry.define.table import all_or_nothing

_Parameter = inspect.Parameter


@overload
def optimizer(function: Function, /) -> Any: ...
@overload
def optimizer(
    *,
    like: type[torch.optim.Optimizer] | None = None,
    sparse: Sparse = False,
    on_matrices: Callable[..., torch.Tensor] | None = None,
    op: str | Callable[[Rule], Ops] | None = None,
    replace: bool = False,
    yields: bool = False,
) -> Callable[[Function], Any]: ...
def optimizer(
    function: Function | None = None,
    /,
    *,
    like: type[torch.optim.Optimizer] | None = None,
    sparse: Sparse = False,
    on_matrices: Callable[..., torch.Tensor] | None = None,
    op: str | Callable[[Rule], Ops] | None = None,
    replace: bool = False,
    yields: bool = False,
) -> Any:
    """Make a subclass of `torch.optim.Optimizer`, with all options of `phi.optim.AdamW`, from one element's update.

    The function takes `param` and `grad`, then its state, and `step` if it wants the count. Its keyword-only parameters
    are the groups' options. It returns the new param and state by name.

        @phi.optimizer
        def Heavy(param, grad, velocity, *, lr=0.01, momentum=0.9):
            velocity = momentum * velocity + grad
            return {"param": param - lr * velocity, "velocity": velocity}

    The class derives from the one that it is `like`, and takes its arguments. With `sparse=True` it takes sparse grads
    and `lazy_mode`. `on_matrices` is a torch function that the rule's `matrix` hands a value through. The steps are
    calls of the `op`, by default "merged_" and the name in lower case; `replace` and `yields` are as for `register_op`.
    """

    def decorate(function: Function) -> type[MergedOptimizer]:
        name = name_of(function)
        with naming(f"optimizer {name}"), all_or_nothing():
            if like is not None and not (isinstance(like, type) and issubclass(like, torch.optim.Optimizer)):
                raise InvalidArgumentError(f"like is {like!r:.100}; expected a subclass of torch.optim.Optimizer")
            if not (sparse in (False, True, "only") or callable(sparse)):
                raise InvalidArgumentError(f'sparse is {sparse!r:.100}; expected True, False, "only" or a function')
            rule = Rule(function, like, sparse, on_matrices)
            if like and (lacked := rule.options.keys() - {"maximize", *inspect.signature(like).parameters}):
                raise InvalidArgumentError(f"{like.__name__} has no argument {min(lacked)}")
            if callable(op):
                rule.op_for = op(rule)
            else:
                own = register_rule(op or f"merged_{name.lower().strip('_')}", rule, replace=replace, yields=yields)
                rule.op_for = lambda _: own
        members = {key: getattr(function, key) for key in ("__module__", "__qualname__", "__doc__")}
        members |= {"_rule": rule, "__init__": constructor(rule, like)}
        return type(name, (MergedOptimizer, like) if like else (MergedOptimizer,), members)

    return decorate if function is None else decorate(function)


def constructor(rule: Rule, like: type[torch.optim.Optimizer] | None) -> Any:
    """It takes the arguments of the class that it is `like`, or else the rule's options; and then phi's."""
    if like is None:
        options = (x for x in rule.options.items() if x[0] != "maximize")
        first = [_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
        for name, option in sorted(options, key=lambda each: each[1].default is not REQUIRED):
            first.append(_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD, default=option.default))
    else:
        first = list(inspect.signature(like.__init__).parameters.values())
    taken = [each.name for each in first[2:]]
    further = TORCHS_SWITCHES | {"maximize": rule.options["maximize"].default} | OWN_ARGUMENTS
    further |= {"lazy_mode": False} if rule.sparse is True else {}
    last = [_Parameter(name, _Parameter.KEYWORD_ONLY, default=x) for name, x in further.items() if name not in taken]
    signature = inspect.Signature([*first, *last])

    def __init__(self: MergedOptimizer, *by_position: Any, **by_name: Any) -> None:
        try:
            (bound := signature.bind(self, *by_position, **by_name)).apply_defaults()
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}() {error}") from None
        given = dict(list(bound.arguments.items())[2:])
        params, theirs = list(bound.arguments.values())[1], {name: given.pop(name) for name in taken}
        if like is None:
            theirs |= {name: given.pop(name) for name in ("maximize", "capturable")}
            torch.optim.Optimizer.__init__(self, params, theirs)
        else:
            self._set_up_as(like, params, theirs)
        self._take_options(given)

    __init__.__dict__["__signature__"] = signature
    return __init__
