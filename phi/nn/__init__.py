"""Functions and modules for torch models. They reach kernels only through the registry."""

from phi.nn.dropout import FusedDropoutActBias, fused_dropout_act_bias

__all__ = ["FusedDropoutActBias", "fused_dropout_act_bias"]
