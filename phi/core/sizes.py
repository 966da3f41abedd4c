"""Sizes that remember what is done with them, so that planning one call also plans it for other sizes.

A `Size` acts as the int that it has now. Arithmetic on it adds a line to its `Sizing`, and each comparison a condition.
Whatever needs the int itself, such as `range` or a dict, fixes it at that value. Where the conditions hold, planning
would take the same path again, so the lines alone give its numbers.
"""

import math
import numbers
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

_Result = TypeVar("_Result")
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}


class NeedsFixedSizes(Exception):
    """The plan cannot serve other sizes."""


class Sizing:
    """The lines of a function that gives up with `return None`, in the order in which planning came upon them."""

    def __init__(self) -> None:
        self.is_open = True
        self.objects: dict[str, Any] = {}  # that the lines name
        self._steps: dict[str, PerSize | None] = {}  # an expression with its value, or a condition
        self._unused: set[str] = set()

    def step(self, text: str, value: Any) -> Any:
        if (known := self._steps.get(text)) is None:
            kind = Size if type(value) in (int, float) else PerSize
            known = self._steps[text] = kind(self, f"v{len(self._steps)}", value)
            if kind is PerSize:
                self._unused.add(known.name)
        return known

    def require(self, condition: str) -> None:
        self._steps.setdefault(condition)

    def spelled(self, value: Any) -> str:
        """An expression for it. Tuples and lists are looked into, and any other object is passed as it is."""
        value = self.plain(value)
        if isinstance(value, PerSize):
            self._unused.discard(value.name)
            return value.name
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            return f"({value!r})"
        if _varies(value):
            return f"({''.join(f'{self.spelled(item)}, ' for item in value)})"
        self.objects[name := f"object{len(self.objects)}"] = value
        return name

    def plain(self, value: Any) -> Any:
        """The number itself, if it cannot vary here."""
        is_fixed = isinstance(value, Size) and (value.sizing is not self or value.lowest == value.highest)
        return value.fixed() if is_fixed else value

    def close(self) -> list[str]:
        self.is_open = False
        if self._unused:
            raise NeedsFixedSizes("something that was made for each size is kept where no line reaches it")
        lines = []
        for text, value in self._steps.items():
            lines.append(f"if not ({text}): return None" if value is None else f"{value.name} = {text}")
            if isinstance(value, Size) and (bounds := value.bounds()):
                lines.append(f"if not {bounds}: return None")
        return lines


class PerSize:
    """Stands for an object that is made anew for each size, such as a launch."""

    def __init__(self, sizing: Sizing, name: str, value: Any) -> None:
        self.sizing, self.name, self.value = sizing, name, value


def _arithmetic(symbol: str, apply: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def operation(size: "Size", other: Any) -> Any:
        sizing = size.sizing
        other = sizing.plain(other)
        own = sizing.plain(size) if sizing.is_open and isinstance(other, int | float | Size) else size.fixed()
        first, second = (other, own) if reflected else (own, other)
        if not isinstance(first, Size) and not isinstance(second, Size):
            return apply(first, second)
        if type(other) is int and other == _NEUTRAL.get(symbol) and (not reflected or symbol in "+*"):
            return own
        terms = [sizing.spelled(first), sizing.spelled(second)]
        text = f" {symbol} ".join(sorted(terms) if symbol in "+*" else terms)
        return sizing.step(text, apply(_now(first), _now(second)))

    return operation


def _both_ways(symbol: str, apply: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _arithmetic(symbol, apply), _arithmetic(symbol, apply, reflected=True)


def _comparison(symbol: str, holds: Callable[[Any, Any], bool]) -> Any:
    def compare(size: "Size", other: Any) -> Any:
        sizing = size.sizing
        if not isinstance(other, int | float | Size):
            return holds(size.fixed(), other) if isinstance(other, numbers.Number) else NotImplemented
        outcome = holds(size.value, _now(other))
        if sizing.is_open and (other := sizing.plain(other)) is not size:
            if type(size.value) is int and type(other) in (int, bool):
                size.keep_beside(int(other), lambda value: holds(value, other) == outcome)
            else:
                sizing.require(f"{'' if outcome else 'not '}{size.name} {symbol} {sizing.spelled(other)}")
        return outcome

    return compare


@numbers.Integral.register
class Size(PerSize):
    lowest: float = -math.inf
    highest: float = math.inf

    __add__, __radd__ = _both_ways("+", operator.add)
    __sub__, __rsub__ = _both_ways("-", operator.sub)
    __mul__, __rmul__ = _both_ways("*", operator.mul)
    __truediv__, __rtruediv__ = _both_ways("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways("//", operator.floordiv)
    __mod__, __rmod__ = _both_ways("%", operator.mod)
    __lshift__, __rlshift__ = _both_ways("<<", operator.lshift)
    __xor__, __rxor__ = _both_ways("^", operator.xor)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)

    __class__ = property(lambda size: type(size.value))  # for `isinstance`

    def __reduce_ex__(self, _: object) -> Any:
        """A copy would record nothing."""
        return type(self.value), (self.fixed(),)

    def __neg__(self) -> Any:
        return 0 - self

    def bit_length(self) -> Any:
        return per_size(int.bit_length, self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def fixed(self) -> Any:
        if self.sizing.is_open:
            self.lowest = self.highest = self.value
        elif self.lowest != self.highest:
            raise NeedsFixedSizes("a size from planning is used in a call, which may have another; pass it by per_size")
        return self.value

    __index__ = fixed

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed() if self.sizing.is_open else self.value)

    def __format__(self, spec: str) -> str:
        return format(self.fixed() if self.sizing.is_open else self.value, spec)

    def __repr__(self) -> str:
        return format(self, "")

    def keep_beside(self, other: int, agrees: Callable[[int], bool]) -> None:
        """Narrow its range to values on which a comparison with `other` agrees with its own."""
        if self.value <= other and not (agrees(other) and agrees(other + 1)):
            self.highest = min(self.highest, other if agrees(other) else other - 1)
        if self.value >= other and not (agrees(other) and agrees(other - 1)):
            self.lowest = max(self.lowest, other if agrees(other) else other + 1)

    def bounds(self) -> str:
        above = f"{self.lowest} <= " * (self.lowest > -math.inf)
        below = f" <= {self.highest}" * (self.highest < math.inf)
        return f"{above}{self.name}{below}" if above or below else ""


class _Planning(threading.local):
    sizing: Sizing | None = None


_planning = _Planning()


@contextmanager
def sizing_plans() -> Iterator[Sizing]:
    outer, _planning.sizing = _planning.sizing, (sizing := Sizing())
    try:
        yield sizing
    finally:
        _planning.sizing, sizing.is_open = outer, False


def per_size(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """`function(*arguments)`, repeated for each size if they hold any, bare or in tuples and lists.

    All that a launch keeps must come this way, unless it is the same for every size.
    """
    sizing = _planning.sizing
    if sizing is None or not _varies(arguments):
        return function(*arguments)
    text = f"{sizing.spelled(function)}({', '.join(map(sizing.spelled, arguments))})"
    return cast(_Result, sizing.step(text, function(*map(_now, arguments))))


def require_fixed_sizes() -> None:
    """For a kernel that keeps its sizes in ways that `per_size` cannot follow."""
    if _planning.sizing is not None:
        raise NeedsFixedSizes("its kernel is set up for one size")


def gcd(*sizes: int) -> int:
    return int(per_size(math.gcd, *sizes))


def _varies(value: Any) -> bool:
    return isinstance(value, PerSize) or (isinstance(value, tuple | list) and any(map(_varies, value)))


def _now(value: Any) -> Any:
    if isinstance(value, PerSize):
        return value.value
    return tuple(map(_now, value)) if _varies(value) else value
