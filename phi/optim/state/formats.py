"""The small forms of state, as math for a functor. They are stored in checkpoints, so no bit of them may change.

A float's bits are nearly its logarithm. Shifted right they are nearly a root of it, which the opposite shift undoes
exactly. A code is such a root, so codes lie close near the top of their block and far apart below it. Every backend
gets the same bits, and a block that is decoded and coded again keeps its values, whatever the dither.
"""

import math
from typing import NamedTuple

from phi import functor as fn
from phi.compiler.blocks import BLOCK, LANE
from phi.compiler.rows import column_of
from phi.compiler.words import Term, Word
from phi.core.dtype import DataType
from phi.functor import Value

_MANTISSA = 23
_SIGN, _INFINITY = -(2**31), 255 << _MANTISSA
_FINEST_STEP = 1 << (_MANTISSA - 4)  # between the highest codes, in a float's bits
_ROUNDER = 1.5 * 2**23  # a sum with it has the nearest integer in its low bits
_PHASE_BITS = 15  # as many as a float32 has beside a code
_GOLDEN = (math.sqrt(5) - 1) / 2
_LANE_STRIDE = 7  # which spreads the lanes' phases evenly, and keeps neighbours apart


def _bits_of_power(exponent: int) -> int:
    return (127 + exponent) << _MANTISSA


class Code(NamedTuple):
    """A moment in 8 bits: its root of degree `2 ** shift`, in so many `digits`.

    A block's scale is a power of two, so a new one moves few codes. Were it the block's largest value, each step would
    round them all again.
    """

    dtype: DataType
    digits: int
    shift: int

    def decoded(self, codes: Word, scales: Word) -> Word:
        root = Word(codes.value, DataType.FLOAT32)
        lowered = root * 2.0 ** ((128 >> self.shift) - 127 - self.digits)  # so that the end of the range comes to 2
        ratio = lowered.bits << self.shift
        ratio = ratio | root.bits & _SIGN if self.dtype is DataType.INT8 else ratio
        scale = (scales << _MANTISSA).as_float
        return ratio.as_float * (scale * 0 + scale)  # NaN in place of inf, which would stop a param without a sign

    def coded(self, moment: Word, dither: Term) -> tuple[Word, Word]:
        """The codes, in the low bits, and the scale. Below the least code, steps would be wider than a factor of 2.

        There a first moment is 0 and a second one is that code, both of which only shorten an optimizer's step.
        """
        size = moment.bits & ~_SIGN
        top = size.unless(Word(column_of(moment.value.tracer, LANE)) < 0, 0).apply("block_max")
        scales = (top.at_least(_bits_of_power(-126)).at_most(_INFINITY) + (_FINEST_STEP - 1)) >> _MANTISSA
        ratio = size.as_float * ((255 - scales) << _MANTISSA).as_float  # below 4
        root = (ratio.bits >> self.shift) + (_bits_of_power(self.digits) - (_bits_of_power(2) >> self.shift))
        least = _bits_of_power(self.shift)
        if self.dtype is DataType.INT8:
            unrounded = (root.unless(root < least, 0).as_float + dither).bits | moment.bits & _SIGN
            return (unrounded.as_float + _ROUNDER).bits, scales
        return (root.at_least(least).unless(size < 1, 0).as_float + dither + _ROUNDER).bits, scales


FIRST, SECOND = Code(DataType.INT8, 7, 2), Code(DataType.UINT8, 8, 3)


def joined(param: Word, low_bits: Word) -> Word:
    """The compact master. Its bits may be left from another value of the param, and must not make a NaN of 0 or inf."""
    master = (param.bits + (low_bits << 8)).as_float
    return master.unless(master.differs_from(master), param)


def split(master: Word, dither: Term) -> tuple[Word, Word]:
    """The nearest bfloat16, and in the low bits what is left. `dither` is below 256."""
    raised = master.bits + dither
    param = ((raised + 0x8000) & -0x10000).as_float
    return param.unless(master.differs_from(master), master), raised >> 8


class Dither:
    """Rounding to nearest would lose every change of less than half a step, so a moment would never decay.

    This goes round by the golden ratio with each step. Small changes then add up with far less noise than random
    numbers would leave, and an element costs no generator.
    """

    def __init__(self, count: Value) -> None:
        turns = count * _GOLDEN
        phase = Word(fn.floor((turns - fn.floor(turns)) * 2**_PHASE_BITS), DataType.FLOAT32)
        self._phase = Word(count.tracer.spread(phase.value), DataType.INT32)

    @property
    def for_master(self) -> Word:
        return self._phase >> (_PHASE_BITS - 8)

    @property
    def for_codes(self) -> Word:
        """Between -0.5 and 0.5, and at neither."""
        lane, spare = Word(column_of(self._phase.value.tracer, LANE)), _MANTISSA - _PHASE_BITS
        phase = (self._phase << spare) + lane * ((_LANE_STRIDE << _MANTISSA) // BLOCK)
        above_one: Word = (phase & (2**_MANTISSA - 1) | (_bits_of_power(0) + (1 << (spare - 1)))).as_float
        return above_one - 1.5
