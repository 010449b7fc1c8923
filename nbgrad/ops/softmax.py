"""Softmax and its logarithm.

They state their derivatives so that, as in PyTorch, they save only their results.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core import layout
from nbgrad.core.spec import BATCHED, Spec
from nbgrad.fusion.fused import fused
from nbgrad.graph.batching import BatchLevel
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.instance import OUT, Instance
from nbgrad.graph.out import deliver
from nbgrad.ops.conversion import cast, widened

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _below_zero(x: Tensor, dim: int) -> Tensor:
    """The input less its largest element, which changes no softmax."""
    x = widened(x.detach().contiguous())
    return x - x.amax(dim, True) if x._spec.numel else x  # amax has no identity element


@fused()
def _softmax(x: Tensor, *, dim: int) -> Tensor:
    weights = _below_zero(x, dim).exp()
    return cast(weights * weights.sum(dim, True).reciprocal(), x.dtype)


@fused("SoftmaxBackward")
def _softmax_slope(g: Tensor, out: Tensor, *, dim: int) -> Tensor:
    wide, weights = widened(g), widened(out)
    return cast(weights * (wide - (wide * weights).sum(dim, True)), out.dtype)


@fused()
def _log_softmax(x: Tensor, *, dim: int) -> Tensor:
    shifted = _below_zero(x, dim)
    return cast(shifted - shifted.exp().sum(dim, True).log(), x.dtype)


@fused("LogSoftmaxBackward")
def _log_softmax_pull(g: Tensor, out: Tensor, *, dim: int) -> Tensor:
    wide = widened(g)
    return cast(wide - widened(out).exp() * wide.sum(dim, True), out.dtype)


@fused("LogSoftmaxBackward")
def _log_softmax_push(tangent: Tensor, out: Tensor, *, dim: int) -> Tensor:
    wide = widened(tangent)
    return cast(wide - (widened(out).exp() * wide).sum(dim, True), out.dtype)


class Softmax(Instance):
    name = "Softmax"
    bodies: Any = _softmax, _softmax_slope, _softmax_slope  # the value, the pull and the push

    def __init__(self, keys: tuple[Any, ...], dim: Any) -> None:
        self.keys, self.result = keys, keys[0].form
        if not self.result.dtype.is_floating_point:
            raise NotImplementedError(
                f"softmax needs a floating point tensor, but got {self.result.dtype}"
            )
        self.dim = layout.wrap_dim(dim, self.result.ndim)

    def launch(self) -> Launch:
        return self.bodies[0].plan_for(self.keys, dim=self.dim)

    def saves(self, index: int) -> Sequence[int]:
        return (OUT,)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return self.bodies[1](g, saved[OUT], dim=self.dim)

    def fused_pull(self, index: int, g: Spec, saved: Sequence[int], addend: Spec | None) -> Any:
        if addend is not None or (g.flags | self.result.flags) & BATCHED:
            return None
        return self.bodies[1].plan_for((g.untracked, self.result), dim=self.dim)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return self.bodies[2](tangents[0], out, dim=self.dim)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        if self.result.ndim:
            return self.primitive.call(operands, self.dim + 1)
        return self.primitive.call([operands[0].unsqueeze(1)], 1).squeeze(1)


class LogSoftmax(Softmax):
    name = "LogSoftmax"
    bodies = _log_softmax, _log_softmax_pull, _log_softmax_push


_plain = Primitive("softmax", Softmax).on_tensor()
_logarithmic = Primitive("log_softmax", LogSoftmax).on_tensor()


def softmax(input: Tensor, dim: int, dtype: Any = None, *, out: Tensor | None = None) -> Tensor:
    """Turn each slice along ``dim`` into non-negative weights that sum to one.

    Large inputs do not overflow. A slice of nothing but ``-inf`` gives NaN, as in PyTorch.

    >>> nbgrad.tensor([1000.0, 1000.0]).softmax(0)
    tensor([0.5000, 0.5000])
    """
    result = _plain(input if dtype is None else cast(input, dtype), dim)
    return result if out is None else deliver("softmax", result, out, casts=True)


def log_softmax(input: Tensor, dim: int, dtype: Any = None, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    result = _logarithmic(input if dtype is None else cast(input, dtype), dim)
    return result if out is None else deliver("log_softmax", result, out, casts=True)
