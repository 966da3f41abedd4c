"""`dropout(activation(x + bias))` in one pass, as a function and as a module."""

import numbers
import operator
from typing import Any

import torch

from phi.core.dtype import FLOAT_TYPES
from phi.core.errors import InvalidArgumentError
from phi.nn.arguments import checked_rate
from phi.ops.dropout import FORWARD, NN_OUTPUTS, activation_named
from phi.registry.run import run

_DTYPES = tuple(dtype.torch_dtype for dtype in FLOAT_TYPES)
_OP = f"phi::{FORWARD}"


def fused_dropout_act_bias(
    x: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str = "gelu",
    p: float = 0.5,
    training: bool = True,
) -> torch.Tensor:
    """`dropout(activation(x + bias), p, training)` in one pass. The result has `x`'s dtype.

    `bias` has one value for each element of `x`'s last dimension. `activation` is "gelu", "fast_gelu" (torch's
    `approximate="tanh"`), "relu" or "identity".

    The backward pass keeps only `x`, `bias` and a seed from torch's generator. It draws the mask again from the seed.
    """
    _check_tensors(x, bias)
    p = checked_rate(p)
    draws = bool(training) and p > 0  # as in torch, a rate of 0 leaves the generator alone
    name = activation_named(activation)
    results = run(_OP, x, bias, act_method=name, dropout_prob=p, is_test=not draws, outputs=NN_OUTPUTS)
    dst: torch.Tensor = results[0]
    return dst


torch.fx.wrap("fused_dropout_act_bias")  # a leaf for symbolic_trace


class FusedDropoutActBias(torch.nn.Module):
    """`fused_dropout_act_bias` as a module. It owns the bias, which starts at zero.

    Put it after a `Linear(..., bias=False)`, in place of the activation and the dropout.

    A child `torch.nn.Dropout` holds `p` and `training`, so tools that look for dropout find them. The module itself is
    not a `Dropout`, because a tool that removes dropout would then remove the bias and the activation too.
    """

    features: int
    activation: str
    bias: torch.nn.Parameter
    fused_dropout: torch.nn.Module

    def __init__(
        self,
        features: int,
        activation: str = "gelu",
        p: float = 0.5,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(features, numbers.Integral) or features < 0:
            raise InvalidArgumentError(f"features is {features!r:.100}; expected the width of the input")
        self.features = operator.index(features)
        self.activation = activation_named(activation)
        self.fused_dropout = torch.nn.Dropout(checked_rate(p))
        self.bias = torch.nn.Parameter(torch.zeros(self.features, device=device, dtype=dtype))

    @property
    def p(self) -> float:
        return self.fused_dropout.p if isinstance(self.fused_dropout, torch.nn.Dropout) else 0.0

    @p.setter
    def p(self, value: float) -> None:
        if not isinstance(self.fused_dropout, torch.nn.Dropout):
            self.fused_dropout = torch.nn.Dropout().train(self.training)
        self.fused_dropout.p = value

    @property
    def training(self) -> bool:
        return self.fused_dropout.training

    @training.setter
    def training(self, value: bool) -> None:
        if hasattr(self, "fused_dropout"):
            self.fused_dropout.training = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "p" in state:  # stored format 1 has no child
            self.fused_dropout = torch.nn.Dropout(vars(self).pop("p")).train(vars(self).pop("training"))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dropout = self.fused_dropout
        is_fused = type(dropout) is torch.nn.Dropout  # or a tool has replaced it
        p = self.p if is_fused else 0.0
        out = fused_dropout_act_bias(x, self.bias, activation=self.activation, p=p, training=dropout.training)
        return out if is_fused else dropout(out)

    def __repr__(self) -> str:
        is_fused = [type(child) for child in self.children()] == [torch.nn.Dropout]
        return f"{type(self).__name__}({self.extra_repr()})" if is_fused else str(super().__repr__())

    def extra_repr(self) -> str:
        return f"{self.features}, activation={self.activation!r}, p={self.p}"


def _check_tensors(x: object, bias: object) -> None:
    if not isinstance(x, torch.Tensor) or x.dtype not in _DTYPES:
        found = x.dtype if isinstance(x, torch.Tensor) else type(x)
        raise InvalidArgumentError(f"x is {found}; expected a torch tensor of {' or '.join(FLOAT_TYPES)}")
    if bias is not None and not isinstance(bias, torch.Tensor):
        raise InvalidArgumentError(f"bias is {type(bias)}; expected a torch tensor or None")
