"""`@phi.optimizer`: a whole optimizer from the function that steps one element."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, overload

import torch

from phi.core.dtype import DataTypeLike
from phi.core.errors import InvalidArgumentError, naming
from phi.kernels.define.from_function import Function
from phi.optim.base import MergedOptimizer
from phi.optim.define.list_op import Ops, register_rule
from phi.optim.define.rule import Rule, Sparse
from phi.optim.options import OWN_ARGUMENTS, TORCHS_SWITCHES
from phi.optim.ranks import NormGroup
from phi.registry.define.schema import REQUIRED
from phi.registry.define.source import name_of
from phi.registry.define.table import all_or_nothing

_Parameter = inspect.Parameter
_TYPES: dict[str, Any] = {"max_grad_norm": float | None, "moment_dtype": DataTypeLike | None, "norm_group": NormGroup}
_TYPES |= {"master_weights": bool | Literal["compact"]}
_TYPES |= dict.fromkeys(("foreach", "fused"), bool | None)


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
    """Make a subclass of `torch.optim.Optimizer` from the update of one element. It has all of phi's shared options.

        @phi.optimizer
        def Heavy(param, grad, velocity, *, lr=0.01, momentum=0.9):
            velocity = momentum * velocity + grad
            return {"param": param - lr * velocity, "velocity": velocity}

    The function is the optimizer's rule. It takes `param` and `grad`, then its state, and `step` if it wants the count.
    Its keyword-only parameters are the options of a parameter group. It returns the new parameter and state by name.

    - `like`: a class of `torch.optim` to derive from. It supplies the arguments, their checks, and the defaults that
      the rule lacks. An argument that the rule does not read must keep its default.
    - `sparse`: with True the optimizer takes sparse gradients, and `lazy_mode`. With "only" it takes no dense ones, and
      is always lazy. It may also be a function of a group, which returns whether that group's steps are lazy.
    - `on_matrices`: a torch function of whole matrices, which the rule calls as `matrix(value)`.
    - `op`: the name of the op that takes the steps. By default it is "merged_" and the rule's name in lower case.
    - `replace`, `yields`: as for `register_op`. An optimizer keeps its rule even if another op takes that name.
    """

    def decorate(function: Function) -> type[MergedOptimizer]:
        name = name_of(function)
        with naming(f"optimizer {name}"), all_or_nothing():
            if like is not None and not (isinstance(like, type) and issubclass(like, torch.optim.Optimizer)):
                raise InvalidArgumentError(f"like is {like!r:.100}; expected a subclass of torch.optim.Optimizer")
            if like is not None and issubclass(like, MergedOptimizer):
                raise InvalidArgumentError(f"like is phi's {like.__name__}; give torch's, since all have phi's options")
            if not (sparse in (False, True, "only") or callable(sparse)):
                raise InvalidArgumentError(f'sparse is {sparse!r:.100}; expected True, False, "only" or a function')
            rule = Rule(function, like, sparse, on_matrices)
            if callable(op):
                rule.op_for = op(rule)
            else:
                own = register_rule(op or f"merged_{name.lower().strip('_')}", rule, replace=replace, yields=yields)
                rule.op_for = lambda _: own
        members = {key: getattr(function, key) for key in ("__module__", "__qualname__", "__doc__")}
        members |= {"_phi_rule": rule, "__init__": _constructor(rule, function.__qualname__)}
        return type(name, (MergedOptimizer, like) if like else (MergedOptimizer,), members)

    return decorate if function is None else decorate(function)


def signature_of(rule: Rule, like: type[torch.optim.Optimizer] | None) -> inspect.Signature:
    """A constructor takes the arguments of the class that it is `like`, or else the rule's options; and then phi's."""
    options = {name: option for name, option in rule.options.items() if name != "maximize"}
    if like is None:
        first = [_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
        for name, option in options.items():
            is_late = option.default is REQUIRED and first[-1].default is not REQUIRED
            first.append(
                _Parameter(name, _Parameter.KEYWORD_ONLY if is_late else first[-1].kind, default=option.default)
            )
    else:
        own = {
            name: options[name].default
            for name, x in rule.parameters.items()
            if name in options and x.default is not REQUIRED
        }
        first = [
            x.replace(default=own.get(x.name, x.default)) for x in inspect.signature(like.__init__).parameters.values()
        ]
    further = (
        TORCHS_SWITCHES | {"maximize": False} | OWN_ARGUMENTS | ({"lazy_mode": False} if rule.sparse is True else {})
    )
    taken = {each.name for each in first}
    last = (
        _Parameter(name, _Parameter.KEYWORD_ONLY, default=x, annotation=_TYPES.get(name, bool))
        for name, x in further.items()
        if name not in taken
    )
    return inspect.Signature([*first, *last])


def taking(signature: inspect.Signature, owner: str, set_up: Callable[..., None]) -> Any:
    """A constructor, which hands `set_up` the optimizer, the params, and all other arguments by name."""

    def __init__(self: MergedOptimizer, *by_position: Any, **by_name: Any) -> None:
        try:
            (bound := signature.bind(self, *by_position, **by_name)).apply_defaults()
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}() {error}") from None
        _, (_, params), *others = bound.arguments.items()
        set_up(self, params, dict(others))

    __init__.__dict__["__signature__"], __init__.__qualname__ = signature, f"{owner}.__init__"
    __init__.__annotations__ = {
        x.name: x.annotation for x in signature.parameters.values() if x.annotation is not x.empty
    }
    return __init__


def _constructor(rule: Rule, owner: str) -> Any:
    like = rule.like
    taken = list(inspect.signature(like).parameters)[1:] if like else [*rule.options, "capturable"]

    def set_up(optimizer: MergedOptimizer, params: Any, given: dict[str, Any]) -> None:
        optimizer._phi_set_up_as(like, params, {name: given.pop(name) for name in taken})
        optimizer._take_options(given)

    return taking(signature_of(rule, like), owner, set_up)
