"""Surround a tensor with a constant, or crop it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Call, Launch
from nbgrad.core import formats
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph.batching import BatchLevel
from nbgrad.graph.capture import gated
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import convert, copy_loop
from nbgrad.graph.instance import Instance, compile_loop

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

type Margins = Sequence[
    tuple[int, int]
]  # before and after each of the last dimensions; negative crops


def padded_shape(source: Spec, margins: Margins) -> tuple[int, ...]:
    lead = source.ndim - len(margins)
    grown = (size + sum(each) for size, each in zip(source.shape[lead:], margins))
    return (*source.shape[:lead], *grown)


def in_format_of(models: Sequence[Spec], shape: tuple[int, ...], dtype: Any = None) -> Spec:
    """Channels-last if any of the models is, and otherwise contiguous."""
    found = {formats.shared_format([model]) for model in models} - {formats.contiguous_format}
    strides = formats.strides_in_format(shape, found.pop()) if found else None
    return spec_of(shape, strides, dtype or models[0].dtype, models[0].device)


def padder(source: Spec, margins: Margins, result: Spec) -> Launch:
    """A launch from a tensor and a number to the padded tensor."""
    margins = [*[(0, 0)] * (source.ndim - len(margins)), *margins]
    shape = tuple(max(n + min(a, 0) + min(b, 0), 0) for n, (a, b) in zip(source.shape, margins))
    loop = copy_loop(source.viewed(shape, source.strides), result.viewed(shape, result.strides))
    read, write = (
        operand._replace(
            offset=sum(max(sign * a, 0) * stride for (a, _), stride in zip(margins, spec.strides))
        )
        for operand, spec, sign in zip(loop.operands, (source, result), (-1, 1))
    )
    if shape == result.shape:
        return compile_loop(loop._replace(operands=[read, write]), 2, result)
    loop = loop._replace(operands=[read, write._replace(argument=1)])
    insert = gated(loop, Call(2, None, device=result.device))

    def pad(x: Tensor, value: Any) -> Tensor:
        out = convert(value, result)
        insert(x, out)
        return out

    return pad


class ConstantPad(Instance):
    """The operands are a tensor and a number."""

    name = "ConstantPadNd"

    def __init__(self, keys: tuple[Any, ...], margins: Margins) -> None:
        self.keys, self.margins, source = keys, margins, keys[0]
        for size, (before, after) in zip(source.shape[::-1], margins[::-1]):
            if size + min(before, 0) + min(after, 0) < 0:
                raise RuntimeError(
                    f"pad(): a dimension of size {size} cannot be cropped by {(before, after)}"
                )
        self.result = in_format_of([source], padded_shape(source, margins))

    def launch(self) -> Launch:
        return padder(self.keys[0], self.margins, self.result)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return constant_pad.call((g, 0), tuple((-a, -b) for a, b in self.margins))

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return constant_pad.call((tangents[0], 0), self.margins)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        return constant_pad.call(operands, self.margins)


constant_pad = Primitive("pad", ConstantPad)
