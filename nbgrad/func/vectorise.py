"""`vmap`. `graph.batching` describes how it works."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.layout import as_int
from nbgrad.func import trees
from nbgrad.graph import batching
from nbgrad.ops.generator import bookmark
from nbgrad.ops.joining import cat

_RANDOMNESS = ("error", "same", "different")


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Turn a function of one sample into a function of a batch, which runs it once for all.

    ``in_dims`` says which dimension of each argument is the batch, or None for an argument that the
    samples share. ``out_dims`` says where the batch goes in each result. Keyword arguments are
    shared. ``randomness`` is "error", "same" or "different". ``chunk_size`` limits how many samples
    run at once, to save memory.

    >>> nbgrad.func.vmap(nbgrad.dot)(nbgrad.ones(2, 3), nbgrad.ones(2, 3))
    tensor([3., 3.])
    """
    if randomness not in _RANDOMNESS:
        raise RuntimeError(f"vmap: randomness must be one of {_RANDOMNESS}, but got {randomness!r}")
    if chunk_size is not None and as_int(chunk_size, "chunk_size") < 1:
        raise ValueError(f"vmap: chunk_size should be None or greater than 0, but got {chunk_size}")

    @functools.wraps(func, updated=())
    def batched(*args: Any, **kwargs: Any) -> Any:
        given = trees.leaves(args)
        dims = trees.matched(args, in_dims, "vmap: in_dims", may_stop_short=True)
        batches = {i: _batch_first(given[i], dim) for i, dim in enumerate(dims) if dim is not None}
        sizes = [batch.shape[0] for batch in batches.values()]
        if len(set(sizes)) != 1:
            raise ValueError(
                "vmap: expected at least one batched Tensor, and all of one batch size, "
                f"but got sizes {sizes}"
            )
        size, chunks = sizes[0], []
        step = chunk_size or size or 1
        rewind = bookmark() if randomness == "same" and step < size else None
        for start in range(0, size or 1, step):
            if rewind is not None:
                rewind()
            level = batching.BatchLevel(min(step, size - start), randomness)
            samples = list(given)
            for i, batch in batches.items():
                samples[i] = batching.wrap(
                    level, batch if step >= size else batch[start : start + step]
                )
            outer = batching.running.levels
            try:
                batching.running.levels = [*outer, level]
                result = func(*trees.refilled(args, samples), **kwargs)
            finally:
                batching.running.levels = outer
            places = _places(result, out_dims)
            chunks.append([_unwrapped(level, *each) for each in zip(trees.leaves(result), places)])
        return trees.refilled(result, map(_joined, zip(*chunks), places))

    return batched


def _batch_first(argument: Any, dim: Any) -> Tensor:
    if type(dim) is not int or not isinstance(argument, Tensor):
        raise ValueError(
            f"vmap: got in_dim={dim!r} for an input of type {type(argument).__name__}. It "
            "must be an int for a Tensor, or None for anything that is not batched."
        )
    if not -argument.ndim <= dim < argument.ndim:
        raise ValueError(f"vmap: got in_dim={dim} for a Tensor with {argument.ndim} dimensions")
    return argument.movedim(dim, 0) if dim else argument


def _places(result: Any, out_dims: Any) -> list[Any]:
    if isinstance(result, Tensor) and isinstance(out_dims, tuple):
        result = (result,)
    return trees.matched(result, out_dims, "vmap: out_dims", may_stop_short=True)


def _unwrapped(level: batching.BatchLevel, result: Any, dim: int | None) -> Any:
    if dim is None:
        if batching.level_of(result) is level:
            raise ValueError(
                "vmap: out_dim is None for a result that differs from sample to sample"
            )
        return result
    if not isinstance(result, Tensor):
        raise ValueError(
            f"vmap: the function must return Tensors, but returned {type(result).__name__}. Give "
            "out_dims=None for anything else."
        )
    return batching.whole_of(level, result)


def _joined(chunks: Sequence[Any], dim: int | None) -> Any:
    if dim is None:
        return chunks[0]
    whole = chunks[0] if len(chunks) == 1 else cat(chunks)
    return whole if type(dim) is int and dim == 0 else whole.movedim(0, dim)
