"""Start a backward pass."""

from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.func import vmap
from nbgrad.ops.creation import zeros_like
from nbgrad.ops.gradients import as_tensors, differentiate


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Any = None,
) -> None:
    """`Tensor.backward` from several tensors at once."""
    targets = None if inputs is None else as_tensors(inputs, "inputs")
    differentiate(tensors, grad_tensors, targets, retain_graph, create_graph, accumulate=True)


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of ``outputs`` with respect to ``inputs``. No ``.grad`` changes.

    With ``create_graph`` they can be differentiated in turn. An input that the outputs do not
    depend on raises, or gets None with ``allow_unused``, or zeros with ``materialize_grads``.
    With ``is_grads_batched``, the first dimension of each of ``grad_outputs`` is a batch.

    >>> x = nbgrad.tensor(3.0, requires_grad=True)
    >>> nbgrad.autograd.grad(x * x, x)
    (tensor(6.),)
    """
    if materialize_grads and allow_unused is False:
        raise ValueError(
            "Expected allow_unused to be True or not passed when materialize_grads=True"
        )
    targets = as_tensors(inputs, "inputs")
    nodes = [target._node for target in targets]

    def pull(seeds: Any) -> dict[Any, Tensor]:
        return differentiate(outputs, seeds, targets, retain_graph, create_graph, False).found

    found = vmap(pull)(grad_outputs) if is_grads_batched else pull(grad_outputs)
    gradients: list[Tensor | None] = [found.get(node) for node in nodes]
    for index, gradient in enumerate(gradients):
        if gradient is None and materialize_grads:
            gradients[index] = zeros_like(targets[index], requires_grad=bool(create_graph))
        elif gradient is None and not allow_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {index} appears to not have been used in the "
                "graph. Set allow_unused=True if this is the desired behavior."
            )
    return tuple(gradients)
