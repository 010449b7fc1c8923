"""What one call of a `Function` leaves behind: its context and its nodes."""

import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.spec import Spec
from nbgrad.graph.base import allocate, ordinary
from nbgrad.graph.engine import Slots
from nbgrad.graph.mutation import (
    refreshed,
)
from nbgrad.graph.node import Edge, Node, with_history, without_history
from nbgrad.graph.overrides import places_itself


class FunctionCtx:
    """What a `Function`'s ``forward`` leaves for its derivatives.

    Any attribute may be set on it.
    """

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._for_backward: tuple[Any, ...] = ()
        self._for_forward: tuple[Any, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._non_differentiable: tuple[Tensor, ...] = ()
        self._materializes = True
        self._unpack: Callable[[], tuple[Any, ...]] = tuple

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for ``backward``, which is refused if one has been modified meanwhile."""
        self._for_backward = _checked(tensors, "save_for_backward")

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for ``jvp``."""
        self._for_forward = _checked(tensors, "save_for_forward")

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self._unpack()

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare the inputs that ``forward`` modified in place. It must return them too."""
        self._dirty = _checked(tensors, "mark_dirty")

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._non_differentiable = _checked(tensors, "mark_non_differentiable")

    def set_materialize_grads(self, value: bool) -> None:
        """With False, an absent gradient or tangent arrives as None, not as zeros."""
        self._materializes = value

    def _or_zeros(self, tensor: Tensor | None, form: Spec | None) -> Tensor | None:
        if tensor is not None:
            return ordinary(tensor)
        return allocate(form).zero_() if form is not None and self._materializes else None


def _checked(tensors: tuple[Any, ...], method: str) -> tuple[Any, ...]:
    for position, tensor in enumerate(tensors):
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(
                f"{method} can only take tensors, but argument {position} is of type "
                f"{type(tensor).__name__}"
            )
    return tensors


def position_of(tensor: Any, among: Sequence[Any]) -> int | None:
    return next((index for index, each in enumerate(among) if each is tensor), None)


def form_of(value: Any) -> Spec | None:
    return value._spec.form if isinstance(value, Tensor) else None


def as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


class CallNode(Node):
    """One call of a Function. Its gradient is a `Slots`, which its `OutputNode` nodes fill."""

    is_custom = True

    def __init__(self, function: Any, ctx: FunctionCtx, inputs: Sequence[Any]) -> None:
        tracked = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]
        self._start([inputs[index]._node for index in tracked])
        self.function, self.ctx = function, ctx
        self.input_is_tensor = [isinstance(each, Tensor) for each in inputs]
        self.input_edges = [
            Edge(index, inputs[index]._spec.form, places_itself(inputs[index])) for index in tracked
        ]
        self.output_forms: list[Spec | None] = []
        self.saved_outputs: dict[int, tuple[int, weakref.ref[OutputNode]]] = {}

    def name(self) -> str:
        return f"{self.function.__name__}Backward"

    def edges(self) -> Sequence[Edge]:
        return self.input_edges

    def keep(
        self, tensors: Sequence[Any], outputs: Sequence[Any], nodes: dict[int, OutputNode]
    ) -> None:
        """Save tensors, the outputs among them without the history that would make a cycle."""
        saved = list(tensors)
        for index, tensor in enumerate(tensors):
            position = position_of(tensor, outputs)
            if position in nodes:
                saved[index] = without_history(tensor)
                self.saved_outputs[index] = position, weakref.ref(nodes[position])
        self.saved = tuple(saved)

    def saved_tensors(self) -> tuple[Any, ...]:
        self.check_saved()
        saved = list(self.saved)
        for index, (position, reference) in self.saved_outputs.items():
            saved[index] = with_history(saved[index], reference() or OutputNode(self, position))
        return tuple(saved)

    def pull(self, g: Slots, unwanted: Container[Node]) -> Sequence[Any]:
        ctx, count = self.ctx, len(self.input_is_tensor)
        arriving = [
            ctx._or_zeros(g.get(index), form) for index, form in enumerate(self.output_forms)
        ]
        returned = self.function.backward(ctx, *arriving)
        gradients = tuple(returned) if isinstance(returned, list) else as_tuple(returned)
        if len(gradients) < count or any(extra is not None for extra in gradients[count:]):
            raise RuntimeError(
                f"function {self.name()} returned an incorrect number of gradients "
                f"(expected {count}, got {len(gradients)})"
            )
        for index, (gradient, is_tensor) in enumerate(zip(gradients, self.input_is_tensor)):
            if gradient is not None and not (is_tensor and isinstance(gradient, Tensor)):
                raise (TypeError if is_tensor else RuntimeError)(
                    f"function {self.name()} returned a {type(gradient).__name__} as the "
                    f"gradient at index {index}, which must be {'a Tensor or ' * is_tensor}None"
                )
        chosen = (gradients[edge.index] for edge in self.input_edges)
        return [None if gradient is None else refreshed(gradient) for gradient in chosen]


class OutputNode(Node):
    """One output of a call."""

    def __init__(self, call: CallNode, position: int) -> None:
        self._start([call])
        self.call, self.position = call, position

    def name(self) -> str:
        return self.call.name()

    def __getattr__(self, name: str) -> Any:
        """In PyTorch a Function's `grad_fn` is its context, so programs read that through it."""
        return getattr(self.call.ctx, name)

    @property
    def next_functions(self) -> tuple[tuple[Node, int], ...]:
        return self.call.next_functions

    def edges(self) -> Sequence[Any]:
        return [None]

    def pull(self, g: Tensor, unwanted: Container[Node]) -> Sequence[Any]:
        return [Slots({self.position: g})]
