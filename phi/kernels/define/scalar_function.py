"""Read a user's function over scalars: the op's signature that it implies, and a functor's body that calls it."""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from phi.compiler.tracing import Body, FirstTraces, Input
from phi.compiler.value import UntraceableError
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.functor import Complex, Value
from phi.functor.tracing import Functor
from phi.registry.define.op import Names, as_names
from phi.registry.define.schema import Runtime
from phi.registry.define.source import source_of

_LANGUAGE = (
    "An elementwise function can use + - * / **, abs, comparisons, & | ~ and the functions of phi.functor, such as "
    "phi.functor.exp; to choose between values, use phi.functor.where"
)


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

        probed = self._probe(dtype, annotations)
        self.outputs = as_names(probed or "out" if outputs is None else outputs)
        self.functor = Functor(self._body(self.outputs))
        self.functor.first_traces = FirstTraces()

    def _probe(self, dtype: DataType, annotations: dict[str, Any]) -> list[str]:
        """The outputs that it gives with all of its optional inputs, and with none."""
        found: dict[str, None] = {}
        guesses = {name: _some_value(annotation) for name, annotation in annotations.items()}
        is_guessed = any(name not in self.defaults and name not in self.numbers for name in annotations)
        arguments = dict.fromkeys(self.inputs, Input(dtype, True)) | guesses | self.defaults
        arguments |= dict.fromkeys(self.numbers, Input(DataType.FLOAT64, False))
        for left_out in dict.fromkeys(((), self.optional)):
            try:
                graph = Functor(self._body(None)).graph(dtype.arithmetic_type, arguments | dict.fromkeys(left_out))
                found |= dict.fromkeys(graph.output_names)
            except UntraceableError:
                if not (is_guessed or left_out):
                    raise
            except Exception:  # it may come of these arguments, or of a name that is defined later
                continue
        return list(found)

    def _body(self, outputs: tuple[str, ...] | None) -> Body:
        """A new one each time, and so with traces of its own."""

        @functools.wraps(self.function)
        def body(**arguments: Any) -> dict[str, Any]:
            try:
                result = self.function(**arguments)
            except UntraceableError as error:
                hint = "" if "phi.functor.where" in str(error) else f". {_LANGUAGE}"
                raise UntraceableError(f"{self._line(error)} cannot be traced: {error}{hint}") from None
            except (TypeError, AttributeError) as error:
                raise UntraceableError(
                    f"{self._line(error)} cannot be traced ({str(error).splitlines()[0]:.200}). {_LANGUAGE}"
                ) from error
            return _by_name(result, outputs)

        return body

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        """Without one, the default's type."""
        given, default = parameter.annotation, parameter.default
        if given is parameter.empty:
            if default is parameter.empty or type(default) is float:
                return float
            return {bool: bool, int: int | float, str: str}.get(type(default), Any)
        if isinstance(given, str):
            try:
                given = eval(given, self.function.__globals__)  # as inspect does, but the inputs' need not resolve
            except NameError as error:
                raise InvalidArgumentError(f"an annotation cannot be evaluated: {error}") from error
        return float if given is Value else given

    def _line(self, error: BaseException) -> str:
        file = self.function.__code__.co_filename
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        if not frames:
            return source_of(self.function)
        return f"{file}:{frames[-1].lineno}" + f" `{frames[-1].line}`" * bool(frames[-1].line)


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
    if outputs is not None and not named.keys() <= set(outputs):
        raise UntraceableError(
            f"it returns {', '.join(map(str, named))}, but its outputs are {', '.join(outputs)}; "
            "name them all with outputs= in its decorator"
        )
    return named


def _some_value(annotation: Any) -> Any:
    """For an attribute without a default."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _some_value(arguments[0])
    return arguments[0] if origin is Literal else {bool: True, int: 1, str: ""}.get(annotation, (1, 1))
