"""The ``out=`` argument."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core import layout
from nbgrad.core.spec import GRAD, STALE, Spec
from nbgrad.graph.base import AnyTensor, alias, check_tensor
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import (
    Writes,
    check_result_fits,
    check_writable,
    refuse_overlap,
)

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _check_untracked(name: str, out: Any, operands: Sequence[Any]) -> None:
    check_tensor(out, name, "out")
    for each in (out, *operands):
        flags = each._spec.flags if isinstance(each, AnyTensor) else 0
        if flags & (GRAD | STALE) and mode.grad_enabled and each.requires_grad:
            raise RuntimeError(
                f"{name}(): functions with out=... arguments don't support automatic "
                "differentiation, but one of the arguments requires grad."
            )


def deliver(
    name: str,
    result: Tensor,
    out: Tensor | None,
    apart_from: Sequence[Any] = (),
    *,
    casts: bool = False,
) -> Tensor:
    """Return a result, by way of ``out`` if there is one. That is resized to fit."""
    if out is None:
        return result
    _check_delivery(name, result, out, apart_from, casts=casts)
    return _write(name, result, out)


def _check_delivery(
    name: str, result: Tensor, out: Tensor, apart_from: Sequence[Any] = (), *, casts: bool = False
) -> None:
    _check_untracked(name, out, [result])
    given, wanted = out._spec, result._spec
    check_writable(given)
    if not casts and given.dtype is not wanted.dtype:
        raise RuntimeError(
            f"{name}(): Expected out tensor to have dtype {wanted.dtype}, but got {given.dtype}"
        )
    check_result_fits(wanted, given.viewed(wanted.shape, wanted.strides))
    refuse_overlap(out, apart_from, may_coincide=False)
    if given.shape != wanted.shape:  # resizing may stretch it over an input
        refuse_overlap(alias(out, given.viewed(wanted.shape, wanted.form.strides)), apart_from)
    if any(each is out for each in apart_from) and result._spec.numel:
        raise RuntimeError(f"{name}(): unsupported operation: out is also one of the inputs")


def _write(name: str, result: Tensor, out: Tensor) -> Tensor:
    given, wanted = out._spec, result._spec
    if given.shape != wanted.shape:
        if given.numel:
            warnings.warn(
                f"{name}(): an output with one or more elements was resized from shape "
                f"{list(given.shape)} to {list(wanted.shape)}. Pass an empty tensor to avoid this.",
                stacklevel=4,
            )
        out.resize_(wanted.shape)
    return out.copy_(result)


def compute_into(writes: Writes, out: Any, operands: Sequence[Any]) -> Tensor:
    """Run a pointwise primitive straight into ``out``, if that already has the right shape."""
    _check_untracked(writes.name, out, operands)
    keys = tuple([getattr(each, "_spec", type(each)) for each in operands])
    if plan := writes.table.get((out._spec, *keys)):
        return plan(out, *operands)
    if (
        layout.broadcast_shapes(key.shape for key in keys if isinstance(key, Spec))
        == out._spec.shape
    ):
        return writes.call((out, *operands))
    return deliver(writes.name, writes.primitive.call(operands), out, casts=True)


def deliver_all(name: str, results: Sequence[Tensor], out: Any, **options: Any) -> Sequence[Tensor]:
    """`deliver` for an ``out`` that is None or has a tensor for each result."""
    if out is None:
        return results
    if not isinstance(out, (tuple, list)) or len(out) != len(results):
        raise TypeError(f"{name}(): out must be a tuple of {len(results)} tensors")
    for result, to in zip(results, out):  # all of them first, so that a refusal changes none
        _check_delivery(name, result, to, **options)
    return [_write(name, result, to) for result, to in zip(results, out)]
