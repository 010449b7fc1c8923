"""Operators whose derivatives the user writes."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbgrad._tensor import Tensor
from nbgrad.autograd.context import (
    CallNode,
    FunctionCtx,
    OutputNode,
    as_tuple,
    form_of,
    position_of,
)
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import DUAL, GRAD
from nbgrad.graph import anomaly, batching, forward
from nbgrad.graph.base import alias, as_class, note_write
from nbgrad.graph.engine import Slots
from nbgrad.graph.modes import differentiating, mode
from nbgrad.graph.mutation import (
    check_history_is_writable,
    rewrite_history,
    rewrite_tangent,
)
from nbgrad.graph.node import attach
from nbgrad.graph.overrides import takes_part
from nbgrad.graph.validation import conform


class Function:
    """An operator with hand-written derivatives. Subclass it, and call ``apply``.

    Define the static methods ``forward(ctx, *inputs)`` and ``backward(ctx, *grad_outputs)``, and
    for forward mode ``jvp(ctx, *tangents)``. If ``setup_context(ctx, inputs, output)`` is defined,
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

    # Under vmap, `forward` runs on samples, unless a static method
    # `vmap(info, in_dims, *inputs) -> (output, out_dims)` takes whole batches.
    vmap: Any = None
    generate_vmap_rule = True

    @classmethod
    def apply(cls, *inputs: Any, **keywords: Any) -> Any:
        if cls.setup_context is not Function.setup_context:
            bound = inspect.signature(cls.forward).bind(*inputs, **keywords)
            bound.apply_defaults()
            inputs, keywords = bound.args, bound.kwargs
        elif keywords:
            bound = inspect.signature(cls.forward).bind(None, *inputs, **keywords)
            bound.apply_defaults()
            inputs, keywords = bound.args[1:], bound.kwargs
        if keywords:
            raise TypeError(f"apply() cannot pass the keyword-only arguments {sorted(keywords)}")
        return _Application(cls, inputs).run()


class VmapInfo(NamedTuple):
    batch_size: int
    randomness: str


class _Application:
    """Runs a Function's ``forward``, then ties its outputs to each kind of differentiation."""

    def __init__(self, function: type[Function], inputs: tuple[Any, ...]) -> None:
        self.function, self.inputs = function, inputs
        self.ctx = FunctionCtx(tuple(isinstance(x, Tensor) and x.requires_grad for x in inputs))
        self.batch = batching.innermost(inputs)

    def run(self) -> Any:
        ctx = self.ctx
        returned = differentiating(False, False, self._forward)
        self.raw = raw = as_tuple(returned)
        for dirty in ctx._dirty:
            if position_of(dirty, self.inputs) is None or position_of(dirty, raw) is None:
                raise RuntimeError(
                    "a tensor marked as dirty must be both an input and an output of the Function"
                )
            check_history_is_writable(dirty)
            note_write(dirty)
        self.outputs = [self._own(each) for each in raw]
        self.live = [
            index
            for index, each in enumerate(raw)
            if isinstance(each, Tensor)
            and each.dtype.kind >= FLOATING
            and position_of(each, ctx._non_differentiable) is None
        ]
        call = (
            CallNode(self.function, ctx, self.inputs)
            if mode.grad_enabled and any(ctx.needs_input_grad)
            else None
        )
        if self.batch is not None and self.live:
            self._tie_batches(self.batch, call)
        nodes = {} if call is None else self._tie_history(call)
        for level in forward.levels_of(self.inputs) if mode.forward_enabled else ():
            if self.batch is None or level.depth > self.batch.depth:
                self._tie_tangents(level)
        if call is not None:
            call.keep(self._seen_as_outputs(ctx._for_backward), self.outputs, nodes)
            ctx._unpack = functools.partial(_saved_by, weakref.ref(call))
        ctx._for_backward = ctx._for_forward = ctx._dirty = ctx._non_differentiable = ()
        outputs, self.outputs, self.raw, self.inputs = self.outputs, [], (), ()
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]

    def _forward(self) -> Any:
        function, level = self.function, self.batch
        if function.setup_context is Function.setup_context:
            return function.forward(self.ctx, *self.inputs)
        if level is None or function.vmap is None:
            returned = function.forward(*self.inputs)
        else:
            wholes, batched = batching.unwrap_at(level, self.inputs)
            in_dims = tuple(0 if each else None for each in batched)
            whole, out_dims = function.vmap(
                VmapInfo(level.size, level.randomness), in_dims, *wholes
            )
            dims = out_dims if isinstance(out_dims, tuple) else [out_dims] * len(as_tuple(whole))
            samples = tuple(
                each if dim is None else batching.wrap(level, each.movedim(dim, 0))
                for each, dim in zip(as_tuple(whole), dims)
            )
            returned = samples if isinstance(whole, tuple) else samples[0]
        function.setup_context(self.ctx, self.inputs, returned)
        return returned

    def _own(self, output: Any) -> Any:
        """An output as a tensor that the caller does not hold, which may be given a history."""
        if not isinstance(output, Tensor) or position_of(output, self.ctx._dirty) is not None:
            return output
        own = alias(output, output._spec.untracked)
        if any(
            getattr(x, "_storage", None) is own._storage for x in self.inputs if _is_followed(x)
        ):
            own = own.clone()  # or a write to one would change the other behind its history's back
        return as_class(own, type(output) if takes_part(type(output)) else Tensor)

    def _seen_as_outputs(self, tensors: Sequence[Any]) -> list[Any]:
        """Saved tensors, with each that ``forward`` made replaced by its output."""
        seen = list(tensors)
        for index, tensor in enumerate(tensors):
            at = position_of(tensor, self.raw)
            if at is not None and position_of(tensor, self.inputs) is None:
                seen[index] = self.outputs[at]
        return seen

    def _tie_history(self, call: CallNode) -> dict[int, OutputNode]:
        if anomaly.Settings.enabled:
            anomaly.note_origin(call)
        call.output_forms = [form_of(each) for each in self.outputs]
        nodes = {index: OutputNode(call, index) for index in self.live}
        for index, node in nodes.items():
            is_dirty = self.outputs[index] is self.raw[index]
            (rewrite_history if is_dirty else attach)(self.outputs[index], node)
        return nodes

    def _push(self, tangents: Sequence[Any], saved: Sequence[Any]) -> list[Any]:
        """The tangents of the live outputs, by the Function's ``jvp``."""
        ctx, name = self.ctx, self.function.__name__
        ctx._unpack = lambda: tuple(saved)
        try:
            given = map(ctx._or_zeros, tangents, map(form_of, self.inputs))
            results = as_tuple(self.function.jvp(ctx, *given))
        finally:
            ctx._unpack = tuple
        shapes, wanted = (
            [getattr(x, "shape", None) for x in each] for each in (results, self.outputs)
        )
        if len(shapes) != len(wanted) or any(
            results[i] is not None and shapes[i] != wanted[i] for i in self.live
        ):
            raise RuntimeError(
                f"{name}.jvp must return tangents of shapes {wanted}, but gave {shapes}"
            )
        return [results[index] for index in self.live]

    def _tie_tangents(self, level: forward.Level) -> None:
        saved = [
            forward.primal_at(each, level) for each in self._seen_as_outputs(self.ctx._for_forward)
        ]
        tangents = self._push([forward.tangent_at(each, level) for each in self.inputs], saved)
        for index, tangent in zip(self.live, tangents):
            output, tangent = self.outputs[index], forward.primal_at(tangent, level)
            if tangent is not None and output is self.raw[index]:
                rewrite_tangent(output, level, tangent)
            elif tangent is not None:
                forward.set_tangent(output, level, forward.laid_out_for(output, tangent, copy=True))

    def _tie_batches(self, level: batching.BatchLevel, call: CallNode | None) -> None:
        """Record the call on the whole batches too, for derivatives taken outside the vmap."""
        if self.ctx._dirty:
            raise NotImplementedError("a Function that modifies its inputs cannot run under vmap")
        wholes, batched = batching.unwrap_at(level, self.inputs)
        for index, whole in zip(self.live, _OverBatch.apply(self, call, batched, *wholes)):
            self.outputs[index] = batching.wrap(level, whole)


class _OverBatch(Function):
    """An application under vmap, as the code outside sees it. The outputs are already computed."""

    @staticmethod
    def forward(ctx: Any, application: Any, call: Any, batched: list[bool], *wholes: Any) -> Any:
        ctx.application, ctx.call, ctx.batched = application, call, batched
        ctx.set_materialize_grads(False)
        results = [
            batching.whole_of(application.batch, application.outputs[i]) for i in application.live
        ]
        ctx.save_for_forward(*results)
        return tuple(results)

    @staticmethod
    def vjp(ctx: Any, *gradients: Any) -> Any:
        level, call = ctx.application.batch, ctx.call
        pairs = zip(ctx.application.live, gradients)
        arriving = Slots({index: batching.wrap(level, g) for index, g in pairs if g is not None})
        results: list[Any] = [None] * len(ctx.batched)
        for edge, g in zip(call.edges(), call.pull(arriving, ())):
            if g is not None:
                g = conform(g, edge.form, f"Function {call.name()}", edge.index, edge.places_itself)
                whole = batching.whole_of(level, g)
                results[edge.index] = whole if ctx.batched[edge.index] else whole.sum(0)
        return None, None, None, *results

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        application, level = ctx.application, ctx.application.batch
        for index, result in zip(application.live, ctx.saved_tensors):
            application.outputs[index] = batching.wrap(level, result)  # now with a history
        samples = [
            batching.wrap(level, tangent) if is_batch and tangent is not None else tangent
            for tangent, is_batch in zip(tangents[3:], ctx.batched)
        ]
        pushed = application._push(
            samples, application._seen_as_outputs(application.ctx._for_forward)
        )
        return tuple(None if each is None else batching.whole_of(level, each) for each in pushed)


def _saved_by(reference: weakref.ref[CallNode]) -> tuple[Any, ...]:
    call = reference()
    if call is None:
        raise RuntimeError("the saved tensors have been freed along with their graph")
    return call.saved_tensors()


def _is_followed(value: Any) -> bool:
    flags = value._spec.flags if isinstance(value, Tensor) else 0
    return bool((flags & GRAD and mode.grad_enabled) or flags & DUAL)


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
