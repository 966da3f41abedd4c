"""torch's optimizers, and Lion and Lamb, on phi's kernels."""

from typing import TYPE_CHECKING, Any

import torch

from phi.optim.base import MergedOptimizer
from phi.optim.clipping import clip_grad_norm_, grad_norm
from phi.optim.rules import adam as adam
from phi.optim.rules import radam as radam
from phi.optim.rules.adadelta import Adadelta
from phi.optim.rules.adagrad import Adagrad
from phi.optim.rules.adamax import Adamax
from phi.optim.rules.lamb import Lamb
from phi.optim.rules.lion import Lion
from phi.optim.rules.muon import Muon
from phi.optim.rules.nadam import NAdam
from phi.optim.rules.rmsprop import RMSprop
from phi.optim.rules.sgd import SGD
from phi.optim.rules.sparse_adam import SparseAdam

if TYPE_CHECKING:  # which would take a decorated function for no type

    class Adam(MergedOptimizer, torch.optim.Adam):
        def __init__(self, params: Any, *arguments: Any, **options: Any) -> None: ...

    class AdamW(Adam, torch.optim.AdamW): ...

    class RAdam(MergedOptimizer, torch.optim.RAdam):
        def __init__(self, params: Any, *arguments: Any, **options: Any) -> None: ...

else:
    Adam, AdamW, RAdam = adam.Adam, adam.AdamW, radam.RAdam

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "SparseAdam",
    "clip_grad_norm_",
    "grad_norm",
]
