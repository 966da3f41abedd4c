"""Trace a rule without any tensor: to find its faults when it is defined, and to learn what it needs."""

import warnings
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from phi.compiler.graph import REDUCTIONS, Graph, Level
from phi.compiler.value import UntraceableError
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.functor import Functor, Input
from phi.kernels.define.matrices import MATRIX, MATRIX_DIMS
from phi.kernels.define.scalar_function import some_value
from phi.kernels.lowering.buckets import DRAWS
from phi.optim.define.functor import Arguments
from phi.optim.define.rule import COMPATIBLE, STEP, Rule
from phi.registry.define.schema import REQUIRED, alternatives
from phi.registry.define.source import caller

SWITCHES = "multi_precision", "follow_param", "skip_nonfinite", "stochastic_rounding"


def check_traces(rule: Rule, functor: Functor) -> None:
    graphs = list(_probes(rule, functor))
    if rule.sparse and (rule.on_matrices or any(graph.nodes_of(*REDUCTIONS) for graph in graphs)):
        raise InvalidArgumentError("it looks at a whole param, so it cannot take sparse grads")
    if rule.sparse and any("grad" not in graph.inputs for graph in graphs):
        raise InvalidArgumentError("it does not always read grad, so it cannot take sparse ones")
    new = {name for graph in graphs for name, at in graph.outputs if f"{graph.instructions[at].text}_out" != name}
    for key in ("param", *rule.states) if graphs else ():
        if f"{key}_out" not in new:
            message = f'{rule.function.__name__} never returns a new {key}, so it never changes. Return it as "{key}"'
            others = f". If it is no state: options go after a *, and the count of steps is named {STEP}"
            warnings.warn(message + others * (key != "param"), stacklevel=caller()[1])


def needs_whole_params(rule: Rule, options: Arguments) -> bool:
    """With these options, where a number stands for any that is not 0."""
    return bool(rule.on_matrices or (rule.functor and _trace(rule, rule.functor, options).nodes_of(*REDUCTIONS)))


def _probes(rule: Rule, functor: Functor) -> Iterator[Graph]:
    """With its defaults, and with other values of its switches."""
    fixed = {name: option for name, option in rule.options.items() if not option.numbers}
    choices = {name: values for name, x in fixed.items() if name != "maximize" and (values := _values(x.annotation))}
    is_guessed = any(option.default is REQUIRED for option in fixed.values())
    defaults = {name: some_value(x.annotation) if x.default is REQUIRED else x.default for name, x in fixed.items()}
    for name in filter(rule.may_be_none, rule.numbers):
        choices[name], defaults[name] = (None, 1.0), 1.0 if rule.numbers[name].default else None
    changes = [{name: value} for name, values in choices.items() for value in values if value != defaults[name]]
    for change in ({}, *changes, {name: values[-1] for name, values in choices.items()}):
        try:
            yield _trace(rule, functor, defaults | change)
        except NameError:  # it may be defined later
            continue
        except Exception as error:
            # Other options may not go together, as a switch and the None that it needs a value for.
            if not (change or is_guessed) or (isinstance(error, UntraceableError) and error.__cause__ is None):
                raise


def _values(annotation: Any) -> tuple[Any, ...]:
    kinds = alternatives(annotation)[0]
    literals = tuple(value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind))
    return (False, True) if bool in kinds else literals


def _trace(rule: Rule, functor: Functor, options: Arguments) -> Graph:
    element, number = Input(DataType.FLOAT32, True), Input(DataType.FLOAT64, False)
    cells = dict.fromkeys((STEP, *(key for key, state in rule.states.items() if state.per_tensor)), Level.TENSOR)
    arguments: Arguments = dict.fromkeys(("param", "grad", *rule.states, MATRIX, DRAWS), element)
    arguments |= dict.fromkeys((*SWITCHES, COMPATIBLE), False) | options | dict.fromkeys((*cells, *MATRIX_DIMS), number)
    arguments |= {name: number for name in rule.numbers if options.get(name, 1) is not None}
    return functor.graph(DataType.FLOAT32, arguments, levels=cells)
