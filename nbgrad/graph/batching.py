"""The tensors that `vmap` passes to a function.

Such a tensor has the spec of one sample. Its storage is a `Batch`, which holds an ordinary tensor
of all the samples. A view changes only the sample's spec. Any other primitive has a rule that
applies it to the whole batches at once.

Autograd runs on both sides. The samples' graph serves a gradient taken inside the `vmap`, and the
batches' graph serves one taken outside. Tangents go with the samples if their level was opened
inside the `vmap`, and with the batches otherwise.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core import layout
from nbgrad.core.dtypes import bool_
from nbgrad.core.spec import BATCHED, GRAD, READONLY, SPARSE, STALE, TRACKING, Spec, spec_of
from nbgrad.graph.base import AnyTensor, make, tick, zero_tensor
from nbgrad.graph.forward import primal_at
from nbgrad.graph.node import AccumulateGrad, attach, without_history
from nbgrad.graph.plans import refuse_sparse
from nbgrad.graph.regions import Region
from nbgrad.graph.widening import Batch, stacked

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class BatchLevel:
    """One call of `vmap`. Its depth is on the same clock as the levels of forward mode."""

    def __init__(self, size: int, randomness: str = "error") -> None:
        self.depth, self.size, self.randomness = tick(), size, randomness


class _Running(threading.local):
    def __init__(self) -> None:
        self.levels: list[BatchLevel] = []


running = _Running()


class SampleOrigin(AccumulateGrad):
    """Where the samples' graph ends. Whether it may be written is for the batch's graph to say."""

    __slots__ = ()


def wrap_result(level: BatchLevel, whole: Tensor, sample: Spec) -> Tensor:
    """A primitive's new result as a sample, with the strides that its meta rule promised."""
    if not layout.same_addresses(sample.shape, sample.strides, whole._spec.strides[1:]):
        whole = whole._copy_as(stacked(sample, level.size))
    return make(sample, Batch(level, whole, sample))


@functools.lru_cache(maxsize=256)
def _sample_of(whole: Spec) -> Spec | None:
    """None if elements share addresses, for then a view could not say which of them it means."""
    if whole.flags & SPARSE:
        refuse_sparse("vmap")
    if not layout.is_nested(whole.shape, whole.strides):
        return None
    flags = whole.flags & ~TRACKING | BATCHED
    return spec_of(whole.shape[1:], whole.strides[1:], whole.dtype, whole.device, flags)


def wrap(level: BatchLevel, whole: Tensor) -> Tensor:
    """A tensor as a sample of its first dimension."""
    spec = _sample_of(whole._spec)
    if spec is None:
        whole = whole.clone()
        whole._spec = whole._spec.with_flags(whole._spec.flags | READONLY)  # a write would be lost
        return wrap(level, whole)
    sample = make(spec, Batch(level, whole, spec))
    if whole.requires_grad:
        attach(sample, SampleOrigin(sample))
    return sample


def level_of(operand: Any) -> BatchLevel | None:
    is_batched = isinstance(operand, AnyTensor) and operand._spec.flags & BATCHED
    return operand._storage.level if is_batched else None


def innermost(operands: Sequence[Any]) -> BatchLevel | None:
    found = None
    for level in map(level_of, operands):
        if level is not None and (found is None or level.depth > found.depth):
            found = level
    return found


def unwrap(sample: Tensor, *, to_write: bool = False) -> Tensor:
    """All the samples, along a first dimension."""
    batch, spec = sample._storage, sample._spec
    whole = batch.whole
    if not to_write and whole._spec.flags & GRAD and not spec.flags & GRAD:
        whole = without_history(whole)
    if spec.untracked is batch.sample and not sample._offset:
        return whole
    _, view, start = Region.between(make(batch.sample, batch), sample)
    step = whole._spec.strides[0] * whole._spec.dtype.itemsize // view.dtype.itemsize
    return whole._restride(
        view.viewed((batch.level.size, *view.shape), (step, *view.strides)), start
    )


def unwrap_at(level: BatchLevel, operands: Sequence[Any]) -> tuple[list[Any], list[bool]]:
    """The operands as the code outside a level sees them, and which of them are batches."""
    batched = [level_of(operand) is level for operand in operands]
    return [unwrap(o) if b else primal_at(o, level) for o, b in zip(operands, batched)], batched


def as_batch(level: BatchLevel, operand: Tensor, is_batch: bool) -> Tensor:
    """An unwrapped operand with a first dimension, repeated along it if it had none."""
    return operand if is_batch else operand.expand(level.size, *operand._spec.shape)


def whole_of(level: BatchLevel, tensor: Tensor) -> Tensor:
    """What a tensor comes to over all the samples, whether or not it depends on them."""
    if tensor._spec.flags & STALE:
        tensor._refresh()
    (operand,), (is_batch,) = unwrap_at(level, [tensor])
    return as_batch(level, operand, is_batch)


def aligned(batch: Tensor, ndim: int) -> Tensor:
    """A batch whose samples have ``ndim`` dimensions, to broadcast as they would alone."""
    size, *shape = batch._spec.shape
    return batch if len(shape) == ndim else batch.view(size, *[1] * (ndim - len(shape)), *shape)


def levels_in(tensor: Any) -> list[BatchLevel]:
    levels = []
    while (level := level_of(tensor)) is not None:
        levels.append(level)
        tensor = tensor._storage.whole
    return levels


def fully_unwrapped(tensor: Tensor) -> Tensor:
    while level_of(tensor):
        tensor = unwrap(tensor)
    return tensor


def batched_like(tensor: Tensor, models: Sequence[Any]) -> Tensor:
    """The tensor, with a copy per sample of any level that only the models vary over."""
    for level in dict.fromkeys(level for model in models for level in levels_in(model)):
        if level not in levels_in(tensor):
            marker = wrap(level, zero_tensor(spec_of((level.size,), None, bool_, tensor.device)))
            tensor = tensor._copy_beside(marker, tensor._spec.with_flags(0))
    return tensor


def detached(sample: Tensor) -> Batch:
    """A sample's storage with no history or tangents on the batch's side."""
    return sample._storage._replace(whole=sample._storage.whole.detach())
