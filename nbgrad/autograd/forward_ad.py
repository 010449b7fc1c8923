"""Forward mode: a tensor carries a tangent, and operators carry it on.

>>> with nbgrad.autograd.forward_ad.dual_level():
...     x = nbgrad.autograd.forward_ad.make_dual(nbgrad.tensor(3.0), nbgrad.tensor(1.0))
...     nbgrad.autograd.forward_ad.unpack_dual(x * x).tangent
tensor(6.)
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from nbgrad._tensor import Tensor
from nbgrad.core.spec import ZERO
from nbgrad.graph import forward
from nbgrad.graph.base import check_tensor
from nbgrad.graph.modes import differentiating, mode
from nbgrad.graph.mutation import refreshed
from nbgrad.ops.gradients import make_dual_at


class _Open(threading.local):
    def __init__(self) -> None:
        self.levels: list[forward.Level] = []


_open = _Open()


def enter_dual_level() -> int:
    """Open a level inside any that this thread has open, and return its number."""
    _open.levels.append(forward.Level())
    return len(_open.levels) - 1


def exit_dual_level(*, level: int | None = None) -> None:
    """Close the innermost level, and drop its tangents."""
    if not _open.levels or level not in (None, len(_open.levels) - 1):
        raise RuntimeError(
            "Trying to exit a forward AD level that was not the last one that was created"
        )
    _open.levels.pop().close()


@contextlib.contextmanager
def dual_level() -> Iterator[int]:
    """A block in which tensors can have tangents. Blocks nest, for higher derivatives."""
    level = enter_dual_level()
    try:
        yield level
    finally:
        exit_dual_level(level=level)


def _level(number: int | None) -> forward.Level:
    if not _open.levels or not 0 <= (number or 0) < len(_open.levels):
        raise RuntimeError(
            f"There is no forward AD level{'' if number is None else f' {number}'}: "
            "make dual tensors inside `with dual_level():`"
        )
    return _open.levels[-1 if number is None else number]


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """A view of ``tensor`` that has a tangent, at the innermost level unless one is named."""
    return make_dual_at(_level(level), tensor, tangent)


class UnpackedDualTensor(NamedTuple):
    primal: Tensor
    tangent: Tensor | None


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """The tensor without its tangent of this level, and that tangent or None."""
    check_tensor(tensor, "unpack_dual", "tensor")
    if level is None and not _open.levels:
        return UnpackedDualTensor(tensor, None)
    at = _level(level)
    tangent = forward.tangent_at(refreshed(tensor), at)
    if tangent is None:
        return UnpackedDualTensor(tensor, None)
    if tangent._spec.flags & ZERO:
        tangent = (
            tangent.clone() if tensor._spec.flags & ZERO else forward.writable_tangent(tensor, at)
        )
    primal = differentiating(mode.grad_enabled, False, tensor.__getitem__, ...)
    for other, kept in tensor._tangents.items():
        if other is not at:
            forward.set_tangent(primal, other, kept)
    return UnpackedDualTensor(primal, tangent)
