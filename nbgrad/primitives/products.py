"""The matrix product, for operands of any rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends import backend_of
from nbgrad.backends.base import Launch
from nbgrad.core import layout
from nbgrad.core.dtypes import bool_
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.promotion import common_device
from nbgrad.core.spec import CONJ, NEG, ZERO, Spec, spec_of
from nbgrad.graph.base import zero_tensor
from nbgrad.graph.batching import BatchLevel, aligned
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import copier
from nbgrad.graph.families.products import contraction
from nbgrad.graph.instance import Instance
from nbgrad.kernels.loop import RESULT, TENSOR, Operand

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Matmul(Instance):
    """The loop runs over the batch, then rows, columns and depth.

    A vector lacks rows or columns.
    """

    reads_zero_tensors = True

    def __init__(self, keys: tuple[Any, ...]) -> None:
        self.keys = left, right = keys
        if not (isinstance(left, Spec) and isinstance(right, Spec)):
            raise TypeError("matmul(): both arguments must be tensors, not numbers")
        if not (left.ndim and right.ndim):
            raise RuntimeError(
                f"both arguments to matmul need to be at least 1D, but they are {left.ndim}D and "
                f"{right.ndim}D"
            )
        if left.shape[-1] != right.shape[-min(right.ndim, 2)]:
            shapes = ("x".join(map(str, each.shape)) for each in keys)
            raise RuntimeError(
                "mat1 and mat2 shapes cannot be multiplied ({} and {})".format(*shapes)
            )
        if left.dtype is not right.dtype:
            raise RuntimeError(
                f"expected mat1 and mat2 to have the same dtype, but got: {left.dtype} != "
                f"{right.dtype}"
            )
        if left.dtype is bool_:
            raise NotImplementedError('"matmul" is not implemented for torch.bool')
        self.batch_shape = layout.broadcast_shapes([left.shape[:-2], right.shape[:-2]])
        rows, columns = left.shape[-2:-1], right.shape[-1:] if right.ndim > 1 else ()
        self.shape = (*self.batch_shape, *(rows or [1]), *(columns or [1]), left.shape[-1])
        # Which of the loop's last three dimensions each of left, right and result ends with.
        self.axes = (
            (0, 2)[not rows :],
            (2, 1)[: 1 + bool(columns)],
            (0, 1)[not rows : 1 + bool(columns)],
        )
        self.name = {(1, 1): "Dot", (2, 1): "Mv", (2, 2): "Mm"}.get((left.ndim, right.ndim), "Bmm")
        flags = (left.flags | right.flags) & ZERO
        self.result = spec_of(
            (*self.batch_shape, *rows, *columns), None, left.dtype, common_device(keys), flags
        )

    def _operand(self, role: int, spec: Spec, argument: int) -> Operand:
        axes = self.axes[role]
        lead = spec.ndim - len(axes)
        batch = layout.broadcast_strides(spec.shape[:lead], spec.strides[:lead], self.batch_shape)
        own = dict(zip(axes, spec.strides[lead:]))
        return Operand(
            TENSOR, argument, spec.dtype, (*batch, *(own.get(axis, 0) for axis in range(3)))
        )

    def launch(self) -> Launch:
        result = self.result
        if result.flags & ZERO:
            return lambda left, right: zero_tensor(result)
        wide = _multiplied_as(result)
        usable = [
            key if _is_usable(key) else spec_of(key.shape, None, wide, key.device)
            for key in self.keys
        ]
        total = result.fresh(wide)
        operands = [
            self._operand(i, spec, (0, 1, RESULT)[i]) for i, spec in enumerate([*usable, total])
        ]
        run = contraction(self.shape, operands, 2, total, at_any_speed=True)
        assert run is not None
        if tuple(usable) == self.keys:
            return run
        first, second, last = (
            (lambda x: x) if old is new else copier(old, new)
            for old, new in [*zip(self.keys, usable), (total, result)]
        )
        return lambda left, right: last(run(first(left), second(right)))

    def saves(self, index: int) -> Sequence[int]:
        return (1 - index,)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        left_is_vector, right_is_vector = (key.ndim == 1 for key in self.keys)
        g = g.unsqueeze(-1) if right_is_vector else g
        g = g.unsqueeze(-2) if left_is_vector else g
        other = saved[1 - index].conj()
        if index == 0:
            gradient = g @ (other.unsqueeze(0) if right_is_vector else other.mT)
            return gradient.squeeze(-2) if left_is_vector else gradient
        gradient = (other.unsqueeze(1) if left_is_vector else other.mT) @ g
        return gradient.squeeze(-1) if right_is_vector else gradient

    def fused_pull(self, index: int, g: Spec, saved: Sequence[int], addend: Spec | None) -> Any:
        """The same loop with the gradient as a factor, which also sums over a broadcast batch."""
        operand, other = self.keys[index], self.keys[1 - index]
        if addend is not None or g.dtype.is_complex or not (_is_usable(g) and _is_usable(other)):
            return None
        result = operand.form
        if (rank := operand.ndim) > 1 and operand.strides[-2] == 1:  # as its transpose will want it
            order = rank - 2, rank - 1, *range(rank - 3, -1, -1)
            result = result.viewed(result.shape, layout.strides_in_order(result.shape, order))
        factors = [
            self._operand(2, g, 0),
            self._operand(1 - index, other, 1 + saved.index(1 - index)),
        ]
        operands = [*(factors[::-1] if index else factors), self._operand(index, result, RESULT)]
        return contraction(self.shape, operands, 1 + len(saved), result, at_any_speed=False)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return tangents[0] @ operands[1] + operands[0] @ tangents[1]

    def fused_push(self, tangents: Sequence[Spec | None]) -> Launch | None:
        if all(tangents):
            return None
        side = 0 if tangents[0] else 1
        factors = [(key, position) for position, key in enumerate(self.keys)]
        factors[side] = tangents[side], 3 + side
        if not all(_is_usable(spec) for spec, _ in factors):
            return None
        operands = [
            self._operand(role, *each)
            for role, each in enumerate([*factors, (self.result, RESULT)])
        ]
        return contraction(self.shape, operands, 5, self.result, at_any_speed=True)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        left, right = operands
        if self.keys[1].ndim == 1:
            right = right.unsqueeze(-1)
        ndim = len(self.batch_shape) + 2
        left, right = (
            aligned(x, ndim) if is_batch else x for x, is_batch in zip((left, right), batched)
        )
        return (left @ right).view(level.size, *self.result.shape)


def _multiplied_as(spec: Spec) -> DType:
    return (
        spec.dtype if backend_of(spec.device).multiplies_narrow_floats else spec.dtype.computed_as
    )


def _is_usable(spec: Spec) -> bool:
    """Whether product kernels can read it as it is. Complex ones are BLAS's, which is fussier."""
    if spec.flags & (CONJ | NEG) or _multiplied_as(spec) is not spec.dtype:
        return False
    return not spec.dtype.is_complex or spec.contiguous or (spec.dense and 1 in spec.strides[-2:])


matmul = Primitive("matmul", Matmul)
