"""What phi's optimizers share: their options, checkpoints and step. All else is torch's."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from phi.core.errors import InvalidArgumentError, naming
from phi.core.torch_internals import graph_break, leave_unscaling_to_the_scaler, step_is_observed
from phi.optim.checkpoints import read_checkpoint
from phi.optim.options import (
    GLOBAL_OPTIONS,
    LOWEST_ZERO,
    Group,
    Shared,
    checked_max_norm,
    checked_options,
    checked_switch,
    global_options_in,
    refuse_global_options,
    warn_if_unrounded,
)
from phi.optim.ranks import KeptByCopies, NormGroup, checked_norm_group
from phi.optim.stepping import Stepper
from phi.registry.define.source import caller

# GradScaler sets these attributes if the user has set `_step_supports_amp_scaling`.
_FROM_GRAD_SCALER = ("grad_scale", "grad_scale"), ("found_inf", "skip_update")


class MergedOptimizer(torch.optim.Optimizer):
    """Goes before one of torch's optimizers among a class's bases, which then checks torch's own arguments."""

    grad_norm = Shared[torch.Tensor | None](None)
    """The norm of the last step's grads, before clipping, if `max_grad_norm` or `skip_nonfinite` asks for it."""

    max_grad_norm = Shared(None, checked_max_norm)
    skip_nonfinite = Shared(False, functools.partial(checked_switch, "skip_nonfinite"))
    norm_group = Shared(None, checked_norm_group)

    def _take_options(
        self, max_grad_norm: float | None, skip_nonfinite: bool, norm_group: NormGroup, **for_groups: Any
    ) -> None:
        self.max_grad_norm, self.skip_nonfinite, self.norm_group = max_grad_norm, skip_nonfinite, norm_group
        self._itself, self._stepper = weakref.ref(self), Stepper()
        leave_unscaling_to_the_scaler(self)
        asked = {name: value for name, value in checked_options({**self.defaults, **for_groups}).items() if value}
        self.defaults.update(asked)
        for group in self.param_groups:
            group.update(asked | group)
            warn_if_unrounded(group)

    def _op_for(self, group: Group) -> tuple[str, dict[str, Any]]:
        """The op that steps a group, and the arguments that are its own."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            refuse_global_options([param_group])
            param_group.update(checked_options(param_group))
        super().add_param_group(param_group)
        if hasattr(self, "_stepper"):
            warn_if_unrounded(param_group)

    def __getstate__(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in GLOBAL_OPTIONS}
        return {**super().__getstate__(), **options, "norm_group": self.norm_group and KeptByCopies(self.norm_group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (loaded := self.__dict__.pop("_loaded_state", None)) is not None:
            state["state"].update(loaded)
        super().__setstate__(state)
        self._itself = weakref.ref(self)
        if isinstance(self.norm_group, KeptByCopies):
            self.norm_group = self.norm_group.group
        self._stepper = Stepper(global_options_in(self.param_groups), self.__dict__.get("_stepper"))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but no state is rounded to its param's dtype, and a checkpoint that does not fit is refused."""
        if not isinstance(state_dict, Mapping):
            raise InvalidArgumentError(f"expected a checkpoint from state_dict(), not a {type(state_dict).__name__}")

        def hold_state_back(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
            """From torch's casts. It is the last hook, so the user's see all the state."""
            with naming(f"the checkpoint does not fit this {type(self).__name__}"), torch.no_grad():
                groups, self._loaded_state = read_checkpoint(checkpoint, self)
            for name in {name for name, value in global_options_in(groups) if value != getattr(self, name)}:
                message = f"{name} in a checkpoint's groups has no effect; give it to the optimizer"
                warnings.warn(f"{type(self).__name__}: {message}", stacklevel=caller()[1])
            return {**checkpoint, "param_groups": groups, "state": {}}

        try:
            with self.register_load_state_dict_pre_hook(hold_state_back):
                super().load_state_dict(dict(state_dict))
        finally:
            self.__dict__.pop("_loaded_state", None)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper takes a tenth of a step's time even with no hook and no profiler. Then it is left out."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (observed if step_is_observed(args[0]) else func)(*args, **kwargs)

        return wrapper

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step each param that has a grad. Everything is checked before any of them moves."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_params()
        return loss

    @graph_break
    def _step_params(self) -> None:
        measures = self.max_grad_norm is not None or self.skip_nonfinite
        norm = self._stepper.step(self, self._call_of, measures, self.norm_group)
        if norm is not None and (scale := self.__dict__.get("grad_scale")) is not None:
            norm = norm / torch.as_tensor(scale, device=norm.device).reshape(())
        self.grad_norm = norm

    def _call_of(self, group: Group, device: torch.device, norm: torch.Tensor | None) -> tuple[str, dict[str, Any]]:
        op, arguments = self._op_for(group)
        rate, (beta1, beta2) = group["lr"], group["betas"]
        arguments["epsilon"], arguments["coeff"] = _zeroed(float(group["eps"])), float(group["weight_decay"])
        arguments["maximize"] = bool(group["maximize"])
        if type(rate) is type(beta1) is type(beta2) is float and rate >= 0 and beta1 >= 0 and beta2 >= 0:
            arguments["learning_rate"], arguments["beta1"], arguments["beta2"] = rate, beta1, beta2
        else:
            rate, beta1, beta2 = (x.item() if isinstance(x, np.ndarray) else x for x in (rate, beta1, beta2))
            if not isinstance(rate, torch.Tensor) and rate < 0:  # the op refuses that, but a schedule may run past 0
                rate = torch.tensor(rate, dtype=torch.float64, device="cpu")
            arguments["learning_rate"] = _beside(rate, device)
            for name, beta in (("beta1", beta1), ("beta2", beta2)):
                is_tensor = isinstance(beta, torch.Tensor)
                arguments |= {f"{name}_tensor": _beside(beta, device)} if is_tensor else {name: _zeroed(beta)}
        if norm is not None:
            arguments |= {"grad_norm": norm, "max_grad_norm": self.max_grad_norm, "skip_nonfinite": self.skip_nonfinite}
        for attribute, name in _FROM_GRAD_SCALER:
            if attribute in self.__dict__:
                arguments[name] = _beside(self.__dict__[attribute], device)
        return op, arguments


def _zeroed(number: Any) -> Any:
    return 0.0 if isinstance(number, float) and LOWEST_ZERO <= number < 0 else number


def _beside(scalar: Any, device: torch.device) -> Any:
    """A call takes its scalars from the host or from its own GPU."""
    is_on_a_gpu = isinstance(scalar, torch.Tensor) and scalar.is_cuda
    return scalar.to(device) if is_on_a_gpu and device.type == "cuda" else scalar
