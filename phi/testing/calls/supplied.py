"""Recipes for a user's own `arguments`, and for a plain function that comes without any."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.strides import Dims
from phi.testing.calls.caller import Caller
from phi.testing.calls.guessing import SHARED_BY_ROWS, with_other_values
from phi.testing.calls.samples import Arguments, Sample, is_tensor, map_tensors, tensors_by_name

MakeArguments = Callable[[Dims, torch.dtype], Any]

_LABELS = frozenset({"label", "labels", "target", "targets"})
_NUMBERS = {"eps": 1e-5, "epsilon": 1e-5, "dim": -1, "axis": -1}
_OF_A_TYPE = {"float": 0.375, "int": 1, "bool": True}
_MOST_GUESSES = 64


class Supplied:
    """A `Recipe` with tensors on the host. It notes what else the user's tensors said."""

    def __init__(self, make: MakeArguments, names: Callable[[], Iterator[str]]) -> None:
        """Arguments that come by position take the `names`."""
        if not callable(make):
            raise InvalidArgumentError(
                "arguments is a function from dims and a dtype to a dict; for one call, use check_call"
            )
        self._make, self._names = make, names
        self._made = lru_cache(maxsize=8)(self._variants)
        self.by_position = False
        self.requiring_grad: set[str] = set()
        self.devices: dict[str, torch.device] = {}
        self.errors: dict[Dims, Exception] = {}  # where `make` has raised

    def __call__(self, dims: Dims, dtype: DataType) -> dict[str, Arguments]:
        return self._made(dims, dtype)

    def _variants(self, dims: Dims, dtype: DataType) -> dict[str, Arguments]:
        try:
            with _seeded(), torch.enable_grad():
                made = self._make(dims, dtype.torch_dtype)
        except Exception as error:  # as by unpacking the dims
            self.errors[dims] = error
            return {}
        several = isinstance(made, list | tuple) and all(isinstance(each, Mapping) for each in made)
        several |= isinstance(made, list) and all(isinstance(each, Mapping | tuple) for each in made)
        calls = [] if made is None else made if several else [made]
        return {f"arguments[{at}]": self._by_name(each) for at, each in enumerate(calls)}

    def _by_name(self, call: Any) -> Arguments:
        if not isinstance(call, Mapping):
            if not (is_tensor(call) or isinstance(call, list | tuple)):
                raise InvalidArgumentError(f"arguments returned {call!r:.100}; expected a dict or a tuple")
            self.by_position = True
            call = dict(zip(self._names(), [call] if is_tensor(call) else call, strict=False))
        for name, tensor in tensors_by_name(call).items():
            if isinstance(tensor, torch.Tensor):
                self.devices[name] = tensor.device
                self.requiring_grad.update([name] * tensor.requires_grad)
        return map_tensors(lambda _, x: x if isinstance(x, Sample) else x.detach().cpu(), call)


@contextmanager
def _seeded() -> Iterator[None]:
    """So that a case is the same each time it is made."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(0)
        if gpus:
            torch.cuda.manual_seed(0)
        yield


Guess = Callable[[Dims, DataType], Any]


class FromSignature:
    """A `Recipe` from the names of a function's required parameters. The first guess that `works` is kept."""

    def __init__(self, function: Caller, reference: Caller | None, works: Callable[[Arguments], bool]) -> None:
        self._works = works
        self._guess: dict[str, Guess] | None = None
        signed = function if function.parameters or reference is None else reference
        width = None if function.module is None else next((x.shape[-1] for x in function.module.parameters()), None)
        options = [_guesses(each, at, width) for at, each in enumerate(signed.required)]
        names = [name for name, _ in zip(function.names(), options, strict=False)]
        names = [each.name for each in signed.required] if signed is function else names
        guesses = [
            dict(zip(names, each, strict=True)) for each in itertools.islice(itertools.product(*options), _MOST_GUESSES)
        ]
        unnamed = [dict.fromkeys(itertools.islice(function.names(), count), _full(width)) for count in (1, 2, 3)]
        self._guesses = guesses if options else unnamed

    def __call__(self, dims: Dims, dtype: DataType) -> dict[str, Arguments]:
        if self._guess is None:
            fitting = (each for each in self._guesses if self._works(_made(each, (4, 6), dtype)))
            self._guess = next(fitting, self._guesses[0])
        plain = _made(self._guess, dims, dtype)
        return {"plain": plain} | with_other_values(plain, dtype)


def _made(guess: Mapping[str, Guess], dims: Dims, dtype: DataType) -> Arguments:
    return {name: make(dims, dtype) for name, make in guess.items()}


def _full(width: int | None = None) -> Guess:
    """A module's input has the width of its first parameter."""
    return lambda dims, dtype: Sample(dims if width is None else (*dims[:-1], width), dtype)


def _guesses(parameter: inspect.Parameter, at: int, width: int | None) -> list[Guess]:
    """The likeliest first."""

    def row(dims: Dims, dtype: DataType) -> Sample:
        return Sample(dims[-1:], dtype)

    def label(dims: Dims, _: DataType) -> Sample:
        return Sample(dims[:-1], DataType.INT64, 0, max((*dims[-1:], 1)) - 1)

    name, annotation = parameter.name.lower(), getattr(parameter.annotation, "__name__", parameter.annotation)
    number = _NUMBERS.get(name, _OF_A_TYPE.get(str(annotation)))
    if number is not None:
        return [lambda *_: number]
    if not at:
        return [_full(width)]
    tensors: list[Guess] = [row, _full()] if name in SHARED_BY_ROWS - {"b"} else [_full(), row]
    return [*[label] * (name in _LABELS), *tensors, lambda *_: _OF_A_TYPE["float"]]
