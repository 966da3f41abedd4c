"""`dropout(activation(x + bias))` in one pass, as a function and as a module."""

import numbers
import operator

import torch

from phi.core.dtype import FLOAT_TYPES
from phi.core.errors import InvalidArgumentError
from phi.core.torch_internals import ops_are_watched
from phi.nn.dropout_autograd import dropout_eagerly
from phi.nn.dropout_library import dropout_in_a_graph
from phi.ops.dropout import activation_named

_DTYPES = tuple(dtype.torch_dtype for dtype in FLOAT_TYPES)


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
    in_a_graph = torch.compiler.is_compiling() or ops_are_watched() or x.is_meta
    dropout = dropout_in_a_graph if in_a_graph else dropout_eagerly
    return dropout(x, bias, activation_named(activation), p, draws)


torch.fx.wrap("fused_dropout_act_bias")  # a leaf for symbolic_trace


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
    if not isinstance(x, torch.Tensor) or x.dtype not in _DTYPES:
        found = x.dtype if isinstance(x, torch.Tensor) else type(x)
        raise InvalidArgumentError(f"x is {found}; expected a torch tensor of {' or '.join(FLOAT_TYPES)}")
    if bias is not None and not isinstance(bias, torch.Tensor):
        raise InvalidArgumentError(f"bias is {type(bias)}; expected a torch tensor or None")
