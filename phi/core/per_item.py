"""A number that differs from one index of a call's lists to the next.

It becomes a column of the loops' table. So param groups share a launch, while the ops keep the signatures that users'
kernels know.
"""

import numpy as np
import numpy.typing as npt


class PerItem:
    """Index `i` takes `values[owners[i]]`. Only the generated kernels over lists take one."""

    __slots__ = ("bytes", "column", "values")

    def __init__(self, values: tuple[float, ...], owners: npt.NDArray[np.int64]) -> None:
        self.values = values
        self.column = np.array(values, np.float64).take(owners)
        self.bytes = self.column.data.cast("B")
