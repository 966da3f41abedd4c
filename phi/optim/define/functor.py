"""Wrap a rule as the functor of its op, which sees one item of each list: with clipping, a master, codes and skips."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from phi import functor as fn
from phi.compiler.blocks import SCALES
from phi.compiler.tracing import FirstTraces
from phi.compiler.value import UntraceableError
from phi.compiler.words import Word
from phi.core.dtype import DataType
from phi.core.errors import unknown
from phi.functor import Value
from phi.kernels.define.matrices import MATRIX, MATRIX_DIMS, MATRIX_OUT
from phi.kernels.define.scalar_function import traced_call
from phi.kernels.lowering.buckets import DRAW_OFFSET, DRAWS
from phi.ops.parts.optimizer_math import clipping_factor, scaled_down
from phi.optim.define.markers import Matrix
from phi.optim.define.rule import COMPATIBLE, MASTER, STEP, Rule
from phi.optim.state.formats import Code, Dither, joined, split
from phi.registry.define.source import source_of

Arguments = dict[str, Any]


def functor_of(
    rule: Rule, parameters: Iterable[str], names: Mapping[str, str], adapted: Callable[[Arguments], Arguments]
) -> fn.Functor:
    """For an op with these `parameters`. `names` maps the rule's to the op's, and `adapted` makes up for the rest."""
    own_names = {theirs: name for name, theirs in names.items()}

    @functools.wraps(rule.function)
    def body(**given: Any) -> dict[str, Value | None]:
        results = _step(rule, adapted({own_names.get(name, name): value for name, value in given.items()}))
        return {x if x == DRAW_OFFSET else f"{names.get(x, x)}_out": value for x, value in results.items()}

    taken = (*parameters, DRAWS, COMPATIBLE, MATRIX, MATRIX_OUT, *MATRIX_DIMS)
    body.__dict__["__signature__"] = inspect.Signature(
        [inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY) for x in taken]
    )
    cells = [STEP, *(name for name, state in rule.states.items() if state.per_tensor)]
    functor = fn.Functor(body, scalars=(*cells, *(f"{name}_out" for name in cells), DRAW_OFFSET))
    functor.first_traces = FirstTraces()
    return functor


def _step(rule: Rule, given: Arguments) -> dict[str, Value | None]:
    """The new param and state."""
    param, count = given["param"], given[STEP] + 1
    master: Any = given.get(MASTER)
    param.tracer.over_tensors = True
    has_master = given["multi_precision"] and master is not None
    is_compact, start = has_master and master.stored_as is DataType.INT8, param
    if is_compact:
        start = _from_small(joined(Word(param), Word.loaded(master)))
    elif has_master:
        start = fn.where(_rounds_to(master, param), master, param) if given["follow_param"] else master
        start = _as_input(start, master.stored_as)
    grad = _unscaled_and_clipped(given)
    grad = -grad if given["maximize"] else grad
    options = _options(rule, given)
    used = {key: x.when is None or isinstance(y := options[x.when], Value) or y for key, x in rule.states.items()}
    states = {key: given.get(key) if is_used else None for key, is_used in used.items()}
    coded = {key: code for key, code in rule.codes.items() if given.get(key + SCALES) is not None}
    small = {name: Word.loaded(given[name]) for key in coded for name in (key, key + SCALES)}
    small |= {MASTER: Word.loaded(master)} if is_compact else {}
    for key in filter(used.get, coded):
        states[key] = _from_small(coded[key].decoded(small[key], small[key + SCALES]))
    handed: list[Value] = []
    arguments = {"param": start, "grad": _as_input(grad, given["grad"].stored_as), STEP: count, **states, **options}
    arguments |= {COMPATIBLE: given[COMPATIBLE], MATRIX: _matrix(given, handed) if rule.on_matrices else None}
    new = _results(rule, traced_call(rule.function, {name: arguments[name] for name in rule.parameters}), param)
    if rule.on_matrices and len(handed) != 1:
        raise UntraceableError(f"{source_of(rule.function)} calls {MATRIX} {len(handed)} times; expected once")
    if MATRIX_OUT in given:
        return {MATRIX: handed[0]}

    old = {"param": param, **{key: given.get(key) for key in rule.states}, STEP: given[STEP], MASTER: master}
    new = {"param": start} | {key: x for key, x in new.items() if key == "param" or states[key] is not None}
    new |= {STEP: count} | ({MASTER: new["param"]} if has_master else {})
    # A second moment changes by less than its last place too, and would stand still.
    can_draw = given["stochastic_rounding"] and param.instruction.dtype is DataType.FLOAT32
    rounded = (key for key in new if key in rule.states or (key == "param" and not has_master))
    drawn = [key for key in rounded if can_draw and old[key].stored_as is DataType.BFLOAT16]
    new |= {key: fn.round_stochastically(fn.narrow(new[key]), given[DRAWS]) for key in drawn}
    old |= {name: word.value for name, word in small.items()}
    new |= _in_small_forms(new, coded, is_compact)
    skip = _skip(given.get("skip_update"), given.get("grad_norm") if given["skip_nonfinite"] else None)
    for key, value in old.items():
        if value is not None:
            old[key] = _unless_skipped(skip, value, new.get(key, value))
    return {**old, DRAW_OFFSET: count if drawn else None}


def _from_small(word: Word) -> Value:
    return _as_input(fn.narrow(word.value), DataType.FLOAT32)


def _in_small_forms(new: dict[str, Value], coded: Mapping[str, Code], is_compact: bool) -> dict[str, Value]:
    dither, words = Dither(new[STEP]), dict[str, Word]()

    def elements_of(key: str) -> Word:
        return Word(new[key].tracer.spread(new[key]), DataType.FLOAT32)

    for key in (key for key in coded if key in new):
        words[key], words[key + SCALES] = coded[key].coded(elements_of(key), dither.for_codes)
    if is_compact:
        words["param"], words[MASTER] = split(elements_of("param"), dither.for_master)
    return {key: word.value for key, word in words.items()}


def _unless_skipped(skip: Value | None, old: Value, new: Value) -> Value:
    if skip is None:
        return new
    if old.instruction.dtype.is_integer:
        return Word(new).unless(Word(skip), Word(old)).value
    return fn.where(skip, old, new)


def _options(rule: Rule, given: Arguments) -> Arguments:
    tracer, options = given["param"].tracer, {}
    for name, option in rule.options.items():
        items = [
            tracer.convert(number.default, tracer.scalar_type)
            if given.get(x) is None and not number.none_if_zero
            else given.get(x)
            for x, number in option.numbers.items()
        ]
        options[name] = tuple(items) if option.is_tuple else items[0] if items else given.get(name, option.default)
    return options


def _as_input(value: Value, stored_as: DataType) -> Value:
    """`round_to` takes it for an input of that dtype."""
    value.is_input, value.stored_as = True, stored_as
    return value


def _matrix(given: Arguments, handed: list[Value]) -> Matrix:
    def hand_through(value: Value) -> Value:
        handed.append(value)
        result: Value = given.get(MATRIX, value)
        return result

    return Matrix(given[MATRIX_DIMS[0]], given[MATRIX_DIMS[1]], hand_through)


def _results(rule: Rule, returned: Any, param: Value) -> dict[str, Value]:
    named = dict(returned) if isinstance(returned, Mapping) else {"param": returned}
    for key, value in named.items():
        if key != "param" and key not in rule.states:
            problem = f"an {unknown('name', key, ('param', *rule.states))}"
        elif not isinstance(value, Value | int | float) and (value is not None or key == "param"):
            example = ", ".join(f'"{name}": ...' for name in ("param", *rule.states))
            problem = f"a {type(value).__name__} for {key}; expected a dict of values by name: {{{example}}}"
        elif (
            key != "param"
            and rule.states[key].per_tensor
            and isinstance(value, Value)
            and value.instruction.per_element
        ):
            problem = f"a {key} for each element, but that is one number for each param"
        else:
            continue
        raise UntraceableError(f"{_line_with(rule.function, key)} returns {problem}")
    return {key: param.tracer.as_value(value) for key, value in named.items() if value is not None}


def _line_with(function: Callable[..., Any], key: object) -> str:
    """The last one that has the name as a key."""
    try:
        lines, first = inspect.getsourcelines(function)
    except OSError:
        return source_of(function)
    name = re.escape(str(key))
    found = [at for at, line in enumerate(lines) if re.search(rf"""["']{name}["']|[(,] ?{name}=""", line)]
    at = found[-1] if found else len(lines) - 1
    return f"{function.__code__.co_filename}:{first + at} `{lines[at].strip()}`"


def _rounds_to(master: Value, param: Value) -> Value:
    """If it does not, something else has written the param.

    Scaled by the ratio of their precisions, a gap vanishes in the master's type just when it does in the param's.
    """
    wide, narrow = (torch.finfo(each.stored_as.torch_dtype) for each in (master, param))
    gap = master - param
    return (param + gap * (wide.eps / narrow.eps) == param) | (abs(gap) <= narrow.smallest_normal * narrow.eps / 2)


def _unscaled_and_clipped(given: Arguments) -> Value:
    grad: Value = given["grad"]
    scale, norm, max_norm = map(given.get, ("grad_scale", "grad_norm", "max_grad_norm"))
    if scale is not None:
        grad = fn.divide_rounded(grad, scale) if given[COMPATIBLE] else grad * (1 / scale)
    if max_norm is None or norm is None:
        return grad
    return scaled_down(grad, clipping_factor(norm if scale is None else norm / scale, max_norm))


def _skip(asked: Value | None, norm: Value | None) -> Value | None:
    if asked is not None and asked.stored_as is not DataType.BOOL:
        asked = asked != 0
    if norm is None:
        return asked
    broken = norm - norm != 0
    return broken if asked is None else asked | broken
