"""The form of a call: which argument stands where, and of what Python type. It is bound once, and then reused."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain
from types import GenericAlias, NoneType
from typing import Annotated, Any, get_args, get_origin

import numpy as np
import torch
from pydantic import AfterValidator, ValidationError
from pydantic.fields import FieldInfo

from phi.core.dense_tensor import DenseTensor, adopt
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, item_name, naming
from phi.core.memory.foreign import Foreign
from phi.core.memory.selected_rows import SelectedRows
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.per_item import PerItem
from phi.core.support.picking import picker
from phi.core.tensor_list import TensorList
from phi.registry.define.definition import Definition
from phi.registry.define.op import as_names
from phi.registry.define.schema import REQUIRED, Validator, validated, validator
from phi.registry.define.table import BUILT_IN, find_definition
from phi.registry.plan.attribute_values import SAFE_AS_KEYS, frozen
from phi.registry.plan.cache import Shelves

# Each kind of number: its types, its dtype as an input, and the Python type that a kernel gets.
_NUMBER_KINDS: tuple[tuple[tuple[type, ...], str, Validator], ...] = (
    ((bool, np.bool_, torch.SymBool), "bool", bool),
    ((int, np.integer, torch.SymInt), "int64", int),
    ((float, np.floating, torch.SymFloat), "float64", float),
    ((complex, np.complexfloating), "complex128", complex),
)
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})  # a subclass could deceive a matcher
SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool  # in place of numbers, while a graph is traced
_TENSOR_TYPES = (torch.Tensor, DenseTensor, TensorMeta, TensorList)


class CallForm:
    """Works on `values`: a call's positional arguments, and then its keyword ones."""

    def __init__(self, op: str | Definition, keywords: Sequence[str], values: Sequence[object]) -> None:
        self.definition = op if isinstance(op, Definition) else find_definition(op)
        self.op, self.name = self.definition.op, self.definition.name
        self.origin = op if isinstance(op, str) and op.startswith(BUILT_IN) else self.definition
        types = [type(value) for value in values]
        self.has_symbols = any(issubclass(kind, SYMBOLS) for kind in types)
        with naming(self.name):
            self.positions = self._bind(keywords, len(values) - len(keywords))
            given = {argument: types[position] for argument, position in self.positions.items()}
            self.per_item = tuple(name for name, kind in given.items() if kind is PerItem)
            given |= dict.fromkeys(self.per_item, float)
            self._sort_inputs(given)
            self._sort_attributes(given)
        self._last_accepted: tuple[Any, ...] | None = None
        self.pick_tensors = picker(self.positions[argument] for argument in self.tensor_names)
        kinds = {given[argument] for argument in self.tensor_names}
        self.pick_lists = picker(self.positions[argument] for argument in self.list_names)
        all_torch = bool(kinds) and kinds <= PLAIN_TYPES and not (self.op.takes_lists or self.has_symbols)
        self.torch_lead = self.positions[self.tensor_names[0]] if all_torch else None  # if a shortcut can serve it

    def numbers(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """The checked values of `number_names`."""
        given = self._pick_numbers(values)
        if given == self._last_accepted:  # a step gives every param the same ones
            return given + self._default_numbers
        try:
            checked: tuple[Any, ...] = self._check_numbers(given)
        except ValidationError:
            with naming(self.name):
                for name, annotation in self._number_types.items():
                    check, value = validator(name, annotation), values[self.positions[name]]
                    for number in value.values if name in self.per_item else (value,):
                        validated(name, check, number)
            raise
        if self._plain_numbers:
            self._last_accepted = given
        return checked + self._default_numbers

    def tensors(self, values: tuple[Any, ...]) -> list[Any]:
        """As they were given: the single ones, and then each list's items."""
        return list(chain(self.pick_tensors(values), *map(_items, self.pick_lists(values))))

    def adopt(self, values: tuple[Any, ...], allow_metas: bool = False) -> list[Any]:
        """Each tensor as a `DenseTensor` or a `Foreign`."""
        return [
            value if allow_metas and isinstance(value, TensorMeta) else self.adopt_one(values, position, value)
            for position, value in enumerate(self.tensors(values))
        ]

    def adopt_one(self, values: tuple[Any, ...], position: int, tensor: object) -> DenseTensor | Foreign:
        try:
            is_sparse = isinstance(tensor, torch.Tensor) and tensor.is_sparse
            if is_sparse and self._name_at(values, position).partition("[")[0] in self.op.sparse:
                return SelectedRows(tensor)  # type: ignore[arg-type]
            return tensor if isinstance(tensor, Foreign) else adopt(tensor)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self.name}: {self._name_at(values, position)}: {error}") from error.__cause__

    def _name_at(self, values: tuple[Any, ...], position: int) -> str:
        lists = zip(self.list_names, self.pick_lists(values), strict=True)
        return [*self.tensor_names, *(item_name(name, at) for name, each in lists for at in range(len(each)))][position]

    def result_kind(self, values: tuple[Any, ...]) -> type:
        """That of the first tensor, and `DenseTensor` for any but torch's and NumPy's."""
        for name in self.op.inputs:
            given = values[self.positions[name]] if name in (*self.tensor_names, *self.list_names) else ()
            for first in _items(given)[:1] if name not in self.tensor_names else (given,):
                return next((kind for kind in (torch.Tensor, np.ndarray) if isinstance(first, kind)), DenseTensor)
        return torch.Tensor

    def _bind(self, keywords: Sequence[str], by_position: int) -> dict[str, int]:
        op = self.op
        if by_position > len(op.inputs):
            raise InvalidArgumentError(
                f"got {by_position} positional arguments, but its inputs are {', '.join(op.inputs)}; "
                "attributes go by name"
            )
        names = [*list(op.inputs)[:by_position], *keywords]
        for keyword in as_names(keywords, (*op.argument_names, "outputs"), "argument"):
            if names.count(keyword) > 1:
                raise InvalidArgumentError(f"{keyword} is given both by position and by name")
        return {name: position for position, name in enumerate(names)}

    def _sort_inputs(self, given: Mapping[str, type]) -> None:
        self.tensor_names: list[str] = []
        self.list_names: list[str] = []
        self.number_metas: dict[str, NumberMeta] = {}
        self._number_types: dict[str, Any] = {}
        for name, spec in self.op.inputs.items():
            kind = given.get(name, NoneType)
            number = next((row for row in _NUMBER_KINDS if issubclass(kind, row[0])), None)
            if kind is NoneType:
                if not spec.optional:
                    raise InvalidArgumentError(f"input {name} is missing")
            elif spec.many:
                if not issubclass(kind, list | tuple | TensorList):
                    raise InvalidArgumentError(f"{name} takes a list or tuple of tensors, not a {kind.__name__}")
                self.list_names.append(name)
            elif number is None:
                self.tensor_names.append(name)
            else:
                self.number_metas[name] = NumberMeta((), number[1])
                converted = kind if kind is number[2] else Annotated[Any, AfterValidator(number[2])]
                self._number_types[name] = spec.number or converted

    def _sort_attributes(self, given: Mapping[str, type]) -> None:
        defaults, static = {}, ["outputs"] if "outputs" in given else []
        for name, spec in self.op.attributes.items():
            if name not in given:
                if spec.default is REQUIRED:
                    raise InvalidArgumentError(f"attribute {name} is missing")
                if spec.runtime:
                    defaults[name] = spec.default
            elif issubclass(given[name], _TENSOR_TYPES):
                raise InvalidArgumentError(f"{name} is an attribute, so it takes a Python value and not a tensor")
            elif spec.runtime:
                self._number_types[name] = spec.annotation
            else:
                static.append(name)
        self.number_names = (*self._number_types, *defaults)
        self.has_only_floats = all(given[name] is float for name in self._number_types)
        self._pick_numbers = picker(self.positions[name] for name in self._number_types)
        types = (_each_of(x) if name in self.per_item else x for name, x in self._number_types.items())
        self._check_numbers = validator(self.name, GenericAlias(tuple, tuple(types)))
        self._default_numbers = tuple(defaults.values())
        self._plain_numbers = all(_is_plain(annotation, given[name]) for name, annotation in self._number_types.items())
        safe = [name for name in static if issubclass(given[name], SAFE_AS_KEYS)]
        pick = picker(self.positions[name] for name in safe)
        self.static_key: Callable[[tuple[Any, ...]], Hashable] = pick
        if len(safe) < len(static):
            pick_others = picker(self.positions[name] for name in static if name not in safe)
            self.static_key = lambda values: (pick(values), *map(frozen, pick_others(values)))
        inexact = (DataType.FLOAT64, DataType.COMPLEX128)
        if any(meta.dtype in inexact for name, meta in self.number_metas.items() if name in self.op.key):
            attributes = self.static_key  # beside integers, such a number promotes to the default dtype
            self.static_key = lambda values: (attributes(values), torch.get_default_dtype())


def _items(listed: Any) -> Sequence[Any]:
    return listed.items if isinstance(listed, TensorList) else listed


def _each_of(annotation: Any) -> Any:
    check = validator("a number", GenericAlias(tuple, (annotation, ...)))
    passed: list[PerItem] = []  # of a step's numbers, mostly only the rates are new

    def checked(numbers: PerItem) -> PerItem:
        if numbers not in passed:
            check(numbers.values)
            passed[:] = [numbers]
        return numbers

    return Annotated[Any, AfterValidator(checked)]


def _is_plain(annotation: Any, kind: type) -> bool:
    """Whether checking a value of this type comes to a range at most: it converts nothing, and runs no user's code."""
    base, *metadata = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    return base is kind and kind in (bool, int, float) and all(isinstance(each, FieldInfo | str) for each in metadata)


def form_of(shelves: Shelves, op: str | Definition, keywords: Iterable[str], values: Sequence[object]) -> CallForm:
    key = op, *keywords, *map(type, values)
    form: CallForm | None = shelves.forms.get(key) if isinstance(op, str | Definition) else None
    if form is None:
        form = CallForm(op, tuple(keywords), values)
        shelves.forms.keep(key, form)
    return form
