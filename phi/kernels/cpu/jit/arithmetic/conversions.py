"""Convert between the bits in memory and the compute types, in registers, rounding once to nearest even."""

from llvmlite import ir

from phi.core.dtype import DataType
from phi.kernels.cpu.jit.arithmetic.expression import F16, F32, F64, I1, I8, I16, I32, Expr, select
from phi.kernels.cpu.jit.llvm import Target

_INTEGERS = {dtype: ir.IntType(8 * dtype.itemsize) for dtype in DataType if dtype.is_integer}
COMPUTED_AS = {DataType.BOOL: I1, DataType.FLOAT32: F32, DataType.FLOAT64: F64, **_INTEGERS}
STORED_AS = {**COMPUTED_AS, DataType.BOOL: I8, DataType.FLOAT16: I16, DataType.BFLOAT16: I16}

_EXPONENT_SHIFT = (127 - 15) << 23  # between float32's bias and float16's
_FLOAT16_NORMAL, _FLOAT16_OVERFLOW, _INFINITY = 113 << 23, 143 << 23, 255 << 23  # 2^-14, 2^16 and inf, in float32


def cast(value: Expr, element: ir.Type, unsigned: bool = False) -> Expr:
    """`unsigned` is said of `value` if that is an integer, and else of the result."""
    if value.element == element:
        return value
    if element == I1:
        return value != 0
    unsigned, to_float = unsigned or value.element == I1, element in (F32, F64)
    if value.is_float and to_float:
        return value.to("fpext" if element == F64 else "fptrunc", element)
    if value.is_float:
        return value.to("fptoui" if unsigned else "fptosi", element)
    if to_float:
        return value.to("uitofp" if unsigned else "sitofp", element)
    return value.to("trunc" if element.width < value.element.width else "zext" if unsigned else "sext", element)


def from_memory(stored: Expr, dtype: DataType, wanted: DataType, target: Target) -> Expr:
    if dtype is DataType.BFLOAT16:
        value = (stored.to("zext", I32) << 16).to("bitcast", F32)
    elif dtype is DataType.FLOAT16:
        value = stored.to("bitcast", F16).to("fpext", F32) if target.has_half_conversions else _from_float16(stored)
    else:
        value = cast(stored, COMPUTED_AS[dtype])
    return cast(value, COMPUTED_AS[wanted], (wanted if value.is_float else dtype).startswith("uint"))


def to_memory(value: Expr, dtype: DataType, target: Target) -> Expr:
    if dtype is DataType.BOOL:
        return cast(value, I1).to("zext", I8)
    if dtype.is_integer and value.is_float:
        value = cast(value, COMPUTED_AS[dtype.arithmetic_type], dtype is DataType.UINT64)
    if dtype in COMPUTED_AS:
        return cast(value, COMPUTED_AS[dtype])
    single = _rounded_to_odd(value) if value.element == F64 else cast(value, F32)
    if dtype is DataType.FLOAT16:
        return single.to("fptrunc", F16).bits() if target.has_half_conversions else _to_float16(single)
    bits = single.bits()
    return (select(single != single, -1 << 22, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to("trunc", I16)


def from_bfloat16_pairs(stored: Expr) -> Expr:
    """The even elements and then the odd ones, an order that takes no shuffles."""
    assert stored.lanes
    pairs = stored.emit("bitcast", ir.VectorType(I32, stored.lanes // 2))
    return (pairs << 16).joined(pairs & (-1 << 16)).to("bitcast", F32)


def to_bfloat16_pairs(value: Expr) -> Expr:
    """The reverse. A NaN's low 16 bits must be zero, as they are if every operand was a bfloat16 or a plain NaN."""
    lanes = value.lanes
    assert lanes
    even, odd = value.bits().halves()

    def interleaved(first: Expr, second: Expr) -> Expr:
        """The low half of each of `first`'s lanes, beside the high half of each of `second`'s."""
        first, second = (each.emit("bitcast", ir.VectorType(I16, lanes)) for each in (first, second))
        return first.shuffle([lane + lanes * (lane % 2) for lane in range(lanes)], second)

    kept, dropped = interleaved(even >> 16, odd), interleaved(even, odd << 16)
    return kept + (dropped.intrinsic("usub.sat", ~kept & 1) >> 15)  # up past the tie, or at it if that makes it even


def _rounded_to_odd(double: Expr) -> Expr:
    """A float32 that keeps a second rounding from seeing a tie that was not there."""
    single = cast(double, F32)
    back = cast(single, F64)
    toward_zero = single.bits() - (abs(back) > abs(double)).to("zext", I32)
    return (toward_zero | (back != double).to("zext", I32)).to("bitcast", F32)


def _from_float16(stored: Expr) -> Expr:
    """Without float32 denormals on the way, which the CPU may be flushing."""
    bits = stored.to("zext", I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, bits.like(2 * _EXPONENT_SHIFT), _EXPONENT_SHIFT)
    denormal = (magnitude.to("sitofp", F32) * 2.0**-24).bits()
    return (select(magnitude < 0x400, denormal, normal) | ((bits & 0x8000) << 16)).to("bitcast", F32)


def _to_float16(single: Expr) -> Expr:
    magnitude = abs(single).bits()
    normal = (magnitude - _EXPONENT_SHIFT + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    denormal = (abs(single) + 0.5).bits() & 0x7FF  # the sum's last place is that of a float16 denormal
    special = select(magnitude > _INFINITY, magnitude.like(0x7E00), 0x7C00)
    result = select(magnitude < _FLOAT16_NORMAL, denormal, select(magnitude < _FLOAT16_OVERFLOW, normal, special))
    return (result | ((single.bits() >> 16) & 0x8000)).to("trunc", I16)
