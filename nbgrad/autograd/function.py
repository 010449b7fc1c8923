"""Operators whose derivatives the user writes."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import Spec
from nbgrad.graph import anomaly, forward
from nbgrad.graph.base import alias, allocate, as_class, note_write, ordinary
from nbgrad.graph.engine import Slots
from nbgrad.graph.modes import differentiating, mode
from nbgrad.graph.mutation import (
    check_history_is_writable,
    refreshed,
    rewrite_history,
    rewrite_tangent,
)
from nbgrad.graph.node import Edge, Node, attach, with_history, without_history
from nbgrad.graph.overrides import places_itself, takes_part


class FunctionCtx:
    """What a `Function`'s ``forward`` leaves for its derivatives. Any attribute may be set on it."""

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
                f"{method} can only take tensors, but argument {position} is of type {type(tensor).__name__}"
            )
    return tensors


def _position(tensor: Any, among: Sequence[Any]) -> int | None:
    return next((index for index, each in enumerate(among) if each is tensor), None)


def _form(value: Any) -> Spec | None:
    return value._spec.form if isinstance(value, Tensor) else None


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


class _Call(Node):
    """One call of a Function. Its gradient is a `Slots`, which its `_Output` nodes fill."""

    def __init__(self, function: type[Function], ctx: FunctionCtx, inputs: Sequence[Any]) -> None:
        tracked = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]
        self._start([inputs[index]._node for index in tracked])
        self.function, self.ctx = function, ctx
        self.input_is_tensor = [isinstance(each, Tensor) for each in inputs]
        self.input_edges = [
            Edge(index, inputs[index]._spec.form, places_itself(inputs[index])) for index in tracked
        ]
        self.output_forms: list[Spec | None] = []
        self.saved_outputs: dict[int, tuple[int, weakref.ref[_Output]]] = {}

    def name(self) -> str:
        return f"{self.function.__name__}Backward"

    def edges(self) -> Sequence[Edge]:
        return self.input_edges

    def keep(
        self, tensors: Sequence[Any], outputs: Sequence[Any], nodes: dict[int, _Output]
    ) -> None:
        """Save tensors, the outputs among them without the history that would make a cycle."""
        saved = list(tensors)
        for index, tensor in enumerate(tensors):
            position = _position(tensor, outputs)
            if position in nodes:
                saved[index] = without_history(tensor)
                self.saved_outputs[index] = position, weakref.ref(nodes[position])
        self.saved = tuple(saved)

    def saved_tensors(self) -> tuple[Any, ...]:
        self.check_saved()
        saved = list(self.saved)
        for index, (position, reference) in self.saved_outputs.items():
            saved[index] = with_history(saved[index], reference() or _Output(self, position))
        return tuple(saved)

    def pull(self, g: Slots, unwanted: Container[Node]) -> Sequence[Any]:
        ctx, count = self.ctx, len(self.input_is_tensor)
        arriving = [
            ctx._or_zeros(g.get(index), form) for index, form in enumerate(self.output_forms)
        ]
        returned = self.function.backward(ctx, *arriving)
        gradients = tuple(returned) if isinstance(returned, list) else _as_tuple(returned)
        if len(gradients) < count or any(extra is not None for extra in gradients[count:]):
            raise RuntimeError(
                f"function {self.name()} returned an incorrect number of gradients (expected {count}, "
                f"got {len(gradients)})"
            )
        for index, (gradient, is_tensor) in enumerate(zip(gradients, self.input_is_tensor)):
            if gradient is not None and not (is_tensor and isinstance(gradient, Tensor)):
                raise (TypeError if is_tensor else RuntimeError)(
                    f"function {self.name()} returned a {type(gradient).__name__} as the gradient at "
                    f"index {index}, which must be {'a Tensor or ' * is_tensor}None"
                )
        chosen = (gradients[edge.index] for edge in self.input_edges)
        return [None if gradient is None else refreshed(gradient) for gradient in chosen]


class _Output(Node):
    """One output of a call."""

    def __init__(self, call: _Call, position: int) -> None:
        self._start([call])
        self.call, self.position = call, position

    def name(self) -> str:
        return self.call.name()

    @property
    def next_functions(self) -> tuple[tuple[Node, int], ...]:
        return self.call.next_functions

    def edges(self) -> Sequence[Any]:
        return [None]

    def pull(self, g: Tensor, unwanted: Container[Node]) -> Sequence[Any]:
        return [Slots({self.position: g})]


class Function:
    """An operator with hand-written derivatives. Subclass it, and call ``apply``.

    Define the static methods ``forward(ctx, *inputs)`` and ``backward(ctx, *grad_outputs)``, and for
    forward mode ``jvp(ctx, *tangents)``. If ``setup_context(ctx, inputs, output)`` is defined,
    ``forward`` takes no ``ctx``.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "You must implement the forward function for custom autograd.Function."
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        raise NotImplementedError("setup_context is not implemented.")

    @classmethod
    def backward(cls, ctx: Any, *grad_outputs: Any) -> Any:
        return cls.vjp(ctx, *grad_outputs)

    @staticmethod
    def vjp(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError(
            "You must implement the backward or vjp method to use backward mode AD."
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("You must implement the jvp function to use forward mode AD.")

    @classmethod
    def apply(cls, *inputs: Any, **keywords: Any) -> Any:
        separate_setup = cls.setup_context is not Function.setup_context
        if separate_setup:
            bound = inspect.signature(cls.forward).bind(*inputs, **keywords)
            bound.apply_defaults()
            inputs, keywords = bound.args, bound.kwargs
        if keywords:
            raise TypeError("apply() takes no keyword arguments")
        ctx = FunctionCtx(tuple(isinstance(x, Tensor) and x.requires_grad for x in inputs))
        with differentiating(False, False):
            returned = cls.forward(*inputs) if separate_setup else cls.forward(ctx, *inputs)
            if separate_setup:
                cls.setup_context(ctx, inputs, returned)
        raw = _as_tuple(returned)
        for dirty in ctx._dirty:
            if _position(dirty, inputs) is None or _position(dirty, raw) is None:
                raise RuntimeError(
                    "a tensor marked as dirty must be both an input and an output of the Function"
                )
            check_history_is_writable(dirty)
            note_write(dirty)
        outputs = [_own(each, ctx) for each in raw]
        live = [
            index
            for index, each in enumerate(raw)
            if isinstance(each, Tensor)
            and each.dtype.kind >= FLOATING
            and _position(each, ctx._non_differentiable) is None
        ]

        def seen_as_outputs(tensors: Sequence[Any]) -> list[Any]:
            found = [
                None if _position(each, inputs) is not None and _position(each, ctx._dirty) is None
                else _position(each, raw)
                for each in tensors
            ]  # fmt: skip
            return [each if at is None else outputs[at] for each, at in zip(tensors, found)]

        call, nodes = None, {}
        if mode.grad_enabled and any(ctx.needs_input_grad):
            call = _Call(cls, ctx, inputs)
            if anomaly.Settings.enabled:
                anomaly.note_origin(call)
            call.output_forms = [_form(each) for each in outputs]
            for index in live:
                nodes[index] = _Output(call, index)
                (rewrite_history if outputs[index] is raw[index] else attach)(
                    outputs[index], nodes[index]
                )
        if mode.forward_enabled:
            for level in forward.levels_of(inputs):
                _push(cls, ctx, level, inputs, outputs, live, seen_as_outputs(ctx._for_forward))
        if call is not None:
            call.keep(seen_as_outputs(ctx._for_backward), outputs, nodes)
            ctx._unpack = functools.partial(_saved_by, weakref.ref(call))
        ctx._for_backward = ctx._for_forward = ctx._dirty = ctx._non_differentiable = ()
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _saved_by(reference: weakref.ref[_Call]) -> tuple[Any, ...]:
    call = reference()
    if call is None:
        raise RuntimeError("the saved tensors have been freed along with their graph")
    return call.saved_tensors()


def _own(output: Any, ctx: FunctionCtx) -> Any:
    """An output as a tensor that may be given a history: never one that the caller also holds."""
    if not isinstance(output, Tensor) or _position(output, ctx._dirty) is not None:
        return output
    return as_class(
        alias(output, output._spec.untracked), type(output) if takes_part(type(output)) else Tensor
    )


def _push(
    function: type[Function],
    ctx: FunctionCtx,
    level: forward.Level,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    live: Sequence[int],
    saved: Sequence[Any],
) -> None:
    ctx._unpack = lambda: tuple(forward.primal_at(each, level) for each in saved)
    tangents = [ctx._or_zeros(forward.tangent_at(each, level), _form(each)) for each in inputs]
    try:
        results = _as_tuple(function.jvp(ctx, *tangents))
    finally:
        ctx._unpack = tuple
    if len(results) != len(outputs):
        raise RuntimeError(
            f"{function.__name__}.jvp returned {len(results)} tangents for {len(outputs)} outputs"
        )
    for index in live:
        output, tangent = outputs[index], results[index]
        if tangent is None:
            continue
        if not isinstance(tangent, Tensor) or tangent.shape != output.shape:
            raise RuntimeError(
                f"{function.__name__}.jvp must return a tensor of shape {list(output.shape)} at index {index}"
            )
        if _position(output, ctx._dirty) is not None:
            rewrite_tangent(output, level, tangent)
        else:
            forward.set_tangent(output, level, forward.laid_out_for(output, tangent, copy=True))


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a ``backward`` that autograd cannot follow, so that a second derivative raises."""

    class OnceDifferentiable(Function):
        @staticmethod
        def forward(inner: Any, ctx: Any, count: int, *tensors: Any) -> Any:
            gradients = backward(ctx, *tensors[:count])
            return tuple(gradients) if isinstance(gradients, list) else gradients

        @staticmethod
        def vjp(ctx: Any, *gradients: Any) -> Any:
            raise RuntimeError(
                "trying to differentiate twice a function that was marked with @once_differentiable"
            )

    @functools.wraps(backward)
    def wrapper(ctx: Any, *gradients: Any) -> Any:
        return OnceDifferentiable.apply(ctx, len(gradients), *gradients, *ctx.saved_tensors)

    return wrapper
