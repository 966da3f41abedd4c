"""torch's optimizers, and Lion and Lamb, on phi's kernels."""

from typing import TYPE_CHECKING, Any

import torch

from phi.optim.base import MergedOptimizer
from phi.optim.clipping import clip_grad_norm_ as clip_grad_norm_
from phi.optim.clipping import grad_norm as grad_norm
from phi.optim.rules import adam as adam
from phi.optim.rules import radam as radam
from phi.optim.rules.adadelta import Adadelta as Adadelta
from phi.optim.rules.adagrad import Adagrad as Adagrad
from phi.optim.rules.adamax import Adamax as Adamax
from phi.optim.rules.lamb import Lamb as Lamb
from phi.optim.rules.lion import Lion as Lion
from phi.optim.rules.muon import Muon as Muon
from phi.optim.rules.nadam import NAdam as NAdam
from phi.optim.rules.rmsprop import RMSprop as RMSprop
from phi.optim.rules.sgd import SGD as SGD
from phi.optim.rules.sparse_adam import SparseAdam as SparseAdam

if TYPE_CHECKING:  # which would take a decorated function for no type

    class Adam(MergedOptimizer, torch.optim.Adam):
        def __init__(self, params: Any, *arguments: Any, **options: Any) -> None: ...

    class AdamW(Adam, torch.optim.AdamW): ...

    class RAdam(MergedOptimizer, torch.optim.RAdam):
        def __init__(self, params: Any, *arguments: Any, **options: Any) -> None: ...

else:
    Adam, AdamW, RAdam = adam.Adam, adam.AdamW, radam.RAdam
    __all__ = sorted(name for name, x in globals().items() if callable(x) and x not in (Any, MergedOptimizer))
