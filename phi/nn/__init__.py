"""Norms, activations, losses, rotary embeddings and dropout for torch models, on phi's kernels."""

from typing import TYPE_CHECKING

from phi.nn.activations import geglu as geglu
from phi.nn.activations import log_softmax as log_softmax
from phi.nn.activations import softmax as softmax
from phi.nn.activations import swiglu as swiglu
from phi.nn.dropout import FusedDropoutActBias as FusedDropoutActBias
from phi.nn.dropout import fused_dropout_act_bias as fused_dropout_act_bias
from phi.nn.linear_loss import linear_cross_entropy as linear_cross_entropy
from phi.nn.losses import CrossEntropyLoss as CrossEntropyLoss
from phi.nn.losses import cross_entropy as cross_entropy
from phi.nn.norms import LayerNorm as LayerNorm
from phi.nn.norms import RMSNorm as RMSNorm
from phi.nn.norms import add_rms_norm as add_rms_norm
from phi.nn.norms import dropout_add_layer_norm as dropout_add_layer_norm
from phi.nn.norms import layer_norm as layer_norm
from phi.nn.norms import rms_norm as rms_norm
from phi.nn.rotary import rope as rope

if not TYPE_CHECKING:  # a type checker reads the imports
    __all__ = sorted(name for name, value in globals().items() if callable(value))
