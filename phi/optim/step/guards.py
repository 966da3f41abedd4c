"""What may scale or skip a whole step: clipping, `skip_nonfinite` and a `GradScaler`."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch

from phi.core.dtensor import whole_of
from phi.core.errors import InvalidArgumentError

# GradScaler sets these attributes if the user has set `_step_supports_amp_scaling`.
_FROM_GRAD_SCALER = {"grad_scale": "grad_scale", "found_inf": "skip_update"}


class Guards(NamedTuple):
    limits: dict[str, Any]  # the op's arguments that need a norm
    measures: bool  # the step takes that norm itself
    norm_group: Any
    given_norm: torch.Tensor | None
    from_scaler: dict[str, Any]

    @classmethod
    def of(cls, shared: Mapping[str, Any], own: Mapping[str, Any], norm: Any) -> "Guards":
        """From an optimizer's attributes, and the norm that its step was given."""
        max_norm, skips = shared.get("max_grad_norm"), shared.get("skip_nonfinite", False)
        if max_norm is None and not skips and norm is None and "found_inf" not in own and "grad_scale" not in own:
            return NO_GUARDS
        limits = {"max_grad_norm": max_norm, "skip_nonfinite": skips} if max_norm is not None or skips else {}
        if norm is not None and not limits:
            raise InvalidArgumentError(
                "step(grad_norm=) has no effect; give the optimizer max_grad_norm or skip_nonfinite"
            )
        from_scaler = {name: own[attribute] for attribute, name in _FROM_GRAD_SCALER.items() if attribute in own}
        measures = bool(limits) and norm is None
        return cls(limits, measures, shared.get("norm_group") if measures else None, _as_norm(norm), from_scaler)

    def arguments(self, device: torch.device, norm: torch.Tensor | None) -> dict[str, Any]:
        scalars = self.from_scaler if norm is None else {**self.limits, "grad_norm": norm, **self.from_scaler}
        return {name: beside(value, device) for name, value in scalars.items()}


NO_GUARDS = Guards({}, False, None, None, {})


def beside(scalar: Any, device: torch.device) -> Any:
    """A call takes its scalars from the host or from its own GPU."""
    is_on_a_gpu = isinstance(scalar, torch.Tensor) and scalar.is_cuda
    return scalar.to(device) if is_on_a_gpu and device.type == "cuda" else scalar


def _as_norm(norm: Any) -> torch.Tensor | None:
    if isinstance(norm, torch.Tensor) and norm.numel() == 1 and norm.is_floating_point():
        return whole_of(norm).reshape(()) if norm.ndim else whole_of(norm)
    if isinstance(norm, Real) and not isinstance(norm, bool) and not norm < 0:
        return torch.tensor(float(norm), dtype=torch.float64, device="cpu")
    if norm is not None:
        raise InvalidArgumentError(f"grad_norm is {norm!r:.100}; expected one float, not below 0")
    return None
