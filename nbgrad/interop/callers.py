"""Two cases that NumPy's protocols cannot tell apart, but the calling code can."""

from __future__ import annotations

import opcode
from types import FrameType
from typing import TYPE_CHECKING

from nbgrad.graph.modes import mode
from nbgrad.ops import host

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_STORE_ITEM = opcode.opmap["STORE_SUBSCR"]


def expects_arrays(caller: FrameType | None) -> bool:
    """SciPy converts its arguments with `np.atleast_1d` and the like, then uses arrays' methods."""
    return caller is not None and caller.f_globals.get("__name__", "").startswith("scipy.")


def check_conversion(tensor: Tensor, caller: FrameType | None) -> None:
    """Refuse a hidden ``float(tensor)``, which is how NumPy does ``array[i] = tensor``."""
    if not host.is_differentiated(tensor):
        return
    if caller is not None and caller.f_code.co_code[caller.f_lasti] == _STORE_ITEM:
        raise TypeError(
            "`array[i] = tensor` would lose the gradient. Start from np.zeros_like(tensor), or "
            "store tensor.item() if no gradient is wanted."
        )
    if mode.in_objective:
        raise TypeError(
            "float() or a function of math would lose the gradient of an Objective. Use the "
            "tensor's own operators, or tensor.item() if no gradient is wanted."
        )
