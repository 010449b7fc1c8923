"""What a family of operators has to supply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.backends.base import Call, Launch
from nbgrad.core.devices import HOST
from nbgrad.core.dtypes import OF_NUMBER
from nbgrad.core.layout import Shape
from nbgrad.core.spec import Key, Spec
from nbgrad.graph.base import make
from nbgrad.graph.capture import gated
from nbgrad.graph.widening import Recipe, recipes
from nbgrad.kernels.loop import NUMBER, TENSOR, Loop, Operand

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor
    from nbgrad.graph.batching import BatchLevel
    from nbgrad.graph.plans import Plans

OUT = -1  # the result, in a list of operand positions


class Instance:
    """A primitive applied to operands of known specs, with known parameters.

    The constructor is the meta rule: it raises on bad arguments, sets ``result``, and compiles
    nothing. Derivatives are written with tensor operations, so they can be differentiated again.
    """

    name: str  # as a `grad_fn` shows it, less the "Backward0"
    result: Spec
    reads_zero_tensors = False  # if not, it is given real zeros in their place
    is_view = False
    # Set by the primitive that made it.
    primitive: Plans
    parameters: tuple[Any, ...]

    def __init__(self, keys: tuple[Any, ...], *parameters: Any) -> None:
        self.keys = keys

    def launch(self) -> Launch:
        """A function from the operands to the result, which knows nothing of autograd."""
        raise NotImplementedError

    def launch_into(self, target: Spec, on_overlap: Launch) -> Launch | None:
        """Likewise from a target and the operands to nothing, if the family can write in place."""
        return None

    def is_differentiable(self, index: int) -> bool:
        return True

    def saves(self, index: int) -> Sequence[int]:
        """The positions of the operands, or OUT, that the gradient of one operand needs."""
        return ()

    def holds_memory(self, position: int) -> bool:
        """Whether saving this ties the node to one backward pass, as it would in PyTorch."""
        return not self.is_view

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor | Patch:
        """An operand's gradient. The engine sums it over broadcast dimensions and casts it."""
        raise NotImplementedError

    def fused_pull(self, index: int, g: Spec, saved: Sequence[int], addend: Spec | None) -> Any:
        """A quicker `pull` for when nothing is tracked, or None.

        It takes the gradient and the ``saved`` operands, then an ``addend`` to add, if one is
        given.
        """
        return None

    def fused_patch(self, index: int, g: Spec) -> Launch | None:
        """Likewise for a `Patch`. It takes a contiguous total, the gradient and what is saved."""
        return None

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        """The result's tangent. A floating operand that has none is given a zero tensor."""
        raise NotImplementedError

    def fused_push(self, tangents: Sequence[Spec | None]) -> Launch | None:
        """A quicker `push` for when nothing is tracked: from the operands, result and tangents."""
        return None

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        """All samples' results along a first dimension, from operands of which some have one."""
        raise RuntimeError(f"vmap: {self.primitive.name} cannot be batched")


class Patch(NamedTuple):
    """A gradient that is zero almost everywhere, as a way to add it to a tensor of ``holder``."""

    holder: Spec
    add_to: Callable[[Tensor], object]
    sources: Sequence[Tensor]  # what it is made from, which under vmap may vary by sample


def operand_over(shape: Shape, key: Key, argument: int) -> Operand:
    """An argument broadcast over a loop."""
    if isinstance(key, Spec):
        strides = key.strides_over(shape)
        return Operand(TENSOR, argument, key.dtype, strides, on_host=key.device is HOST)
    return Operand(NUMBER, argument, OF_NUMBER[key], (0,) * len(shape))


def compile_loop(
    loop: Loop, argument_count: int, result: Spec, on_failure: Launch | None = None
) -> Launch:
    """A launch that returns a new tensor."""

    def build(shape: Shape, operands: Sequence[Operand], result: Spec) -> Launch:
        folded = tuple(dim + len(shape) - len(loop.shape) for dim in loop.folded)
        call = Call(argument_count, make(result, None), on_failure, device=result.device)
        return gated(Loop(loop.body, shape, operands, folded, loop.scans), call)

    launch = build(loop.shape, loop.operands, result)
    recipes[launch] = Recipe(build, loop.shape, loop.operands, result)
    return launch
