"""A functor: the math of an op, as a plain function."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from phi.compiler.graph import Graph, Level
from phi.compiler.primitives import expanded
from phi.compiler.rows import Role
from phi.compiler.tracing import Body, FirstTraces, Input, Output, kept_trace
from phi.core.dtype import DataType
from phi.functor.program import Program, program_of


class Functor:
    """The math of an op. Its parameters are named after the op's arguments, and it returns outputs by name."""

    first_traces: FirstTraces | None = None  # to which its own are held
    roles: Mapping[str, Role] | None = None  # of its inputs and outputs, if it works on rows

    def __init__(self, body: Body, scalars: Collection[str] = ()) -> None:
        self.body = body
        self.scalars = frozenset(scalars)
        self._parameters = tuple(inspect.signature(body).parameters)

    def trace(
        self, compute_type: DataType, arguments: Mapping[str, Any], outputs: Mapping[str, Output] | None = None
    ) -> Program:
        """Each `Input` becomes a `Value`. Other arguments stay Python values, on which the body may branch."""
        return program_of(self.graph(compute_type, arguments, outputs))

    def graph(
        self,
        compute_type: DataType,
        arguments: Mapping[str, Any],
        outputs: Mapping[str, Output] | None = None,
        levels: Mapping[str, Level] | None = None,
        unexpanded: frozenset[str] = frozenset(),
        lengths: Mapping[str, int] | None = None,
        stretched: Collection[str] = (),
    ) -> Graph:
        """The same for a backend, which may have primitives of its own that are to stay `unexpanded`."""
        used = tuple((name, arguments[name]) for name in self._parameters if name in arguments)
        spelled = repr([value for _, value in used if not isinstance(value, Input)])  # 0.0 equals -0.0
        call = self.body, compute_type, used, tuple((outputs or {}).items()), tuple((levels or {}).items())
        rows = tuple((lengths or {}).items()), frozenset(stretched), self.roles is not None
        traced = kept_trace(self.first_traces, spelled, *call, *rows)
        return expanded(traced, compute_type.real_type, unexpanded)


def functor(*, scalars: Collection[str] = ()) -> Callable[[Body], Functor]:
    """Declare a functor. `scalars` names the inputs and outputs that hold one number for the whole call."""
    return lambda body: Functor(body, scalars)
