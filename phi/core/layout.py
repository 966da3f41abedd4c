"""The order of a tensor's elements in memory."""

from enum import StrEnum

from phi.core.errors import InvalidArgumentError, unknown
from phi.core.strides import Dims, channels_last, row_major, same_walk


class Layout(StrEnum):
    """A memory order. `Layout(x)` takes a name in any letter case, or a torch memory format."""

    NCHW = "NCHW"
    NHWC = "NHWC"
    STRIDED = "STRIDED"
    ALL_LAYOUT = "ALL_LAYOUT"

    @classmethod
    def _missing_(cls, value: object) -> "Layout":
        name = str(value).strip().upper().removeprefix("TORCH.")
        found = cls.__members__.get(_TORCH_NAMES.get(name, name))
        if found is None:
            raise InvalidArgumentError(unknown("layout", value, cls.__members__))
        return found


# A tensor has the first of these that fits it.
FIXED_ORDERS = {Layout.NCHW: row_major, Layout.NHWC: channels_last}
_TORCH_NAMES = {"CONTIGUOUS_FORMAT": "NCHW", "CHANNELS_LAST": "NHWC", "CHANNELS_LAST_3D": "NHWC"}


def layout_of(dims: Dims, strides: Dims) -> Layout:
    fitting = (layout for layout, order in FIXED_ORDERS.items() if same_walk(dims, strides, order(dims)))
    return next(fitting, Layout.STRIDED)


def strides_in(layout: Layout, dims: Dims) -> Dims:
    """What a kernel of this layout is handed, unless it is STRIDED."""
    return FIXED_ORDERS[Layout.NCHW if layout is Layout.ALL_LAYOUT else layout](dims)
