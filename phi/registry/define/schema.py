"""Read an op's inputs and attributes from the signature of its shape inference."""

import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta

REQUIRED = inspect.Parameter.empty
_RUNTIME_MARK = "phi.Runtime"
_Number = TypeVar("_Number")

Runtime = Annotated[_Number, _RUNTIME_MARK]
"""Marks an attribute that may change on every call: it is checked each time, and no plan depends on it."""

Validator = Callable[[Any], Any]


@dataclass(frozen=True)
class InputSpec:
    optional: bool
    many: bool
    number: Any  # what a Python number must be, from `Annotated[TensorMeta, Field(...)]`; None for any


@dataclass(frozen=True)
class AttributeSpec:
    default: Any
    runtime: bool
    annotation: Any
    check: Validator


def validated(name: str, check: Validator, value: object) -> Any:
    try:
        return check(value)
    except ValidationError as error:
        expected = "; or ".join(dict.fromkeys(problem["msg"] for problem in error.errors()))
        raise InvalidArgumentError(f"{name} is {value!r:.100}: {expected[0].lower()}{expected[1:]}") from None


def read_schema(
    function: Callable[..., Any], scope: dict[str, Any]
) -> tuple[dict[str, InputSpec], dict[str, AttributeSpec]]:
    try:
        hints = typing.get_type_hints(function, localns=scope, include_extras=True)
    except NameError as error:
        raise InvalidArgumentError(f"an annotation cannot be evaluated: {error}") from error
    inputs, attributes = {}, {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            inputs[name] = _input(parameter, hints.get(name, TensorMeta))
        elif parameter.kind is parameter.KEYWORD_ONLY:
            attributes[name] = _attribute(parameter, hints.get(name, Any))
        else:
            raise InvalidArgumentError(f"{parameter} cannot be passed by name; an op has no *args, **kwargs or /")
    if not inputs:
        raise InvalidArgumentError("an op needs at least one tensor input, to decide its kernel")
    return inputs, attributes


def alternatives(annotation: Any) -> tuple[list[Any], list[Any]]:
    """The types that an annotation allows, and all of its `Annotated` metadata."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        allowed, metadata = alternatives(arguments[0])
        return allowed, [*metadata, *arguments[1:]]
    if origin in (typing.Union, types.UnionType):
        parts = [alternatives(argument) for argument in arguments]
        return [kind for allowed, _ in parts for kind in allowed], [item for _, metadata in parts for item in metadata]
    return [annotation], []


def _is_list_of_tensors(annotation: Any) -> bool:
    return typing.get_origin(annotation) is list and typing.get_args(annotation) == (TensorMeta,)


def _input(parameter: inspect.Parameter, annotation: Any) -> InputSpec:
    allowed, metadata = alternatives(annotation)
    many = any(map(_is_list_of_tensors, allowed))
    if many == (TensorMeta in allowed):
        raise InvalidArgumentError(
            f"input {parameter.name} must be annotated phi.TensorMeta, or else list[phi.TensorMeta]; "
            "if it is an attribute, put it after a *"
        )
    if parameter.default is not REQUIRED and parameter.default is not None:
        raise InvalidArgumentError(f"input {parameter.name} may only default to None")
    optional = types.NoneType in allowed or parameter.default is None
    return InputSpec(optional, many, Annotated[float, *metadata] if metadata else None)


def _attribute(parameter: inspect.Parameter, annotation: Any) -> AttributeSpec:
    allowed, metadata = alternatives(annotation)
    if TensorMeta in allowed:
        raise InvalidArgumentError(f"{parameter.name} is a tensor, so it must come before the *")
    default = parameter.default
    if default is None:
        annotation = typing.Optional[annotation]  # noqa: UP045  (it may be a type that has no `|`)
    check = validator(parameter.name, annotation)
    if default is not REQUIRED:
        default = validated(f"the default of {parameter.name}", check, default)
    return AttributeSpec(default, _RUNTIME_MARK in metadata, annotation, check)


def validator(name: str, annotation: Any) -> Validator:
    try:
        try:
            adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
        except PydanticUserError:  # models and dataclasses bring their own configuration
            adapter = TypeAdapter(annotation)
    except PydanticUserError as error:
        raise InvalidArgumentError(f"{name} has an annotation that pydantic cannot check: {error}") from error
    return adapter.validator.validate_python  # the compiled check, without TypeAdapter's Python wrapper
