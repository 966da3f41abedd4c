"""A stride pattern in miniature, as SVG: a grid over two dimensions, above the memory that holds it."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

from phi.core.strides import Dims, channels_last, row_major, same_walk

_ROWS, _COLUMNS, _COLUMNS_IN_A_LINE = 3, 4, 6
_LEFT, _TOP, _WIDTH, _HEIGHT, _STRIP_TOP = 15, 14, 108, 60, 82
_SMALLEST_STRIP = 12

Axes = tuple[int | None, int | None]
"""The dimensions that run down and across the grid. None stands in for one that the tensor lacks."""
Cell = tuple[int, int]


class _Miniature(NamedTuple):
    """Each field holds a number for the rows and one for the columns."""

    sizes: Cell
    strides: Cell
    spacing: Cell  # 2 where every other place in the grid is skipped
    extent: Cell  # of the grid, with the skipped places

    def address(self, cell: Cell) -> int:
        return cell[0] * self.strides[0] + cell[1] * self.strides[1]


def pattern_name(dims: Dims, strides: Dims) -> str:
    if 0 in dims:
        return "empty"
    if not _long_axes(dims):
        return "one element"
    if same_walk(dims, strides, row_major(dims)):
        return "row-major"
    if same_walk(dims, strides, channels_last(dims)):
        return "channels-last"
    steps = [strides[axis] for axis in _long_axes(dims) if strides[axis]]
    names = ["transposed"] * (steps != sorted(steps, reverse=True))
    return ", ".join(names + sorted(set(_flaws(dims, strides).values())))


def stride_pictures(dims: Dims, given: Dims, needed: Dims) -> tuple[str, str]:
    """Both are drawn over the same two dimensions: those in which they differ most."""
    axes = _telling_axes(dims, given, needed)
    has_channels = axes[0] == 1 and "channels-last" in (pattern_name(dims, given), pattern_name(dims, needed))
    return _picture(dims, given, axes, has_channels), _picture(dims, needed, axes, has_channels)


def _long_axes(dims: Dims) -> list[int]:
    return [axis for axis, size in enumerate(dims) if size > 1]


def _flaws(dims: Dims, strides: Dims) -> dict[int, str]:
    """For each axis that does not begin where the faster ones end, what it does instead."""
    flaws, last_address, next_stride = {}, 0, 1
    for axis in sorted(_long_axes(dims), key=lambda axis: (strides[axis], -axis)):
        stride = strides[axis]
        if not stride:
            flaws[axis] = "broadcast"
            continue
        if stride <= last_address:
            flaws[axis] = "overlapping"
        elif stride > next_stride:
            flaws[axis] = "stepped"
        last_address += stride * (dims[axis] - 1)
        next_stride = max(stride * dims[axis], last_address + 1)
    return flaws


def _telling_axes(dims: Dims, given: Dims, needed: Dims) -> Axes:
    axes = _long_axes(dims)
    if len(axes) < 2:
        return None, axes[0] if axes else None
    flaws, needed_flaws = _flaws(dims, given), _flaws(dims, needed)

    def interest(pair: tuple[int, int]) -> tuple[int, int, int]:
        down, across = pair
        swapped = (given[down] - given[across]) * (needed[down] - needed[across]) < 0 < given[down] * given[across]
        return 2 * swapped + sum(flaws.get(axis) != needed_flaws.get(axis) for axis in pair), across, down

    return max(combinations(axes, 2), key=interest)


def _miniature(dims: Dims, strides: Dims, axes: Axes) -> _Miniature:
    """A small tensor with the same order, gaps and repeats."""
    limits = _ROWS, _COLUMNS_IN_A_LINE if axes[0] is None else _COLUMNS
    sizes = [1 if axis is None else min(dims[axis], limit) for axis, limit in zip(axes, limits, strict=True)]
    flaws = _flaws(dims, strides)
    steps, spacing, extent = [0, 0], [1, 1], list(sizes)
    moving = [(side, axis) for side, axis in enumerate(axes) if axis is not None and strides[axis]]
    fast = None
    for side, axis in sorted(moving, key=lambda each: (strides[each[1]], -each[1])):
        has_gaps = flaws.get(axis) == "stepped"
        if fast is None:
            fast = side
            steps[side] = spacing[side] = 1 + has_gaps
            extent[side] *= spacing[side]
        elif flaws.get(axis) == "overlapping":
            steps[side] = steps[fast]
        else:
            extent[fast] += 2 * has_gaps
            steps[side] = extent[fast]
    return _Miniature((sizes[0], sizes[1]), (steps[0], steps[1]), (spacing[0], spacing[1]), (extent[0], extent[1]))


def _picture(dims: Dims, strides: Dims, axes: Axes, has_channels: bool) -> str:
    if 0 in dims:
        shapes = [_box(_LEFT, _TOP, _WIDTH, _HEIGHT, "skipped")]
    else:
        miniature = _miniature(dims, strides, axes)
        cells = product(*map(range, miniature.sizes))
        owners: dict[int, Cell] = {}
        for row, column in cells:
            owners.setdefault(miniature.address((row, column)), (row, column))
        shapes = [*_axis_labels(axes, has_channels), *_grid(miniature, owners), *_memory(owners)]
    return (
        f'<svg class="strides{" channels" * has_channels}" viewBox="0 0 124 106" role="img" '
        f'aria-label="{pattern_name(dims, strides)}">{"".join(shapes)}</svg>'
    )


def _axis_labels(axes: Axes, has_channels: bool) -> Iterator[str]:
    down, across = axes
    if across is not None:
        yield f'<text x="{_LEFT + _WIDTH // 2}" y="9">dim {across}</text>'
    if down is not None:
        name = "channels" if has_channels else f"dim {down}"
        yield f'<text transform="translate(10 {_TOP + _HEIGHT // 2}) rotate(-90)">{name}</text>'


def _grid(miniature: _Miniature, owners: dict[int, Cell]) -> Iterator[str]:
    (rows, columns), (row_spacing, column_spacing) = miniature.extent, miniature.spacing
    width, height = _WIDTH / max(columns, _COLUMNS), _HEIGHT / max(rows, _ROWS)
    left, top = _LEFT + (_WIDTH - columns * width) / 2, _TOP + (_HEIGHT - rows * height) / 2
    styles = {}
    for row, column in product(*map(range, miniature.sizes)):
        owner = owners[miniature.address((row, column))]
        styles[row * row_spacing, column * column_spacing] = f"row{owner[0]}" + " repeat" * (owner != (row, column))
    for row, column in product(range(rows), range(columns)):
        yield _box(left + column * width, top + row * height, width, height, styles.get((row, column), "skipped"))
    walk = [
        (left + (column * column_spacing + 0.5) * width, top + (row * row_spacing + 0.5) * height)
        for _, (row, column) in sorted(owners.items())
    ]
    yield f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in walk)}"/>'
    yield f'<circle cx="{walk[0][0]:.1f}" cy="{walk[0][1]:.1f}" r="2.6"/>'


def _memory(owners: dict[int, Cell]) -> Iterator[str]:
    length = max(owners) + 1
    width = _WIDTH / max(length, _SMALLEST_STRIP)
    for address in range(length):
        style = f"row{owners[address][0]}" if address in owners else "skipped"
        yield _box(_LEFT + address * width, _STRIP_TOP, width, 11, style)
    yield f'<text x="{_LEFT + _WIDTH // 2}" y="103">in memory</text>'


def _box(x: float, y: float, width: float, height: float, style: str) -> str:
    place = f'x="{x + 0.6:.1f}" y="{y + 0.6:.1f}" width="{width - 1.2:.1f}" height="{height - 1.2:.1f}"'
    return f'<rect class="{style}" {place}/>'
