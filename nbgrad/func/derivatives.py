"""Gradients and directional derivatives of functions.

Reverse mode needs no levels in order to nest. An inner pass records its own work exactly when the
graph also reaches leaves that it did not make, for then someone outside may differentiate it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import DUAL, GRAD
from nbgrad.func import trees
from nbgrad.graph import batching, forward
from nbgrad.graph.base import alias, ordinary
from nbgrad.graph.engine import nodes_under
from nbgrad.graph.modes import differentiating, mode
from nbgrad.graph.mutation import refreshed
from nbgrad.graph.node import AccumulateGrad, Node, attach
from nbgrad.ops.creation import zeros_like
from nbgrad.ops.gradients import differentiate, make_dual_at


def positions(argnums: Any, count: int) -> tuple[int, ...]:
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or not all(type(n) is int and -count <= n < count for n in numbers):
        raise RuntimeError(
            f"argnums must name some of the {count} positional arguments, but is {argnums!r}"
        )
    wrapped = tuple(number % count for number in numbers)
    if len(set(wrapped)) != len(wrapped):
        raise RuntimeError(f"argnums elements must be unique, but got {argnums!r}")
    return wrapped


def partially_applied(
    func: Callable[..., Any], argnums: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[[Any], Any], Any]:
    """The function as one of just the chosen arguments, taken together, and their values."""
    chosen, is_single = positions(argnums, len(args)), not isinstance(argnums, tuple)

    def partial(values: Any) -> Any:
        replaced = dict(zip(chosen, [values] if is_single else values))
        return func(*[replaced.get(index, arg) for index, arg in enumerate(args)], **kwargs)

    return partial, args[chosen[0]] if is_single else tuple(args[index] for index in chosen)


def split_aux(result: Any, has_aux: bool, name: str) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError(
            f"{name}: with has_aux=True, the function must return a tuple (output, aux)"
        )
    return result[0], result[1]


def _histories(tensor: Tensor) -> Iterator[Node]:
    """The nodes of a tensor, of its tangents, and of the batch that it is a sample of."""
    if refreshed(tensor)._node is not None:
        yield tensor._node  # type: ignore[misc]
    for tangent in (tensor._tangents or {}).values():
        yield from _histories(tangent)
    if batching.level_of(tensor):
        yield from _histories(tensor._storage.whole)


def _without_history(value: Any) -> Any:
    """A tensor with its tangents, but out of the graph. Anything else is left alone."""
    if not isinstance(value, Tensor) or next(_histories(value), None) is None:
        return value
    bare = alias(value, value._spec.untracked)
    for level, tangent in (value._tangents or {}).items():
        forward.set_tangent(bare, level, _without_history(tangent))
    return bare


def _watched(tensor: Tensor) -> Tensor:
    """A stand-in with a node of its own, so that only uses through it count."""
    if tensor.dtype.kind < FLOATING:
        raise RuntimeError(
            f"can only differentiate floating point or complex tensors, got {tensor.dtype}"
        )
    if refreshed(tensor)._spec.flags & (GRAD | DUAL):
        stand_in = tensor[...].requires_grad_()
        stand_in._base = None
        vars(stand_in)["_acts_as_leaf"] = (
            True  # a write would change the caller's tensor unrecorded
        )
        return stand_in
    stand_in = tensor.detach() if type(tensor) is not Tensor else alias(tensor, tensor._spec)
    node = AccumulateGrad(stand_in)
    node.is_stand_in = True
    attach(stand_in, node)
    return stand_in


class Tape:
    """One recorded run of a function."""

    def __init__(self, func: Callable[..., Any], primals: Sequence[Any], has_aux: bool, name: str):
        self.primals = primals

        def record() -> Any:
            self.inputs = [_watched(each) for each in trees.tensors(primals, f"{name}: each input")]
            self.nodes = [each._node for each in self.inputs]
            return func(*trees.refilled(primals, self.inputs))

        result = differentiating(True, mode.forward_enabled, record)
        output, aux = split_aux(result, has_aux, name)
        self.outputs = trees.tensors(output, f"{name}: the output")
        self.is_nested = False
        if mode.grad_enabled:
            seen = [each for each in trees.leaves(result) if isinstance(each, Tensor)]
            reached = nodes_under([node for each in seen for node in _histories(each)])
            self.is_nested = not {node for node in reached if not node.parents} <= set(self.nodes)
        self.output, self.aux = (
            (output, aux) if self.is_nested else trees.mapped(_without_history, (output, aux))
        )

    def runs_users_code(self) -> bool:
        """Whether the backward pass has hooks or custom Functions, which may not suit `vmap`."""
        nodes = nodes_under([node for each in self.outputs for node in _histories(each)])
        return any(node.hooks is not None or node.is_custom for node in nodes)

    def pull(
        self,
        outputs: Sequence[Tensor],
        cotangents: Sequence[Any],
        retain: bool,
        create_graph: bool | None = None,
    ) -> Any:
        """The gradients, in the structure of the primals."""
        pairs = [pair for pair in zip(outputs, cotangents) if pair[0]._spec.flags & GRAD]
        if create_graph is None:
            is_tracked = any(any(_histories(each)) for each in cotangents if each is not None)
            create_graph = mode.grad_enabled and (self.is_nested or is_tracked)
        found: dict[Any, Tensor] = {}
        if pairs:
            live, seeds = zip(*pairs)
            inputs, retain = tuple(self.inputs), retain or self.is_nested
            found = differentiate(live, seeds, inputs, retain, create_graph, accumulate=False).found
        filled = [
            found[at] if at in found else zeros_like(x) for x, at in zip(self.inputs, self.nodes)
        ]
        return trees.refilled(self.primals, filled)


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """``func(*primals)``, and a function from its cotangents to the primals' gradients."""
    tape = Tape(func, primals, has_aux, "vjp")

    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        try:
            seeds = trees.matched(tape.output, cotangents, "vjp: the cotangent")
        except ValueError as error:
            raise RuntimeError(*error.args) from None
        return tape.pull(
            tape.outputs, trees.tensors(seeds, "vjp: the cotangent"), retain_graph, create_graph
        )

    return (tape.output, pull, tape.aux) if has_aux else (tape.output, pull)


def grad_and_value(
    func: Callable[..., Any], argnums: Any = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives `grad`'s gradient, and then what ``func`` returned."""

    @functools.wraps(func, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        partial, chosen = partially_applied(func, argnums, args, kwargs)
        tape = Tape(partial, (chosen,), has_aux, "grad")
        if not isinstance(tape.output, Tensor) or tape.output.ndim:
            shapes = trees.mapped(lambda each: list(each.shape), tape.output)
            raise RuntimeError(
                f"grad: the function must return a scalar Tensor, but got shape {shapes}"
            )
        (gradient,) = tape.pull(tape.outputs, [None], retain=False)
        return gradient, (tape.output, tape.aux) if has_aux else tape.output

    return differentiated


def grad(func: Callable[..., Any], argnums: Any = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of a scalar one, for the arguments at ``argnums``.

    With ``has_aux``, ``func`` returns a pair, whose second item is passed on after the gradient.

    >>> nbgrad.func.grad(nbgrad.func.grad(lambda x: x**3))(nbgrad.tensor(2.0))
    tensor(12.)
    """
    with_value = grad_and_value(func, argnums, has_aux)

    @functools.wraps(func, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        gradient, value = with_value(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return differentiated


def jvp(
    func: Callable[..., Any],
    primals: Any,
    tangents: Any,
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """``func(*primals)`` and its derivative along ``tangents``, in one forward pass.

    With ``strict``, an output that does not depend on the primals raises, where it would get zeros.
    """
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp: primals must be a tuple, but got {type(primals).__name__}")
    try:
        directions = trees.tensors(
            trees.matched(primals, tangents, "jvp: tangents"), "jvp: each tangent"
        )
    except ValueError as error:
        raise RuntimeError(*error.args) from None
    level = forward.Level()

    def tangent_of(output: Tensor) -> Tensor:
        tangent = forward.tangent_at(refreshed(output), level)
        if tangent is None and strict:
            raise RuntimeError(
                "jvp: with strict=True, an output must not be independent of the inputs"
            )
        return zeros_like(output) if tangent is None else ordinary(refreshed(tangent))

    def push() -> Any:
        points = trees.tensors(primals, "jvp: each primal")
        duals = [make_dual_at(level, *pair) for pair in zip(points, directions)]
        output, aux = split_aux(func(*trees.refilled(primals, duals)), has_aux, "jvp")
        trees.tensors(output, "jvp: the output")
        results = output, trees.mapped(tangent_of, output)
        return (*results, aux) if has_aux else results

    try:
        return differentiating(mode.grad_enabled, True, push)
    finally:
        level.close()
