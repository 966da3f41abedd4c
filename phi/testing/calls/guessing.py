"""Find arguments for an op that phi knows nothing about, by trying likely ones on its shape inference."""

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from phi.compiler.rows import ROW_VALUES, Role
from phi.core.dtype import DataType
from phi.core.meta import TensorMeta
from phi.core.strides import Dims
from phi.kernels.define.row_function import RowFunction
from phi.registry.define.kernel import Arg, Kernel
from phi.registry.define.key import KernelKey
from phi.registry.define.op import Op
from phi.registry.define.schema import REQUIRED, AttributeSpec
from phi.testing.calls.samples import Arguments, Sample, map_tensors

_SHAPES: tuple[Callable[[Dims], Dims], ...] = (
    lambda dims: dims,
    lambda dims: dims[-1:],
    lambda dims: (1,),
    lambda dims: (),
    lambda dims: dims[:1],
    lambda dims: dims[:-1],
    lambda dims: (*dims[:-2], *dims[-1:], _free(dims)),  # the right side of a product
    lambda dims: (_free(dims), *dims[-1:]),
    lambda dims: (_free(dims),),
    lambda dims: (2,),
    lambda dims: (*dims[:-1], *(size - size % 2 for size in dims[-1:])),
)
_FULL, _ROW, _PER_ROW, _SEED, _PREFIX = 0, 1, 5, 9, 10  # among those; the last two are never guessed
POSITIVE = "positive values"
SHARED_BY_ROWS = frozenset({"weight", "bias", "gamma", "beta", "w", "b"})
_OTHER_DTYPES = (DataType.INT64, DataType.BOOL, DataType.FLOAT32, DataType.INT32, DataType.UINT8)
_NUMBERS: dict[type, tuple[Any, ...]] = {float: (0.375, 1.75, -0.625), int: (1, 0, 2, -1, 3, 8), bool: (True, False)}
_MOST_TRIES = 800
_OTHER_VALUES = 2


def _free(dims: Dims) -> int:
    """A size that no input has, which grows with the case as far as a product can afford."""
    last = dims[-1] if dims else 1
    return min(last + 3, 259) if last < 2000 else 3


class _Role(NamedTuple):
    shape: int
    dtype: DataType | None  # None for the key's, or the kernel's override


Choice = dict[str, Any]
"""A role for each input that is given, and a value for each attribute."""


class Guesser:
    """A `Recipe`. `objection(arguments, dtype)` says why some arguments will not do, or returns None."""

    def __init__(
        self, kernel: Kernel, objection: Callable[[Arguments, DataType], str | None], varies_values: bool = False
    ) -> None:
        self._kernel, self._objection = kernel, objection
        self._op = kernel.schema.gradient_of or kernel.schema  # a derived gradient's other arguments follow from those
        self._varies_values = varies_values
        self._found: dict[tuple[int, DataType], dict[str, Choice]] = {}
        self.objections: dict[int, str] = {}  # to the likeliest arguments, for each rank at which none would do

    def __call__(self, dims: Dims, dtype: DataType) -> dict[str, Arguments]:
        key = len(dims), dtype
        if key not in self._found:
            probes = ((2, 3, 2, 4, 6)[5 - len(dims) :], (16,) * min(len(dims), 3) + (2,) * (len(dims) - 3))
            self._found[key] = next(filter(None, (self._search(probe, dtype) for probe in probes)), {})
        variants = {name: self._arguments(choice, dims, dtype) for name, choice in self._found[key].items()}
        if variants and self._op.saving and self._kernel.schema.gradient_of:
            plain = variants["plain"]
            if saved := self._results(self._op.saving().op, plain).get(ROW_VALUES):
                variants[f"with {ROW_VALUES}"] = plain | {ROW_VALUES: Sample(saved.dims, saved.dtype, 0.5, 2)}
        if variants and self._varies_values:
            variants |= with_other_values(variants["plain"], dtype)
        return variants

    def unvaried(self, variants: Iterable[str]) -> list[str]:
        """The optional inputs and the attributes that none of these variants changes."""
        op, varied = self._op, {variant.removeprefix("with ").partition("=")[0] for variant in variants}
        optional = (name for name, spec in op.inputs.items() if spec.optional and name != op.key[0])
        return [name for name in (*optional, *op.attributes) if name not in varied]

    def _search(self, dims: Dims, dtype: DataType) -> dict[str, Choice]:
        def objection(choice: Choice) -> str | None:
            return self._objection(self._arguments(choice, dims, dtype), dtype)

        choices = list(itertools.islice(self._choices(), _MOST_TRIES))
        plain = next((choice for choice in choices if objection(choice) is None), None)
        if plain is None:
            reason = objection(choices[0]) if choices else "no value is known for one of its attributes"
            self.objections.setdefault(len(dims), reason or "")
            return {}
        found = {"plain": plain}
        for name, spec in self._op.inputs.items():
            if name not in plain:
                fitting = (
                    plain | {name: role} for role in self._roles_of(name) if objection(plain | {name: role}) is None
                )
                found |= {f"with {name}": choice for choice in itertools.islice(fitting, 1)}
            elif self._override(name, dtype).dtype and not spec.many and plain[name].dtype is None:
                listed = self._override(name, dtype).dtype
                for other in listed[1:] if isinstance(listed, tuple) else ():
                    found[f"{name} as {other}"] = plain | {name: plain[name]._replace(dtype=other)}
        for name, attribute in self._op.attributes.items():
            others = (value for value in _values_of(attribute) if value != plain.get(name, attribute.default))
            fitting = (plain | {name: value} for value in others if objection(plain | {name: value}) is None)
            most = None if _options_of(attribute.annotation) else _OTHER_VALUES
            found |= {f"{name}={choice[name]!r}": choice for choice in itertools.islice(fitting, most)}
        return found

    def _choices(self) -> Iterator[Choice]:
        """The likeliest first: all inputs alike; then one that differs, all after some input, and any two."""
        op = self._op
        needed = [name for name, spec in op.inputs.items() if not spec.optional or name == op.key[0]]
        options: dict[str, list[Any]] = {name: self._roles_of(name) for name in needed}
        options[op.key[0]] = [role for role in _roles() if not role.shape]
        if isinstance(op.math, RowFunction):  # a wrong guess could still broadcast, and to a huge size
            options = {name: roles[:1] for name, roles in options.items()}
        options |= {name: _values_of(spec) for name, spec in op.attributes.items() if spec.default is REQUIRED}
        if not all(options.values()):
            return
        likeliest = {name: values[0] for name, values in options.items()}
        yield likeliest
        changes = [{name: value} for name, values in options.items() for value in values[1:]]
        yield from (likeliest | change for change in changes)
        for start in range(1, len(needed) - 1) if not isinstance(op.math, RowFunction) else ():
            yield from (likeliest | dict.fromkeys(needed[start:], role) for role in _roles())
        simple = [
            each for each in changes if not all(isinstance(x, _Role) and x.shape and x.dtype for x in each.values())
        ]
        yield from (likeliest | a | b for a, b in itertools.combinations(simple, 2) if a.keys() != b.keys())

    def _arguments(self, choice: Choice, dims: Dims, dtype: DataType) -> Arguments:
        arguments = {}
        for name, role in choice.items():
            if not isinstance(role, _Role):
                arguments[name] = role
            elif self._op.inputs[name].many:
                other = (3,) * max(len(dims), 1)
                arguments[name] = [self._sample(name, role, each, dtype) for each in (dims, other)]
            else:
                arguments[name] = self._sample(name, role, dims, dtype)
        if self._op is not (own := self._kernel.schema):
            # Where the forward op refuses, any gradient will do to bring that out.
            results = self._results(self._op, arguments) or dict.fromkeys(self._op.outputs, TensorMeta(dims, dtype))
            for output, meta in results.items():
                names = [
                    name for name in (output, f"d{output}") if meta and meta.dtype.is_floating and name in own.inputs
                ]
                arguments |= {name: Sample(meta.dims, meta.dtype) for name in names}
        return arguments

    def _results(self, op: Op, arguments: Arguments) -> dict[str, Any]:
        metas = {name: arguments[name].meta() if name in arguments else None for name in op.inputs}
        try:
            return op.infer(metas, {name: arguments.get(name, spec.default) for name, spec in op.attributes.items()})
        except Exception:  # the kernel's own objection will say why
            return {}

    def _roles_of(self, name: str) -> list[_Role]:
        """A function over rows says how its inputs line up."""
        math = self._op.math
        if not isinstance(math, RowFunction):
            return list(_roles())
        shapes = {Role.PER_ROW: _PER_ROW, Role.DRAWS: _SEED, Role.PREFIX: _PREFIX}
        shape = shapes.get(math.roles[name], _ROW if name in SHARED_BY_ROWS else _FULL)
        is_integer = shape == _SEED or name in math.labels
        return [_Role(shape, DataType.BOOL if name in math.masks else DataType.INT64 if is_integer else None)]

    def _sample(self, name: str, role: _Role, dims: Dims, key_dtype: DataType) -> Sample:
        listed = None if name in self._op.key else self._override(name, key_dtype).dtype
        dtype = role.dtype or (listed[0] if isinstance(listed, tuple) else listed) or key_dtype
        if not dtype.is_integer:
            return Sample(_SHAPES[role.shape](dims), dtype)
        may_be_an_index = dtype is not key_dtype
        return Sample(
            _SHAPES[role.shape](dims), dtype, *((0, min(dims, default=1) - 1) if may_be_an_index else (-9, 9))
        )

    def _override(self, name: str, dtype: DataType) -> Arg:
        kernel = self._kernel
        return kernel.overrides(KernelKey(kernel.op, kernel.backend, kernel.layout, dtype))[0].get(name, Arg())


def with_other_values(plain: Arguments, dtype: DataType) -> dict[str, Arguments]:
    changes = _other_values(dtype).items()
    return {name: map_tensors(partial(_with_values, dtype, change), plain) for name, change in changes}


def _other_values(dtype: DataType) -> dict[str, dict[str, Any]]:
    if dtype.is_floating:
        ranges = {POSITIVE: (0.25, 2), "negative values": (-2, -0.25), "large values": (-10, 10)}
        return {name: {"low": low, "high": high} for name, (low, high) in ranges.items()} | {
            "zeros and ties": {"whole": True}
        }
    # More digits than a float of the same width holds.
    largest = {DataType.INT32: 2**25, DataType.INT64: 2**54}.get(dtype)
    return {"large values": {"low": -largest, "high": largest}} if largest else {}


def _with_values(dtype: DataType, change: dict[str, Any], _: str, sample: Sample) -> Sample:
    return (
        replace(sample, **change)
        if sample.dtype is dtype or (dtype.is_floating and sample.dtype.is_floating)
        else sample
    )


def _roles() -> Iterator[_Role]:
    return (_Role(shape, dtype) for dtype in (None, *_OTHER_DTYPES) for shape in range(_SEED))


def _values_of(attribute: AttributeSpec) -> list[Any]:
    """Some that its annotation allows."""
    kinds = [*_types_in(attribute.annotation), type(attribute.default)]
    candidates = [*_options_of(attribute.annotation), *(x for kind in kinds for x in _NUMBERS.get(kind, ()))]
    if attribute.default is REQUIRED:
        candidates += (*_NUMBERS[float], *_NUMBERS[int], (0,), (1,), (1, 1))
    values = []
    for candidate in candidates:
        try:
            value = attribute.check(candidate)
        except (ValueError, TypeError):
            continue
        if value not in values:
            values.append(value)
    return values


def _types_in(annotation: Any) -> Iterator[Any]:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is None or origin is Literal:
        yield annotation
    else:
        for part in parts[:1] if origin is Annotated else parts:
            yield from _types_in(part)


def _options_of(annotation: Any) -> list[Any]:
    options: list[Any] = []
    for kind in _types_in(annotation):
        if kind is DataType:
            options += DataType.FLOAT32, DataType.FLOAT64
        elif get_origin(kind) is Literal:
            options += get_args(kind)
        elif isinstance(kind, enum.EnumType):
            options += list(kind)
    return options
