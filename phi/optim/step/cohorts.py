"""Read the groups' options. Groups that differ only in numbers are a cohort, and share their launches."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, compress
from numbers import Real
from operator import is_not
from types import NoneType
from typing import Any

import numpy as np
import torch

from phi.core.errors import InvalidArgumentError
from phi.optim.define.rule import Number, Option, Rule, annotation_of
from phi.optim.options import GLOBAL_OPTIONS, GROUP_OPTIONS, LOWEST_ZERO, Group, only_item
from phi.registry.define.schema import REQUIRED, Validator, validated, validator
from phi.registry.plan.attribute_values import frozen

_WATCHED = (*GROUP_OPTIONS, *GLOBAL_OPTIONS, "differentiable")
_IMMUTABLE = {float, int, bool, str, NoneType, torch.dtype}


class Cohort:
    """`numbers` has for each a tuple with a value for each group, or None if it is to be 0 in all."""

    def __init__(self, rule: Rule, groups: Sequence[Group], choosing: Sequence[str]) -> None:
        self.rule, self.groups = rule, groups
        self._watched = (*rule.options, *_WATCHED, *choosing)
        self._keys: list[Any] = []  # of each group in turn, as they were last read; and their values
        self._values: list[Any] = []
        self._mutable: set[str] = set()  # options that may change in place
        self.settings: dict[str, Any] = {}  # all else, on which a plan may depend
        self.numbers: dict[str, tuple[Any, ...] | None] = {}
        self.version = 0  # of the numbers
        self.refresh()

    @property
    def kind(self) -> Hashable:
        """Of one group. With a tensor among its numbers, it is of a kind of its own."""
        values = [each and each[0] for each in self.numbers.values()]
        if any(isinstance(value, torch.Tensor) for value in values):
            return self
        return self.rule, frozen(list(self.settings.values())), *(value is None for value in values)

    def refresh(self) -> bool:
        """Read the numbers that have changed. False if more has."""
        keys: list[Any] = []
        values: list[Any] = []
        for group in self.groups:
            keys += group
            values += group.values()
        changed = set(compress(keys, map(is_not, values, self._values))) if keys == self._keys else set(self._watched)
        if not (changed or self._mutable):
            return True
        self.version, self._keys = self.version + 1, []
        for key in filter((changed | self._mutable).__contains__, self._watched):
            option, column = self.rule.options.get(key), [group.get(key) for group in self.groups]
            if not (self._read_numbers if option and option.numbers else self._read_setting)(key, option, column):
                return False
            kinds = set(map(type, column))
            kinds = set(map(type, chain.from_iterable(column))) if kinds == {tuple} else kinds  # type: ignore[arg-type]
            (self._mutable.discard if kinds <= _IMMUTABLE else self._mutable.add)(key)
        self._keys, self._values = keys, values
        return True

    def _read_setting(self, key: str, option: Any, column: list[Any]) -> bool:
        for group, value in zip(self.groups, column, strict=True):
            if option is not None:
                value = value if key in group else _default_of(key, option)
                value = bool(value) if option.annotation is bool else tuple(value) if type(value) is list else value
            elif key in _WATCHED:
                value = value or None
            held = self.settings.setdefault(key, value)
            if held is not value and frozen(held) != frozen(value):
                return False
        return True

    def _read_numbers(self, key: str, option: Any, column: list[Any]) -> bool:
        if NoneType in map(type, column):
            column = [group[key] if key in group else _default_of(key, option) for group in self.groups]
        for (name, number), values in zip(option.numbers.items(), _items_of(key, option, column), strict=True):
            if set(map(type, values)) != {float} or min(values) < 0:
                values = tuple([_plain(key, option, number, value) for value in values])
                if len(values) > 1 and set(map(type, values)) != {float}:
                    return False
            zeros = sum(type(value) is float and not value for value in values) if number.none_if_zero else 0
            new = None if zeros else values
            if 0 < zeros < len(values) or (self.numbers.get(name, new) is None) != (new is None):
                return False
            self.numbers[name] = new
        return True


def check_numbers(rule: Rule, group: Mapping[str, Any], is_scheduled: bool) -> None:
    """Against their annotations. A schedule may have run past 0."""
    for key, option in rule.options.items():
        items = _items_of(key, option, [group[key]]) if option.numbers else ()
        for number, (value,) in zip(option.numbers.values(), items, strict=True):
            value = _plain(key, option, number, only_item(value)) if is_scheduled else value
            if not (is_scheduled and key == "lr" and value < 0):
                validated(_label(key, option), _check_of(number), _as_float(key, option, value))


def _default_of(key: str, option: Option) -> Any:
    if option.default is REQUIRED:
        raise InvalidArgumentError(f"a group has no {key}")
    return option.default


def _items_of(key: str, option: Option, column: list[Any]) -> list[tuple[Any, ...]]:
    """For each of an option's numbers, its value in each group."""
    if not option.is_tuple:
        return [tuple(column)]
    with suppress(TypeError, ValueError):
        if len(items := list(zip(*column, strict=True))) == len(option.numbers):
            return items
    raise InvalidArgumentError(f"{key} is {column[0]!r:.100}; expected {len(option.numbers)} numbers in each group")


def _plain(key: str, option: Option, number: Number, value: Any) -> float | torch.Tensor:
    """A schedule may end a little below 0, which a limit would refuse. No limit holds for a tensor."""
    if isinstance(value, torch.Tensor):
        return value
    plain = _as_float(key, option, value)
    if number.limits and plain < 0 and key == "lr":
        return torch.tensor(plain, dtype=torch.float64, device="cpu")
    return 0.0 if number.limits and LOWEST_ZERO <= plain < 0 else plain


def _as_float(key: str, option: Option, value: Any) -> float:
    if not isinstance(item := only_item(value), Real | np.bool_):
        raise InvalidArgumentError(f"{_label(key, option)} is {value!r:.100}; expected one number")
    return float(item)


def _label(key: str, option: Option) -> str:
    return f"a {key.removesuffix('s')}" if option.is_tuple else key


@functools.lru_cache(maxsize=256)
def _check_of(number: Number) -> Validator:
    return validator("an option", annotation_of(number))
