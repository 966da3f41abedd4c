"""Read a user's function over scalars: the op's signature that it implies, and a functor's body that calls it."""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.functor import Complex, Value
from phi.functor.tracing import Body, FirstTraces
from phi.functor.value import UntraceableError
from phi.registry.schema import Runtime
from phi.registry.source import source_of

_LANGUAGE = (
    "An elementwise function can use + - * / **, abs, comparisons, & | ~ and the functions of phi.functor, such as "
    "phi.functor.exp; to choose between values, use phi.functor.where"
)


class ScalarFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise InvalidArgumentError(f"expected a plain Python function, not {function!r:.100}")
        self.function = function
        self.first_traces = FirstTraces()  # of the op and its gradient
        parameters = inspect.signature(function).parameters
        self.inputs = tuple(name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD)
        attributes = {name: each for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
        if not self.inputs or len(self.inputs) + len(attributes) < len(parameters):
            raise InvalidArgumentError("it takes one or more tensors, and then attributes after a *; no *args or /")
        for name in self.inputs:
            if parameters[name].default is not inspect.Parameter.empty:
                raise InvalidArgumentError(f"{name} is a tensor, and so has no default; put attributes after a *")
        self.defaults = {name: each.default for name, each in attributes.items() if each.default is not each.empty}
        annotations = {name: self._annotation(each) for name, each in attributes.items()}
        self.numbers = tuple(name for name, each in annotations.items() if _is_float(each, attributes[name].default))
        self.annotations: dict[str, Any] = dict.fromkeys(self.inputs, TensorMeta) | annotations
        self.annotations |= {name: Runtime[annotations[name]] for name in self.numbers}  # type: ignore[misc,valid-type]
        self.signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters.values()])

    def body(self) -> Body:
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
            if not isinstance(result, Value | Complex | int | float):
                raise UntraceableError(f"it returns {type(result).__name__}; expected one value")
            return {"out": result}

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
