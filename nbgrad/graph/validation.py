"""What a gradient must be before it flows on, or is stored as ``.grad``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbgrad.core import formats, layout
from nbgrad.core.spec import SPARSE, Spec
from nbgrad.graph.base import AnyTensor
from nbgrad.graph.overrides import places_itself

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def sum_to_shape(tensor: Tensor, shape: layout.Shape) -> Tensor:
    """Undo a broadcast from ``shape``."""
    given = tensor._spec.shape
    if given == shape:
        return tensor
    padded = (1,) * (len(given) - len(shape)) + shape
    dims = tuple(dim for dim, size in enumerate(padded) if size != given[dim])
    if dims:
        tensor = tensor.sum(dims, keepdim=True)
    return tensor if tensor._spec.shape == shape else tensor.reshape(shape)


def conform(gradient: Tensor, wanted: Spec, source: str, index: int, exempt: bool) -> Tensor:
    """A gradient with its input's shape, then dtype, then device.

    Only a 0-dim gradient is moved. Any other must be in the right place, unless its class manages
    placement itself, or the input's does and so is ``exempt``.
    """
    exempt = exempt or places_itself(gradient)

    def invalid(problem: str) -> RuntimeError:
        return RuntimeError(f"{source} returned an invalid gradient at index {index} - {problem}")

    shape = gradient._spec.shape
    if shape != wanted.shape:
        if not layout.broadcasts_to(wanted.shape, shape):
            raise invalid(
                f"got {list(shape)} but expected shape compatible with {list(wanted.shape)}"
            )
        gradient = sum_to_shape(gradient, wanted.shape)
    if gradient._spec.dtype is not wanted.dtype:
        gradient = gradient.to(wanted.dtype)
    if gradient._spec.device is not wanted.device:
        if not wanted.ndim:
            return gradient.to(wanted.device)
        if not exempt:
            raise invalid(f"expected device {wanted.device} but got {gradient._spec.device}")
    return gradient


def strided(gradient: Tensor) -> Tensor:
    return gradient.to_dense(masked_grad=False) if gradient._spec.flags & SPARSE else gradient


def add_gradients(first: Tensor, second: Tensor) -> Tensor:
    if (first._spec.flags | second._spec.flags) & SPARSE:
        return first._add_sparse(second)
    return first + second


def layout_suits(gradient: Tensor, tensor: Tensor) -> bool:
    """Whether a gradient's layout may be assigned to a tensor's ``.grad``."""
    return gradient.layout is tensor.layout or gradient.layout is formats.sparse_coo


def check_replacement(new: Any, old: Spec, what: str) -> None:
    """``new`` must be a tensor of exactly the old shape, dtype and device."""
    if not isinstance(new, AnyTensor):
        raise TypeError(f"{what} must be a Tensor or None, not {type(new).__name__}")
    spec = new._spec
    for aspect, given, wanted in (
        ("dtype", spec.dtype, old.dtype),
        ("device type", spec.device.type, old.device.type),
        ("device", spec.device, old.device),
        ("size", list(spec.shape), list(old.shape)),
    ):
        if given != wanted:
            raise RuntimeError(f"{what} has the {aspect} {given}, but the tensor has {wanted}")
