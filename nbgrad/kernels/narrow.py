"""float16 and bfloat16, which are stored as 16 bits and computed as float32."""

from nbgrad.core.dtypes import bfloat16, float32, int16, int32
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.expr import Expr, select

_REBIAS = (127 - 15) << 23


def widen(stored: Expr, dtype: DType) -> Expr:
    """The float32 that 16 stored bits stand for."""
    if dtype is bfloat16:
        return (stored.cast(int32) << 16).bitcast()
    return Expr("from_half", float32, (stored,))


def narrow(value: Expr, dtype: DType) -> Expr:
    """The 16 bits nearest to a float32, ties to even."""
    if dtype is bfloat16:
        return select(value != value, 0x7FC0, _round_off(value.bitcast(), 16)).cast(int16)
    return Expr("to_half", int16, (value,))


def with_integers(node: Expr) -> Expr:
    """Spell out a float16 conversion, for a processor that has no instruction for it."""
    spelled = {"from_half": _from_half, "to_half": _to_half}.get(node.op)
    return spelled(*node.args) if spelled else node


def _from_half(stored: Expr) -> Expr:
    bits = stored.cast(int32)
    magnitude = bits & 0x7FFF
    normal = select(magnitude >= 0x7C00, 0xFF << 23 | magnitude << 13, (magnitude << 13) + _REBIAS)
    subnormal = (magnitude.cast(float32) * 2.0**-24).bitcast()
    return (select(magnitude < 0x400, subnormal, normal) | bits & -(2**31)).bitcast()


def _to_half(value: Expr) -> Expr:
    size = abs(value)
    # Adding 0.5 leaves a subnormal's ten bits, correctly rounded, at the bottom of the mantissa.
    subnormal = (size + 0.5).bitcast() & 0x7FF
    magnitude = select(size < 2.0**-14, subnormal, _round_off(size.bitcast() - _REBIAS, 13))
    magnitude = select(value != value, 0x7E00, select(size >= 65520.0, 0x7C00, magnitude))
    return (magnitude | (value.bitcast() >> 16) & 0x8000).cast(int16)


def _round_off(bits: Expr, count: int) -> Expr:
    return (bits + (2 ** (count - 1) - 1) + ((bits >> count) & 1)) >> count
