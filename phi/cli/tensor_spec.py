"""Read one tensor's spec, such as `f32[64,32].T@gpu`. Its views are made by torch, on a tensor with no data."""

import ast
import re
from collections.abc import Callable
from typing import Any

import torch

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, unknown
from phi.core.meta import TensorMeta, check_rank
from phi.core.place import Place
from phi.core.strides import channels_last

# In bits, as in f32; NumPy's type codes count bytes.
MORE_DTYPES = {"i8": "int8", "i1": "bool", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
MORE_DTYPES |= {f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
TENSOR = re.compile(r"([A-Za-z][\w.]*)\s*[\[(]([^\[\]()]*)[\])](.*)", re.DOTALL)
_SUFFIX = re.compile(r"\s*(?:@\s*(\w*(?:\s*:\s*\w+)?)|\.\s*(\w+)(?:\s*[(\[]+([^()\[\]]*)[)\]]+)?|\[([^\[\]]*)\])\s*")
_FACTORIES = ("randn", "rand", "ones", "zeros", "empty", "tensor", "Tensor")

_VIEWS: dict[str, Callable[..., torch.Tensor]] = {
    "T": lambda x: x.permute(tuple(reversed(range(x.ndim)))),
    "t": torch.Tensor.t,
    "mT": lambda x: x.mT,
    "permute": lambda x, *order: x.permute(order),
    "transpose": torch.Tensor.transpose,
    "expand": lambda x, *dims: x.expand(dims),
    "strides": lambda x, *strides: _restrided(x, strides),
    "unsqueeze": torch.Tensor.unsqueeze,
    "squeeze": torch.Tensor.squeeze,
    "view": lambda x, *dims: x.view(dims),
    "reshape": lambda x, *dims: x.reshape(dims),
    "flatten": torch.Tensor.flatten,
    "contiguous": torch.Tensor.contiguous,
    "channels_last": lambda x: _channels_last(x),
    "nhwc": lambda x: _channels_last(x),
}


def dtype_named(name: str) -> DataType:
    return DataType(MORE_DTYPES.get(name.strip().lower(), name))


def read_tensor(dtype_name: str, sizes: str, suffixes: str, place: Place) -> TensorMeta:
    if dtype_name.rpartition(".")[2] in _FACTORIES:
        raise InvalidArgumentError(f"write the dtype in place of {dtype_name}, as in f32[{sizes:.60}]")
    dtype, dims = dtype_named(dtype_name), _integers(re.sub("[xX*\u00d7]", ",", sizes))
    check_rank(len(dims))
    view, at = _attempt("these dims", lambda: torch.empty(TensorMeta(dims, dtype).dims, device="meta")), 0
    while at < len(suffixes):
        if (match := _SUFFIX.match(suffixes, at)) is None:
            raise InvalidArgumentError(f"cannot read {suffixes[at:]!r:.40}; expected a view such as .T, or @gpu")
        where, method, numbers, index = match.groups()
        if where is not None:
            place = Place(where)
        elif method == "to":
            place = Place((numbers or "").strip("'\" "))
        elif method in ("cpu", "cuda", "gpu"):
            place = Place(method + f":{numbers}" * bool(numbers))
        elif method is None:
            view = _attempt(f"[{index}]", view.__getitem__, _index(index))
        elif (function := _VIEWS.get(method) or _VIEWS.get(method.lower())) is None:
            raise InvalidArgumentError(unknown("view", method, _VIEWS))
        else:
            view = _attempt(match[0].strip(), function, view, *_integers(numbers or ""))
        at = match.end()
    return TensorMeta(view.shape, dtype, place, view.stride(), int(view.storage_offset()))


def _attempt(what: str, function: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    try:
        return function(*arguments)
    except TypeError:
        raise InvalidArgumentError(
            f"cannot apply {what}: it has too few or too many numbers, or too large ones"
        ) from None
    except (RuntimeError, IndexError, ValueError) as error:
        raise InvalidArgumentError(f"cannot apply {what}: {str(error).splitlines()[0]:.200}") from None


def _integers(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if re.search(r"^\s*,|,\s*,", text) or not all(
        re.fullmatch(r"-?[0-9][0-9_]{0,24}(?<!_)", each) and "__" not in each for each in words
    ):
        raise InvalidArgumentError(f"expected whole numbers between commas, not {text!r:.60}")
    return list(map(int, words))


def _index(text: str) -> tuple[Any, ...]:
    def item(part: str) -> Any:
        if part.strip() in ("...", "None"):
            return ast.literal_eval(part.strip())
        bounds = [next(iter(_integers(each)), None) for each in part.split(":")]
        if len(bounds) > 3 or bounds == [None]:
            raise InvalidArgumentError(f"cannot read the index [{text:.60}]")
        return slice(*bounds) if len(bounds) > 1 else bounds[0]

    return tuple(map(item, text.split(",")))


def _channels_last(view: torch.Tensor) -> torch.Tensor:
    if view.ndim not in (4, 5):
        raise ValueError(f"it needs 4 or 5 dimensions, not {view.ndim}")
    return _restrided(view, channels_last(tuple(view.shape)))


def _restrided(view: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    checked = TensorMeta(view.shape, view.dtype, strides=strides)
    return torch.empty_strided(checked.dims, checked.strides, device="meta")
