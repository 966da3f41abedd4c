"""Read the groups' options. Groups that differ only in numbers are a cohort, and share their launches."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import is_not
from types import NoneType
from typing import Any

import numpy as np
import torch

from phi.core.errors import InvalidArgumentError
from phi.optim.define.rule import Number, Option, Rule, annotation_of
from phi.optim.options import GLOBAL_OPTIONS, GROUP_OPTIONS, LOWEST_ZERO, Group, checked_switch, only_item
from phi.registry.define.schema import REQUIRED, Validator, validated, validator
from phi.registry.plan.attribute_values import frozen

_WATCHED = (*GROUP_OPTIONS, *GLOBAL_OPTIONS, "differentiable")
_IMMUTABLE = {float, int, bool, str, NoneType, torch.dtype}
_ABSENT = object()


class Cohort:
    """`numbers` has for each a tuple with a value for each group, or None if it is to be 0 in all."""

    def __init__(self, rule: Rule, groups: list[Group], choosing: Sequence[str]) -> None:
        self.rule, self.groups = rule, groups
        self._watched = (*rule.options, *_WATCHED, *choosing)
        self.copies: list[Group] = [{} for _ in groups]  # as they were last read
        self._moving: set[str] = set()  # the keys whose values have changed before
        self._mutable: set[str] = set()  # the options that may change in place
        self.settings: dict[str, Any] = {}  # all else, on which a plan may depend
        self.numbers: dict[str, tuple[Any, ...] | None] = {}
        self.version, self._is_valid = 0, True  # of the numbers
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
        old = list(map(dict, self.copies))
        for copy, group in zip(self.copies, self.groups, strict=True):
            copy.clear()
            copy.update(group if type(group) is dict else {key: group[key] for key in group})
        changed = {key for key in set(self._watched).union(*self.copies) if _differ(key, old, self.copies)}
        if self.version:
            self._moving = {key for key in self._moving | changed if all(key in group for group in self.copies)}
        stale = filter((changed | self._mutable).__contains__, self._watched) if self.version else self._watched
        return all(map(self._read, stale)) and self._is_valid

    def refresh_moving(self) -> bool:
        """The same for the keys that are known to change, in plain dicts. The caller compares all with the `copies`."""
        for key in self._moving | self._mutable if self._mutable else self._moving:
            if key in self._mutable or _differ(key, self.copies, self.groups):
                for copy, group in zip(self.copies, self.groups, strict=True):
                    if key in copy and key in group:
                        copy[key] = group[key]
                if key in self._watched and not self._read(key):
                    return False
        return True

    def _read(self, key: str) -> bool:
        option = self.rule.options.get(key)
        column = [group.get(key, option and option.default) for group in self.copies]
        kinds = set(map(type, column))
        if option and type in kinds and any(value is REQUIRED for value in column):
            raise InvalidArgumentError(f"a group has no {key}")
        kinds = set(map(type, chain.from_iterable(column))) if kinds == {tuple} else kinds  # type: ignore[arg-type]
        (self._mutable.discard if kinds <= _IMMUTABLE else self._mutable.add)(key)
        self.version += 1
        is_valid, self._is_valid = self._is_valid, False  # for good, if this fails or raises
        read = self._read_numbers if option and option.numbers else self._read_setting
        self._is_valid = is_valid and read(key, option, column)
        return self._is_valid

    def _read_setting(self, key: str, option: Any, column: list[Any]) -> bool:
        for value in column:
            value = _setting(self.rule, key, value) if option else (value or None) if key in _WATCHED else value
            held = self.settings.setdefault(key, value)
            if held is not value and frozen(held) != frozen(value):
                return False
        return True

    def _read_numbers(self, key: str, option: Any, column: list[Any]) -> bool:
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


def check_options(rule: Rule, group: Mapping[str, Any], is_scheduled: bool) -> None:
    """Against their annotations. A schedule may have run past 0."""
    for key, option in rule.options.items():
        if not option.numbers and key in group and not is_scheduled:
            validated(key, _check_of(option.annotation), _setting(rule, key, group[key]))
        items = _items_of(key, option, [group[key]]) if option.numbers and key in group else ()
        for number, (value,) in zip(option.numbers.values(), items, strict=False):
            value = _plain(key, option, number, only_item(value)) if is_scheduled else value
            if not (is_scheduled and key == "lr" and value < 0):
                validated(_label(key, option), _check_of(annotation_of(number)), _as_float(key, option, value))


def _differ(key: str, old: list[Group], new: list[Group]) -> bool:
    keys, absent = repeat(key), repeat(_ABSENT)
    return any(map(is_not, map(dict.get, old, keys, absent), map(dict.get, new, keys, absent)))


def _setting(rule: Rule, key: str, value: Any) -> Any:
    """torch's optimizers take anything for a switch."""
    if rule.options[key].annotation is bool:
        return bool(value) if rule.like else checked_switch(key, value)
    value = value.item() if isinstance(value, np.generic) else tuple(value) if type(value) is list else value
    if not isinstance(value, Hashable):
        raise InvalidArgumentError(f"{key} is a {type(value).__name__}, which can change; use a tuple")
    return value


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
    with suppress(TypeError, ValueError):
        if not isinstance(value, str) or key in ("eps", "weight_decay"):  # of which YAML makes a string from 1e-8
            return float(only_item(value))  # type: ignore[arg-type]
    raise InvalidArgumentError(f"{_label(key, option)} is {value!r:.100}; expected one number")


def _label(key: str, option: Option) -> str:
    return f"a {key.removesuffix('s')}" if option.is_tuple else key


@functools.lru_cache(maxsize=256)
def _check_of(annotation: Any) -> Validator:
    return validator("an option", annotation)
