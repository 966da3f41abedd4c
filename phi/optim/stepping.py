"""One step: check every call, and then run them all.

Most steps are a replay of the last. Otherwise the registry finds each call's plan. A plan holds for one set of dims,
strides, dtypes and devices; so only if one is new does an inspection of each param mend its state, or name the fault.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from types import NoneType
from typing import Any

import torch

from phi.core.errors import PhiError, UnsupportedError
from phi.core.torch_internals import increment_versions, is_capturing
from phi.optim.batches import Batches, CallOf, grad_of, serve_all, stage_present
from phi.optim.cautions import cautions
from phi.optim.clipping import GradNorm
from phi.optim.inspection import inspect, new_state_undone_on_failure
from phi.optim.options import refuse_global_options
from phi.optim.ranks import Spread
from phi.optim.replay import BatchCall, Replay, record
from phi.registry.define.source import caller
from phi.registry.execute.staging import Staged

# What a param, grad or state that has changed may raise on its way into a call.
_SIGNS_OF_CHANGE = PhiError, LookupError, TypeError, AttributeError, RuntimeError


class Stepper:
    """What an optimizer keeps from one step to the next."""

    def __init__(self, loaded: Sequence[tuple[str, Any]] = (), earlier: "Stepper | None" = None) -> None:
        self._loaded = loaded  # the optimizer's options that came in a checkpoint's groups
        self._said: set[str] = earlier._said if earlier else set()
        self._known: list[Batches] = []  # for each group, from the last inspection
        self._spread: Spread | None = None  # likewise, if it was for a step with a norm
        self._replay: Replay | None = None
        self._norm_options: tuple[bool, Any] = False, None

    def step(
        self, optimizer: torch.optim.Optimizer, call_of: CallOf, measures: bool, norm_group: Any
    ) -> torch.Tensor | None:
        """Returns the norm of the grads, if it `measures`."""
        if (measures, norm_group) != self._norm_options:
            self._norm_options, self._known, self._spread, self._replay = (measures, norm_group), [], None, None
        capturing = torch.cuda.is_initialized() and is_capturing()
        replay, self._replay = self._replay, None  # so that no other thread has it meanwhile
        if replay is not None and not capturing and replay.take(optimizer, call_of):
            self._replay = replay
            return replay.grad_norm
        if capturing and not all(group["capturable"] for group in optimizer.param_groups):
            raise UnsupportedError(f"{type(optimizer).__name__}: a step in a CUDA graph needs capturable=True")
        with torch.no_grad():
            step = self._staged(optimizer, call_of, capturing)
            norm = step.run()
            # A replay may give up after its norm, and that rank alone would then sum it twice.
            if not capturing and (self._spread is None or self._spread.is_local):
                self._replay = record(optimizer, self._known, step.calls, step.norm.calls if step.norm else ())
        return norm

    def _staged(self, optimizer: torch.optim.Optimizer, call_of: CallOf, capturing: bool) -> "_Step":
        if serve_all(self._known, optimizer.param_groups):
            with suppress(*_SIGNS_OF_CHANGE):
                step = _Step(optimizer, self._known, call_of, self._spread)
                if all(call.whole.executor.plan is call.batch.plan for call in step.calls):
                    return step
        refuse_global_options(optimizer.param_groups, self._loaded)
        measures, norm_group = self._norm_options
        if measures and not (self._spread and self._spread.serves(optimizer)):
            self._spread = Spread(optimizer, norm_group)
        with new_state_undone_on_failure(optimizer):
            known = inspect(optimizer, capturing, self._spread.fsdp_groups if self._spread else {})
            step = _Step(optimizer, known, call_of, self._spread)
            for caution in cautions(optimizer, step.calls, self._spread):
                if caution not in self._said:
                    warnings.warn(f"{type(optimizer).__name__} {caution}", stacklevel=caller()[1])
                    self._said.add(caution)
        self._known = known
        for call in step.calls:
            call.batch.plan = call.whole.executor.plan
        return step


class _Step:
    """Staged on construction. Batches without any grad count too, so that the norm is always summed in one order."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, known: list[Batches], call_of: CallOf, spread: Spread | None
    ) -> None:
        is_double = any(batch.dtype.to_real() is torch.float64 for each in known for batch in each.batches)
        self.norm = GradNorm(is_double, spread) if spread else None
        self.calls: list[BatchCall] = []
        self._to_run: list[Staged] = []
        self._wrappers: list[torch.Tensor] = []  # DTensors, whose versions are not those of their parts
        for number, (group, batches) in enumerate(zip(optimizer.param_groups, known, strict=True)):
            grads, has_grad = _grads_or_stand_ins(batches.params)
            states: list[Any] = list(map(optimizer.state.get, batches.params))
            for batch in batches.batches:
                present = None if has_grad is None or all(batch.pick(has_grad)) else batch.pick(has_grad)
                lists = batch.arguments(grads, states)
                norm = None if self.norm is None else self.norm.include(batch, lists["grad"], present)
                op, scalars = call_of(group, batch.device, norm)
                staged, whole = stage_present(op, scalars | lists, present)
                self.calls.append(BatchCall(number, batch, whole, len(scalars)))
                if present is None or any(present):
                    self._to_run.append(staged)
                if batch.sharding is not None:
                    self._wrappers += batch.params if present is None else compress(batch.params, present)

    def run(self) -> torch.Tensor | None:
        norm = None if self.norm is None else self.norm.measure()
        for staged in self._to_run:
            staged.run()
        increment_versions(self._wrappers)
        return norm


def _grads_or_stand_ins(params: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[bool] | None]:
    """A param stands in for its missing grad, so that the plan still holds. Then also which ones have a grad."""
    grads = list(map(grad_of, params))
    if NoneType not in map(type, grads):
        return grads, None
    filled = [param.detach() if grad is None else grad for param, grad in zip(params, grads, strict=True)]
    return filled, [grad is not None for grad in grads]
