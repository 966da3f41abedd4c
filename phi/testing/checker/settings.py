"""The options of a check that do not depend on what is checked."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.registry.define.kernel import DataTypes, Kernel, as_dtypes
from phi.registry.define.op import Names, as_names
from phi.registry.define.source import is_built_in

SKIPPABLE = "gradients", "repeats", "compile"


@dataclass(frozen=True)
class Settings:
    rtol: float | None = None
    thorough: bool | None = None
    dtypes: tuple[DataType, ...] | None = None
    extremes: bool = False
    skip: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        rtol: float | None,
        thorough: bool | None = None,
        dtypes: DataTypes | None = None,
        extremes: bool = False,
        skip: Names = (),
    ) -> "Settings":
        """From what a user has given."""
        if rtol is not None and not (isinstance(rtol, int | float) and 0 <= rtol < math.inf):
            raise InvalidArgumentError(f"rtol is {rtol!r:.100}; expected a number from 0")
        listed = None if dtypes is None else as_dtypes(dtypes)
        return cls(rtol, thorough, listed, bool(extremes), as_names(skip, SKIPPABLE, "part to skip"))

    def is_thorough_for(self, kernel: Kernel) -> bool:
        return not is_built_in(kernel.source) if self.thorough is None else self.thorough

    def among(self, dtypes: Iterable[DataType]) -> list[DataType]:
        return [each for each in dtypes if self.dtypes is None or each in self.dtypes]
