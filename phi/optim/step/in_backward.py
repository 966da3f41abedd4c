"""Step params in buckets while a backward pass runs, and free their grads."""

import inspect
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from phi.core.errors import UnsupportedError
from phi.core.torch_internals import current_stream, graph_break
from phi.optim.ranks import has_ranks
from phi.optim.step.guards import NO_GUARDS
from phi.optim.step.stepping import Stepper
from phi.optim.torch_internals import as_a_step, has_own_pre_hooks
from phi.optim.views import sharding_of, storage_of
from phi.registry.define.source import caller

LARGEST_BUCKET = 64 << 20  # bytes of grads, beside which the host's time for a bucket counts for little
_FEWEST_BUCKETS = 16

_Taken = tuple[torch.Tensor, Any]  # a param and its grad


@contextmanager
def stepping_in_backward(optimizer: Any, stepper: Stepper, plain_step: Callable[..., Any]) -> Iterator[None]:
    params = list({id(param): param for group in optimizer.param_groups for param in group["params"]}.values())
    _refuse_unfit(optimizer, stepper, params)
    if inspect.unwrap(type(optimizer).step) is not inspect.unwrap(plain_step) or has_own_pre_hooks(optimizer):
        message = "in_backward calls no subclass's step, and runs a step's pre-hooks before any grad exists"
        warnings.warn(f"{type(optimizer).__name__}: {message}", stacklevel=caller()[1] + 1)
    stepper.progress.report(optimizer, frames_between=1)
    block = _Block(optimizer, stepper, params)
    with as_a_step(optimizer), ExitStack() as undo:
        undo.callback(block.close)
        for param in (param for param in params if param.requires_grad):
            undo.callback(param.register_post_accumulate_grad_hook(block.take).remove)
        try:  # no interrupt comes between plain assignments, and a hook that one leaves behind does nothing
            stepper.finish_backward, block.is_open = block.finish, True
            yield
            block.finish()
            stepper.progress.written = None
        finally:
            stepper.finish_backward, block.is_open = None, False


def _refuse_unfit(optimizer: Any, stepper: Stepper, params: list[torch.Tensor]) -> None:
    if needing_a_norm := [name for name in ("max_grad_norm", "skip_nonfinite") if getattr(optimizer, name)]:
        problem = f"cannot be used with {needing_a_norm[0]}, since params step before the norm of all grads is known"
    elif has_ranks() and dist.get_world_size() > 1 and any(x.requires_grad and not sharding_of(x) for x in params):
        problem = "would step plain params before their grads are reduced across the ranks; use FSDP2's fully_shard"
    elif stepper.finish_backward is not None:
        problem = "is open already"
    else:
        return
    raise UnsupportedError(f"{type(optimizer).__name__}: in_backward {problem}")


class _Block:
    """It takes each grad off its param, so nothing in the block can drop or change one whose bucket is still open."""

    def __init__(self, optimizer: Any, stepper: Stepper, params: list[torch.Tensor]) -> None:
        self._optimizer, self._stepper, self._params = optimizer, stepper, params
        self.is_open = False
        # A DTensor counts whole, so that all ranks make the same buckets.
        trained = sum(param.numel() * param.itemsize for param in params if param.requires_grad)
        self._bucket_bytes = min(trained // _FEWEST_BUCKETS, LARGEST_BUCKET)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._taken: set[int] = set()
        # The pass may still read one param through another with the same storage, so those step together.
        self._storages = {id(param): storage_of(param) for param in params}
        self._to_come, self._waiting = Counter(self._storages.values()), dict[int, list[_Taken]]()
        self._bucket: list[_Taken] = []
        self._bytes = 0
        self._streams: dict[tuple[int, int], torch.cuda.Stream] = {}  # on which grads have come

    @graph_break
    def take(self, param: torch.Tensor) -> None:
        if param.grad is None or not self.is_open:
            return
        with self._lock:
            if id(param) in self._taken:
                raise UnsupportedError(
                    f"{type(self._optimizer).__name__}: a param of shape {tuple(param.shape)} got a second gradient in "
                    "in_backward, after its step. Run all but the last backward pass before the block. For shared "
                    "weights under activation checkpointing, pass use_reentrant=False"
                )
            self._add(param)
            if self._bytes >= self._bucket_bytes:
                self._step_bucket()

    @graph_break
    def finish(self) -> None:
        """With the params whose grads are from before the block."""
        for param in self._params:
            if param.grad is not None and id(param) not in self._taken:
                self._add(param)
        self._release(*self._waiting)
        self._step_bucket()

    def close(self) -> None:
        """After an error, a param that has not stepped has its grad."""
        self._release(*self._waiting)
        self._hand_back()
        self._wait_for_other_streams()
        self._stepper.wait_for_offloaded_state()

    def _add(self, param: torch.Tensor) -> None:
        self._taken.add(id(param))
        self._waiting.setdefault(storage := self._storages[id(param)], []).append((param, param.grad))
        self._to_come[storage] -= 1
        if not self._to_come[storage]:
            self._release(storage)
        param.grad = None
        if param.is_cuda and (key := (gpu := param.get_device(), current_stream(gpu))) not in self._streams:
            self._streams[key] = torch.cuda.current_stream(gpu)

    def _release(self, *storages: int) -> None:
        for param, grad in (each for storage in storages for each in self._waiting.pop(storage)):
            self._bucket.append((param, grad))
            self._bytes += param.numel() * param.itemsize

    def _hand_back(self) -> list[torch.Tensor]:
        bucket, self._bucket, self._bytes = self._bucket, [], 0
        for param, grad in bucket:
            param.grad = grad
        return [param for param, _ in bucket]

    def _wait_for_other_streams(self) -> list[torch.cuda.Stream]:
        others = [stream for (gpu, handle), stream in self._streams.items() if handle != current_stream(gpu)]
        for stream in others:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        return others

    def _step_bucket(self) -> None:
        if not self._bucket:
            return
        self._stepper.progress.written = []  # until the block ends
        params, others = self._hand_back(), self._wait_for_other_streams()
        part = self._stepper.part(params, len(self._params))
        part.progress.written = []
        try:
            part.step(self._optimizer, NO_GUARDS)
        finally:
            for stream in others:  # where a freed grad's memory is used next
                stream.wait_stream(torch.cuda.current_stream(stream.device))
            for param in params if part.progress.written is None else chain(*part.progress.written):
                param.grad = None
