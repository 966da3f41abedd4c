"""A tensor of seeded random values, described so briefly that it can be printed as code."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from phi.core.dtype import DataType, dtype_of
from phi.core.errors import item_name
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Place
from phi.core.strides import Dims, row_major

Arguments = dict[str, Any]
"""Those of a call, by name. A tensor is a `Sample` or a torch tensor."""

_KEPT_ELEMENTS = 1 << 12


@dataclass(frozen=True, repr=False)
class Sample:
    """A recipe for a tensor of random values, which are uniform from `low` to `high`. Integers include both ends.

    An element's value depends only on its index and the seed.
    """

    dims: Dims
    dtype: Any
    low: float = -2
    high: float = 2
    strides: Dims | None = None
    offset: int = 0
    seed: int = 0
    whole: bool = False  # rounded, so that there are zeros and ties

    def __post_init__(self) -> None:
        object.__setattr__(self, "dims", tuple(self.dims))
        object.__setattr__(self, "dtype", DataType(self.dtype))

    def meta(self, place: Place = HOST) -> TensorMeta:
        return TensorMeta(self.dims, self.dtype, place, self.strides)

    def tensor(self, device: str | torch.device = "cpu") -> torch.Tensor:
        strides = self.strides or row_major(self.dims)
        stored = tuple(size if stride else min(size, 1) for size, stride in zip(self.dims, strides, strict=True))
        draw = _kept_values if math.prod(stored) <= _KEPT_ELEMENTS else _values
        values = draw(stored, self.dtype, self.low, self.high, self.seed, self.whole)
        return laid_out(values, strides, self.offset, Place(device).device).expand(self.dims)

    def __repr__(self) -> str:
        given = ((field.name, getattr(self, field.name), field.default) for field in fields(self)[2:])
        options = "".join(f", {name}={value!r}" for name, value, default in given if value != default)
        return f'Sample({self.dims}, "{self.dtype}"{options})'


def _values(dims: Dims, dtype: DataType, low: float, high: float, seed: int, whole: bool) -> torch.Tensor:
    random = np.random.default_rng(seed)
    values: Any
    if dtype.is_complex:
        values = random.uniform(low, high, dims) + 1j * random.uniform(low, high, dims)
    elif dtype.is_floating:
        values = random.uniform(low, high, dims)
    else:
        lowest = math.ceil(low if dtype.is_integer and dtype.torch_dtype.is_signed else max(low, 0))
        highest = math.floor(min(high, 1) if dtype is DataType.BOOL else high)
        values = random.integers(lowest, max(highest, lowest), dims, endpoint=True)
    return torch.from_numpy(np.asarray(np.round(values) + 0 if whole else values)).to(dtype.torch_dtype)


_kept_values = functools.lru_cache(maxsize=1024)(_values)


def laid_out(values: torch.Tensor, strides: Dims, offset: int, device: torch.device) -> torch.Tensor:
    """A copy with these strides. Its gaps hold zeros."""
    reach = sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    storage = torch.zeros(
        (offset + (reach + 1) * bool(values.numel())) * values.itemsize, dtype=torch.uint8, device=device
    )
    return storage.view(values.dtype).as_strided(values.shape, strides, offset).copy_(values)


def meta_of(tensor: Sample | torch.Tensor, place: Place) -> TensorMeta:
    if isinstance(tensor, Sample):
        return tensor.meta(place)
    return TensorMeta(tensor.shape, dtype_of(tensor.dtype), place, tensor.stride())


def is_tensor(value: object) -> bool:
    return isinstance(value, Sample | torch.Tensor)


def map_tensors(function: Callable[[str, Any], Any], arguments: Mapping[str, Any]) -> Arguments:
    """`function(name, tensor)` takes the place of each tensor, in lists too."""

    def mapped(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and value and all(map(is_tensor, value)):
            return [function(name, item) for item in value]
        return function(name, value) if is_tensor(value) else value

    return {name: mapped(name, value) for name, value in arguments.items()}


def map_items(function: Callable[[str, Any], Any], arguments: Mapping[str, Any]) -> Arguments:
    """As `map_tensors`, but an item of a list has a name of its own."""
    counts: Counter[str] = Counter()

    def mapped(name: str, tensor: Any) -> Any:
        counts[name] += 1
        return function(name if tensor is arguments[name] else item_name(name, counts[name] - 1), tensor)

    return map_tensors(mapped, arguments)


def tensors_by_name(arguments: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_items(found.__setitem__, arguments)
    return found


def tensors_in(arguments: Mapping[str, Any]) -> list[Any]:
    found: list[Any] = []
    map_tensors(lambda _, tensor: found.append(tensor), arguments)
    return found


def with_own_seeds(arguments: Arguments) -> Arguments:
    seeds = iter(range(1 << 30))
    return map_tensors(lambda _, x: replace(x, seed=x.seed + next(seeds)) if isinstance(x, Sample) else x, arguments)


def materialised(arguments: Arguments) -> Arguments:
    return map_tensors(lambda _, x: x.tensor() if isinstance(x, Sample) else x.detach().cpu(), arguments)
