"""The options that torch lacks. A group has one as a key only if it was asked for, so a plain one is just torch's."""

import math
import warnings
from collections.abc import Callable, Container, Iterable, Mapping
from numbers import Real
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from phi.core.dtype import DataType, DataTypeLike
from phi.core.errors import InvalidArgumentError, UnsupportedError, naming
from phi.registry.define.source import caller

Group = dict[str, Any]
_Value = TypeVar("_Value")

GROUP_OPTIONS = ("master_weights", "moment_dtype", "stochastic_rounding", "lazy_mode", "offload")
GLOBAL_OPTIONS = ("max_grad_norm", "skip_nonfinite", "norm_group")
OWN_ARGUMENTS: dict[str, Any] = {"max_grad_norm": None, "skip_nonfinite": False, "master_weights": False}
OWN_ARGUMENTS |= {"moment_dtype": None, "stochastic_rounding": False, "norm_group": None, "offload": False}
TORCHS_SWITCHES = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
COMPACT = "compact"
LOWEST_ZERO = -1e-12  # where rounding may leave a schedule that ends at 0


class Shared(Generic[_Value]):
    """An optimizer's attribute that its wrappers set and read too.

    Lightning's is a subclass with a `__dict__` of its own, which asks the optimizer only for what it lacks. So the
    value is kept in the object that `_itself` refers to.
    """

    def __init__(self, default: _Value, checked: Callable[[Any], _Value] = lambda value: value) -> None:
        self._default, self._checked = default, checked

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> _Value:
        value: _Value = self._home(optimizer).get(self._name, self._default)
        return value

    def __set__(self, optimizer: Any, value: Any) -> None:
        self._home(optimizer)[self._name] = self._checked(value)

    def __delete__(self, optimizer: Any) -> None:
        self._home(optimizer).pop(self._name, None)

    @staticmethod
    def _home(optimizer: Any) -> dict[str, Any]:
        itself = getattr(optimizer, "_itself", None)
        home: dict[str, Any] = getattr((itself and itself()) or optimizer, "__dict__", {})
        return home


def checked_options(group: Mapping[str, Any]) -> Group:
    """Those of `GROUP_OPTIONS` that the group has, in their one spelling."""
    if group.get("differentiable"):
        raise UnsupportedError("differentiable=True is not supported, since autograd cannot see phi's step")
    checks = {"moment_dtype": _moment_dtype, "master_weights": _master_weights}
    return {x: checks[x](group[x]) if x in checks else checked_switch(x, group[x]) for x in GROUP_OPTIONS if x in group}


def offloads(group: Mapping[str, Any], device: torch.device) -> bool:
    return bool(group.get("offload")) and device.type == "cuda"


def global_options_in(groups: Iterable[Group]) -> list[tuple[str, Any]]:
    return [(name, group[name]) for group in groups for name in GLOBAL_OPTIONS if group.get(name)]


def refuse_global_options(groups: Iterable[Group], loaded: Container[tuple[str, Any]] = ()) -> None:
    """Except for those that were `loaded`: other libraries' checkpoints have such keys."""
    for name, value in global_options_in(groups):
        if (name, value) not in loaded:
            raise InvalidArgumentError(
                f"{name} holds for all groups at once; give it to the optimizer, not to a group. "
                "Under ZeroRedundancyOptimizer, bind it to the class with functools.partial"
            )


def checked_switch(name: str, value: object, expected: str = "True or False") -> bool:
    """A word such as "false" would count as true."""
    if value is not None and not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise InvalidArgumentError(f"{name} is {value!r:.100}; expected {expected}")
    return bool(value)


def only_item(value: object) -> object:
    """The number in a tensor or an array of one element. Anything else stays as it is."""
    return value.item() if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1 else value


def checked_max_norm(value: object) -> float | None:
    if value is None:
        return None
    number = only_item(value)
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 < float(number) <= math.inf:
        raise InvalidArgumentError(f"max_grad_norm is {value!r:.100}; expected a number above 0, or None not to clip")
    return float(number)


def warn_if_unrounded(group: Group) -> None:
    asked = group.get("stochastic_rounding") and not group.get("master_weights")
    if asked and any(param.dtype is torch.float16 for param in group["params"]):
        message = "stochastic_rounding is for bfloat16, so float16 params round to nearest; see master_weights"
        warnings.warn(message, stacklevel=caller()[1])


def _master_weights(value: Any) -> bool | str:
    if isinstance(value, str) and value.strip().lower() == COMPACT:
        return COMPACT
    return checked_switch("master_weights", value, f'True or False, or "{COMPACT}"')


def _moment_dtype(value: DataTypeLike | None) -> torch.dtype | None:
    if value is None:
        return None
    with naming("moment_dtype"):
        dtype = DataType(value)  # type: ignore[arg-type]
    if dtype not in (DataType.FLOAT32, DataType.BFLOAT16, DataType.INT8):
        raise InvalidArgumentError(f"moment_dtype is {dtype}; expected float32, bfloat16 or None, or int8 for codes")
    return dtype.torch_dtype
