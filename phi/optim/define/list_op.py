"""The op over lists that runs a rule."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Annotated, Any

from pydantic import Field

from phi.compiler.blocks import SCALES, is_per_block, scale_dims
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, item_name
from phi.core.meta import TensorMeta
from phi.functor import Functor
from phi.kernels.cpu.generated import FlushRule
from phi.kernels.define.from_function import register_generated
from phi.kernels.define.inference import declared
from phi.kernels.define.lists import prepare_members, register_over_lists
from phi.kernels.define.matrices import prepare_matrices
from phi.ops.merged.norm import norm_meta
from phi.ops.parts.merged_schema import GradScale, Norm, Seeds, Tensors, check_lists, check_scalars, check_skip
from phi.optim.define.functor import Arguments, functor_of
from phi.optim.define.launch import prepare_step
from phi.optim.define.probing import SWITCHES, check_traces
from phi.optim.define.rule import MASTER, STEP, Rule
from phi.registry.define.definition import Definition, definitions_of
from phi.registry.define.op import UNCHANGED, Inferred, Op
from phi.registry.define.schema import REQUIRED
from phi.registry.define.table import as_it_stands, defined_apart, registered

_SCALARS = {"skip_update": TensorMeta, "grad_scale": GradScale, "max_grad_norm": Norm, "grad_norm": TensorMeta}


class ListOp:
    """`names` has the op's for the rule's, where they differ."""

    def __init__(self, op: Op, rule: Rule, names: Mapping[str, str]) -> None:
        self.op, self.names, op.rule = op, names, rule
        self._own = definitions_of({op: registered()[op]})[f"{op.name}_"]

    @property
    def definition(self) -> Definition:
        """In place. It is the rule's own, even if another op has taken the name."""
        return as_it_stands(self._own)

    @cached_property
    def small(self) -> "ListOp":
        """The same for state in its small forms. It is apart, since users' kernels know this one's arguments."""
        name, made = f"{self.op.name}_small", list[ListOp]()
        defined_apart(name, lambda: made.append(register_rule(name, self.op.rule, is_small=True)))
        return made[0]


Ops = Callable[[Mapping[str, Any]], ListOp]
"""Picks the op for a group's options."""


def add_kernels(op: str, rule: Rule, functor: Functor, flush: FlushRule | None = None) -> None:
    prepare = partial(prepare_matrices, rule.on_matrices) if rule.on_matrices else prepare_members
    register_over_lists(op, functor, partial(prepare_step, prepare), flush)


def register_rule(name: str, rule: Rule, is_small: bool = False, **options: Any) -> ListOp:
    inputs: dict[str, Any] = {"param": Tensors, "grad": Tensors}
    inputs |= {key: Tensors if state.when is None else Tensors | None for key, state in rule.states.items()}
    inputs |= {STEP: Tensors, MASTER: Tensors | None}
    inputs |= {key + SCALES: Tensors | None for key in rule.codes if is_small}
    written = {f"{key}_out": key for key in inputs if key != "grad"}
    for key, number in rule.numbers.items():
        kind: Any = Annotated[TensorMeta, *number.constraints, *[Field(allow_inf_nan=False)] * (key == "lr")]
        inputs[key] = kind if number.default is REQUIRED and not number.none_if_zero else kind | None
    inputs |= {key: kind | None for key, kind in _SCALARS.items()}
    attributes = {key: (x.annotation, x.default) for key, x in rule.options.items() if not x.numbers}
    attributes |= dict.fromkeys(SWITCHES, (bool, False)) | {"seeds": (Seeds, None)}

    functor = functor_of(rule, (*inputs, *attributes), {}, dict)
    if not is_small:
        check_traces(rule, functor)
    attributes |= {"shards": (Any, None)}
    signature = inspect.Signature(
        [inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in inputs]
        + [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=x) for key, (_, x) in attributes.items()]
    )

    def infer(*by_position: Any, **by_name: Any) -> tuple[Inferred, ...]:
        (bound := signature.bind_partial(*by_position, **by_name)).apply_defaults()
        return _infer(rule, dict.fromkeys(inputs) | bound.arguments, is_small)

    inference = declared(infer, rule.function, signature, inputs | {key: x for key, (x, _) in attributes.items()})
    options |= {"outputs": (*written, "grad_norm_out"), "inplace": written, "sparse": ["grad"] * bool(rule.sparse)}
    op = register_generated(name, inference, partial(add_kernels, name, rule, functor), grad=False, **options)
    rule.functor = rule.functor or functor
    return ListOp(op, rule, {})


def _infer(rule: Rule, given: Arguments, is_small: bool) -> tuple[Inferred, ...]:
    param = given["param"]
    switches = {key: state.when for key, state in rule.states.items()} | {MASTER: "multi_precision"}
    used = {key: when is None or bool(given[when]) for key, when in switches.items()}
    for key, when in switches.items():
        if used[key] and given[key] is None:
            raise InvalidArgumentError(f"{when} needs {key}")
    cells = [key for key, state in rule.states.items() if state.per_tensor]
    small = _checked_small_lists(rule, given) if is_small else ()
    lists = {key: given[key] for key in ("param", "grad", STEP, *switches) if key not in small}
    check_lists(lists, given["seeds"], cells)
    check_scalars(**{key: given[key] for key in (*rule.numbers, *_SCALARS) if key != "skip_update"})
    check_skip(given["skip_update"])
    for index, meta in enumerate(param) if rule.on_matrices else ():
        if len(meta.dims) < 2:
            raise InvalidArgumentError(f"{item_name('param', index)} has dims {meta.dims}; expected two or more")
    *states, master = (given[key] if is_used else UNCHANGED for key, is_used in used.items())
    takes_norm = given["grad_norm"] is None and (given["skip_nonfinite"] or given["max_grad_norm"] is not None)
    scales = (given[key + SCALES] if used[key] else UNCHANGED for key in rule.codes if is_small)
    return param, *states, given[STEP], master, *scales, norm_meta(given["grad"], param[0]) if takes_norm else None


def _checked_small_lists(rule: Rule, given: Arguments) -> dict[str, DataType]:
    dtypes = {MASTER: DataType.INT8} if given[MASTER] and given[MASTER][0].dtype is DataType.INT8 else {}
    for key in (key for key in rule.codes if given[key + SCALES] is not None):
        dtypes |= {key: rule.codes[key].dtype, key + SCALES: DataType.UINT8}
    for name, dtype in dtypes.items():
        for index, (param, meta) in enumerate(zip(given["param"], given[name], strict=True)):
            dims = scale_dims(param.dims) if is_per_block(name) else param.dims
            if (meta.dims, meta.dtype) != (dims, dtype) or (name == MASTER and param.dtype is not DataType.BFLOAT16):
                raise InvalidArgumentError(f"{item_name(name, index)} is {meta}, which does not fit its param, {param}")
    return dtypes
