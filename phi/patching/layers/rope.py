"""A rotary embedding that attention calls as a global function of tensors, a cosine table and a sine table."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from phi.nn.arguments import autocast_of, under_autocast
from phi.patching.layers.norm import Call, unseen_call
from phi.patching.proving.guard import Guard, is_constant
from phi.patching.proving.probe import Draws, Probe, has_loops
from phi.patching.proving.stand_in import required_parameters
from phi.patching.proving.watch import PIECES, Watch, apart, names
from phi.patching.swap import Refusal, own_class
from phi.registry.run import run

Tensor = torch.Tensor
_ALLOWED = PIECES | names("cat concat concatenate stack repeat_interleave repeat transpose movedim")
_SIDE = 3  # as many heads as tokens, so that either may come first
# How a table becomes one that has a column for each rotated element.
_TABLES: dict[str, Callable[[Tensor], Tensor]] = {
    "whole": lambda table: table,
    "first half, in pairs": lambda table: table[..., : table.shape[-1] // 2].repeat_interleave(2, -1),
    "twice": lambda table: torch.cat((table, table), -1),
    "in pairs": lambda table: table.repeat_interleave(2, -1),
}


class _Form(NamedTuple):
    heads_axis: int
    table: str
    interleaved: bool

    def tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        widen, axis = _TABLES[self.table], self.heads_axis - 4
        return widen(cos).unsqueeze(axis), widen(sin).unsqueeze(axis)

    def evaluate(self, *tensors: Tensor) -> list[Tensor]:
        cos, sin = self.tables(*tensors[-2:])
        rotated, results = cos.shape[-1], []
        for x in tensors[:-2] if rotated % 2 == 0 and all(rotated <= x.shape[-1] for x in tensors[:-2]) else ():
            pairs, axis = ((-1, 2), -1) if self.interleaved else ((2, -1), -2)
            first, second = x[..., :rotated].unflatten(-1, pairs).unbind(axis)
            turned = x[..., :rotated] * cos + torch.stack((-second, first), axis).flatten(-2) * sin
            results.append(torch.cat((turned, x[..., rotated:]), -1))
        return results


class _Served(NamedTuple):
    form: _Form
    options: list[dict[str, Any]]  # for each turned tensor


class _Normed(NamedTuple):
    """An RMS norm that is yet to be computed."""

    x: Tensor
    call: Call
    dtype: torch.dtype

    def compute(self) -> Tensor:
        return run("phi::rms_norm", self.x, *self.call.tensors, **self.call.options)  # type: ignore[no-any-return]


def norm_later(module: Any, x: Any, *axes: int) -> Any:
    """`module(x)`, with any two `axes` transposed. Only a `Rotation` can take the result."""
    call = unseen_call(module, x, x.dtype) if type(x) is Tensor and x.ndim == 4 else None
    if call is None or call.is_centred:
        return module(x).transpose(*axes) if axes else module(x)
    return _Normed(x.transpose(*axes) if axes else x, call, call.options.get("dtype", x.dtype))


def _rotated(x: Any, options: dict[str, Any], cos: Tensor, sin: Tensor) -> Any:
    if type(x) is _Normed:
        return run("phi::rms_norm_rope", x.x, cos, sin, *x.call.tensors, **(x.call.options | options))
    return run("phi::rope", x, cos, sin, **options)


class Rotation:
    """It proves the function for each new kind of call, since only a call shows the widths and the options."""

    def __init__(self, function: Any, count: int, guard: Guard) -> None:
        self._function, self._count = function, count
        self._served: dict[object, _Served | None] = {}
        is_wrapped = isinstance(function, torch.nn.Module)  # by the `kernels` package, which keeps state of its own
        guard.follow("a wrapper", own_class(function).forward if is_wrapped else function, must_be_pure=not is_wrapped)
        try:
            apart(self._prove, [(4, 16)] * (count - 2) + [(3, 16)] * 2, {}, ())
        except Refusal:  # its tables may have a column for each pair
            apart(self._prove, [(4, 16)] * (count - 2) + [(3, 8)] * 2, {}, ())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors, extras = args[: self._count], args[self._count :]
        served = self._served_for(tensors, extras, kwargs) if len(tensors) == self._count else None
        if served is None:
            return self._function(*(each.compute() if type(each) is _Normed else each for each in args), **kwargs)
        cos, sin = served.form.tables(*tensors[-2:])
        results = tuple(map(_rotated, tensors, served.options, (cos, cos), (sin, sin)))
        return results if len(results) > 1 else results[0]

    def _served_for(self, tensors: Sequence[Any], extras: tuple[Any, ...], named: dict[str, Any]) -> _Served | None:
        if torch.compiler.is_dynamo_compiling() or ((extras or named) and not is_constant((*extras, *named.values()))):
            return None
        traits: list[Any] = []
        for each in tensors:
            x = each.x if type(each) is _Normed and len(traits) < self._count - 2 else each
            if type(x) is not Tensor or x.is_nested:
                return None
            traits.append((x.ndim, x.shape[-1:], each.dtype, x.device))
        autocast = autocast_of(x)
        key = (*traits, autocast, extras, *named.items())
        try:
            return self._served[key]
        except KeyError:
            served = None
        except TypeError:  # a size is symbolic
            return None
        with suppress(Refusal):
            served = apart(self._try, traits, autocast, named, extras)
        self._served[key] = served  # not before, since an interrupt is no refusal
        return served

    def _try(self, traits: list[Any], autocast: Any, named: dict[str, Any], extras: tuple[Any, ...]) -> _Served | None:
        """The code's own results show their dtypes, and that it takes the same steps for such tensors."""
        device = traits[0][3]
        if not all(has_loops(dtype, where) and where == device for _, _, dtype, where in traits):
            return None
        shapes = [(rank, width) for rank, (width,), _, _ in traits]
        form, steps = self._prove(shapes, named, extras)
        given = [torch.ones(_dims(*x), dtype=each[2], device=device) for x, each in zip(shapes, traits, strict=True)]
        watch = Watch(_ALLOWED, given)
        with under_autocast(device, autocast):
            results = self._results(watch, given, named, extras)
        if watch.steps != steps or any(each.device != device for each in results):
            return None
        pairs = {"interleaved": True} if form.interleaved else {}
        dtypes = [{} if out.dtype is x.dtype else {"dtype": out.dtype} for out, x in zip(results, given, strict=False)]
        return _Served(form, [pairs | each for each in dtypes])

    def _prove(self, shapes: list[tuple[int, int]], named: dict[str, Any], extras: Any) -> tuple[_Form, object]:
        if any(rank != 4 for rank, _ in shapes[:-2]):
            raise Refusal("its inputs do not have heads")
        draw, forms = Draws(), list(itertools.starmap(_Form, itertools.product((1, 2), _TABLES, (False, True))))
        for scale in (1, 1e-3, 1e3):
            watch = Watch(_ALLOWED, tensors := [draw(_dims(*each), scale) for each in shapes])
            probe = Probe(draw, tensors, self._results(watch, tensors, named, extras))
            forms = [each for each in forms if probe.matches(each.evaluate)]
            if not forms:
                raise Refusal("its values or gradients are not those of a rotation of pairs")
        return forms[0], watch.steps

    def _results(self, watch: Watch, tensors: list[Tensor], named: dict[str, Any], extras: Any) -> Any:
        result = watch.run(partial(self._function, **named), *tensors, *extras)
        return [result] if self._count == 3 or type(result) is not tuple else result


def _dims(rank: int, width: int) -> tuple[int, ...]:
    return (2, *[_SIDE] * (rank - 2), width) if rank > 2 else (_SIDE, width)


def find_rotation(value: object, guard: Guard) -> Rotation | None:
    """Only a function that names its tables is tried, since calling any other might do harm."""
    function: Any = value.forward if isinstance(value, torch.nn.Module) else value
    taken = required_parameters(function) if callable(value) and not isinstance(value, type) else []
    if not any("cos" in name for name in taken) or not any("sin" in name for name in taken):
        return None
    if len(taken) not in (3, 4):
        raise Refusal("its rotation takes more than its inputs and two tables")
    return Rotation(value, len(taken), guard)
