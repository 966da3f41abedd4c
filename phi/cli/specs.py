"""Read a call's arguments from the command line, such as `x=f32[64,32].T@gpu`. Nothing is evaluated."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from phi.cli.tensor_spec import MORE_DTYPES, TENSOR, dtype_named, read_tensor
from phi.core.errors import InvalidArgumentError, naming
from phi.core.meta import TensorMeta
from phi.core.place import HOST, Place
from phi.registry.define.op import Op
from phi.registry.define.schema import REQUIRED, InputSpec

HELP = """\b
Arguments go by position or as NAME=VALUE. A tensor is DTYPE[DIMS], then any
views, then a place, as in f32[64,32].T@gpu.
  dtypes  f32  fp32  float32  bf16  i64  u8  bool  c64  (the number counts bits)
  dims    [64,32]  (64,32)  [64x32]  []
  views   .T  .mT  .permute(2,0,1)  .transpose(0,1)  .expand(64,32)  [1:,::2]
          .channels_last  .contiguous  .view(8,8)  .reshape(-1)  .flatten(1)
          .unsqueeze(0)  .squeeze(0)  .strides(1,64)
  places  @cpu (the default)  @gpu  @cuda:1  .cuda()  .to(cuda)
Other values are numbers, true, false, none, words, and lists such as 0,1 or
[f32[3],f32[4]]. Nothing is evaluated. Quote an argument if your shell expands
brackets, as zsh does."""

MAX_LENGTH = 1 << 16
_MOST_NESTING = 8
_OPENING, _CLOSING = "[({", "])}"
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[+-]?(\d|\.\d|inf|nan)", re.IGNORECASE)


def parse_call(op: Op, words: Sequence[str], place: Place = HOST) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the named arguments. A tensor is a `TensorMeta`, on `place` unless it says otherwise."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    by_position = iter(op.inputs.values())
    for word in _rejoined(words):
        with naming(repr(word if len(word) < 80 else f"{word[:77]}...")):
            match = re.fullmatch(r"(\w+)\s*=\s*(.*)", word, re.DOTALL)
            if word.startswith("--"):
                raise InvalidArgumentError("there is no such option; an argument is written NAME=VALUE")
            if match is None:
                args.append(_input(word, place, next(by_position, None)))
            elif match[1] in kwargs:
                raise InvalidArgumentError(f"{match[1]} is given twice")
            elif match[1] == "dtype" and match[2].lower() in MORE_DTYPES:
                kwargs["dtype"] = dtype_named(match[2])
            else:
                spec = op.inputs.get(match[1])
                kwargs[match[1]] = _input(match[2], place, spec) if spec else _value(match[2], place)
    return args, kwargs


def spelled_inputs(op: Op) -> list[str]:
    """A list has [], and what is optional a ?."""
    return [name + "[]" * spec.many + "?" * spec.optional for name, spec in op.inputs.items()]


def signature(op: Op) -> str:
    """Such as `sum(x, *, axis=None, keepdim=False) -> out`."""
    inputs = spelled_inputs(op)
    attributes = [
        name if spec.default is REQUIRED else f"{name}={spec.default}" for name, spec in op.attributes.items()
    ]
    return f"{op.name}({', '.join((*inputs, *['*'] * bool(attributes), *attributes))}) -> {', '.join(op.outputs)}"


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


def _input(text: str, place: Place, spec: InputSpec | None) -> Any:
    value = _value(text, place)
    items = value if isinstance(value, list) else [value]
    is_bare_dims = items is value and spec and not spec.many and not any(isinstance(x, TensorMeta) for x in items)
    if is_bare_dims or any(isinstance(each, str) for each in items):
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
    if match := TENSOR.fullmatch(text):
        return read_tensor(match[1], match[2], match[3], place)
    for kind in (int, float, complex) if _NUMBER.match(text) else ():
        try:
            return kind(text)
        except ValueError:
            continue
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return text
