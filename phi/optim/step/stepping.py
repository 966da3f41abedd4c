"""One step: check every call, and then run them all.

Most steps are a replay of the last. Otherwise the registry finds each call's plan. A plan holds for one set of dims,
strides, dtypes and devices; so only if one is new does an inspection of each param mend its state, or name the fault.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import torch

from phi.core.errors import InvalidArgumentError, PhiError, UnsupportedError, naming
from phi.core.torch_internals import increment_versions, is_capturing
from phi.optim.options import refuse_global_options
from phi.optim.ranks import Spread, flattened_params
from phi.optim.state.checkpoints import LowBits, join_again
from phi.optim.step.batches import Roster, Scope, stage_present
from phi.optim.step.cautions import cautions
from phi.optim.step.guards import Guards
from phi.optim.step.inspection import inspect, new_state_undone_on_failure
from phi.optim.step.norm import GradNorm, Home
from phi.optim.step.progress import Progress
from phi.optim.step.replay import BatchCall, Replay, record
from phi.registry.define.source import caller
from phi.registry.execute.staging import Staged

# What a param, grad or state that has changed may raise on its way into a call.
_SIGNS_OF_CHANGE = PhiError, LookupError, TypeError, AttributeError, RuntimeError
_PARTS_PER_PARAM = 4


class Stepper:
    """What an optimizer keeps from one step to the next.

    It keeps no grad or state tensor, so that they can be freed. It trusts no address from an earlier step.
    """

    def __init__(
        self, loaded: Sequence[tuple[str, Any]] = (), earlier: "Stepper | None" = None, scope: Scope = None
    ) -> None:
        self.finish_backward: Callable[[], None] | None = None  # while `in_backward` is open
        self._offloading: set[torch.device] = set()  # the GPUs on which its steps write host memory
        self._to_wait_for: set[torch.device] = earlier._to_wait_for if earlier else set()  # shared with its parts
        self.low_bits: LowBits = earlier.low_bits if earlier else {}
        self.progress = Progress()
        self._scope, self._parts = scope, dict[Scope, Stepper]()
        self._loaded = loaded  # the optimizer's options that came in a checkpoint's groups
        self._said: set[str] = earlier._said if earlier else set()
        self._roster: Roster | None = None  # from the last inspection
        self._spread: Spread | None = None  # likewise, if it was for a step with a norm
        self._replay: Replay | None = None
        self._norm_options: tuple[bool, Any] = False, None

    def part(self, params: Sequence[torch.Tensor], total: int) -> "Stepper":
        """For some of so many params. Backward passes mostly bring them in one order, so its steps are replays too."""
        if (scope := frozenset(map(id, params))) not in self._parts:
            if len(self._parts) >= _PARTS_PER_PARAM * total:
                self._parts.clear()
            self._parts[scope] = Stepper(self._loaded, self, scope)
        return self._parts[scope]

    def step(self, optimizer: torch.optim.Optimizer, guards: Guards) -> torch.Tensor | None:
        """Returns the norm of the grads, if it has used one. Its kernels may still be writing offloaded state."""
        if (norm_options := (guards.measures, guards.norm_group)) != self._norm_options:
            self._norm_options, self._roster, self._spread, self._replay = norm_options, None, None, None
        if self._offloading:
            self._to_wait_for |= self._offloading
        # So that no other thread has them meanwhile, and none is kept that an interrupt has left half up to date.
        replay, roster = self._replay, self._roster
        self._replay = self._roster = None
        capturing = ((replay is not None and replay.is_on_a_gpu) or torch.cuda.is_initialized()) and is_capturing()
        if replay is not None and not capturing and replay.take(optimizer, guards, self.progress):
            self._replay, self._roster = replay, roster
            return replay.grad_norm
        if capturing and not all(group.get("capturable", True) for group in optimizer.param_groups):
            raise UnsupportedError(f"{type(optimizer).__name__}: a step in a CUDA graph needs capturable=True")
        if capturing and any(group.get("offload") for group in optimizer.param_groups):
            raise UnsupportedError(f"{type(optimizer).__name__}: a CUDA graph cannot wait for state with offload=True")
        with torch.no_grad():
            step = self._staged(optimizer, roster, guards, capturing)
            self._roster = step.roster
            norm = step.run(self.progress)
            # A replay may give up after its norm, and that rank alone would then sum it twice.
            if not capturing and (self._spread is None or self._spread.is_local):
                self._replay = record(
                    optimizer, step.roster, step.calls, step.norm.calls if step.norm else (), guards.measures
                )
        return norm

    def wait_for_offloaded_state(self) -> None:
        """Nothing else would keep the host from reading or freeing it too early."""
        if self._to_wait_for and not is_capturing():
            for gpu in self._to_wait_for:
                torch.cuda.current_stream(gpu).synchronize()
            self._to_wait_for.clear()

    def _staged(
        self, optimizer: torch.optim.Optimizer, roster: Roster | None, guards: Guards, capturing: bool
    ) -> "_Step":
        with suppress(*_SIGNS_OF_CHANGE):
            if roster is not None and roster.serves(optimizer.param_groups):
                step = _Step(optimizer, roster, guards, self._spread)
                if all(call.whole.executor.plan is call.batch.plan for call in step.calls):
                    return step
        join_again(self.low_bits, optimizer.state)
        refuse_global_options(optimizer.param_groups, self._loaded)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        if guards.measures and not (self._spread and self._spread.serves(params)):
            self._spread = Spread(params, guards.norm_group, optimizer)
        with new_state_undone_on_failure(optimizer):
            step = self._inspected(optimizer, guards, capturing)
            for caution in cautions(optimizer, step.calls, self._spread):
                if caution not in self._said:
                    warnings.warn(f"{type(optimizer).__name__} {caution}", stacklevel=caller()[1])
                    self._said.add(caution)
        self._offloading = {batch.device for batch in step.roster.batches if batch.is_offloaded}
        self._to_wait_for |= self._offloading
        for call in step.calls:
            call.batch.plan = call.whole.executor.plan
        return step

    def _inspected(self, optimizer: torch.optim.Optimizer, guards: Guards, capturing: bool) -> "_Step":
        chosen, spread, name = inspect(optimizer, self._scope, capturing), self._spread, type(optimizer).__name__
        fsdp_groups = spread.fsdp_groups if spread else {}
        with naming(name):
            roster = Roster(optimizer, chosen, self._scope, fsdp_groups, merges=True)
        whole = [id(param) for batch in roster.batches if batch.needs_whole for param in batch.params]
        if whole and not flattened_params().keys().isdisjoint(whole):
            raise UnsupportedError(f"{name} needs each param whole, but FSDP1 flattens them; use FSDP2's fully_shard")
        if len(roster.cohorts) < len(chosen):
            # Tensors may overlap only between calls, and a message should count within a group.
            with suppress(InvalidArgumentError):
                return _Step(optimizer, roster, guards, spread)
            roster = Roster(optimizer, chosen, self._scope, fsdp_groups, merges=False)
        return _Step(optimizer, roster, guards, spread)


class _Step:
    """Staged on construction. Batches without any grad count too, so that the norm is always summed in one order."""

    def __init__(self, optimizer: torch.optim.Optimizer, roster: Roster, guards: Guards, spread: Spread | None) -> None:
        is_double = any(batch.dtype.to_real() is torch.float64 for batch in roster.batches)
        self.roster, self._given_norm = roster, guards.given_norm
        self.norm = GradNorm(is_double, spread) if spread else None
        self.calls: list[BatchCall] = []
        self._to_run: list[tuple[Staged, Sequence[torch.Tensor]]] = []
        self._wrappers: list[torch.Tensor] = []  # DTensors, whose versions are not those of their parts
        for batch in roster.batches:
            lists, present = batch.arguments(optimizer.state)
            home = Home(batch.device, batch.sharding, batch.fsdp_group)
            norm = guards.given_norm if self.norm is None else self.norm.include(home, lists["grad"], present)
            scalars = batch.numbers() | guards.arguments(batch.device, norm)
            staged, whole = stage_present(batch.op.definition, scalars | lists, present)
            self.calls.append(BatchCall(batch, whole, len(scalars)))
            if present is None or any(present):
                self._to_run.append((staged, batch.params))
            if batch.sharding is not None:
                self._wrappers += batch.params if present is None else compress(batch.params, present)

    def run(self, progress: Progress) -> torch.Tensor | None:
        norm = self._given_norm if self.norm is None else self.norm.measure()
        written = progress.written = []
        for staged, params in self._to_run:
            staged.run()
            written.append(params)
        increment_versions(self._wrappers)
        progress.written = None
        return norm
