"""What both backends share for a step on just the rows that a sparse grad has.

Each row has random draws of its own: its id and 1 are added to the upper half of the seed.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from phi.core.memory.selected_rows import RowsMeta
from phi.registry.define.prepared import Binding

ROW_SEED_SHIFT = 32

_Launch = TypeVar("_Launch", bound=Callable[..., None])


def lazy_input(binding: Binding) -> str | None:
    return next((name for name, slot in binding.inputs.items() if slot and isinstance(slot.meta, RowsMeta)), None)


def with_absent_rows_kept(binding: Binding, launch: _Launch) -> _Launch:
    """Out of place, a result starts as a copy of the input that it follows."""
    if not (lazy_input(binding) or any(RowsMeta in map(type, slots.metas) for slots in binding.lists.values())):
        return launch
    singles = (*binding.inputs.items(), *binding.outputs.items())
    places: dict[str, Sequence[int]] = {name: slots.positions for name, slots in binding.lists.items()}
    places |= {name: [slot.position] for name, slot in singles if slot and slot.meta.dims == binding.lead.dims}
    followed = (zip(places[name], places.get(name.removesuffix("_out"), ()), strict=False) for name in places)
    pairs = [(target, source) for each in followed for target, source in each if target != source]

    def copy_and_launch(tensors: Sequence[Any], *arguments: Any) -> None:
        for target, source in pairs:
            tensors[target].copy_(tensors[source])
        launch(tensors, *arguments)

    return cast(_Launch, copy_and_launch) if pairs else launch
