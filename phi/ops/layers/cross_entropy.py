"""Each row's cross-entropy, against a label or against probabilities."""

from typing import NamedTuple

from phi import functor as fn
from phi.compiler.reverse import pullback
from phi.functor import Value
from phi.functor.rows import PerRow
from phi.kernels.define.rowwise import rowwise


class _Softmax(NamedTuple):
    """Its logarithm stays in two parts, so that logits far from 0 keep their digits."""

    top: Value
    log_total: Value

    @classmethod
    def of(cls, logits: Value) -> "_Softmax":
        top = fn.stop_gradient(fn.amax(logits))
        return cls(top, fn.log(fn.sum(fn.exp(logits - top))))

    def surprise(self, logit: Value) -> Value:
        return (self.top - logit) + self.log_total

    def with_z_loss(self, loss: Value, z_loss: Value | None) -> Value:
        return loss if z_loss is None else loss + z_loss * (self.top + self.log_total) ** 2


def _capped(logits: Value, softcap: Value | None) -> Value:
    return logits if softcap is None else softcap * fn.tanh(logits * (1 / softcap))


@rowwise(grad=True, yields=True)
def cross_entropy(
    logits: Value,
    label: PerRow,
    weight: Value | None = None,
    label_smoothing: PerRow | None = None,
    softcap: PerRow | None = None,
    z_loss: PerRow | None = None,
    *,
    ignore_index: int = -100,
) -> dict[str, Value]:
    """Each row's loss, and its share of a mean: its label's weight, or 0 if it is ignored."""
    capped, is_label, counts = _capped(logits, softcap), fn.column() == label, label != ignore_index
    softmax = _Softmax.of(capped)
    share = 1 if weight is None else fn.sum(fn.where(is_label, weight, 0))
    loss = share * softmax.surprise(_capped(fn.sum(fn.where(is_label, logits, 0)), softcap))
    if label_smoothing is not None:
        surprise = softmax.surprise(capped)
        loss = (1 - label_smoothing) * loss + label_smoothing * fn.mean(
            surprise if weight is None else weight * surprise
        )
    is_class = (label >= 0) & (label < fn.width())
    is_valid = ~counts | (is_class if label.stored_as.is_integer else is_class & (fn.floor(label) == label))
    loss = fn.where(counts, softmax.with_z_loss(loss, z_loss), 0)
    message = "a label is out of bounds: it must be ignore_index, or from 0 to one below the number of classes"
    return {"loss": fn.require(loss, is_valid, message), "share": fn.where(counts, share, 0)}


@rowwise(yields=True)
def cross_entropy_both_ways(
    logits: Value,
    label: PerRow,
    dloss: PerRow,
    weight: Value | None = None,
    label_smoothing: PerRow | None = None,
    softcap: PerRow | None = None,
    z_loss: PerRow | None = None,
    *,
    ignore_index: int = -100,
) -> dict[str, Value]:
    """The logits' gradient and each row's loss at once. In place, the gradient takes the logits' memory."""
    loss = cross_entropy(logits, label, weight, label_smoothing, softcap, z_loss, ignore_index=ignore_index).loss
    (dlogits,) = pullback([(loss, dloss)], [logits])
    assert dlogits is not None
    return {"dlogits": fn.round_to(dlogits, logits), "loss": loss}


@rowwise(grad=True, yields=True)
def soft_cross_entropy(
    logits: Value,
    target: Value,
    weight: Value | None = None,
    label_smoothing: PerRow | None = None,
    softcap: PerRow | None = None,
    z_loss: PerRow | None = None,
) -> Value:
    """Each row's loss, where `target` has a probability for each class."""
    capped = _capped(logits, softcap)
    softmax = _Softmax.of(capped)
    if label_smoothing is not None:
        target = target * (1 - label_smoothing) + label_smoothing / fn.width()
    terms = softmax.surprise(capped) * target
    return softmax.with_z_loss(fn.sum(terms if weight is None else weight * terms), z_loss)
