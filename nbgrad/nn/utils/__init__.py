"""Gradient clipping, and parameters as one vector. ``foreach`` changes no result."""

from collections.abc import Iterable

from nbgrad._tensor import Tensor
from nbgrad.autograd import no_grad
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.nn.utils import rnn
from nbgrad.ops.creation import zeros
from nbgrad.ops.joining import cat, stack

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "rnn",
    "vector_to_parameters",
]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return [grad for each in listed if (grad := each.grad) is not None]


@fused()
def _total_norm(*grads: Tensor, p: float) -> Tensor:
    return stack([each.norm(p).to(grads[0].device) for each in grads]).norm(p)


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most ``max_norm``. Return the old norm."""
    grads, max_norm = _gradients(parameters), float(max_norm)
    if not grads:
        return zeros((), device="cpu")
    total = _total_norm(*grads, p=float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of order {norm_type} for gradients from `parameters` is "
            "non-finite, so it cannot be clipped"
        )
    factor = (max_norm / (total + 1e-6)).clamp_max(1.0)
    for grad in grads:
        grad.mul_(factor.to(grad.device))
    return total


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the gradients to ``±clip_value``."""
    for grad in _gradients(parameters):
        grad.clamp_(-float(clip_value), float(clip_value))


def _on_one_device(parameters: Iterable[Tensor]) -> list[Tensor]:
    listed = list(parameters)
    if len(devices := {str(each.device) for each in listed}) > 1:
        raise TypeError(f"Found two parameters on different devices: {sorted(devices)}")
    return listed


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All the parameters' elements in one vector, through which gradients flow."""
    return cat([each.reshape(-1) for each in _on_one_device(parameters)])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Undo `parameters_to_vector`. The parameters then share the vector's memory."""
    check_tensor(vec, "vector_to_parameters", "vec")
    listed = _on_one_device(parameters)
    sizes = [each.numel() for each in listed]
    if vec.ndim != 1 or len(vec) < sum(sizes):
        raise RuntimeError(
            f"the parameters need a vector of {sum(sizes)} elements, but got {list(vec.shape)}"
        )
    for parameter, piece in zip(listed, vec.data[: sum(sizes)].split(sizes)):
        parameter.data = piece.view(parameter.shape)
