"""RMS norms and layer norms, by whatever code."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from phi.nn.arguments import autocast_of, under_autocast
from phi.nn.norms import rms_epsilon, run_norm
from phi.patching.internals import is_intercepted
from phi.patching.proving.guard import Guard
from phi.patching.proving.probe import Draws, Probe, has_loops
from phi.patching.proving.stand_in import proved, stand_in, takes_one_argument
from phi.patching.proving.watch import Watch, apart, names
from phi.patching.swap import SWAP, Proofs, Refusal
from phi.registry.plan.form import PLAIN_TYPES

Tensor = torch.Tensor
Module = torch.nn.Module
Dims = tuple[int, ...]
_ALLOWED = names("mean sum var var_mean std std_mean sqrt rsqrt reciprocal norm linalg_vector_norm layer_norm rms_norm")
# Leading dims, a scale, and whether in training. The small scales show where an epsilon is.
_PROBES = ((2, 3), 1, True), ((5,), 1e-3, False), ((2, 1, 3), 1e-6, True), ((3, 2), 1e-9, False), ((4,), 1e4, True)
_ANY_WIDTH = (24,)


class _Formula(NamedTuple):
    is_centred: bool
    epsilon: float | None  # None for torch's default
    weight: str | None  # the attribute that has it
    bias: str | None
    zero_centered: bool

    def evaluate(self, order: list[str], rank: int, x: Tensor, *tensors: Tensor) -> list[Tensor]:
        axes, named = tuple(range(-rank, 0)), dict(zip(order, tensors, strict=True))
        x = x - x.mean(axes, keepdim=True) if self.is_centred else x
        out = x * (x.square().mean(axes, keepdim=True) + rms_epsilon(self.epsilon, torch.float32)).rsqrt()
        out = out * (named[self.weight] + self.zero_centered) if self.weight else out
        return [out + named[self.bias] if self.bias else out]


class _Proof(NamedTuple):
    formula: _Formula
    steps: object  # those of its code
    is_contiguous: bool  # its result is, whatever its input


class Call(NamedTuple):
    """The arguments of a norm's op, after the input."""

    tensors: tuple[Tensor | None, ...]
    is_centred: bool
    options: dict[str, Any]
    is_contiguous: bool


class Norm:
    """Shared by the modules for which its guard holds."""

    def __init__(self, module: Module, held: list[str], dims: Dims | None, guard: Guard) -> None:
        self._held, self._guard, self.rank = held, guard, len(dims or _ANY_WIDTH)
        self._formula = self._prove(module, dims or _ANY_WIDTH, (2,)).formula
        self._calls: dict[object, tuple[dict[str, Any], bool] | None] = {}
        self.is_centred = self._formula.is_centred
        self.name = "layer_norm" if self.is_centred else "rms_norm"
        self._op = f"phi::{self.name}"

    def __call__(self, module: Module, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        call = None if args or kwargs or type(x) not in PLAIN_TYPES else self.call_for(module, x, x.dtype)
        if call is None:
            return NotImplemented
        return run_norm(self._op, x, self.rank, call.tensors, call.options, call.is_contiguous)

    def call_for(self, module: Module, x: Tensor, dtype: torch.dtype) -> Call | None:
        """For an input like `x` but of this dtype. None if the module's own code is to run."""
        if x.is_nested or x.is_sparse or torch.compiler.is_dynamo_compiling() or not self._guard.holds(module):
            return None
        formula, shape = self._formula, x.shape
        weight = getattr(module, formula.weight, None) if formula.weight else None
        bias = getattr(module, formula.bias, None) if formula.bias else None
        key = shape[-self.rank :], len(shape), dtype, x.device, autocast_of(x), _traits(weight), _traits(bias)
        try:
            found = self._calls[key]
        except KeyError:
            found = self._calls[key] = self._options(module, *key)
        except TypeError:  # a size is symbolic
            return None
        return found and Call((weight, bias) if self.is_centred else (weight,), self.is_centred, *found)

    def _options(self, module: Module, *key: Any) -> tuple[dict[str, Any], bool] | None:
        try:
            return apart(self._try, module, *key)
        except Refusal:
            return None

    def _try(
        self, module: Module, dims: Dims, rank: int, dtype: torch.dtype, device: torch.device, autocast: Any, *held: Any
    ) -> tuple[dict[str, Any], bool] | None:
        """Proves it for this shape. Its result on such tensors shows the dtype, and that its steps are the same."""
        traits = {name: each for name, each in zip(self._formula[2:4], held, strict=True) if name}
        if len(dims) < self.rank or not has_loops(dtype, device):
            return None
        if any(each is None or each[1:] != (device, dims) for each in traits.values()):
            return None
        leading = ((1,) * rank + (2, 3))[2 + len(dims) :]
        proof, x = self._prove(module, dims, leading), torch.ones(leading + dims, dtype=dtype, device=device)
        tensors = {name: torch.ones(dims, dtype=each[0], device=device) for name, each in traits.items()}
        watch = Watch(_ALLOWED, (x, *tensors.values()))
        with under_autocast(device, autocast):
            out = watch.run(self._layer(module, tensors.__getitem__, True), x)
        if (proof.formula, proof.steps, out.shape, out.device) != (self._formula, watch.steps, x.shape, device):
            return None
        options: dict[str, Any] = {"epsilon": rms_epsilon(self._formula.epsilon, dtype)}
        options |= {"dtype": out.dtype} if out.dtype is not dtype else {}
        return options | ({"zero_centered": True} if self._formula.zero_centered else {}), proof.is_contiguous

    def _layer(self, module: Module, tensor: Callable[[str], Tensor], training: bool) -> Any:
        return stand_in(module, self._guard, {name: partial(tensor, name) for name in self._held}, training)

    def _prove(self, module: Module, dims: Dims, first: Dims) -> _Proof:
        """The first probe has the leading dims `first`."""
        draw, formulas, steps = Draws(), None, None
        tensors, used = {name: draw(dims) for name in self._held}, dict[str, Tensor]()
        for leading, scale, training in ((first, 1, True), *_PROBES):
            x = draw((*leading, *dims), scale)
            watch = Watch(_ALLOWED, (x, *tensors.values()))
            layer = self._layer(module, lambda name: used.setdefault(name, tensors[name]), training)
            with torch.set_grad_enabled(scale != 1e-9):
                out = watch.run(layer, x)
            probe, steps = Probe(draw, [x, *used.values()], [out]), steps or watch.steps
            formulas = _formulas(used, watch) if formulas is None else formulas
            formulas = [each for each in formulas if probe.matches(partial(each.evaluate, list(used), len(dims)))]
            if not formulas:
                raise Refusal("its values or gradients are not those of an RMS norm or a layer norm")
        across = draw((3, 2, *dims)).transpose(0, 1)
        assert formulas is not None
        return _Proof(formulas[0], steps, self._layer(module, tensors.__getitem__, True)(across).is_contiguous())


def unseen_call(module: Any, x: Tensor, dtype: torch.dtype) -> Call | None:
    """For a norm that is to be fused. None unless nobody can tell that the module is not called."""
    swap, base = getattr(module, SWAP, None), type(module).__base__
    if swap is None or type(swap.run) is not Norm or getattr(base, "forward", None) is not swap.original:
        return None
    call = None if swap.run.rank > 1 or is_intercepted(module) else swap.run.call_for(module, x, dtype)
    return call if call is not None and (not call.is_contiguous or x.is_contiguous()) else None


def _traits(tensor: Any) -> object:
    return (tensor.dtype, tensor.device, tensor.shape) if type(tensor) in PLAIN_TYPES else None


def _formulas(tensors: Mapping[str, Tensor], watch: Watch) -> list[_Formula]:
    """Any float that the code has used may be its epsilon."""
    epsilons = dict.fromkeys((*(x for _, floats in watch.steps for x in floats if x >= 0), None))

    def each_one() -> Iterator[_Formula]:
        for weight, bias in dict.fromkeys(itertools.permutations([*tensors, None, None][:2])):
            for epsilon, is_centred, zero_centered in itertools.product(epsilons, (False, True), (False, True)):
                if (is_centred or not bias) and (weight or not zero_centered):
                    yield _Formula(is_centred, epsilon, weight, bias, zero_centered)

    return list(each_one())


def find_norm(module: Module, proofs: Proofs) -> Norm | None:
    """Raises only for a module that looks like a norm."""
    is_named = "norm" in type(module).__name__.lower()
    held = dict(itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))
    shapes = {tuple(each.shape) for each in held.values() if not torch.nn.parameter.is_lazy(each)}
    if any(True for child in module.children() for _ in child.parameters()):
        if is_named and hasattr(module, "parametrizations"):
            raise Refusal("its weight is parametrized")
        return None
    given = getattr(module, "normalized_shape", None)
    dims = next(iter(shapes), tuple(given) if isinstance(given, tuple | list) else None)
    try:
        if not takes_one_argument(module):
            raise Refusal("it takes more than one tensor")
        if len(held) > 2 or len(shapes) != bool(held) or dims == () or (len(dims or ()) > 1 and given is None):
            raise Refusal("its tensors are not a weight and a bias along the last dimension")
        return proved(proofs, ("norm", *held, dims), module, partial(Norm, module, list(held), dims))
    except Refusal:
        if is_named:
            raise
        return None
