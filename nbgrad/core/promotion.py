"""Which dtype and device a result takes from its operands."""

import functools
from collections.abc import Iterable

from nbgrad.core import dtypes
from nbgrad.core.devices import HOST, device
from nbgrad.core.dtypes import COMPLEX, FLOATING, dtype
from nbgrad.core.spec import Key, Spec


def promote_types(type1: dtype, type2: dtype) -> dtype:
    """The smallest dtype that is of the higher kind and no narrower than either of that kind."""
    low, high = sorted(map(dtypes.as_dtype, (type1, type2)), key=lambda t: (t.kind, t.itemsize))
    if high.kind == COMPLEX and low is dtypes.float64:
        return dtypes.complex128
    if low is not high and (low.kind, low.itemsize) == (high.kind, high.itemsize):
        return dtypes.float32 if high.kind == FLOATING else dtypes.int16
    return high


def can_cast(from_: dtype, to: dtype) -> bool:
    """Whether a result of one dtype may be written to a tensor of another."""
    return dtypes.as_dtype(from_).kind <= dtypes.as_dtype(to).kind


def common_dtype(operands: Iterable[Key]) -> dtype:
    """Tensors with dimensions decide; 0-dim ones, then numbers, count only by a higher kind."""
    ranks: tuple[list[dtype], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, Spec):
            ranks[0 if operand.ndim else 1].append(operand.dtype)
        else:
            ranks[2].append(dtypes.default_of_kind(dtypes.OF_NUMBER[operand].kind))
    result, *stronger = [functools.reduce(promote_types, rank) for rank in ranks[::-1] if rank]
    for strong in stronger:
        if result.kind <= strong.kind:
            result = strong
        elif strong.kind == FLOATING:
            result = strong.to_complex()
    return result


def common_device(operands: Iterable[Key], *, host_scalars: bool = False) -> device:
    """The one device of the operands. With ``host_scalars``, 0-dim CPU tensors may join any."""
    found = dict.fromkeys(
        operand.device
        for operand in operands
        if isinstance(operand, Spec)
        and not (host_scalars and operand.ndim == 0 and operand.device == HOST)
    )
    if len(found) > 1:
        first, second, *_ = found
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{first} and {second}. Move one of them with .to()."
        )
    return next(iter(found), HOST)
