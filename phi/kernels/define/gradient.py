"""Derive the gradient op of any op that has a functor: its signature, its shape inference and its math."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from phi.compiler.complex_value import Complex
from phi.compiler.graph import Level
from phi.compiler.reverse import pullback
from phi.compiler.rows import ROW_VALUES, Role, is_row_value
from phi.compiler.value import UntraceableError, Value
from phi.core.dtype import check_computable
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta, TensorMeta
from phi.functor.tracing import Functor
from phi.kernels.define.inference import check_tensor, declared, gradient_like, restated
from phi.kernels.lowering.functor_call import Align
from phi.registry.define.op import Names, Op, as_names
from phi.registry.define.prepared import Binding

_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD


class DerivedGradient:
    """It takes the op's inputs, the gradient of each output, and the attributes, and gives that of each input.

    A gradient's name is `prefix` and its tensor's. A loop sums each over the dimensions that its input lacks.
    """

    def __init__(
        self, op: Op, functor: Functor, view: Align | None, prefix: str, saves: Mapping[str, Names] | None = None
    ) -> None:
        """It may also take the outputs that the op `saves`, each in place of some inputs."""
        self._op, self._functor, self._view, self._saved = op, functor, view, tuple(saves or ())
        self.inputs = [name for name in op.inputs if not (functor.roles and functor.roles[name] is Role.SAVED)]
        self.unread = {name for names in (saves or {}).values() for name in as_names(names, op.inputs, "input")}
        self.incoming = {name: prefix + name for name in op.outputs}
        self.outgoing = {name: prefix + name for name in self.inputs}
        self._extras = [*as_names(self._saved, op.outputs, "output"), *[ROW_VALUES] * (op.saving is not None)]
        if taken := {*op.argument_names} & {*self.incoming.values(), *self.outgoing.values(), *self._extras}:
            raise InvalidArgumentError(f"grad=True needs the name {min(taken)} for a gradient; rename that parameter")

    def inference(self) -> Callable[..., Any]:
        """With the signature that `register_op` reads."""
        op = self._op
        optional = {name: op.inputs[name].optional for name in self.inputs}
        optional |= dict.fromkeys(self.incoming.values(), len(op.outputs) > 1)
        optional |= {name: name == ROW_VALUES for name in self._extras}
        attributes = (each for each in inspect.signature(op.function).parameters.values() if each.name in op.attributes)
        signature = inspect.Signature([*(inspect.Parameter(name, _BY_NAME) for name in optional), *attributes])
        annotations = {name: TensorMeta | None if may_lack else TensorMeta for name, may_lack in optional.items()}
        annotations |= {name: spec.annotation for name, spec in op.attributes.items()}
        return declared(lambda **arguments: self._infer(arguments), op.function, signature, annotations)

    def functor(self) -> Functor:
        forward = self._functor
        taken = [name for name in inspect.signature(forward.body).parameters if name != ROW_VALUES or not forward.roles]

        def body(**arguments: Any) -> dict[str, Any]:
            results = forward.body(**{name: value for name, value in arguments.items() if name in taken})
            pairs = [
                (result, cotangent)
                for output, name in self.incoming.items()
                if arguments[name] is not None
                for result, cotangent in zip(_parts(results.get(output)), _parts(arguments[name]), strict=False)
            ]
            flat = (
                next(_parts(arguments[name])[0] for name in self.incoming.values() if arguments[name] is not None) * 0
            )
            gradients = {name: _gradient(arguments[source], pairs, flat) for source, name in self.outgoing.items()}
            return self._from_what_was_saved(gradients, results, arguments) if self._extras else gradients

        names = dict.fromkeys((*self.inputs, *self._op.attributes, *taken, *self.incoming.values(), *self._extras))
        signature = inspect.Signature([inspect.Parameter(name, _BY_NAME) for name in names])
        made = Functor(declared(body, forward.body, signature, {}))
        made.first_traces = forward.first_traces
        if (roles := forward.roles) is not None:
            gradients = (*self.incoming.items(), *self.outgoing.items())
            made.roles = {**roles, **{gradient: roles[name] for name, gradient in gradients}}
        return made

    def view(self, binding: Binding) -> Binding:
        """Each gradient lines up as its tensor does in the op's own call."""
        inputs = {name: slot for name, slot in binding.inputs.items() if name in self.inputs}
        outputs = {output: slot for output, name in self.incoming.items() if (slot := binding.inputs[name])}
        own = replace(binding, inputs=inputs, outputs=outputs)
        own = self._view(own) if self._view else own
        tensors = {self.incoming[name]: slot for name, slot in own.outputs.items()}
        tensors |= {self.outgoing[name]: slot for name, slot in own.inputs.items() if slot}
        shapes = {name: slot.meta.dims for name, slot in (*tensors.items(), *own.inputs.items()) if slot}
        return restated(binding, own.lead.dims, own.lead.dtype, shapes)

    def _from_what_was_saved(
        self, gradients: dict[str, Any], results: Mapping[str, Any], arguments: dict[str, Any]
    ) -> dict[str, Any]:
        found = {name: value for name, value in gradients.items() if value is not None}
        if not found:
            return gradients
        tracer = next(iter(found.values())).tracer
        known = {results[name].index: arguments[name] for name in self._saved}
        for name, value in results.items() if arguments.get(ROW_VALUES) is not None else ():
            if is_row_value(name):
                known[value.index] = tracer.record(
                    value.instruction._replace(operation="input", operands=(), text=name)
                )
        nodes = list(tracer.indices)
        # The forward pass has checked the requirements.
        values = tracer.copy(nodes, lambda at, given: given[0] if nodes[at].operation == "require" else known.get(at))
        found = {name: values[value.index] for name, value in found.items()}
        if needed := self.unread.intersection(tracer.graph(found).inputs):
            raise UntraceableError(f"its gradient needs {min(needed)} itself, so no output can be saved in its place")
        return found

    def _infer(self, arguments: dict[str, Any]) -> tuple[TensorMeta | None, ...]:
        op = self._op
        given = {name: arguments[name] for name in self.incoming.values() if arguments[name] is not None}
        if not given:
            raise InvalidArgumentError(f"it needs one of {', '.join(self.incoming.values())}")
        check_tensor(**given, **{name: arguments[name] for name in self._extras})
        check_computable(**{name: meta.dtype for name, meta in given.items()})
        own = op.saving().op if op.saving and arguments[ROW_VALUES] else op
        results = own.infer({name: arguments.get(name) for name in op.inputs}, arguments)
        for output, name in (*self.incoming.items(), *((name, name) for name in self._extras)):
            dout, result = arguments[name], results.get(output)
            dims = result.dims if isinstance(result, TensorMeta) else None
            if dout and (dout.dims != dims or not dout.dtype.real_type.is_floating):
                raise InvalidArgumentError(f"{name} is {dout.dtype} {dout.dims}; expected floats with dims {dims}")
        first = next(iter(given.values()))
        inputs = (None if name in op.meta_only else arguments[name] for name in self.inputs)
        return tuple(gradient_like(x, first) if x and _has_gradient(x) else None for x in inputs)


def _has_gradient(x: TensorMeta) -> bool:
    return not isinstance(x, NumberMeta) and x.dtype.real_type.is_floating


def _is_a_float_tensor(value: Value) -> bool:
    return value.instruction.level >= Level.ROW and value.instruction.dtype.is_floating


def _parts(number: object) -> list[Value]:
    return [number.real, number.imag] if isinstance(number, Complex) else [number] if isinstance(number, Value) else []


def _gradient(x: object, pairs: Sequence[tuple[Value, Value]], flat: Value) -> Value | Complex | None:
    """`flat` is that of an input which no result uses: 0, but NaN where the incoming gradient is not finite."""
    sources = [part for part in _parts(x) if _is_a_float_tensor(part)]
    parts = [flat if part is None else part for part in pullback(pairs, sources)]
    return Complex(*parts) if len(parts) == 2 else parts[0] if parts else None
