"""Read an optimizer's rule from its function: its state, and its options."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import torch
from pydantic import AfterValidator

from phi.compiler.blocks import SCALES
from phi.core.errors import InvalidArgumentError, UnsupportedError, unknown
from phi.functor import Functor, Value
from phi.kernels.define.matrices import MATRIX, MATRIX_DIMS
from phi.kernels.define.scalar_function import evaluated
from phi.optim.define.markers import Mark, State
from phi.optim.options import GLOBAL_OPTIONS, GROUP_OPTIONS, TORCHS_SWITCHES, Group
from phi.optim.state.formats import FIRST, SECOND, Code
from phi.registry.define.schema import REQUIRED, alternatives

STEP, MASTER, COMPATIBLE = "step", "master_param", "compatible"
MASTER_BITS, CODES = "master_bits", "_codes"
Sparse = bool | Literal["only"] | Callable[[Group], bool]

_TAKEN = {
    *(*GLOBAL_OPTIONS, *GROUP_OPTIONS, *MATRIX_DIMS, STEP, MASTER, MATRIX, "self", "params", "param_names", "outputs"),
    *("skip_update", "grad_scale", "grad_norm", "multi_precision", "follow_param", "seeds", "shards", "draws"),
    *("foreach", "fused", "capturable", "differentiable", "maximize", "draw_seed", "draw_offset", MASTER_BITS),
}
_CODES_OF = {Mark.FIRST_MOMENT: FIRST, Mark.SECOND_MOMENT: SECOND}


def _refuse_nan(number: float) -> float:
    if math.isnan(number):
        raise ValueError("expected a number")
    return number


_NOT_NAN = AfterValidator(_refuse_nan)


class Number(NamedTuple):
    """A float option, or one item of a tuple of them."""

    default: Any
    limits: tuple[Any, ...]  # pydantic's, from its annotation
    none_if_zero: bool

    @property
    def constraints(self) -> tuple[Any, ...]:
        return self.limits or (_NOT_NAN,)


class Option(NamedTuple):
    default: Any
    annotation: Any
    numbers: dict[str, Number]  # by their names in the op; none if a plan depends on the option
    is_tuple: bool = False


class Rule:
    def __init__(
        self,
        function: Callable[..., Any],
        like: type[torch.optim.Optimizer] | None,
        sparse: Sparse,
        on_matrices: Callable[..., torch.Tensor] | None,
    ) -> None:
        if not inspect.isfunction(function):
            raise InvalidArgumentError(f"expected a plain Python function, not {function!r:.100}")
        self.function, self.like, self.sparse, self.on_matrices = function, like, sparse, on_matrices
        self.op_for: Callable[[Mapping[str, Any]], Any]  # the `ListOp` for a group's options
        self.functor: Functor | None = None  # unless its ops spell it in their own way
        self.parameters = parameters = inspect.signature(function).parameters
        positional = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        keywords = _keywords_of(function)
        if positional[:2] != ["param", "grad"] or len(positional) + len(keywords) < len(parameters):
            raise InvalidArgumentError(
                "it takes param, grad and its state, and then options after a *; no *args or /. The first two have "
                "those very names, as in (param, grad, velocity, *, lr=0.01)"
            )
        if (MATRIX in positional) != (on_matrices is not None):
            raise InvalidArgumentError(f"the parameter {MATRIX} and on_matrices= go together")

        self.states: dict[str, State] = {}
        self.codes: dict[str, Code] = {}  # of the state that may be stored in 8 bits
        for name in (name for name in positional[2:] if name not in (STEP, MATRIX)):
            if parameters[name].default not in (REQUIRED, None):
                raise InvalidArgumentError(f"{name} is state, and so has no default; put options after a *")
            kinds, marks = alternatives(evaluated(parameters[name].annotation, function))
            self.states[name] = state = next((each for each in (*kinds, *marks) if isinstance(each, State)), State())
            self.codes.update((name, code) for x, code in _CODES_OF.items() if x in marks and not state.per_tensor)

        theirs = {name: each.default for name, each in inspect.signature(like).parameters.items()} if like else {}
        self.options = {name: _option(each, function, theirs) for name, each in keywords.items() if name != COMPATIBLE}
        for name, each in _keywords_of(on_matrices).items() if on_matrices else ():
            if name in self.options:
                raise InvalidArgumentError(f"{name} is an option of both the rule and on_matrices")
            self.options[name] = _option(each, on_matrices, theirs, is_fixed=True)
        self.numbers = {name: each for option in self.options.values() for name, each in option.numbers.items()}
        self._check_names()
        self.options["maximize"] = Option(False, bool, {})
        if like and (lacked := self.options.keys() - {"maximize", *theirs}):
            raise InvalidArgumentError(f"{like.__name__} has no argument {min(lacked)}")
        self._unread = {
            x: default for x, default in theirs.items() if x not in (*self.options, *TORCHS_SWITCHES, "params")
        }

    @property
    def second_moments(self) -> list[str]:
        return [name for name, code in self.codes.items() if code is SECOND]

    def refuse_unread(self, group: Group) -> None:
        """The class that it is like may have options that the rule lacks."""
        for name, default in self._unread.items():
            if group.get(name, default) != default:
                raise InvalidArgumentError(f"{name}={group[name]!r} would have no effect, since the rule has no {name}")

    def may_be_none(self, option: str) -> bool:
        return option in self.numbers and self.numbers[option].none_if_zero

    def needs(self, key: str, group: Mapping[str, Any]) -> bool:
        """Whether a group's params have this state."""
        when = self.states[key].when
        return when is None or self._is_on(when, group)

    def may_code(self, key: str, group: Mapping[str, Any]) -> bool:
        exact_when = self.states[key].exact_when
        return key in self.codes and not (exact_when and self._is_on(exact_when, group))

    def _is_on(self, option: str, group: Mapping[str, Any]) -> bool:
        value = group.get(option, self.options[option].default)
        return isinstance(value, torch.Tensor) or bool(value)

    def is_lazy(self, group: Group) -> bool:
        """Whether a sparse grad leaves its absent rows alone. Raises if the group takes none."""
        if not self.sparse:
            raise UnsupportedError(
                "its grad is sparse, and this optimizer does not support sparse gradients; "
                "SGD, Adagrad, SparseAdam, Adam and AdamW do"
            )
        return self.sparse(group) if callable(self.sparse) else self.sparse == "only" or bool(group.get("lazy_mode"))

    def _check_names(self) -> None:
        items = [name for option in self.options.values() if option.is_tuple for name in option.numbers]
        names = [*self.states, *self.options, *items]
        small = [name + ending for name in self.states for ending in (CODES, SCALES)]
        for name in names:
            is_taken = name in _TAKEN or name in small or (name in self.states and name.endswith(SCALES))
            if is_taken or name.endswith("_out") or name.startswith("_") or names.count(name) > 1:
                raise InvalidArgumentError(f"phi has its own use for the name {name!r}; choose another")
        switches = [name for name, x in self.options.items() if not x.numbers or self.may_be_none(name)]
        for key, state in self.states.items():
            for meaning, option in (("exists", state.when), ("is exact", state.exact_when)):
                if option is not None and option not in switches:
                    problem = unknown("switch or phi.NoneIfZero option", option, switches)
                    raise InvalidArgumentError(f"{key} {meaning} when an {problem}")
            if isinstance(state.start, str) and state.start not in self.options:
                raise InvalidArgumentError(f"{key} starts from an {unknown('option', state.start, self.options)}")


def _keywords_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {name: x for name, x in inspect.signature(function).parameters.items() if x.kind is x.KEYWORD_ONLY}


def _option(parameter: inspect.Parameter, function: Any, theirs: Mapping[str, Any], is_fixed: bool = False) -> Option:
    name, annotation = parameter.name, evaluated(parameter.annotation, function)
    default = theirs.get(name, REQUIRED) if parameter.default is REQUIRED else parameter.default
    default = tuple(default) if isinstance(default, list) else default
    if annotation is REQUIRED:
        is_torchs_zero = type(default) is int and parameter.default is REQUIRED and not is_fixed
        annotation = float if name == "lr" or is_torchs_zero else _annotation_for(default)
    if not isinstance(default, Hashable):
        raise InvalidArgumentError(f"{name} is a {type(default).__name__}, which can change; use a tuple")
    if is_fixed:
        return Option(default, annotation, {})
    if get_origin(annotation) is not tuple:
        number = _number(annotation, default)
        return Option(default, annotation, {name: number} if number else {})
    kinds, defaults = get_args(annotation), default if isinstance(default, tuple) else None
    kinds = kinds[:1] * len(defaults or ()) if ... in kinds else kinds
    items = [_number(kind, each) for kind, each in zip(kinds, defaults or [default] * len(kinds), strict=False)]
    numbers = {f"{name}_{at}": item for at, item in enumerate(items) if item}
    return Option(default, annotation, numbers, True) if items and all(items) else Option(default, annotation, {})


def _annotation_for(default: Any) -> Any:
    if default is REQUIRED or isinstance(default, float):
        return float
    if isinstance(default, tuple) and float in map(type, default) and set(map(type, default)) <= {float, int}:
        return tuple[float, ...]
    return {bool: bool, int: int | float, str: str}.get(type(default), Any)


def _number(annotation: Any, default: Any) -> Number | None:
    kinds, marks = alternatives(annotation)
    none_if_zero = Mark.NONE_IF_ZERO in marks
    if not (none_if_zero or (default is not None and set(kinds) - {torch.Tensor} in ({float}, {Value}))):
        return None
    return Number(default, tuple(each for each in marks if not isinstance(each, Mark | str)), none_if_zero)


def annotation_of(number: Number) -> Any:
    return Annotated[float, *number.constraints]
