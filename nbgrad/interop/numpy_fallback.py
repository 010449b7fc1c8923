"""A call that has no implementation, run by NumPy on the tensors' values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from nbgrad.core.devices import HOST
from nbgrad.core.spec import BATCHED
from nbgrad.graph.base import AnyTensor
from nbgrad.graph.mutation import check_writable
from nbgrad.interop.operands import is_nest, tensors_in
from nbgrad.ops import host

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def run_in_numpy(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    written: Sequence[Any],
) -> Any:
    """``written`` are the arguments that the function writes to.

    It sees copies of those, which go back by ``copy_`` so that autograd knows of the write. It
    sees other tensors as read-only arrays.
    """
    tensors = list(tensors_in([*args, *kwargs.values()]))
    for tensor in tensors:
        if tensor._spec.flags & BATCHED:
            _refuse(name, "and NumPy's own cannot run inside vmap")
        if tensor._spec.device is not HOST:
            _refuse(name, f"and NumPy's own cannot read a tensor on {tensor.device}. Use .cpu()")
    is_tracked = any(map(host.is_differentiated, tensors))
    if is_tracked and written:
        _refuse_loss(name)
    targets = [each for each in written if isinstance(each, AnyTensor)]
    for target in targets:
        check_writable(target._spec)
    copies = {id(target): host.host_values(target).copy() for target in targets}

    def as_numpy(value: Any) -> Any:
        if isinstance(value, AnyTensor):
            return copies[id(value)] if id(value) in copies else _read_only(value)
        if is_nest(value) and next(tensors_in(value), None) is not None:
            return (tuple if isinstance(value, tuple) else list)(map(as_numpy, value))
        return value

    result = function(*map(as_numpy, args), **{key: as_numpy(v) for key, v in kwargs.items()})
    if is_tracked and not _is_discrete(result):
        _refuse_loss(name)
    originals = {id(copies[id(each)]): each for each in targets}
    for target in targets:
        target.copy_(host.from_numpy(copies[id(target)]))
    if type(result) is tuple:
        return tuple(originals.get(id(each), each) for each in result)
    return originals.get(id(result), result)


def loses_nothing(arguments: Sequence[Any]) -> bool:
    """Whether NumPy could be given arrays for the tensors among them."""
    return not any(
        each._spec.flags & BATCHED or each._spec.device is not HOST or host.is_differentiated(each)
        for each in tensors_in(arguments)
    )


def _read_only(tensor: Tensor) -> host.NDArray:
    array = host.host_values(tensor)
    array.flags.writeable = False
    return array


def _is_discrete(result: Any) -> bool:
    """Whether it has no derivative to lose."""
    if isinstance(result, (np.ndarray, np.generic)):
        return result.dtype.kind in "biuSU"
    if isinstance(result, (tuple, list)):
        return all(map(_is_discrete, result))
    return result is None or isinstance(result, (int, str, np.dtype, type))


def _refuse(name: str, why: str) -> NoReturn:
    raise TypeError(f"nbgrad has no {name} for these arguments, {why}.")


def _refuse_loss(name: str) -> NoReturn:
    _refuse(
        name,
        "and NumPy's own would lose the gradient. Write it with other operators, or pass "
        "tensor.detach() if no gradient is wanted",
    )
