"""Norms, activations, losses, rotary embeddings and dropout for torch models, on phi's kernels."""

from phi.nn.activations import geglu, log_softmax, softmax, swiglu
from phi.nn.dropout import FusedDropoutActBias, fused_dropout_act_bias
from phi.nn.linear_loss import linear_cross_entropy
from phi.nn.losses import CrossEntropyLoss, cross_entropy
from phi.nn.norms import LayerNorm, RMSNorm, add_rms_norm, dropout_add_layer_norm, layer_norm, rms_norm
from phi.nn.rotary import rope

__all__ = [
    "CrossEntropyLoss",
    "FusedDropoutActBias",
    "LayerNorm",
    "RMSNorm",
    "add_rms_norm",
    "cross_entropy",
    "dropout_add_layer_norm",
    "fused_dropout_act_bias",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
]
