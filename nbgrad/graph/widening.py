"""A shortcut for `vmap`: run a sample's own loop with one more dimension.

It serves forward launches, fused pulls and fused pushes alike, whenever nothing outside the `vmap`
is differentiating. Otherwise the primitives' batching rules take over.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.backends.base import Launch
from nbgrad.core.layout import Shape
from nbgrad.core.spec import BATCHED, DUAL, GRAD, Spec, spec_of
from nbgrad.graph.base import make
from nbgrad.graph.modes import mode
from nbgrad.graph.plans import remember
from nbgrad.kernels.loop import RESULT, TENSOR, Operand

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor
    from nbgrad.graph.batching import BatchLevel


class Batch(NamedTuple):
    """The storage of a sample. ``whole`` has all samples, each laid out as ``sample``."""

    level: BatchLevel
    whole: Tensor
    sample: Spec

    @property
    def nbytes(self) -> int:
        return self.sample.span * self.sample.dtype.itemsize


def stacked(sample: Spec, size: int) -> Spec:
    """The spec of ``size`` samples, one after another."""
    shape, strides = (size, *sample.shape), (sample.span or 1, *sample.strides)
    return spec_of(shape, strides, sample.dtype, sample.device)


class Recipe(NamedTuple):
    """How a launch was made: by ``build(shape, operands, result)``."""

    build: Callable[[Shape, Sequence[Operand], Spec], Launch | None]
    shape: Shape
    operands: Sequence[Operand]
    result: Spec

    def widened(self, size: int, steps: Sequence[int]) -> Launch | None:
        """``steps`` are the bytes from one sample to the next, by argument."""
        result = stacked(self.result, size)

        def step(operand: Operand) -> int:
            if operand.argument == RESULT:
                return result.strides[0]
            return (
                steps[operand.argument] // operand.dtype.itemsize if operand.kind == TENSOR else 0
            )

        operands = [each._replace(strides=(step(each), *each.strides)) for each in self.operands]
        return self.build((size, *self.shape), operands, result)


recipes: weakref.WeakKeyDictionary[Launch, Recipe] = weakref.WeakKeyDictionary()


def _is_private(node: Any, level: BatchLevel) -> bool:
    """Whether a node is, or is a short chain from, an input of a transform inside the level."""
    for _ in range(3):
        if len(node.parents) != 1:
            break
        (node,) = node.parents
    return getattr(node, "is_stand_in", False) and node.sequence > level.depth


def over_samples(launch: Any) -> Launch | None:
    """The launch for arguments of which some are samples. It returns None where it cannot serve."""
    recipe = recipes.get(launch) if launch else None
    if recipe is None:
        return None
    sample = recipe.result.with_flags(recipe.result.flags | BATCHED)
    launches: dict[tuple[Any, ...], Any] = {}  # False where there is none

    def run(*arguments: Any) -> Tensor | None:
        level, arrays, wholes, tracked = None, [], [], []
        for argument in arguments:
            flags, whole = argument._spec.flags if hasattr(argument, "_spec") else 0, None
            if flags & BATCHED:
                own, whole, _ = argument._storage
                if (
                    whole._spec.flags
                    or whole._spec.device is not sample.device
                    or level not in (None, own)
                ):
                    return None
                level = own
                if argument._offset or whole._spec.dtype is not argument._spec.dtype:
                    scale = whole._spec.dtype.itemsize // argument._spec.dtype.itemsize
                    argument = make(
                        argument._spec, whole._storage, whole._offset * scale + argument._offset
                    )
                else:
                    argument = whole
            elif flags & (GRAD | DUAL):
                tracked.append(argument)
            arrays.append(argument)
            wholes.append(whole if whole is None else whole._spec)
        assert level is not None
        for shared in tracked:
            if shared._tangents and any(each.depth < level.depth for each in shared._tangents):
                return None
            if (
                shared._node is not None
                and mode.grad_enabled
                and not _is_private(shared._node, level)
            ):
                return None
        key = tuple(wholes)
        if (widened := launches.get(key)) is None:
            steps = [
                0 if spec is None else spec.strides[0] * spec.dtype.itemsize for spec in wholes
            ]
            widened = remember(launches, key, recipe.widened(level.size, steps) or False)
        return make(sample, Batch(level, widened(*arrays), sample)) if widened else None

    return run
