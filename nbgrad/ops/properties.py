"""Questions about a tensor that its spec answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.core import dtypes
from nbgrad.core.spec import CONJ, NEG, ZERO, Spec
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.naming import named
from nbgrad.graph.plans import clear_plans
from nbgrad.ops.views import existing_dim

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _question(name: str, answer: Callable[[Spec], Any], doc: str) -> Callable[[Tensor], Any]:
    def function(input: Tensor) -> Any:
        check_tensor(input, name)
        return answer(input._spec)

    return named(function, name, doc)


numel = _question("numel", lambda spec: spec.numel, "The number of elements.")
is_floating_point = _question(
    "is_floating_point",
    lambda spec: spec.dtype.is_floating_point,
    "Whether the dtype is a real float.",
)
is_complex = _question(
    "is_complex", lambda spec: spec.dtype.is_complex, "Whether the dtype is complex."
)
is_signed = _question(
    "is_signed", lambda spec: spec.dtype.is_signed, "Whether the dtype has negative numbers."
)
is_conj = _question(
    "is_conj", lambda spec: bool(spec.flags & CONJ), "Whether a conjugation is pending."
)
is_neg = _question("is_neg", lambda spec: bool(spec.flags & NEG), "Whether a negation is pending.")
is_zerotensor = _question(
    "is_zerotensor",
    lambda spec: bool(spec.flags & ZERO),
    "Whether this is a zero tensor. It reads no values.",
)


def is_tensor(obj: object) -> bool:
    """Whether an object is a `Tensor`."""
    return isinstance(obj, AnyTensor)


def size(self: Tensor, dim: int | None = None) -> Any:
    """The shape, or the size of one dimension."""
    return self._spec.size if dim is None else self._spec.shape[existing_dim(self, dim)]


def stride(self: Tensor, dim: int | None = None) -> Any:
    """The distance in elements between neighbours: along each dimension, or along one."""
    return self._spec.strides if dim is None else self._spec.strides[existing_dim(self, dim)]


def set_default_dtype(d: dtypes.dtype) -> None:
    """Choose the dtype of tensors that are made from Python floats."""
    dtypes.change_default(d)
    clear_plans()  # promotion depends on it
