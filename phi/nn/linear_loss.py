"""A language model's head and its loss in one, which never holds the logits of many tokens."""

import numbers
from typing import Any

import torch
from torch.nn import functional

from phi.core.errors import InvalidArgumentError
from phi.core.torch_internals import forward_ad_may_be_on, func_transform_is_on, graph_is_retained
from phi.nn.arguments import after_autocast, as_number, check_beside, check_floats, flattened
from phi.nn.losses import check_labels, check_options, cross_entropy
from phi.ops.linear_cross_entropy import GRADIENTS
from phi.registry.plan.form import PLAIN_TYPES
from phi.registry.run import run

Tensor = torch.Tensor
_LAYER = "linear_cross_entropy"
# A chunk's most tokens and bytes. A GPU's products, which add to the whole of the weight's gradient, need long ones.
_CHUNK_ON_A_GPU, _CHUNK_ON_A_CPU = (4096, 1 << 30), (512, 1 << 28)
_TILE = 128


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
) -> Tensor:
    """The `cross_entropy` of `input @ linear_weight.T + linear_bias`, computed for `chunk_size` tokens at a time.

    `input` is (..., features) and `linear_weight` is (classes, features). `target` has one label for each token. The
    other options are those of `cross_entropy`, so `weight` holds the class weights.
    """
    label_smoothing = as_number(label_smoothing)
    check_options(_LAYER, reduction, ignore_index, label_smoothing, softcap, z_loss)
    dtype = _checked_dtype(input, linear_weight, linear_bias)
    classes, dims = linear_weight.shape[0], input.shape[:-1]
    if weight is not None:
        check_beside(_LAYER, "weight", weight, input, (classes,))
    if is_soft := isinstance(target, Tensor) and target.is_floating_point():
        check_beside(_LAYER, "a target of probabilities", target, input, (*dims, classes))
    else:
        check_labels(_LAYER, target, input, dims, "last")
    chunk_size = _checked_chunk_size(chunk_size, classes * dtype.itemsize, input.is_cpu)
    x, target = (flattened(each, 0, len(dims) - 1) if dims else each[None] for each in (input, target))
    options: dict[str, Any] = {"ignore_index": ignore_index, "softcap": softcap}

    # The logits of half a chunk and their gradient take no more memory than a chunk does, and less time.
    if is_soft or 2 * x.shape[0] <= chunk_size or not _can_be_chunked(x, linear_weight, target, linear_bias, weight):
        options |= {"reduction": reduction, "label_smoothing": label_smoothing, "z_loss": z_loss}
        loss = cross_entropy(functional.linear(x, linear_weight, linear_bias), target, weight, **options)
    else:
        options |= {"label_smoothing": label_smoothing or None, "z_loss": z_loss or None, "chunk_size": chunk_size}
        terms = x, linear_weight, linear_bias
        needs = tuple(each is not None and each.requires_grad and torch.is_grad_enabled() for each in terms)
        loss = _InChunks.apply(*terms, target, weight, options, reduction, dtype, needs)  # type: ignore[no-untyped-call]
    return loss.view(dims) if reduction == "none" else loss


torch.fx.wrap("linear_cross_entropy")  # a leaf for symbolic_trace


class _InChunks(torch.autograd.Function):
    """The gradients of a sum or a mean are known up to a factor, so the forward pass makes them while it has logits.

    Otherwise the backward pass makes the logits again. So it does in float16, where they need the loss scale.
    """

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        label: Tensor,
        weight: Tensor | None,
        options: dict[str, Any],
        reduction: str,
        dtype: torch.dtype,
        needs: tuple[bool, ...],
    ) -> Tensor:
        given, wide = (x, matrix, bias, label, weight), torch.promote_types(dtype, torch.float32)
        count = _count(label, weight, options["ignore_index"], wide) if reduction == "mean" else None
        is_early = any(needs) and reduction != "none" and dtype is not torch.float16
        dloss = _share(x.new_ones((), dtype=wide), count) if is_early else None
        losses, *gradients = _sweep(given, dtype, dloss, needs if is_early else (False,) * 3, options)
        context.save_for_backward(*given, count, *gradients)
        context.call = options, dtype, needs, is_early
        return losses if reduction == "none" else _share(losses.sum(), count)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Any:
        saved, (options, dtype, needs, is_early) = context.saved_tensors, context.call
        given, count, gradients = saved[:5], saved[5], saved[6:]
        is_compiling = torch.compiler.is_dynamo_compiling()
        if not is_compiling and torch.is_grad_enabled():
            gradients = _differentiable(given, dtype, _share(upstream, count), needs, options)
        elif is_early:
            may_overwrite = not is_compiling and not graph_is_retained()
            gradients = [_scaled(gradients[at], upstream, given[at], may_overwrite) for at in range(3)]
        else:
            found = _sweep(given, dtype, _share(upstream, count), needs, options)[1:]
            gradients = [None if found[at] is None else _in(given[at].dtype, found[at]) for at in range(3)]
        return *gradients, *[None] * 6


def _sweep(given: Any, dtype: torch.dtype, dloss: Any, needs: tuple[bool, ...], options: dict[str, Any]) -> Any:
    x, matrix, bias, label, weight = given
    outputs = ("loss", *(name for at, name in enumerate(GRADIENTS) if needs[at]))
    tensors = _in(dtype, x), _in(dtype, matrix), label, _in(dtype, bias), weight
    dloss = None if dloss is None else dloss.expand(label.shape)
    return tuple(run("phi::linear_cross_entropy", *tensors, dloss, **options, outputs=outputs))


def _differentiable(
    given: Any, dtype: torch.dtype, dloss: Tensor, needs: tuple[bool, ...], options: dict[str, Any]
) -> list[Tensor | None]:
    """For `create_graph`, whose graph has to hold all logits."""
    *terms, label, weight = given
    terms = [each if each is None else each.view_as(each) for each in terms]  # `x` may have come from a tied weight
    logits = functional.linear(*(_in(dtype, each) for each in terms))
    own = {name: value for name, value in options.items() if name != "chunk_size"}
    losses = run("phi::cross_entropy", logits, label, weight, **own).loss
    wanted = [each for each, is_needed in zip(terms, needs, strict=True) if is_needed]
    found = iter(torch.autograd.grad(losses, wanted, dloss.expand(label.shape), create_graph=True))
    return [next(found) if is_needed else None for is_needed in needs]


def _scaled(gradient: Tensor | None, factor: Tensor, of: Tensor, may_overwrite: bool) -> Any:
    if gradient is None:
        return None
    if may_overwrite and gradient.dtype is of.dtype:
        return run("phi::scale_and_cast_", gradient, factor)
    return run("phi::scale_and_cast", gradient, factor, dtype=of.dtype)


def _in(dtype: torch.dtype, tensor: Tensor | None) -> Any:
    return tensor if tensor is None or tensor.dtype is dtype else run("phi::cast", tensor, dtype=dtype)


def _share(value: Tensor, count: Tensor | None) -> Tensor:
    return value if count is None else value / count


def _count(label: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """What a mean divides by."""
    label = label.long()
    counts = label != ignore_index
    if weight is None:
        return counts.sum().to(dtype)
    return torch.where(counts, weight[label.clamp(0, weight.shape[0] - 1)], 0).sum(dtype=dtype)


def _can_be_chunked(x: Tensor, matrix: Tensor, label: Tensor, bias: Tensor | None, weight: Tensor | None) -> bool:
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        return False
    if not torch.compiler.is_dynamo_compiling() and (func_transform_is_on() or forward_ad_may_be_on()):
        return False
    are_plain = all(each is None or type(each) in PLAIN_TYPES for each in (x, matrix, label, bias, weight))
    return are_plain and (x.is_cuda or x.is_cpu)


def _checked_dtype(x: Tensor, matrix: Tensor, bias: Tensor | None) -> torch.dtype:
    """That of the products."""
    check_floats(_LAYER, "input", x)
    check_beside(_LAYER, "linear_weight", matrix, x)
    if not x.ndim or matrix.ndim != 2 or x.shape[-1] != matrix.shape[1]:
        found = f"input has dims {tuple(x.shape)} and linear_weight has {tuple(matrix.shape)}"
        raise InvalidArgumentError(f"{_LAYER}: {found}; expected (..., features) and (classes, features)")
    if bias is not None:
        check_beside(_LAYER, "linear_bias", bias, x, matrix.shape[:1])
    dtype = after_autocast(x)
    for name, each in (("linear_weight", matrix), ("linear_bias", bias)):
        if each is not None and after_autocast(each) is not dtype:
            found = f"{name} is {each.dtype}, but input is {x.dtype}"
            raise InvalidArgumentError(f"{_LAYER}: {found}; convert one of them, or use torch.autocast")
    return dtype


def _checked_chunk_size(given: int | None, row_bytes: int, on_a_cpu: bool) -> int:
    """It never depends on the number of tokens, and so neither does the memory."""
    if given is None:
        most_tokens, most_bytes = _CHUNK_ON_A_CPU if on_a_cpu else _CHUNK_ON_A_GPU
        return min(most_tokens, max(most_bytes // max(row_bytes * _TILE, 1), 1) * _TILE)
    if not isinstance(given, (int, numbers.Integral)) or given < 1:
        raise InvalidArgumentError(f"{_LAYER}: chunk_size is {given!r:.100}; expected None, or a number of tokens")
    return int(given)
