"""Make a call with lists again, for a caller that has its own, faster way to vouch for the lists."""

from typing import Any

import numpy as np
import torch

from phi.core.support.picking import picker
from phi.core.torch_internals import PROFILER_IS_ON, current_gpu, is_watched, profiler_state
from phi.registry.execute.staging import Staged
from phi.registry.observe.recorder import Recording, recorder
from phi.registry.plan.cache import cache
from phi.registry.plan.form import PLAIN_TYPES
from phi.registry.plan.torch_internals import tensor_matcher


class Repeat:
    """Of a call whose executor `leaves_out`. It holds none of the lists.

    Before each `run` the caller finds each item as it was, or leaves its index out; fills in `items`; and sees to it
    that none overlaps a target. Afterwards it raises the targets' versions. The first `changing` arguments may have
    new values.
    """

    def __init__(self, staged: Staged, changing: int) -> None:
        self._executor, self._shelves = staged.executor, staged.shelves
        self._form = form = staged.executor.form
        lists = {form.positions[name] for name in form.list_names}
        self._rest = tuple(None if at in lists else value for at, value in enumerate(staged.values))[changing:]
        self._spelling = *list(form.positions)[:changing], *map(type, staged.values[:changing])
        static = (name for name, spec in form.op.attributes.items() if not spec.runtime)
        self._pick_static = picker(at for name in static if (at := form.positions.get(name, changing)) < changing)
        self._static = self._pick_static(staged.values)
        singles = form.pick_tensors(staged.values)
        self._matches = tensor_matcher(singles)
        self._addresses = np.zeros_like(staged.addresses)
        self._tensors: list[Any] = [None] * len(staged.tensors)
        self._numbers = staged.numbers
        self._standby: Any = None
        self._offers_standby, self._are_new = staged.executor.invocation.standby, True
        self.list_names = form.list_names
        self.items = self._addresses[len(singles) :].reshape(len(lists), -1)
        self.spans = staged.executor.memory.spans[len(singles) :].reshape(self.items.shape)

    def hand_over(self, column: int, items: list[Any]) -> None:
        """A list whose items the kernel needs themselves. The caller takes them back by handing over Nones."""
        start = len(self._form.tensor_names) + column * len(items)
        self._tensors[start : start + len(items)] = items

    def is_current(self) -> bool:
        """Whether it may run again with the arguments that it last accepted, if none of those is a tensor."""
        return cache.shelves is self._shelves and not is_watched()

    def accepts(self, changing: dict[str, Any]) -> bool:
        """Whether the call is still the same, with these arguments. Raises for a number that is out of range."""
        values = tuple(changing.values())
        if (*changing, *map(type, values)) != self._spelling or not self.is_current():
            return False
        form, values = self._form, values + self._rest
        if self._pick_static(values) != self._static:
            return False
        self._numbers, self._are_new = form.numbers(values), True
        if form.tensor_names:
            singles = form.pick_tensors(values)
            if self._matches is None or any(map(_is_unusual, singles)) or not self._matches(*singles):
                return False
            for position, tensor in enumerate(singles):
                self._addresses[position], self._tensors[position] = tensor.data_ptr(), tensor
                if not self._executor.memory.has_memory(position, tensor):
                    return False
        return True

    def run_whole(self, moved: str) -> None:
        """For a call that leaves no index out, and in which no other list has ever `moved`."""
        is_observed = recorder.logs or profiler_state[PROFILER_IS_ON]
        if self._standby and not is_observed and self._standby(self._tensors, self._numbers, self._are_new):
            self._are_new = False
            return
        self.run()
        if self._offers_standby and (self._executor.gpu is None or self._executor.gpu == current_gpu()):
            offer, self._offers_standby = self._offers_standby, None
            self._standby = offer(self._addresses, self._numbers, moved)

    def run(self) -> list[torch.Tensor]:
        """Returns the outputs that are new."""
        recording = Recording() if recorder.logs else None
        try:
            executor = self._executor
            return executor.launch(executor.invoke, self._tensors, self._addresses, self._numbers)[len(self._tensors) :]
        finally:
            if recording is not None:
                recording.stop()


def _is_unusual(tensor: torch.Tensor) -> bool:
    """It would abort a matcher, or could deceive it."""
    return type(tensor) not in PLAIN_TYPES or tensor.is_nested or tensor.layout is not torch.strided
