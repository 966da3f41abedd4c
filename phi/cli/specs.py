"""Read a call's arguments from the command line, such as `x=f32[64,32].T@gpu`. Nothing is evaluated."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, unknown
from phi.core.meta import TensorMeta, check_rank
from phi.core.place import HOST, Place
from phi.core.strides import channels_last
from phi.registry.call import naming
from phi.registry.op import Op

HELP = """\b
A tensor is DTYPE[DIMS], then any views, then @cpu (the default) or @gpu:
  f32[64,32]   bfloat16[8,3,32,32].channels_last@cuda:0   fp32[] (0-d)
  .T  .mT  .permute(2,0,1)  .transpose(0,1)  .expand(64,32)  .strides(1,64)  [:,::2]
A list is [f32[3],f32[4]]. Other values are numbers, true, false, none, words and lists.
Quote an argument where your shell takes brackets for its own."""

MAX_LENGTH = 1 << 16
_MOST_NESTING = 8
_OPENING, _CLOSING = "[({", "])}"
_WORDS = {"true": True, "false": False, "none": None, "null": None}
# In bits, as in f32; NumPy's type codes count bytes.
_MORE_DTYPES = {"i8": "int8", "i1": "bool", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_MORE_DTYPES |= {f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_TENSOR = re.compile(r"([A-Za-z][\w.]*)\s*[\[(]([^\[\]()]*)[\])](.*)", re.DOTALL)
_SUFFIX = re.compile(r"\s*(?:@\s*(\w*(?:\s*:\s*\w+)?)|\.\s*(\w+)(?:\s*[(\[]+([^()\[\]]*)[)\]]+)?|\[([^\[\]]*)\])\s*")
_NUMBER = re.compile(r"[+-]?(\d|\.\d|inf|nan)", re.IGNORECASE)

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
    "contiguous": torch.Tensor.contiguous,
    "channels_last": lambda x: _channels_last(x),
    "nhwc": lambda x: _channels_last(x),
}


def parse_call(op: Op, words: Sequence[str], place: Place = HOST) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the named arguments. A tensor is a `TensorMeta`, on `place` unless it says otherwise."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for word in _rejoined(words):
        with naming(repr(word if len(word) < 80 else f"{word[:77]}...")):
            match = re.fullmatch(r"(\w+)\s*=\s*(.*)", word, re.DOTALL)
            if word.startswith("--"):
                raise InvalidArgumentError("there is no such option; an argument is written NAME=VALUE")
            if match is None:
                args.append(_input(word, place))
            elif match[1] in kwargs:
                raise InvalidArgumentError(f"{match[1]} is given twice")
            elif match[1] == "dtype" and match[2].lower() in _MORE_DTYPES:
                kwargs["dtype"] = dtype_named(match[2])
            else:
                kwargs[match[1]] = _input(match[2], place) if match[1] in op.inputs else _value(match[2], place)
    return args, kwargs


def dtype_named(name: str) -> DataType:
    return DataType(_MORE_DTYPES.get(name.strip().lower(), name))


def _rejoined(words: Sequence[str]) -> Iterator[str]:
    """A shell cuts a spec at each space, and quotes may hold several."""
    text = " ".join(words)
    if len(text) > MAX_LENGTH:
        raise InvalidArgumentError(f"the arguments have {len(text):,} characters; the most is {MAX_LENGTH:,}")
    joined: list[str] = []
    for part in filter(None, (each.strip() for each in _split(text, str.isspace))):
        continues = part[0] in "=@," or re.match(r"\.[A-Za-z]", part) or (joined and joined[-1][-1] in "=@,")
        opens_dims = joined and part[0] in "[(" and re.fullmatch(r"(\w+=)?[A-Za-z][\w.]*", joined[-1])
        if joined and (opens_dims or (continues and not (joined[-1][-1] == "," and re.match(r"\w+=", part)))):
            joined[-1] += part
        else:
            joined.append(part)
    return (each.removesuffix(",") for each in joined)


def _split(text: str, is_separator: Callable[[str], bool]) -> list[str]:
    """Outside of brackets."""
    parts, depth, start = [], 0, 0
    for at, character in enumerate(text):
        depth += (character in _OPENING) - (character in _CLOSING)
        if not 0 <= depth <= _MOST_NESTING:
            break
        if not depth and is_separator(character):
            parts.append(text[start:at])
            start = at + 1
    if depth:
        problem = "are nested too deeply" if depth > _MOST_NESTING else "do not match"
        raise InvalidArgumentError(f"the brackets in {text[start:]!r:.80} {problem}; a tensor is written f32[64,32]")
    return [*parts, text[start:]]


def _input(text: str, place: Place) -> Any:
    value = _value(text, place)
    if any(isinstance(each, str) for each in (value if isinstance(value, list) else [value])):
        raise InvalidArgumentError("expected a tensor such as f32[64,32], f32[64,32].T@gpu or f32[], or a number")
    return value


def _value(text: str, place: Place) -> Any:
    text = text.strip()
    if len(items := _split(text, ",".__eq__)) > 1:
        return [_value(item, place) for item in items if item.strip()]
    if text[:1] in ("[", "(") and text[-1] in "])":
        return [_value(item, place) for item in _split(text[1:-1], ",".__eq__) if item.strip()]
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if match := _TENSOR.fullmatch(text):
        return _tensor(match[1], match[2], match[3], place)
    for kind in (int, float, complex) if _NUMBER.match(text) else ():
        try:
            return kind(text)
        except ValueError:
            continue
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return text


def _tensor(dtype_name: str, sizes: str, suffixes: str, place: Place) -> TensorMeta:
    dtype, dims = (
        dtype_named(dtype_name),
        _integers(re.sub("[xX*\u00d7]", ",", sizes)),
    )
    check_rank(len(dims))
    view, at = _attempt("these dims", lambda: torch.empty(TensorMeta(dims, dtype).dims, device="meta")), 0
    while at < len(suffixes):
        if (match := _SUFFIX.match(suffixes, at)) is None:
            raise InvalidArgumentError(f"cannot read {suffixes[at:]!r:.40}; expected a view such as .T, or @gpu")
        where, method, numbers, index = match.groups()
        if where is not None:
            place = Place(where)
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
