"""A kernel: a function, the keys it serves, and how it wants each argument."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from phi.core.dtype import DataType, DataTypeLike
from phi.core.errors import InvalidArgumentError, naming, unknown
from phi.core.layout import Layout
from phi.core.place import Backend
from phi.registry import hooks
from phi.registry.define.key import KernelKey
from phi.registry.define.op import Op, as_names
from phi.registry.define.prepared import prepared
from phi.registry.define.source import name_of, source_of

DataTypes = DataTypeLike | Iterable[DataTypeLike]


def as_dtypes(dtypes: DataTypes) -> tuple[DataType, ...]:
    listed = [dtypes] if isinstance(dtypes, str) or not isinstance(dtypes, Iterable) else list(dtypes)
    if not listed:
        raise InvalidArgumentError("expected at least one dtype")
    return tuple(dict.fromkeys(DataType(dtype) for dtype in listed))  # type: ignore[arg-type]


@dataclass(frozen=True, init=False)
class Arg:
    """An override: the dtype or the backend in which a kernel wants one argument.

    Of several dtypes, a listed one is kept, and any other is converted to the first.
    """

    dtype: DataType | tuple[DataType, ...] | None
    backend: Backend | None

    def __init__(self, dtype: DataTypes | None = None, backend: Backend | str | torch.device | None = None) -> None:
        dtypes = None if dtype is None else as_dtypes(dtype)
        object.__setattr__(self, "dtype", dtypes[0] if dtypes and len(dtypes) == 1 else dtypes)
        object.__setattr__(self, "backend", None if backend is None else Backend(backend))  # type: ignore[arg-type]

    def dtype_for(self, actual: DataType) -> DataType:
        if isinstance(self.dtype, tuple):
            return actual if actual in self.dtype else self.dtype[0]
        return self.dtype or actual


class Unavailable(str):
    """A sentence from `when` which says that the machine or a flag rules the kernel out, whatever the call."""


Overrides = Mapping[str, Arg] | Callable[[KernelKey], Mapping[str, Arg]] | None
Condition = Callable[..., bool | str]


@dataclass(eq=False, repr=False)
class Kernel:
    """What `register_kernel` returns. Calling it runs the function as it is, with no dispatch and no transforms."""

    function: Callable[..., Any]
    backend: Backend
    layout: Layout
    dtypes: tuple[DataType, ...]
    priority: float
    inputs: Overrides
    outputs: Overrides
    when: Condition | None
    schema: Op
    stacked_on: "Kernel | None"

    @property
    def op(self) -> str:
        return self.schema.name

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def source(self) -> str:
        return source_of(self.function)

    @property
    def reads_signs(self) -> bool:
        return isinstance(self.function, prepared) and self.function.reads_signs

    @property
    def reads_rows(self) -> bool:
        return isinstance(self.function, prepared) and self.function.reads_rows

    @property
    def in_torch_ops(self) -> bool:
        return isinstance(self.function, prepared) and self.function.in_torch_ops

    @property
    def fuses(self) -> bool:
        return isinstance(self.function, prepared) and self.function.fuses

    @property
    def may_draw(self) -> bool:
        """Whether it may use random numbers. Of a user's function nobody knows."""
        return not isinstance(self.function, prepared) or self.function.draws

    def aliases(self, metas: Mapping[str, Any], wanted: Sequence[str]) -> Mapping[str, str]:
        """The outputs that are known to be views of inputs before the kernel runs."""
        aliases = self.function.aliases if isinstance(self.function, prepared) else None
        return aliases(metas, wanted) if aliases else {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.function, prepared):
            with naming(self.name):
                if self.schema.takes_lists:
                    raise InvalidArgumentError("a built-in kernel over lists runs only through phi.run")
                return hooks.call_kernel(
                    self.function, self.schema, self.layout, self._required_backends(), args, kwargs
                )
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<kernel {self.name} ({self.op}, {self.backend}, {self.layout}, {'/'.join(self.dtypes)})>"

    def overrides(self, key: KernelKey) -> tuple[dict[str, Arg], dict[str, Arg]]:
        """The input and output overrides that hold for `key`."""
        return _resolve(self.inputs, key), _resolve(self.outputs, key)

    def objection(self, arguments: dict[str, Any]) -> str | None:
        """Why `when` turns down a call with these metas and attributes, or None if it accepts."""
        if self.when is None:
            return None
        verdict = self.when(**those_taken(self.when, arguments))
        if isinstance(verdict, str):
            return verdict or "its `when` declined"
        return None if verdict else f"its `when` returned {verdict}"

    def check_against(self, op: Op) -> None:
        """Raise unless the function, `when` and the overrides all fit the op."""
        if self.backend is Backend.UNDEFINED:
            raise InvalidArgumentError("a kernel's backend is CPU, GPU or ALL_BACKEND")
        if not isinstance(self.priority, int | float) or self.priority != self.priority:
            raise InvalidArgumentError(f"priority is {self.priority!r}; expected a number")
        names = (*op.argument_names, *op.outputs)
        if isinstance(self.function, prepared):
            if lost := [name for name in (*self.schema.argument_names, *self.schema.outputs) if name not in names]:
                raise InvalidArgumentError(f"it needs the op to have {', '.join(lost)}")
        else:
            check_parameters("the function", self.function, names)
            taken = those_taken(self.function, dict.fromkeys(names))
            if missing := [name for name in names if name not in taken]:
                raise InvalidArgumentError(f"the function must also take {', '.join(missing)}, by name")
        if self.when is not None:
            shown = (*op.inputs, *(name for name, spec in op.attributes.items() if not spec.runtime))
            check_parameters("`when`", self.when, shown, hidden=op.attributes)
        for dtype in self.dtypes:
            inputs, outputs = self.overrides(KernelKey(op.name, self.backend, self.layout, dtype))
            as_names(inputs, op.inputs, "input override")
            as_names(outputs, op.outputs, "output override")
            if untouchable := op.meta_only.intersection(inputs):
                raise InvalidArgumentError(f"{min(untouchable)} is meta_only, so it takes no override")

    def _required_backends(self) -> dict[str, Backend]:
        """The backend of each argument that the kernel does not take wherever it is, for any of its dtypes."""
        required: dict[str, Backend] = {}
        for dtype in self.dtypes:
            inputs, outputs = self.overrides(KernelKey(self.op, self.backend, self.layout, dtype))
            for name in (*self.schema.inputs, *self.schema.outputs):
                backend = (inputs | outputs).get(name, Arg()).backend or self.backend
                if backend in (Backend.CPU, Backend.GPU) and name not in self.schema.meta_only:
                    required[name] = backend
        return required


def _resolve(overrides: Overrides, key: KernelKey) -> dict[str, Arg]:
    resolved = overrides(key) if callable(overrides) else overrides
    if resolved is None:
        return {}
    if not isinstance(resolved, Mapping) or not all(isinstance(override, Arg) for override in resolved.values()):
        raise InvalidArgumentError(f"overrides must map names to phi.Arg(...), not {resolved!r:.200}")
    return dict(resolved)


def those_taken(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return arguments
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {p.name: arguments[p.name] for p in parameters if p.kind in by_name and p.name in arguments}


def check_parameters(
    what: str, function: Callable[..., Any], offered: tuple[str, ...], hidden: Iterable[str] = ()
) -> None:
    """Raise if `function` needs a parameter that it will not be passed."""
    if not callable(function):
        raise InvalidArgumentError(f"{what} is {function!r:.100}, which is not callable")
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty or parameter.kind in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        ):
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise InvalidArgumentError(f"{what} takes {name} by position only, but arguments are passed by name")
        if name not in offered:
            if name in hidden:
                raise InvalidArgumentError(
                    f"{what} takes {name}, which is a Runtime attribute: no plan may depend on it"
                )
            raise InvalidArgumentError(f"{what} takes an {unknown('argument', name, offered)}")
