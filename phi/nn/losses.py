"""Cross-entropy, as a function and as a module."""

import math
import numbers

import torch

from phi.core.errors import InvalidArgumentError
from phi.nn.arguments import as_number, check_beside, check_device, check_floats
from phi.registry.run import run

Tensor = torch.Tensor
_LAYER = "cross_entropy"


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` on phi's kernels. The loss of float16 or bfloat16 logits is float32.

    - `softcap=c` first replaces the logits `z` by `c * tanh(z / c)`.
    - `z_loss=a` adds `a * logsumexp(z)²` to the loss of each token that is not ignored. Class weights do not scale it.
    """
    if size_average is not None or reduce is not None:
        averages, reduces = size_average is None or size_average, reduce is None or reduce
        reduction = ("mean" if averages else "sum") if reduces else "none"
    label_smoothing = as_number(label_smoothing)
    check_options(_LAYER, reduction, ignore_index, label_smoothing, softcap, z_loss)
    check_floats(_LAYER, "input", input)
    if not input.ndim:
        raise InvalidArgumentError(f"{_LAYER}: input has no dimensions; expected (classes,) or (batch, classes, ...)")
    logits = _classes_last(input)
    if weight is not None:
        check_beside(_LAYER, "weight", weight, input, logits.shape[-1:])
    options = label_smoothing or None, softcap, z_loss or None

    if isinstance(target, Tensor) and target.is_floating_point():
        check_beside(_LAYER, "a target of probabilities", target, input, input.shape)
        if ignore_index >= 0:
            raise InvalidArgumentError(
                f"{_LAYER}: ignore_index is {ignore_index}, but a target of probabilities has no labels"
            )
        loss: Tensor = run("phi::soft_cross_entropy", logits, _classes_last(target), weight, *options)
        return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.mean()

    if isinstance(target, Tensor) and input.ndim == 1 and target.shape == (1,):
        target = target[0]
    check_labels(_LAYER, target, input, logits.shape[:-1], "classes in dimension 1")
    rows: tuple[Tensor, Tensor] = run("phi::cross_entropy", logits, target, weight, *options, ignore_index=ignore_index)
    loss, share = rows
    if reduction != "mean":
        return loss if reduction == "none" else loss.sum()
    count = (share if weight is not None and weight.requires_grad else share.detach()).sum()
    return loss.sum() / count


torch.fx.wrap("cross_entropy")  # a leaf for symbolic_trace


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on phi's kernels. `softcap` and `z_loss` are as in `cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        check_options(_LAYER, self.reduction, ignore_index, as_number(label_smoothing), softcap, z_loss)
        self.softcap, self.z_loss = softcap, z_loss

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            z_loss=self.z_loss,
        )


def _classes_last(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim <= 2 else tensor.movedim(1, -1)


def check_options(
    layer: str, reduction: str, ignore_index: int, label_smoothing: float, softcap: float | None, z_loss: float
) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise InvalidArgumentError(f"{layer}: reduction is {reduction!r:.100}; expected 'none', 'mean' or 'sum'")
    if not isinstance(ignore_index, (int, numbers.Integral)):
        raise InvalidArgumentError(f"{layer}: ignore_index is {ignore_index!r:.100}; expected an integer")
    if not _is_number(label_smoothing) or not 0 <= label_smoothing <= 1:
        raise InvalidArgumentError(f"{layer}: label_smoothing is {label_smoothing!r:.100}; expected 0 to 1")
    if softcap is not None and (not _is_number(softcap) or not 1e-30 <= softcap <= 1e30):
        raise InvalidArgumentError(
            f"{layer}: softcap is {softcap!r:.100}; expected None, or a number from 1e-30 to 1e30"
        )
    if not _is_number(z_loss) or not 0 <= z_loss < math.inf:
        raise InvalidArgumentError(f"{layer}: z_loss is {z_loss!r:.100}; expected a finite number of at least 0")


def _is_number(value: object) -> bool:
    return isinstance(value, (float, int, numbers.Real))


def check_labels(layer: str, target: Tensor, input: Tensor, dims: tuple[int, ...], left_out: str) -> None:
    if not isinstance(target, Tensor) or target.is_complex() or target.dtype is torch.bool:
        found = target.dtype if isinstance(target, Tensor) else type(target)
        raise InvalidArgumentError(f"{layer}: target is {found}; expected a torch tensor of labels or of probabilities")
    if target.shape != dims:
        expected = f"{tuple(dims)}, the input's without its {left_out}"
        raise InvalidArgumentError(f"{layer}: target has dims {tuple(target.shape)}; expected {expected}")
    check_device(layer, "target", target, input)
