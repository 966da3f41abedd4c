"""An op: a name, a schema and a shape rule."""

import enum
import keyword
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Final, Literal

import torch
from torch.compiler import is_dynamo_compiling

from phi.compiler.complex_value import Complex
from phi.compiler.value import Value
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, unknown
from phi.core.meta import TensorMeta
from phi.core.tensor_list import TensorList
from phi.registry import hooks
from phi.registry.define.schema import read_schema
from phi.registry.define.source import source_of
from phi.registry.result import result_type


class Unchanged(enum.Enum):
    UNCHANGED = "UNCHANGED"


UNCHANGED: Final = Unchanged.UNCHANGED
"""Shape inference returns this for an output that equals the input it would overwrite, so in place it is no target."""

Inferred = TensorMeta | list[TensorMeta] | Unchanged | None
Names = str | Iterable[str]
NumberCheck = Callable[[str, Any, DataType], None]


def as_names(names: Names, known: Iterable[str] | None = None, what: str = "name") -> tuple[str, ...]:
    """One name or several, as a tuple; each must be among `known`, if that is given."""
    if not isinstance(names, Iterable):
        raise InvalidArgumentError(f"expected a list of {what}s, not {names!r:.100}")
    listed = (names,) if isinstance(names, str) else tuple(names)
    if known is not None:
        options = tuple(known)
        for name in listed:
            if not isinstance(name, str) or name not in options:
                raise InvalidArgumentError(unknown(what, name, options))
    return listed


class Op:
    """What `register_op` returns. Called on tensors it runs, and on metas it infers shapes."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        scope: dict[str, Any],
        *,
        outputs: Names,
        inplace: Mapping[str, str],
        key: Names | None,
        meta_only: Names,
        sparse: Names,
        grad: str | Literal[False] | None,
        grad_names: Mapping[str, str | None],
        grad_when: Callable[..., bool | str] | None,
        ignores: Mapping[str, Names],
        pointwise: bool,
        check_number: NumberCheck | None,
        yields: bool,
    ) -> None:
        if not _is_name(name) or name.endswith("_"):
            raise InvalidArgumentError("an op's name is an identifier with no underscore at either end")
        if grad is not None and grad is not False and not _is_name(grad):
            raise InvalidArgumentError(f"grad is {grad!r:.100}; expected the name of an op, None or False")
        for option, check in {"check_number": check_number, "grad_when": grad_when}.items():
            if check is not None and not callable(check):
                raise InvalidArgumentError(f"{option} is {check!r:.100}, which is not callable")
        for option, pairs in {"inplace": inplace, "grad_names": grad_names, "ignores": ignores}.items():
            if not isinstance(pairs, Mapping):
                raise InvalidArgumentError(f"{option} is {pairs!r:.100}; expected a dict such as {{'out': 'x'}}")
        self.name = name
        self.called_as = name  # a built-in op goes on meaning itself when another takes its name
        self.function = function
        self.inlined: Callable[..., Any] | None = None  # its math, for a call from within another functor
        self.math: Any = None  # the function that it was made from, or that it is the gradient of, as phi has read it
        self.rule: Any = None  # of the optimizer that it steps
        self.gradient_of: Op | None = None  # if it was derived from that function
        self.source = source_of(function)
        self.grad = grad
        self.grad_names = dict(grad_names)
        self.grad_when = grad_when
        self.derive: Callable[[], Any] | None = None  # in place of `grad`: makes the gradient op, and gives its wiring
        self.grad_taken_by: str | None = None  # the source of an op to which its gradient op has yielded
        # For the metas and attributes of a call: inputs whose gradient is that of an earlier input.
        self.twins: Callable[[Mapping[str, Any]], Mapping[str, str]] = lambda _: {}
        # Given some gradients' names and a call's arguments, the inputs that their generated kernels do not read.
        self.unread_by: Callable[[Collection[str], Mapping[str, Any]], set[str]] = lambda *_: set()
        # Makes the same op with one more output, which spares its gradient op work.
        self.saving: Callable[[], Any] | None = None
        self.recomputes = False  # autograd does without that form
        self.pointwise = pointwise
        self.check_number = check_number
        self.yields = yields
        self.inputs, self.attributes = read_schema(function, scope)
        self.takes_lists = any(spec.many for spec in self.inputs.values())
        if self.takes_lists and grad:
            raise InvalidArgumentError("an op with a list input cannot join autograd, so its grad is None or False")
        self.outputs = as_names(outputs)
        self._check_names()
        tensors = (*self.inputs, *self.outputs)
        meanings = [meaning for meaning in self.grad_names.values() if meaning is not None]
        as_names(meanings, (*tensors, *(f"d{name}" for name in tensors)), "grad_names value")
        self.inplace = dict(inplace)
        as_names(self.inplace, self.outputs, "in-place output")
        targets = as_names(self.inplace.values(), self.inputs, "in-place input")
        self.key = as_names(next(iter(self.inputs)) if key is None else key, self.inputs, "key input")
        self.meta_only = frozenset(as_names(meta_only, self.inputs, "meta_only input"))
        self.sparse = frozenset(as_names(sparse, self.inputs, "sparse input"))
        if len(set(targets)) != len(targets) or self.meta_only.intersection(targets):
            raise InvalidArgumentError("each in-place output needs an input of its own, and not a meta_only one")
        self.ignores = {
            output: as_names(ignores[output], self.inputs, "ignored input")
            for output in as_names(ignores, self.outputs, "output")
        }
        self.result_type = result_type(name, self.outputs)
        self.warned_fallbacks: set[object] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if self.inlined is not None:
            for each in given:  # `any` would leave four more guards in compiled code
                if isinstance(each, (Value, Complex)):
                    return self.inlined(*args, **kwargs)
        elif not any(map(_holds_data, given)):
            return self.function(*args, **kwargs)
        # As `phi.run` does. By way of it, Dynamo would reach `hooks` twice, and check that in Python before each run.
        return (hooks.in_compiled_code if is_dynamo_compiling() else hooks.dispatch)(self.called_as, args, kwargs)

    def __deepcopy__(self, _: object) -> "Op":
        return self

    def __repr__(self) -> str:
        return f"<op {self.name} at {self.source}>"

    @property
    def argument_names(self) -> tuple[str, ...]:
        return (*self.inputs, *self.attributes)

    @property
    def has_gradient(self) -> bool:
        return bool(self.grad or self.derive)

    def unread_for(self, outputs: Iterable[str]) -> frozenset[str]:
        """The inputs whose data none of these outputs needs."""
        return self.meta_only | set(self.inputs).intersection(*(self.ignores.get(name, ()) for name in outputs))

    def infer(self, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Inferred]:
        """Each output's meta. Run-time attributes are None here, since a plan must hold for all their values."""
        returned = self.function(**inputs, **{name: attributes.get(name) for name in self.attributes})
        one_list = self.takes_lists and len(self.outputs) == 1 and isinstance(returned, list)
        metas = returned if isinstance(returned, tuple | list) and not one_list else (returned,)
        if len(metas) != len(self.outputs) or not all(map(self._can_be_output, metas)):
            raise InvalidArgumentError(
                f"its shape inference ({self.source}) returned {returned!r:.200}; "
                f"expected a TensorMeta or None for each of: {', '.join(self.outputs)}"
            )
        inferred = dict(zip(self.outputs, metas, strict=True))
        for name, meta in inferred.items():
            if meta is UNCHANGED and name not in self.inplace:
                raise InvalidArgumentError(f"output {name} cannot be UNCHANGED, since inplace= pairs it with no input")
        return inferred

    def _can_be_output(self, meta: object) -> bool:
        if self.takes_lists and isinstance(meta, list):
            return all(issubclass(kind, TensorMeta) for kind in set(map(type, meta)))
        return isinstance(meta, TensorMeta | Unchanged | None)

    def _check_names(self) -> None:
        if not self.outputs or not all(map(_is_name, self.outputs)):
            raise InvalidArgumentError(f"outputs must be one or more public identifiers, not {self.outputs}")
        names = [*self.argument_names, *self.outputs, "outputs"]
        for name in names:
            if names.count(name) > 1:
                why = "is a keyword of phi.run" if name == "outputs" else "is used twice"
                raise InvalidArgumentError(f"the name {name!r} {why}")


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("_")


def _holds_data(argument: object) -> bool:
    if isinstance(argument, (list, tuple, TensorList)):
        return len(argument) > 0 and _holds_data(argument[0])
    return isinstance(argument, torch.Tensor) or hasattr(argument, "__dlpack__")
