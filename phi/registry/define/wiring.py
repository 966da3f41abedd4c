"""Find an op's gradient op, and match the arguments of the two."""

from collections.abc import Iterable
from typing import NamedTuple

from phi.core.errors import InvalidArgumentError, NotFoundError, unknown
from phi.registry.define.definition import Definition
from phi.registry.define.op import Op, as_names
from phi.registry.define.schema import REQUIRED
from phi.registry.define.source import is_built_in

_SPELLINGS = ("d{}", "d_{}", "{}_grad", "grad_{}")


class Wiring(NamedTuple):
    gradient: Definition
    kept: dict[str, str]  # for each of its inputs that is one, the forward op's input or output
    incoming: dict[str, str]  # for a forward output, the input that takes its gradient
    outgoing: dict[str, str]  # for a forward input, the output that is its gradient
    attributes: tuple[str, ...]


def wiring_of(definition: Definition) -> Wiring:
    """For an op that `has_gradient`."""
    op = definition.op
    if not op.grad and op.derive is not None:
        derived: Wiring = op.derive()
        return derived
    gradient = definition.others.get(op.grad or "")
    if op.grad_taken_by and not (gradient and is_built_in(gradient.op.source)):
        raise NotFoundError(
            f"{op.name}: its gradient op {op.grad} gave up its name to the op at {op.grad_taken_by}; rename that one"
        )
    if gradient is None:
        raise NotFoundError(
            f"{op.name}: its gradient op is not registered: {unknown('op', op.grad, definition.others)}"
        )
    return _wire(op, gradient)


def _wire(op: Op, gradient: Definition) -> Wiring:
    grad_op = gradient.op
    as_names(op.grad_names, (*grad_op.inputs, *grad_op.outputs), "grad_names key")
    meanings = {name: op.grad_names.get(name, name) for name in grad_op.inputs}
    kept = {name: meant for name, meant in meanings.items() if meant and (meant in op.inputs or meant in op.outputs)}
    others = [name for name in grad_op.inputs if name not in kept]
    incoming = _gradients_among(others, op.outputs, op)
    if not incoming and len(others) == len(op.outputs) == 1:
        incoming = {op.outputs[0]: others[0]}
    attributes = tuple(name for name in grad_op.attributes if name in op.attributes)

    needed = [name for name in others if not grad_op.inputs[name].optional and name not in incoming.values()]
    needed += [name for name, spec in grad_op.attributes.items() if spec.default is REQUIRED and name not in attributes]
    if needed or not incoming:
        problem = f"needs {', '.join(needed)}" if needed else "takes no output's gradient"
        raise InvalidArgumentError(
            f"its gradient op {grad_op.name} {problem}; it may take any of "
            f"{', '.join((*op.argument_names, *op.outputs, *(f'd{name}' for name in op.outputs)))}"
        )
    outgoing = _gradients_among(grad_op.outputs, op.inputs, op)
    if not outgoing and len(grad_op.outputs) == len(op.inputs) == 1:
        outgoing = dict(zip(op.inputs, grad_op.outputs, strict=True))
    return Wiring(gradient, kept, incoming, outgoing, attributes)


def _gradients_among(offered: Iterable[str], names: Iterable[str], op: Op) -> dict[str, str]:
    known = {op.grad_names.get(name, name): name for name in offered}
    return {name: known[form.format(name)] for name in names for form in _SPELLINGS if form.format(name) in known}
