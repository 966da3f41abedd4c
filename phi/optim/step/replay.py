"""Take the last step again, with new grads and numbers. Generated code looks at the tensors, and Python at none.

Reading five tensors of each param through Python takes several times as long as a GPU takes to step ResNet-50. So each
step is recorded, and `kernels/cpu/jit/scan.py` compares the next one with the record. The scan walks the groups,
`optimizer.state` and the grads. It compares a hash of each tensor's metadata, gathers the addresses anew, and checks
the grads for overlap. `registry/execute/repeat.py` checks the rest of the call.

The scan reads torch's own structs. There is no replay where `tensor_fields` cannot find them, or with `cpu_isa=off`.
"""

import ctypes
import gc
from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
import torch

from phi.core.errors import PhiError
from phi.core.memory.selected_rows import SelectedRows
from phi.core.memory.tensor_fields import tensor_fields
from phi.core.torch_internals import count_dispatch_modes
from phi.kernels.cpu import scan_spec
from phi.kernels.cpu.isa import BASELINE, can_use, llvm_lock
from phi.kernels.cpu.scan_spec import CHANGED, COMPARE, GRAD, RAISE_VERSIONS, RECORD, ScanArguments
from phi.optim.step.batches import Batch, Roster, grad_of
from phi.optim.step.guards import NO_GUARDS, Guards
from phi.optim.step.progress import Progress
from phi.registry.execute.repeat import Repeat
from phi.registry.execute.staging import Staged

_PARAMS = "params"
_traits = attrgetter("shape", "device")


class BatchCall(NamedTuple):
    batch: Batch
    whole: Staged  # for all of the batch, with stand-ins for missing grads
    scalars: int  # so many of its arguments, the first, may change from step to step


class _Watch:
    """One batch's call, and the record of its tensors."""

    def __init__(self, scan: Callable[[Any], None], call: BatchCall) -> None:
        self._batch, self.call = call.batch, Repeat(call.whole, call.scalars)
        self.is_whole = False  # each param has a grad
        self._accepted: dict[str, Any] | None = None
        self._scan, self.params = scan, call.batch.params
        self._on_cpu = call.batch.device.type == "cpu"  # torch formats that name each time, which takes 15 µs when cold
        self.is_lazy, items = call.whole.executor.call.has_lazy_rows, self.call.items
        self.grads = items[GRAD]
        self._dtype = call.whole.executor.call.metas["grad"][0].dtype.torch_dtype
        keys = [call.batch.keys.get(name) for name in self.call.list_names]
        ranges = items.size - len(self.grads) + 1
        records = np.zeros((len(self.grads), scan_spec.record_words(len(items))), np.int64)
        records[:, scan_spec.OBJECT], records[:, scan_spec.GRAD_SPAN] = (
            list(map(id, self.params)),
            self.call.spans[GRAD],
        )
        self._arrays: dict[str, Any] = {
            "records": records,
            "homes": np.ones_like(items),  # a sparse grad's stays so
            "starts": np.append(np.zeros(ranges, np.int64), np.iinfo(np.int64).max),
            "ends": np.zeros(ranges, np.int64),
            "keys": np.fromiter(map(id, keys), np.int64),
            "key_hashes": np.fromiter(map(hash, keys), np.int64),
            "addresses": items,
            "spans": self.call.spans,
        }
        pointers = {name: array.ctypes.data for name, array in self._arrays.items()}
        sizes = {"members": len(self.grads), "ranges": ranges, "has_dense_grads": not self.is_lazy}
        self._arguments = ScanArguments(**pointers, **sizes)
        self._reference = ctypes.byref(self._arguments)

    def guard_groups(self, groups: list[Any], roster: Roster) -> None:
        """Its scans also insist that these are the groups, with the same params and options. The roster keeps those."""
        copies = {id(x): id(copy) for each in roster.cohorts for x, copy in zip(each.groups, each.copies, strict=True)}
        listed = [word for x in groups for word in (id(x), copies[id(x)], len(x["params"]), *map(id, x["params"]))]
        self._arrays["listed"] = np.array([len(groups), id(_PARAMS), hash(_PARAMS), *listed], np.int64)
        self._arguments.groups, self._arguments.listed = id(groups), self._arrays["listed"].ctypes.data

    def scan(self, task: int, state: dict[Any, Any]) -> int:
        arguments = self._arguments
        arguments.task, arguments.state = task, id(state)
        self._scan(self._reference)
        return int(arguments.result)

    def compare(self, state: dict[Any, Any], held: list[object]) -> int:
        """A CPU kernel runs without the GIL, so its tensors go into `held`, where no other thread can free them."""
        if self.is_lazy and not self._take_sparse_grads():
            return CHANGED
        if not self._on_cpu:
            return self.scan(COMPARE, state)
        if not held:
            held += gc.get_referents(*state.values())
        held.append(grads := list(map(grad_of, self.params)))
        count = self.scan(COMPARE, state)
        return count if all(map(is_, grads, map(grad_of, self.params))) else CHANGED

    def _take_sparse_grads(self) -> bool:
        grads: list[Any] = []
        try:
            for param, is_lazy in zip(self.params, self._batch.laziness(), strict=True):
                grad: Any = param.grad
                if grad is not None and not (is_lazy and _traits(grad) == _traits(param) and grad.dtype is self._dtype):
                    return False
                grads.append(None if grad is None else SelectedRows(grad, lazy=True))
        except PhiError:
            return False
        self.call.hand_over(GRAD, grads)
        return True

    def accepts(self, guards: Guards, norm: torch.Tensor | None) -> bool:
        numbers = self._batch.numbers()
        if guards is not NO_GUARDS:
            numbers = numbers | guards.arguments(self._batch.device, norm)
        if numbers is self._accepted:
            return self.call.is_current()
        self._accepted = numbers
        return self.call.accepts(numbers)

    def record(self, state: dict[Any, Any]) -> bool:
        if self.scan(RECORD, state) == CHANGED:
            return False
        starts, spans = (np.delete(each, GRAD, axis=0).ravel() for each in (self.call.items, self.call.spans))
        order = starts.argsort()
        self._arrays["starts"][1:-1] = starts[order]
        self._arrays["ends"][1:] = np.maximum.accumulate(np.where(spans > 0, starts + spans, 0)[order])
        return True


class Replay:
    def __init__(self, groups: list[Any], roster: Roster, watches: list[_Watch], norm: Repeat | None) -> None:
        self._groups, self.is_on_a_gpu = groups, any(batch.device.type == "cuda" for batch in roster.batches)
        self._roster, self._watches, self._norm = roster, watches, norm
        self.grad_norm: torch.Tensor | None = None

    def take(self, optimizer: torch.optim.Optimizer, guards: Guards, progress: Progress) -> bool:
        """False if anything has changed, and then no param has moved and the replay is of no more use."""
        state, self.grad_norm = optimizer.state, guards.given_norm
        if not _is_plain(state) or optimizer.param_groups is not self._groups or not self._roster.refresh():
            return False
        busy: list[_Watch] = []
        held: list[object] = []
        for watch in self._watches:
            count = watch.compare(state, held)
            if count == CHANGED and self._roster.serves(self._groups):  # perhaps a number, for the first time
                count = watch.compare(state, held)
            if count == CHANGED:
                return False
            if count:
                watch.is_whole = count == len(watch.grads)
                busy.append(watch)
        if self._norm is not None:
            if not self._norm.is_current():
                return False
            np.concatenate([watch.grads for watch in self._watches], out=self._norm.items[0])
            (self.grad_norm,) = self._norm.run()
        for watch in busy:
            if not watch.accepts(guards, self.grad_norm):
                return False
        written = progress.written = []
        try:
            for watch in busy:
                watch.call.run_whole("grad") if watch.is_whole else watch.call.run()
                written.append(watch.params)
        finally:
            for watch in busy:
                watch.scan(RAISE_VERSIONS, state)
                if watch.is_lazy:
                    watch.call.hand_over(GRAD, [None] * len(watch.grads))
        progress.written = None
        return True


def record(
    optimizer: torch.optim.Optimizer,
    roster: Roster,
    calls: Sequence[BatchCall],
    norms: Sequence[Staged],
    measures: bool,
) -> Replay | None:
    """Of the step just taken, if it can be replayed."""
    plain = all(call.batch.sharding is None and not call.batch.dtype.is_complex for call in calls)
    plain = plain and {type(group) for group in optimizer.param_groups} == {dict}
    plain = plain and all(_has_one_kind_of_grad(call, measures) for call in calls)
    direct = all(staged.executor.leaves_out for staged in (*norms, *(call.whole for call in calls)))
    if not (calls and plain and direct and len(norms) <= 1 and _is_plain(optimizer.state)) or count_dispatch_modes():
        return None
    fields = tensor_fields() if can_use(BASELINE) is True else None
    if fields is None:
        return None
    with llvm_lock:
        from phi.kernels.cpu.jit.scan import compile_scan  # imports llvmlite
    watches = [_Watch(compile_scan(fields, len(call.whole.executor.form.list_names)), call) for call in calls]
    watches[0].guard_groups(optimizer.param_groups, roster)
    if not all(watch.record(optimizer.state) for watch in watches):
        return None
    return Replay(optimizer.param_groups, roster, watches, Repeat(norms[0], 0) if norms else None)


def _has_one_kind_of_grad(call: BatchCall, measures: bool) -> bool:
    """All are dense, or all are lazy rows of one dtype, whose norm no replay takes."""
    described = call.whole.executor.call
    if not described.has_lazy_rows:
        return call.batch.cohort.rule.sparse != "only"
    return not measures and len({(type(meta), meta.dtype) for meta in described.distinct_metas["grad"]}) == 1


def _is_plain(state: object) -> bool:
    return isinstance(state, dict) and type(state).get is dict.get
