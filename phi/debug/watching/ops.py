"""What kind of op each of torch's is."""

import re
from collections.abc import Iterable
from enum import StrEnum
from functools import partial
from typing import Any

import torch

from phi.core.strides import distinct_elements
from phi.interop.torch_internals import is_composite, parameters_of, run_as_above_a_mode


class Part(StrEnum):
    """Of a step."""

    PRODUCTS = "matrix products"
    ATTENTION = "attention"
    OTHER = "other kernels"
    COPIES = "copies"
    IDLE = "GPU waiting for the host"
    BETWEEN = "between ops"


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(" ".join(patterns).split()))


_PRODUCTS = _any_of(r"(add|badd|addb|b)?mm_? (add)?mv_? v?dot _\w+_mm(_v2)? _addmm_\w+ \w*conv(olution|_|\dd)\w*")
_ATTENTION = _any_of(r".*attention.* .*attn.*")
_MAKES_NO_PASS = _any_of(r"(new_)?empty\w* _record_function\w+ lift_fresh set_ resize_ record_stream")
# Besides the pointwise ones and the reductions, these read each input once and write each result once.
_STREAMS = _any_of(
    r"_foreach_\w+ _fused_\w+ _(safe_|log_)?softmax\w* \w*(layer|batch|group)_norm\w* \w+_pool\dd\w* (zero|fill)_",
    r"(new_)?(zeros|ones|full)\w* native_dropout\w* (threshold|gelu|silu|tanh|sigmoid)_backward",
)
# Inference mode skips autograd, so these arrive whole. Each returns a view of its input, or a copy.
VIEW_OR_COPY = frozenset(("contiguous", "reshape", "reshape_as", "flatten", "ravel", "to"))

_FAST_PATHS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")  # as good as composite

# A kernel runs under the mode only if it is named here: from there some would pass on a number that no op takes.
_TAKEN_APART = _any_of("matmul linear einsum tensordot")
_PACKS_A_VIEW = _any_of(r"_(log_)?softmax(_backward_data)? native_layer_norm(_backward)? _?convolution(_backward)?")
_ALSO_PACKS_A_VIEW = _any_of(
    r"(add|badd|b)?mm (add)?mv (cudnn|mkldnn)_convolution _slow_conv2d_\w+ _fused_rms_norm(_backward)?",
    r"\w*(batch|group)_norm(_backward)? \w+_pool[23]d(_with_indices)?(_backward)? upsample_\w+ nll_loss\w+",
    r"embedding(_dense_backward)? index_select native_dropout_backward _weight_norm_interface\w*",
)
_MAY_COPY_ANYTHING = _any_of(
    r"_?convolution(_backward)? _scaled_dot_product_\w+ _(flash|efficient)_attention_\w+ _safe_softmax",
    "_index_put_impl_ index_put_? sort cumsum index_(add|copy|fill) (masked_)?scatter(_add)?",
)


class Traits:
    """Of one overload."""

    def __init__(self, op: Any) -> None:
        self.op = op  # so that its id stays its own
        space, _, name = op.name().partition(".")[0].rpartition("::")
        self.name = name if space == "aten" else f"{space}::{name}".removeprefix("::")
        name, tags, parameters = self.name, getattr(op, "tags", ()), parameters_of(op)
        self.is_of_the_dispatcher = hasattr(op, "overloadpacket")
        self.is_composite = space == "aten" and name not in VIEW_OR_COPY and (name in _FAST_PATHS or is_composite(op))
        is_view = getattr(op, "is_view", False) or name == "_unsafe_view"
        self.is_view = is_view and name not in (*VIEW_OR_COPY, "lift_fresh") and not self.is_composite
        self.is_free = bool(self.is_view or self.is_composite or _MAKES_NO_PASS.fullmatch(name.rpartition(":")[2]))
        is_product, is_attention = _PRODUCTS.fullmatch(name), _ATTENTION.fullmatch(name)
        self.part = Part.ATTENTION if is_attention else Part.PRODUCTS if is_product else Part.OTHER
        self._promotes = torch.Tag.pointwise in tags or name in ("sum", "mean", "linalg_vector_norm")
        self._computes_in = torch.float32 if name in ("mean", "linalg_vector_norm") else None
        self.streams = self._promotes or "reduction" in (tag.name for tag in tags) or bool(_STREAMS.fullmatch(name))
        self._is_taken_apart, self._packs = _TAKEN_APART.fullmatch(name), _PACKS_A_VIEW.fullmatch(name)
        self._also_packs, self._copies_anything = _ALSO_PACKS_A_VIEW.fullmatch(name), _MAY_COPY_ANYTHING.fullmatch(name)
        self._tensors_at = [at for at, each in enumerate(parameters) if str(each.type) == "Tensor"]
        # A fused optimizer writes its grads only to unscale them.
        self._written_at = [at for at, each in enumerate(parameters) if each.is_write and each.name != "grads"]
        is_foreign = self.is_of_the_dispatcher and space not in ("aten", "prim")
        self._calls_others = self.is_composite or is_foreign or bool(re.search("fft|linalg|trilinear", name))
        self.writes = bool(self._written_at)
        self._reads_nothing = bool(re.fullmatch(r"(zero|fill)_|\w+_like|new_\w+", name))

    def may_copy_inside(self, args: Any, kwargs: dict[str, Any], in_any_way: bool) -> bool:
        """Whether its kernel may copy an operand: in any way, or else to change its order."""
        if self._is_taken_apart or (in_any_way and (self.is_composite or self._copies_anything)):
            may = True
        elif self._packs or (in_any_way and self._also_packs):
            may = not all(map(_suits_a_product if self.part is Part.PRODUCTS else _is_packed, tensors_in(args)))
        elif in_any_way and self._promotes:  # a GPU's kernel casts as it reads
            may = bool(args) and isinstance(args[0], torch.Tensor) and args[0].is_cpu
            may = may and _is_mixed(args, kwargs.get("dtype") or self._computes_in)
        else:
            return False
        return may and all(isinstance(args[at], torch.Tensor) for at in self._tensors_at if at < len(args))

    def run(self, args: Any, kwargs: dict[str, Any], keys: Any = None) -> Any:
        """With `keys` it goes straight to its kernel."""
        op = self.op if keys is None else partial(self.op.redispatch, keys)
        if self._calls_others or (args and isinstance(args[0], torch.Tensor) and args[0].is_complex()):
            return run_as_above_a_mode(self.op, partial(op, *args, **kwargs), self._calls_others)
        return op(*args, **kwargs)

    def traffic(self, args: Any, result: Any) -> int:
        """The bytes that it must read and write, if it `streams`."""
        read = () if self._reads_nothing else tensors_in(args)
        written = tensors_in([args[at] for at in self._written_at if at < len(args)] or (result,))
        return sum(map(stored_bytes, read)) + sum(map(stored_bytes, written))


_known: dict[int, Traits] = {}


def traits_of(op: Any) -> Traits:
    return _known.get(id(op)) or _known.setdefault(id(op), Traits(op))


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            tensors += tensors_in(value)
    return tensors


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def stored_bytes(tensor: torch.Tensor) -> int:
    if not is_plain(tensor):
        return 0
    strides = tensor.stride()
    return distinct_elements(tensor.shape, strides) * tensor.itemsize if 0 in strides else tensor.nbytes


def _is_mixed(args: Any, dtype: torch.dtype | None) -> bool:
    for each in args:
        if isinstance(each, torch.Tensor) and each.dtype is not dtype and each.ndim:
            if dtype is not None:
                return True
            dtype = each.dtype
    return False


def _is_packed(tensor: torch.Tensor) -> bool:
    return not is_plain(tensor) or tensor.is_contiguous()


def _suits_a_product(tensor: torch.Tensor) -> bool:
    """BLAS also takes a matrix that is transposed."""
    return _is_packed(tensor) or (tensor.ndim == 2 and tensor.stride() == (1, tensor.shape[0]))
