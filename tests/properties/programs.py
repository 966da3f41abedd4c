"""Random functions in the functor language, the same functions in torch, and how far their results may differ."""

import functools
from contextlib import contextmanager
from types import FunctionType
from typing import Annotated

import torch
from torch.overrides import TorchFunctionMode

import phi

# Each takes any finite numbers. None has a jump, at which one rounding would decide the result.
ON_ELEMENTS = [
    *("{a} * fn.tanh({b})", "{a} - {b}", "{a} + 0.3 * {b}", "{a} / (2 + {b} * {b})", "{a} * fn.sigmoid({b})"),
    *("fn.sqrt(1 + {a} * {a}) - {b}", "{a} * fn.rsqrt(0.5 + {b} * {b})", "fn.log(1.5 + {a} * {a}) + {b}"),
    *("fn.erf({a}) + {b}", "fn.sin(fn.tanh({a}) * 3) * {b}", "fn.exp(-{a} * {a}) - {b}", "fn.log1p({a} * {a}) * 0.5"),
    *("fn.where({input} > 0.25, {a}, {b})", "abs({input}) * {a}", "fn.clamp({input}, -0.5, 0.75) + {a}"),
]
REDUCTIONS = [
    *("fn.mean({a})", "fn.sum({a} * {b}) / fn.width()", "fn.rsqrt(fn.mean({a} * {a}) + 0.1)", "fn.logsumexp({a})"),
    *("fn.amax({a})", "fn.amin({a})", "fn.tanh(fn.sum({a}) / 64)"),
]
OVER_ALL = ["{a} - fn.mean({a})", "fn.exp({a} - fn.logsumexp({a})) + {b}", "{a} * fn.rsqrt(fn.mean({a} * {a}) + 0.1)"]
ALONG_ROWS = [
    *OVER_ALL,
    *("fn.swap({a}, {distance}) - {b}", "fn.where(fn.column() < 3, {a}, {b} / (1 + fn.column()))"),
    *("fn.where(fn.column() == label, {a}, {b})", "fn.where(fn.column() <= label, {a}, 0) + fn.stop_gradient({b})"),
]


class Program:
    """Lines of Python. `varies` says of each value whether it differs from element to element."""

    def __init__(self, rng, inputs, spanning=()):
        """Without `spanning` steps, which take values that vary, it has no reductions either."""
        self.rng, self.varies, self.lines = rng, dict(inputs), []
        self._spanning, self._exact, self._distance = spanning, list(inputs)[-1], rng.choice((1, 2, 5, 16))

    @property
    def last(self):
        return next(reversed(self.varies))

    def pick(self, varying=False):
        return self.rng.choice([name for name, varies in self.varies.items() if varies or not varying])

    def let(self, expression, varies):
        self.varies[name := f"v{len(self.lines)}"] = varies
        self.lines.append(f"{name} = {expression}")
        return name

    def reduce(self):
        a = self.last if self.varies[self.last] else self.pick(varying=True)
        return self.let(self.rng.choice(REDUCTIONS).format(a=a, b=self.pick()), False)

    def grow(self, count):
        """Each step takes the last value, so reductions wait for each other."""
        for _ in range(count):
            kind, a, b = self.rng.random() if self._spanning else 1, self.last, self.pick()
            if kind < 0.25:
                self.reduce()
                continue
            form = self.rng.choice(self._spanning if kind < 0.55 and self.varies[a] else ON_ELEMENTS)
            varies = self.varies[a] or "{input}" in form or ("{b}" in form and self.varies[b])
            self.let(form.format(a=a, b=b, input=self._exact, distance=self._distance), varies)
        return self.last

    def returns(self, results):
        self.lines.append("return {" + ", ".join(f"{name!r}: {value}" for name, value in results.items()) + "}")

    def function(self, name, signature, language=phi.functor):
        self._source = "\n    ".join([f"def {name}({signature}):", *self.lines])
        exec(self._source, found := {"fn": language, "phi": phi, "Annotated": Annotated, "__name__": __name__})
        return found[name]

    @contextmanager
    def shown_on_failure(self, *notes):
        try:
            yield
        except Exception as error:
            error.add_note("\n".join(map(str, (self._source, *notes))))
            raise


class InTorch:
    """`phi.functor` for float64 tensors that broadcast to `dims`, with rows along the last."""

    def __init__(self, dims):
        self._dims, self.has_near_ties = dims, False

    def __getattr__(self, name):
        if name in ("sum", "mean", "logsumexp"):
            return lambda x: getattr(torch, name)(x.expand(self._dims), -1, keepdim=True)
        if name in ("maximum", "minimum"):
            return lambda x, y: getattr(torch, name)(x, torch.as_tensor(y, dtype=x.dtype))
        return torch.detach if name == "stop_gradient" else getattr(torch, name)

    def amax(self, x):
        top = x.expand(self._dims).amax(-1, keepdim=True)
        gaps = top.detach().subtract(x.detach())
        self.has_near_ties |= bool(((gaps > 0) & (gaps < 1e-5 * (1 + top.abs()))).any())
        return top

    def amin(self, x):
        return -self.amax(-x)

    def width(self):
        return self._dims[-1]

    def column(self):
        return torch.arange(self.width())

    def swap(self, x, distance):
        partners = self.column() + torch.where(self.column() // distance % 2 == 0, distance, -distance)
        return torch.where(partners < self.width(), x.expand(self._dims)[..., partners % self.width()], 0)


def in_torch(function, dims):
    """A function of a module that calls the language `fn`, on torch's tensors. Nothing of phi's runs in it."""
    twin = FunctionType(function.__code__, function.__globals__ | {"fn": InTorch(dims)}, None, function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


class _Noise(TorchFunctionMode):
    """Moves each operand of each arithmetic op by a random fraction of itself, and so each gradient too."""

    _ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "sum", "mean", "logsumexp", "exp"})

    def __init__(self, size, seed):
        super().__init__()
        self._size, self._generator = size, torch.Generator().manual_seed(seed)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__.strip("_")
        if name in ("tanh", "sigmoid", "erf", "sin"):  # near their flat parts a slope is only as exact as the value
            return function(self._moved(args[0])) + self._moved(args[0].sin()) - args[0].sin()
        return function(*(map(self._moved, args) if name in self._ARITHMETIC else args), **kwargs or {})

    def _moved(self, x):
        if not (torch.is_tensor(x) and x.is_floating_point()):
            return x
        return x * (1 + self._size * (2 * torch.rand(x.shape, generator=self._generator).double() - 1))


def with_spread(reference, compute_type):
    """Each tensor that `reference()` gives, and how far errors of about a hundred last places in each op move it.

    So the allowance grows just where terms cancel.
    """
    exact, size = [x.detach() for x in reference()], 1e-11 if compute_type is torch.float64 else 2e-5
    moves = []
    for seed in range(5):
        with _Noise(size, seed):
            moved = reference()
        moves.append([(x.detach() - y).abs() for x, y in zip(moved, exact, strict=True)])
    spreads = [functools.reduce(torch.maximum, each) for each in zip(*moves, strict=True)]
    floors = [spread.median() + size / 100 if spread.numel() else 0 for spread in spreads]
    return [(x, spread + floor) for x, spread, floor in zip(exact, spreads, floors, strict=True)]


def assert_within(got, exact, spread, name, last_place=None):
    """`got` is one of the two numbers of its dtype around a value that is within `spread` of `exact`."""
    limits, got = torch.finfo(got.dtype), got.detach().cpu().double()
    allowed = spread + (last_place or limits.eps) * (exact.abs() + spread + limits.tiny)
    overflows = (exact.abs() + allowed > limits.max) & got.isinf()
    if not (is_close := ((got - exact).abs() <= allowed) | overflows).all():
        at = tuple((~is_close).nonzero()[0].tolist())
        raise AssertionError(
            f"{name}: {(~is_close).sum()} of {got.numel()} are off. "
            f"At {at} it is {got[at]:.9g}, and not {exact[at]:.9g} give or take {allowed[at]:.3g}"
        )
