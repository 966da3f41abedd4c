"""Read a user's function over scalars: the op's signature that it implies, and a functor's body that calls it."""

import functools
import inspect
import re
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from phi.compiler.graph import Graph, Level, Node
from phi.compiler.rows import Role, is_row_value
from phi.compiler.tracing import Body, FirstTraces, Input
from phi.compiler.value import LastDim, NoConditionError, UntraceableError
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta, TensorMeta
from phi.functor import Complex, Value
from phi.functor.tracing import Functor
from phi.kernels.define.inference import broadcast, in_order_of, restated
from phi.registry.define.key import promoted_dtype
from phi.registry.define.op import Names, as_names
from phi.registry.define.prepared import Binding
from phi.registry.define.schema import Runtime, alternatives
from phi.registry.define.source import source_of

_LANGUAGE = (
    "Such a function can use + - * / **, comparisons, & | ~, phi.functor's functions, and torch's usual ones that work "
    "on each element or reduce; to choose between values, use phi.functor.where. It cannot index, reshape or use @"
)
_NO_DIM = "phi.functor's reductions take only the value, as in phi.functor.mean(x)"


class ScalarFunction:
    def __init__(self, function: Callable[..., Any], dtype: DataType, outputs: Names | None) -> None:
        """It is traced in `dtype`, to find faults early and to learn its `outputs`, unless those are given."""
        if not inspect.isfunction(function):
            raise InvalidArgumentError(f"expected a plain Python function, not {function!r:.100}")
        self.function = function
        parameters = inspect.signature(function).parameters
        self.inputs = tuple(name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD)
        attributes = {name: each for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
        if not self.inputs or len(self.inputs) + len(attributes) < len(parameters):
            raise InvalidArgumentError("it takes one or more tensors, and then attributes after a *; no *args or /")
        for name in self.inputs:
            if (default := parameters[name].default) is not inspect.Parameter.empty and default is not None:
                raise InvalidArgumentError(
                    f"{name} is a tensor, and so has no default but None; put attributes after a *"
                )
        self.optional = tuple(name for name in self.inputs if parameters[name].default is None)
        self.defaults = {name: each.default for name, each in attributes.items() if each.default is not each.empty}
        annotations = {name: self._annotation(each) for name, each in attributes.items()}
        self.numbers = tuple(name for name, each in annotations.items() if _is_float(each, attributes[name].default))
        self.annotations: dict[str, Any] = dict.fromkeys(self.inputs, TensorMeta) | annotations
        self.annotations |= {name: Runtime[annotations[name]] for name in self.numbers}  # type: ignore[misc,valid-type]
        self.signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters.values()])

        self.roles = {name: self._role(parameters[name].annotation) for name in self.inputs}
        self.key = tuple(name for name, role in self.roles.items() if role in (Role.ELEMENTS, Role.PREFIX))
        self._check_roles()
        self.masks: set[str] = set()  # the inputs that it uses as conditions
        self.probes = list(self._probe(dtype, annotations))
        probed = [name for graph in self.probes for name in graph.output_names if not is_row_value(name)]
        self.outputs = as_names([*dict.fromkeys(probed)] or "out" if outputs is None else outputs)
        self.functor = self._functor(self.outputs)
        self.functor.first_traces = FirstTraces()

    @property
    def may_run_in_place(self) -> bool:
        return True

    def infer(self, arguments: dict[str, Any], is_served: Callable[[DataType], bool]) -> dict[str, TensorMeta]:
        """The results that it gives for these metas and attributes."""
        metas = {name: arguments[name] for name in self.inputs if arguments[name] is not None}
        dims, dtype = broadcast({name: meta.dims for name, meta in metas.items()}), promoted_dtype([*metas.values()])
        types = dict.fromkeys(self.outputs, dtype)
        if is_served(dtype):
            graph = self.trace(self.functor, arguments, dtype)
            types = {name: result_type(graph.instructions[at], dtype) for name, at in graph.outputs}
        return {name: in_order_of(metas.values(), dims, each) for name, each in types.items()}

    def view(self, binding: Binding) -> Binding:
        out = next(iter(binding.outputs.values()), None)
        return restated(binding, out.meta.dims, binding.lead.dtype, {}) if out else binding

    def twins(self, arguments: Mapping[str, Any]) -> dict[str, str]:
        """See `Op.twins`."""
        return {}

    def unread_by(self, gradients: Collection[str], arguments: Mapping[str, Any]) -> set[str]:
        """See `Op.unread_by`."""
        return set()

    def trace(
        self, functor: Functor, arguments: Mapping[str, Any], dtype: DataType, stretched: Collection[str] = ()
    ) -> Graph:
        """From metas and attributes. The `stretched` inputs are broadcast along the row."""
        traced: dict[str, Any] = {**arguments, **dict.fromkeys(self.numbers, Input(DataType.FLOAT64, False))}
        for name, value in traced.items():
            if isinstance(value, TensorMeta):
                traced[name] = Input(value.dtype, not isinstance(value, NumberMeta))
            elif not _is_hashable(value):
                raise InvalidArgumentError(
                    f"{name} is a {type(value).__name__}, which can change; annotate it as a tuple"
                )
        roles = {name: (functor.roles or {}).get(name) for name, x in arguments.items() if type(x) is TensorMeta}
        levels = {name: Level.ROW for name, role in roles.items() if role is Role.PER_ROW}
        lengths = {name: int(arguments[name].dims[-1]) for name, role in roles.items() if role is Role.PREFIX}
        return functor.graph(dtype.arithmetic_type, traced, levels=levels, lengths=lengths, stretched=stretched)

    def _check_roles(self) -> None:
        for name, role in self.roles.items():
            if role is not Role.ELEMENTS:
                raise InvalidArgumentError(f"{name}'s annotation is for a function under @phi.rowwise")

    def _functor(self, outputs: tuple[str, ...] | None) -> Functor:
        return Functor(self._body(outputs))

    def _role(self, annotation: Any) -> Role:
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, self.function.__globals__)
            except Exception:  # an input's annotation need not resolve
                return self._role_named(annotation)
        roles = [each for each in alternatives(annotation)[1] if isinstance(each, Role)]
        return roles[0] if roles else Role.ELEMENTS

    def _role_named(self, annotation: str) -> Role:
        return Role.ELEMENTS

    def _probe(self, dtype: DataType, annotations: dict[str, Any]) -> Iterator[Graph]:
        """Its traces with all of its optional inputs, and with none."""
        guesses = {name: some_value(annotation) for name, annotation in annotations.items()}
        is_guessed = any(name not in self.defaults and name not in self.numbers for name in annotations)
        arguments = dict.fromkeys(self.inputs, TensorMeta((2,), dtype)) | guesses | self.defaults
        trials = list(dict.fromkeys(((), self.optional)))
        for left_out in trials:
            masks = dict.fromkeys(self.masks, TensorMeta((2,), DataType.BOOL))
            try:
                yield self.trace(self._functor(None), arguments | masks | dict.fromkeys(left_out), dtype)
            except NoConditionError as error:
                if error.input_name in self.inputs and error.input_name not in self.masks:
                    self.masks.add(error.input_name)
                    trials.append(left_out)
            except UntraceableError:
                if not (is_guessed or left_out):
                    raise
            except Exception:  # it may come of these arguments, or of a name that is defined later
                continue

    def _body(self, outputs: tuple[str, ...] | None) -> Body:
        """A new one each time, and so with traces of its own."""

        @functools.wraps(self.function)
        def body(**arguments: Any) -> dict[str, Any]:
            return _by_name(traced_call(self.function, arguments), outputs)

        return body

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        """Without one, the default's type."""
        given, default = parameter.annotation, parameter.default
        if given is parameter.empty:
            if default is parameter.empty or type(default) is float:
                return float
            return {bool: bool, int: int | float, str: str}.get(type(default), Any)
        given = evaluated(given, self.function)
        return float if given is Value else given


def evaluated(annotation: Any, function: Callable[..., Any]) -> Any:
    """As inspect does it, but for one annotation, since the others need not resolve."""
    try:
        return eval(annotation, function.__globals__) if isinstance(annotation, str) else annotation
    except NameError as error:
        raise InvalidArgumentError(f"an annotation cannot be evaluated: {error}") from error


def traced_call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """What the language cannot follow raises with its line."""
    try:
        return function(**arguments)
    except UntraceableError as error:
        raise UntraceableError(f"{_line(function, error)} cannot be traced: {error}") from None
    except (TypeError, AttributeError) as error:
        problem = str(error).partition("\n")[0]
        has_dim = re.match(r"(sum|mean|amax|amin|logsumexp)\(\) (takes 1 pos|.*'(dim|keepdim)')", problem)
        hint = _NO_DIM if has_dim else _LANGUAGE
        raise UntraceableError(f"{_line(function, error)} cannot be traced ({problem:.200}). {hint}") from error


def _line(function: Callable[..., Any], error: BaseException) -> str:
    file = function.__code__.co_filename
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    if not frames:
        return source_of(function)
    return f"{file}:{frames[-1].lineno}" + f" `{frames[-1].line}`" * bool(frames[-1].line)


def result_type(node: Node, usual: DataType) -> DataType:
    """The `usual` one, but for a condition, and for a result whose last step is `round_to`."""
    return DataType(node.text) if node.operation == "round" else node.dtype if node.dtype is DataType.BOOL else usual


def _is_hashable(value: object) -> bool:
    return all(map(_is_hashable, value)) if isinstance(value, tuple) else isinstance(value, Hashable)


def _is_float(annotation: Any, default: Any) -> bool:
    return (
        default is not None
        and (get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation) is float
    )


def _by_name(result: Any, outputs: tuple[str, ...] | None) -> dict[str, Any]:
    result = result._asdict() if hasattr(result, "_asdict") else result  # as another such op gives them
    named = dict(result) if isinstance(result, Mapping) else {outputs[0] if outputs else "out": result}
    values = [value for value in named.values() if value is not None] or [result]
    if others := [value for value in values if not isinstance(value, Value | Complex | int | float)]:
        raise UntraceableError(f"it returns {type(others[0]).__name__}; expected one value, or a dict of them by name")
    if any(isinstance(x, Value) and x.last_dim is LastDim.ONE and not x.instruction.per_element for x in values):
        raise UntraceableError(
            "it returns one value for each row with keepdim=True, but such a result lacks the last dimension. "
            "End it with .squeeze(-1)"
        )
    if outputs is not None and not named.keys() <= set(outputs):
        raise UntraceableError(
            f"it returns {', '.join(map(str, named))}, but its outputs are {', '.join(outputs)}; "
            "name them all with outputs= in its decorator"
        )
    return named


def some_value(annotation: Any) -> Any:
    """For an attribute without a default."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return some_value(arguments[0])
    return arguments[0] if origin is Literal else {bool: True, int: 1, str: ""}.get(annotation, (1, 1))
