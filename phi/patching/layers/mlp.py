"""Gated MLPs. Projections that are not plain are still called, so LoRA, hooks and quantised weights work."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from phi.core.torch_internals import version_of
from phi.patching.layers.projections import project_gate_and_project
from phi.patching.proving.guard import Guard
from phi.patching.proving.probe import Draws, Probe
from phi.patching.proving.stand_in import Stubs, proved, stand_in, takes_one_argument
from phi.patching.proving.watch import PIECES, Watch, names
from phi.patching.swap import Proofs, Refusal
from phi.registry.plan.form import PLAIN_TYPES
from phi.registry.run import run

Tensor = torch.Tensor
Module = torch.nn.Module
_ALLOWED = PIECES | names("silu gelu sigmoid tanh erf")
_F32, _BF16 = torch.float32, torch.bfloat16
# Leading dims, a scale, whether in training, and the dtypes of the input and of the projections.
_PROBES = (
    ((2, 3), 1, True, _F32, _F32),
    ((5,), 1e-2, False, _F32, _F32),
    ((2, 1, 3), 30, True, _F32, _F32),
    ((2, 3), 1, False, _BF16, _BF16),
    ((2, 3), 1, True, _F32, _BF16),
    ((2, 3), 1, True, torch.float16, torch.float16),
)
_ANY_WIDTH = 24


class _Gate(NamedTuple):
    op: str
    options: dict[str, str]
    activation: Callable[[Tensor], Tensor]


_GATES = (
    _Gate("swiglu", {}, functional.silu),
    _Gate("geglu", {}, functional.gelu),
    _Gate("geglu", {"approximate": "tanh"}, partial(functional.gelu, approximate="tanh")),
)


class _Route(NamedTuple):
    """The children in the order of their calls: those that take the input, and those that follow the gate."""

    first: tuple[str, ...]
    then: tuple[str, ...]


class GatedMLP:
    """Shared by the modules for which its guard holds."""

    def __init__(self, module: Module, widths: dict[str, int], guard: Guard) -> None:
        self._guard, draw, seen = guard, Draws(), set()
        forms = [(gate, is_first) for gate in _GATES for is_first in (True, False)]
        for leading, scale, training, dtype, projected in _PROBES:
            x, children = draw((*leading, _ANY_WIDTH), 1, dtype), Stubs()
            results = {name: draw((*leading, width), scale, projected) for name, width in widths.items()}
            copies = {name: result.clone() for name, result in results.items()}  # an activation may work in place
            given = {name: partial(children.stub, name, copy) for name, copy in copies.items()}
            watch = Watch(_ALLOWED, (x, *copies.values()))
            with torch.set_grad_enabled(training):
                out = watch.run(stand_in(module, guard, given, training), x)
            route, product = _route(children, x, out)
            seen.add((route, tuple(watch.steps)))
            if len(seen) > 1 or product.dtype not in (dtype, projected):
                raise Refusal("its steps depend on its dtypes or its mode")
            if projected is _F32:
                probe = Probe(draw, [results[name] for name in route.first], [product])
                forms = [each for each in forms if probe.matches(partial(_formula, *each))]
            if not forms:
                raise Refusal("it is not silu or gelu of one projection, times another")
        self._first, self._then = route
        (self._gate, self._gate_is_first), self.name = forms[0], forms[0][0].op
        self._op = f"phi::{self.name}", self._gate.options
        is_usual = len(self._first) == 2 and self._then
        self._linears = attrgetter(*_terms(self._gate_is_first, *self._first), self._then[0]) if is_usual else None

    def __call__(self, module: Module, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or type(x) not in PLAIN_TYPES or not self._guard.holds(module):
            return NotImplemented
        out, then = self._linears and project_gate_and_project(x, self._op, self._linears(module)), self._then[1:]
        if out is None:
            out, then = self._gated(*[getattr(module, name)(x) for name in self._first]), self._then
        for name in then:
            out = getattr(module, name)(out)
        return out

    def _gated(self, *projections: Any) -> Any:
        gate, up = _terms(self._gate_is_first, *projections)
        if type(gate) is type(up) is Tensor and (gate.is_cuda or gate.is_cpu) and not gate.is_nested:
            return run(self._op[0], gate, up, **self._op[1])
        return self._gate.activation(gate) * up


def _terms(gate_is_first: bool, *projections: Any) -> Any:
    pair = projections if len(projections) == 2 else projections[0].chunk(2, -1)
    return pair if gate_is_first else pair[::-1]


def _formula(gate: _Gate, gate_is_first: bool, *projections: Tensor) -> list[Tensor]:
    first, second = _terms(gate_is_first, *projections)
    return [gate.activation(first) * second] if first.shape == second.shape else []


def _route(stubs: Stubs, x: Tensor, out: object) -> tuple[_Route, Tensor]:
    """With what the gate has given."""
    count = next((at for at, call in enumerate(stubs.calls) if call.given is not x), len(stubs.calls))
    first, then = stubs.calls[:count], stubs.calls[count:]
    taken = [*(call.given for call in then), out]
    is_chain = all(given is call.result for given, call in zip(taken[1:], then, strict=True))
    route = _Route(*(tuple(call.name for call in calls) for calls in (first, then)))
    if count not in (1, 2) or not is_chain or not isinstance(taken[0], Tensor):
        raise Refusal("it does more than to project its input, gate it, and pass that on")
    if len({*route.first, *route.then}) < len(stubs.calls) or version_of(x):
        raise Refusal("it calls a child twice, or overwrites its input")
    if any(version_of(call.result) for call in then):
        raise Refusal("it changes a child's result in place")
    return route, taken[0]


def _is_projection(module: Module) -> bool:
    return isinstance(getattr(module, "out_features", None), int)


def _is_called(child: Module) -> bool:
    """Whether it is to run as it is, and so is no part of the gate."""
    has_weights = _is_projection(child) or next(child.parameters(), None) is not None
    return has_weights or isinstance(child, torch.nn.Dropout | torch.nn.Identity)


def find_mlp(module: Module, proofs: Proofs) -> GatedMLP | None:
    """Raises only for a module that looks like an MLP."""
    children = dict(module.named_children())
    called = {name: child for name, child in children.items() if _is_called(child)}
    if not called or not takes_one_argument(module) or _is_projection(module):
        return None
    widths = {name: getattr(child, "out_features", _ANY_WIDTH) for name, child in called.items()}
    try:
        return proved(proofs, ("mlp", *widths.items()), module, partial(GatedMLP, module, widths))
    except Refusal:
        if "experts" in children:
            raise Refusal("it routes tokens to experts") from None
        if any(word in type(module).__name__.lower() for word in ("mlp", "feedforward", "ffn", "glu")):
            raise
        return None
