"""Operators that move elements without changing them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends import backend_of
from nbgrad.backends.base import Launch
from nbgrad.core import formats, layout
from nbgrad.core.devices import device
from nbgrad.core.promotion import common_device, promote_types
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph.base import allocate, make, zero_tensor
from nbgrad.graph.batching import BatchLevel, as_batch
from nbgrad.graph.capture import opaque
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import copier, copy_into, copy_loop
from nbgrad.graph.instance import Instance, compile_loop
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.views import Unsqueeze

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


@pointwise(derivative=(None, lambda g: g), exact=["source"], numbers=["source"])
def copy(target: Any, source: Any) -> Any:
    return source


@pointwise(derivative=(None, lambda g: g), exact=["value"], numbers=["value"], may_repeat=True)
def fill(target: Any, value: Any) -> Any:
    return value


@pointwise(derivative=(None, lambda g: g), exact=["value"], name="identity")
def with_derivatives_of(value: Any, model: Any) -> Any:
    """The first operand's values, for a result whose derivatives are easier to have another way."""
    return value


class Transfer(Instance):
    """A copy to another device, by way of the host."""

    name = "ToCopy"

    def __init__(self, keys: tuple[Any, ...], where: device) -> None:
        self.keys, self.result = keys, keys[0].fresh(device=where)

    def launch(self) -> Launch:
        source, result = self.keys[0], self.result
        origin, destination = backend_of(source.device), backend_of(result.device)
        is_shared = origin.shares_host_memory and destination.shares_host_memory
        if result.device.type == "meta" and source.device.type != "meta":
            return lambda x: allocate(result)
        pack = (
            copier(source, source.fresh())
            if is_shared or source.flags or not source.dense
            else None
        )

        def move(x: Tensor) -> Tensor:
            values = origin.fetch(
                x._storage, x._offset if result.span else 0, result.span, result.dtype
            )
            return make(result, destination.upload(values, result.device))

        run = opaque("to", move, result)
        return (lambda x: run(pack(x))) if pack else run

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return g.to(self.keys[0].device)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return tangents[0].to(self.result.device)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        return operands[0].to(self.result.device)


class Flip(Instance):
    name = "Flip"

    def __init__(self, keys: tuple[Any, ...], dims: Any) -> None:
        self.keys, self.result = keys, keys[0].fresh()
        self.dims = layout.wrap_dims(dims, self.result.ndim)

    def launch(self) -> Launch:
        source = self.keys[0]
        loop = copy_loop(source, self.result)
        backwards = [-s if dim in self.dims else s for dim, s in enumerate(source.strides)]
        last = sum((n - 1) * -s for n, s in zip(source.shape, backwards) if s < 0)
        read = loop.operands[0]._replace(strides=tuple(backwards), offset=last)
        return compile_loop(loop._replace(operands=[read, *loop.operands[1:]]), 1, self.result)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return g.flip(self.dims)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return tangents[0].flip(self.dims)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        return operands[0].flip([dim + 1 for dim in self.dims if self.result.ndim])


class Cat(Instance):
    name = "Cat"
    reads_zero_tensors = True

    def __init__(self, keys: tuple[Any, ...], dim: Any) -> None:
        for position, key in enumerate(keys):
            if not isinstance(key, Spec):
                raise TypeError(f"expected Tensor as element {position}, but got {key.__name__}")
        self.keys = keys
        self.pieces = keys = self.as_pieces(keys, dim)
        for position, key in enumerate(keys):
            if key.ndim == 0:
                raise RuntimeError(
                    f"zero-dimensional tensor (at position {position}) cannot be concatenated"
                )
        # PyTorch lets a tensor of shape (0,) stand for nothing, beside tensors of any shape.
        joined = [key for key in keys if key.shape != (0,)]
        first = (joined or keys)[0]
        self.dim = dim = layout.wrap_dim(dim, first.ndim) if joined else 0
        others = layout.replaced(first.shape, dim)
        for position, key in enumerate(keys):
            if key.shape != (0,) and (
                key.ndim != first.ndim or layout.replaced(key.shape, dim) != others
            ):
                raise RuntimeError(
                    f"Sizes of tensors must match except in dimension {dim}. Expected a shape like "
                    f"{list(first.shape)} but got {list(key.shape)} for tensor number {position}."
                )
        lengths = (0 if key.shape == (0,) else key.shape[dim] for key in keys)
        self.starts = list(itertools.accumulate(lengths, initial=0))
        shape = layout.replaced(first.shape, dim, self.starts[-1])
        dtype = first.dtype
        for each in {key.dtype for key in keys}:
            dtype = promote_types(dtype, each)
        strides = formats.strides_in_format(shape, formats.shared_format(joined))
        self.result = spec_of(shape, strides, dtype, common_device(keys))

    def as_pieces(self, keys: tuple[Spec, ...], dim: Any) -> tuple[Spec, ...]:
        return keys

    def launch(self) -> Launch:
        result, step = self.result, self.result.strides[self.dim]
        filled = [position for position, piece in enumerate(self.pieces) if piece.numel]
        if not filled:
            return lambda *operands: allocate(result)
        places = {
            piece: result.viewed(piece.shape, result.strides)
            for piece in set(self.pieces)
            if piece.numel
        }
        first, *others = filled
        begin = compile_loop(copy_loop(self.pieces[first], places[self.pieces[first]]), 1, result)
        writers = {
            piece: copy_into(piece, places[piece]) for piece in {self.pieces[i] for i in others}
        }
        rest = [(i, self.starts[i] * step, writers[self.pieces[i]]) for i in others]

        def concatenate(*operands: Tensor) -> Tensor:
            out = begin(operands[first])
            for position, offset, write in rest:
                out._offset = offset
                write(out, operands[position])
            out._offset = 0
            return out

        return concatenate

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        if self.keys[index].shape == (0,):
            return g.new_zeros(0)
        return g.narrow(self.dim, self.starts[index], self.starts[index + 1] - self.starts[index])

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        filled = [zero_tensor(key) if t is None else t for t, key in zip(tangents, self.keys)]
        return self.primitive.call(filled, self.dim)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        is_joined = [piece.shape != (0,) or self.result.ndim == 1 for piece in self.pieces]
        joined = itertools.compress(zip(operands, batched), is_joined)
        whole = self.primitive.call([as_batch(level, *each) for each in joined], self.dim + 1)
        return whole.to(self.result.dtype)


class Stack(Cat):
    name = "Stack"

    def as_pieces(self, keys: tuple[Spec, ...], dim: Any) -> tuple[Spec, ...]:
        for position, key in enumerate(keys):
            if key.shape != keys[0].shape:
                raise RuntimeError(
                    f"stack expects each tensor to be equal size, but got {list(keys[0].shape)} at "
                    f"entry 0 and {list(key.shape)} at entry {position}"
                )
        unsqueezed = {key: Unsqueeze((key,), dim).result for key in set(keys)}
        return tuple(unsqueezed[key] for key in keys)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return g.select(self.dim, index)


transfer = Primitive("to", Transfer).on_tensor()
flip = Primitive("flip", Flip).on_tensor()
cat = Primitive("cat", Cat)
stack = Primitive("stack", Stack)
