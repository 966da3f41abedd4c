"""What phi's optimizers share: their options, checkpoints and step. All else is torch's."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from phi.core.errors import InvalidArgumentError, naming
from phi.core.torch_internals import graph_break
from phi.optim.define.rule import Rule
from phi.optim.options import (
    GLOBAL_OPTIONS,
    Group,
    Shared,
    checked_max_norm,
    checked_options,
    checked_switch,
    global_options_in,
    refuse_global_options,
    warn_if_unrounded,
)
from phi.optim.ranks import KeptByCopies, checked_norm_group
from phi.optim.state.checkpoints import read_checkpoint
from phi.optim.state.fitting import fitted
from phi.optim.state.keys import refuse_small_forms
from phi.optim.step.cohorts import check_options
from phi.optim.step.guards import Guards
from phi.optim.step.in_backward import stepping_in_backward
from phi.optim.step.stepping import Stepper
from phi.optim.torch_internals import leave_unscaling_to_the_scaler, step_is_observed
from phi.registry.define.source import caller

# The first would make all of its state beside the params, and the second takes only two dimensions.
_SHOWN_NO_PARAMS = torch.optim.Adagrad, torch.optim.Muon


class MergedOptimizer(torch.optim.Optimizer):
    """It may go before one of torch's optimizers among a class's bases, which then checks torch's own arguments."""

    _phi_rule: Rule
    _phi_has_plain_attributes: bool = True  # so a step may skip the descriptors, which take microseconds
    _phi_choosing: tuple[str, ...] = ()  # the keys of a group that `_phi_rule_for` looks at

    grad_norm = Shared[torch.Tensor | None](None)
    """The last step's gradient norm before clipping. It is None without `max_grad_norm` or `skip_nonfinite`."""

    max_grad_norm = Shared(None, checked_max_norm)
    skip_nonfinite = Shared(False, functools.partial(checked_switch, "skip_nonfinite"))
    norm_group = Shared(None, checked_norm_group)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        are_own = (isinstance(inspect.getattr_static(cls, name), Shared) for name in (*GLOBAL_OPTIONS, "grad_norm"))
        cls._phi_has_plain_attributes = all(are_own) and cls.__setattr__ is object.__setattr__

    def _phi_set_up_as(self, like: Any, params: Any, arguments: dict[str, Any]) -> None:
        if like is None:
            super().__init__(params, arguments)
        elif like is torch.optim.Adam:  # AdamW's next base is torch's AdamW, which lacks one of these
            like.__init__(self, params, **arguments)  # type: ignore[arg-type]
        elif issubclass(like, _SHOWN_NO_PARAMS):
            super().__init__([{"params": []}], **arguments)
            torch.optim.Optimizer.__init__(self, params, self.defaults)
        else:
            super().__init__(params, **arguments)

    def _take_options(self, given: dict[str, Any]) -> None:
        """Those that torch's constructor has not had."""
        for name in GLOBAL_OPTIONS:
            setattr(self, name, given[name])
        self._itself, self._stepper = weakref.ref(self), Stepper()
        leave_unscaling_to_the_scaler(self)
        options = checked_options({**self.defaults, **given}) | {"maximize": given.get("maximize")}
        asked = {name: value for name, value in options.items() if value}
        self.defaults.update(asked)
        for group in self.param_groups:
            group.update(asked | group)
            self._phi_check_dtypes(group)
        for group in self.param_groups if isinstance(self, torch.optim.Adagrad) else ():  # as torch's has it at once
            self.state.update({x: fitted({}, x, self._phi_rule, self._phi_starting(group)) for x in group["params"]})

    def _phi_check_dtypes(self, group: Group) -> None:
        with naming(type(self).__name__):
            refuse_small_forms(self._phi_rule_for(group), group)
        warn_if_unrounded(group)

    def _phi_rule_for(self, group: Mapping[str, Any]) -> Rule:
        return self._phi_rule

    def _phi_starting(self, group: Group) -> Group:
        """torch's optimizers start their state from the constructor's value of an option, whatever a group has."""
        names = [state.start for state in self._phi_rule.states.values() if isinstance(state.start, str)]
        return group | {name: self.defaults[name] for name in names} if names and self._phi_rule.like else group

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            refuse_global_options([param_group])
            param_group.update(checked_options(param_group))
            if self._phi_rule.like is None:
                check_options(self._phi_rule, self.defaults | param_group, is_scheduled=False)
            self._phi_rule.refuse_unread(self.defaults | param_group)
        super().add_param_group(param_group)
        if hasattr(self, "_stepper"):
            self.param_groups.pop()  # unless it passes
            self._phi_check_dtypes(param_group)
            self.param_groups.append(param_group)

    def __getstate__(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in GLOBAL_OPTIONS}
        return {**super().__getstate__(), **options, "norm_group": self.norm_group and KeptByCopies(self.norm_group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stepper = Stepper(global_options_in(state.get("param_groups", ())), self.__dict__.get("_stepper"))
        if (loaded := self.__dict__.pop("_phi_loaded", None)) is not None:
            state["state"].update(loaded.states)
            stepper.low_bits = loaded.low_bits
        super().__setstate__({**state, "_stepper": stepper})  # all at once, so that no interrupt parts them
        self._itself = weakref.ref(self)
        if isinstance(self.norm_group, KeptByCopies):
            self.norm_group = self.norm_group.group

    def state_dict(self) -> dict[str, Any]:
        """As torch's. It warns if the last step was stopped partway."""
        if self._stepper.finish_backward is None:
            self._stepper.progress.report(self)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of phi's or torch's optimizer.

        Unlike torch's method, it does not round state to the parameter's dtype. A checkpoint that does not fit raises a
        `ValueError` and changes nothing.
        """
        if not isinstance(state_dict, Mapping):
            raise InvalidArgumentError(f"expected a checkpoint from state_dict(), not a {type(state_dict).__name__}")

        def hold_state_back(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
            """From torch's casts. It is the last hook, so the user's see all the state."""
            if not is_loading:  # an interrupt has left it registered
                return checkpoint
            with naming(f"the checkpoint does not fit this {type(self).__name__}"), torch.no_grad():
                self._phi_loaded = read_checkpoint(checkpoint, self)
            groups = self._phi_loaded.groups
            for name in {name for name, value in global_options_in(groups) if value != getattr(self, name)}:
                message = f"{name} in a checkpoint's groups has no effect; give it to the optimizer"
                warnings.warn(f"{type(self).__name__}: {message}", stacklevel=caller()[1])
            return {**checkpoint, "param_groups": groups, "state": {}}

        try:
            is_loading = True
            with self.register_load_state_dict_pre_hook(hold_state_back):
                super().load_state_dict(dict(state_dict))
        finally:
            is_loading = False
            self.__dict__.pop("_phi_loaded", None)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper takes a tenth of a step's time even with no hook and no profiler. Then it is left out."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (observed if step_is_observed(args[0]) else func)(*args, **kwargs)

        return wrapper

    def step(self, closure: Callable[[], Any] | None = None, *, grad_norm: torch.Tensor | float | None = None) -> Any:
        """Update each parameter that has a gradient. All of them are checked before any is written.

        Given a `grad_norm`, `max_grad_norm` and `skip_nonfinite` use it, and the step computes no norm of its own.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_params(grad_norm)
        return loss

    def in_backward(self) -> AbstractContextManager[None]:
        """A context manager that updates parameters during the backward pass, and frees their gradients early.

        `with optimizer.in_backward(): loss.backward()` replaces `step()` and `zero_grad()`. It cannot clip gradients,
        and must not be used with a loss scale.
        """
        return stepping_in_backward(self._itself() or self, self._stepper, MergedOptimizer.step)

    @graph_break
    def _step_params(self, given_norm: Any) -> None:
        own, is_plain = self.__dict__, self._phi_has_plain_attributes and self._itself() is self
        shared = own if is_plain else {name: getattr(self, name) for name in GLOBAL_OPTIONS}
        try:
            if (finish := self._stepper.finish_backward) is not None:
                finish()
                return
            if self._stepper.progress.written is not None:
                self._stepper.progress.report(self)
            norm = self._stepper.step(self, Guards.of(shared, own, given_norm))
        finally:
            self._stepper.wait_for_offloaded_state()
        if norm is not None and (scale := own.get("grad_scale")) is not None:
            norm = norm / torch.as_tensor(scale, device=norm.device).reshape(())
        if is_plain:
            own["grad_norm"] = norm
        else:
            self.grad_norm = norm
