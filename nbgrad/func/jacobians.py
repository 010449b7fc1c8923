"""Whole Jacobians and Hessians, as directional derivatives batched over a basis."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.func import trees
from nbgrad.func.derivatives import Tape, jvp, partially_applied
from nbgrad.func.vectorise import vmap
from nbgrad.graph.regions import overlaps_itself
from nbgrad.ops.creation import zeros
from nbgrad.ops.joining import cat


def _check_real(tensors: Sequence[Tensor], name: str) -> None:
    for tensor in tensors:
        if tensor.dtype.is_complex:
            raise RuntimeError(
                f"{name}: Expected all inputs and outputs to be real but got {tensor.dtype}"
            )


def _basis(like: Tensor, start: int, count: int) -> Tensor:
    """``count`` tensors of one shape, which from ``start`` on are its unit vectors."""
    size = like._spec.numel
    rows = zeros((count, size), dtype=like.dtype, device=like.device)
    rows.diagonal(-start).fill_(1)
    return rows.view(count, *like.shape)


def _block(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Rows that are alike may have come as one broadcast, but a Jacobian must be safe to write."""
    return (values.clone() if overlaps_itself(values._spec) else values).reshape(shape)


def jacrev(
    func: Callable[..., Any],
    argnums: Any = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that gives the Jacobian by reverse mode, which suits few outputs.

    Each block has an output's shape followed by an input's. ``chunk_size`` limits the rows that are
    computed at once.
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(
            f"jacrev: chunk_size should be None or greater than 0, but got {chunk_size}"
        )

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, chosen = partially_applied(func, argnums, args, kwargs)
        tape = Tape(partial, (chosen,), has_aux, "jacrev")
        result = reverse_jacobian(tape, chunk_size)
        return (result, tape.aux) if has_aux else result

    return jacobian


def reverse_jacobian(tape: Tape, chunk_size: int | None) -> Any:
    """The Jacobian of a tape with one primal. A ``chunk_size`` of 1 does without `vmap`."""
    _check_real([*tape.inputs, *tape.outputs], "jacrev")

    def blocks(output: Tensor) -> Any:
        def row(seed: Tensor) -> Any:
            return tape.pull([output], [seed], retain=True)[0]

        def rows(seeds: Tensor) -> list[Tensor]:
            if chunk_size == 1 and len(seeds):
                return [each.unsqueeze(0) for each in trees.leaves(row(seeds[0]))]
            return trees.leaves(vmap(row)(seeds))

        size, step = output.numel(), chunk_size or output.numel() or 1
        starts = range(0, size or 1, step)
        chunks = [rows(_basis(output, -start, min(step, size - start))) for start in starts]
        joined = [each[0] if len(each) == 1 else cat(each) for each in zip(*chunks)]
        shaped = [_block(each, (*output.shape, *each.shape[1:])) for each in joined]
        return trees.refilled(tape.primals[0], shaped)

    return trees.refilled(tape.output, map(blocks, tape.outputs))


def jacfwd(
    func: Callable[..., Any], argnums: Any = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Callable[..., Any]:
    """A function that gives the Jacobian by forward mode, which suits few inputs."""

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, chosen = partially_applied(func, argnums, args, kwargs)
        inputs = trees.tensors(chosen, "jacfwd: each input")
        _check_real(inputs, "jacfwd")
        sizes = [each.numel() for each in inputs]
        starts = itertools.accumulate(sizes, initial=0)
        bases = [_basis(each, start, sum(sizes)) for each, start in zip(inputs, starts)]

        def column(*tangents: Tensor) -> Any:
            return jvp(partial, (chosen,), (trees.refilled(chosen, tangents),), has_aux=has_aux)[1:]

        def blocks(columns: Tensor) -> Any:
            _check_real([columns], "jacfwd")
            pieces = columns.split(sizes, -1) if len(sizes) > 1 else [columns]
            shaped = (
                _block(piece, (*piece.shape[:-1], *x.shape)) for piece, x in zip(pieces, inputs)
            )
            return trees.refilled(chosen, shaped)

        columns, *aux = vmap(column, out_dims=-1, randomness=randomness)(*bases)
        result = trees.mapped(blocks, columns)
        return (result, trees.mapped(lambda each: each[..., 0], aux[0])) if has_aux else result

    return jacobian


def hessian(func: Callable[..., Any], argnums: Any = 0) -> Callable[..., Any]:
    """A function that gives the second derivatives, by forward mode over reverse."""
    return jacfwd(jacrev(func, argnums), argnums)
