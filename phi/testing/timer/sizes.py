"""Read counts such as `2^20`, and the sizes of a sweep such as `256,1k` or `2^10..2^24`. Nothing is evaluated."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from numbers import Integral

from phi.core.errors import InvalidArgumentError

MOST_SIZES = 64
_COUNT = re.compile(
    r"2 ?(?:\^|\*\*) ?(?P<power>\d\d?)|(?P<digits>\d{1,3}(?:[,_]?\d{3}){0,5}|\d{1,18})"
    r"|(?P<decimal>\d+(?:\.\d+)?e\d\d?)|(?P<many>\d{1,9}) ?(?P<unit>[kmg])i?"
)


def read_count(text: str, what: str) -> int:
    match = _COUNT.fullmatch(text.strip().lower()) if len(text) < 100 else None
    if match is None:
        raise InvalidArgumentError(f"{what} is {text!r:.40}; expected a count such as 4096, 4k, 1e6 or 2^20")
    if match["power"]:
        return 1 << int(match["power"])
    if match["unit"]:
        return int(match["many"]) << 10 * (1 + "kmg".index(match["unit"]))
    return int(re.sub("[,_]", "", match["digits"])) if match["digits"] else int(float(match["decimal"]))


def read_sizes(sizes: Iterable[int] | str) -> list[int]:
    """In order, and each once."""
    if not isinstance(sizes, Iterable):
        raise InvalidArgumentError(f"the sizes are {sizes!r:.100}; expected a list, or text such as '2^10..2^20'")
    listed = list(islice(_spelled(sizes) if isinstance(sizes, str) else sizes, MOST_SIZES + 1))
    if not 0 < len(listed) <= MOST_SIZES:
        raise InvalidArgumentError(f"a sweep has 1 to {MOST_SIZES} sizes, but this has {'more' if listed else 'none'}")
    for size in listed:
        if not isinstance(size, Integral) or size < 1:
            raise InvalidArgumentError(f"a size is {size!r:.100}; expected a whole number from 1")
    return sorted(set(map(int, listed)))


def _spelled(text: str) -> Iterator[int]:
    if text.rstrip().endswith(","):
        raise InvalidArgumentError(f"the sizes {text!r:.60} end in a comma; in a shell, quote a list that has spaces")
    if re.search(r"\d,0\d", text):
        raise InvalidArgumentError(f"a comma separates sizes, so {text!r:.60} is unclear; write 1024 or 1_024")
    for item in text.split(","):
        ends = [read_count(each, "a size") for each in re.split(r"\.\.\.?", item, maxsplit=1)]
        size, last = ends[0], ends[-1]
        if size > last:
            raise InvalidArgumentError(f"the range {item.strip()} runs backwards; put its smaller end first")
        while 0 < size < last:
            yield size
            size *= 2
        yield min(size, last)
