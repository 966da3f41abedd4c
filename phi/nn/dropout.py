"""`dropout(activation(x + bias))` in one pass, as a function and as a module."""

import numbers
import operator

import torch

from phi.core.errors import InvalidArgumentError
from phi.nn.dropout_autograd import dropout_eagerly, dropout_in_a_graph
from phi.ops.dropout import activation_named


def fused_dropout_act_bias(
    x: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str = "gelu",
    p: float = 0.5,
    training: bool = True,
) -> torch.Tensor:
    """`dropout(activation(x + bias), p, training)`, in `x`'s dtype. `bias` has one value for each column.

    `activation` is "gelu", "fast_gelu" (the tanh form), "relu" or "identity". The backward pass keeps only `x`, `bias`
    and a seed from torch's generator, from which it draws the mask again.
    """
    _check_tensors(x, bias)
    p = _checked_rate(p)
    draws = bool(training) and p > 0  # as in torch, a rate of 0 leaves the generator alone
    dropout = dropout_in_a_graph if torch.compiler.is_compiling() else dropout_eagerly
    return dropout(x, bias, activation_named(activation), p, draws)


class FusedDropoutActBias(torch.nn.Module):
    """Owns the bias, at first zeros. After a `Linear(..., bias=False)`, it stands for the activation and dropout."""

    features: int
    activation: str
    p: float
    bias: torch.nn.Parameter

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
        self.p = _checked_rate(p)
        self.bias = torch.nn.Parameter(torch.zeros(self.features, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return fused_dropout_act_bias(x, self.bias, activation=self.activation, p=self.p, training=self.training)

    def extra_repr(self) -> str:
        return f"{self.features}, activation={self.activation!r}, p={self.p}"


def _checked_rate(p: float) -> float:
    if not isinstance(p, (float, int, numbers.Real)) or not 0 <= p <= 1:
        raise InvalidArgumentError(f"p is {p!r:.100}; expected a dropout probability from 0 to 1")
    return float(p)


def _check_tensors(x: object, bias: object) -> None:
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        raise InvalidArgumentError(f"x is {getattr(x, 'dtype', type(x))}; expected a floating-point torch tensor")
    if bias is not None and not isinstance(bias, torch.Tensor):
        raise InvalidArgumentError(f"bias is {type(bias)}; expected a torch tensor or None")
