"""A convolution and its two gradients.

They are one sum of ``image * weight * output``, with one of the three left out to be the result.
So the gradients of each are the other two, and a transposed convolution is the image's gradient.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.backends.base import Call, Launch
from nbgrad.core import dtypes, layout
from nbgrad.core.promotion import common_device
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph.base import allocate, zero_tensor
from nbgrad.graph.batching import BatchLevel, as_batch
from nbgrad.graph.capture import gated
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import convert, copier, copy_into
from nbgrad.graph.families.windows import over_windows
from nbgrad.graph.forward import is_absent
from nbgrad.graph.instance import Instance
from nbgrad.kernels.loop import RESULT, TENSOR, Loop, Operand, copying
from nbgrad.primitives.padding import in_format_of, padded_shape, padder

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

IMAGE, WEIGHT, OUTPUT = range(3)
MOST_INTERLEAVED = 4  # the widest stride with which vectors are stored

type LoopDim = tuple[int, int, int, int]  # a size, then its strides in the image, weight and output


class Side(NamedTuple):
    """A dimension. Tap ``t`` of output ``o`` meets ``o * stride + t * dilation - before``."""

    image: int
    taps: int
    output: int
    stride: int
    dilation: int
    before: int


class _Phases(NamedTuple):
    """Neighbouring places within a stride, from ``first``, that neighbouring taps reach alike.

    Each occurs ``length`` times in the image. At the first of those, ``taps`` meet ``outputs``.
    """

    first: int
    number: int
    length: int
    taps: range
    outputs: range


def _phases(side: Side, apart: bool) -> Iterator[_Phases]:
    """Only the taps that reach a place are multiplied for it, and no zeros between the outputs."""
    reaching: dict[int, list[int]] = {}
    for tap in range(side.taps):
        reaching.setdefault((tap * side.dilation - side.before) % side.stride, []).append(tap)
    last = None
    for place in sorted(each for each in reaching if each < side.image):
        taps = reaching[place]
        step = taps[1] - taps[0] if len(taps) > 1 else 1
        top = (place + side.before - taps[0] * side.dilation) // side.stride
        back = max(step * side.dilation // side.stride, 1)
        new = _Phases(
            place, 1, len(range(place, side.image, side.stride)),
            range(taps[0], taps[-1] + 1, step), range(top, top - len(taps) * back, -back),
        )  # fmt: skip
        if (
            last
            and not apart
            and (last.length, last.outputs) == (new.length, new.outputs)
            and (place - last.first, taps[0] - last.taps[0]) == (last.number, last.number)
        ):
            last = last._replace(number=last.number + 1)
            continue
        if last:
            yield last
        last = new
    if last:
        yield last


def _prepared(source: Spec, margins: Sequence[tuple[int, int]], dtype: Any) -> tuple[Launch, Spec]:
    """A launch that makes a tensor dense, of that dtype, and padded with zeros; and its spec."""
    if source.dense and source.dtype is dtype and not source.flags and not any(map(any, margins)):
        return (lambda x: x), source
    result = in_format_of([source], padded_shape(source, margins), dtype)
    pad = padder(source, margins, result)
    return (lambda x: pad(x, 0)), result


class Convolution(Instance):
    """The operands are the two that are not the ``role``, in order, and then perhaps a bias."""

    name = "Convolution"

    def __init__(self, keys: tuple[Any, ...], role: int, groups: int, sides: Any) -> None:
        self.keys, self.role, self.groups = keys, role, groups
        self.sides = [Side(*side) for side in sides]
        self.roles = [each for each in (IMAGE, WEIGHT, OUTPUT) if each != role]
        common_device(keys)
        shapes = dict(zip(self.roles, (key.shape for key in keys)))
        self.samples = shapes[OUTPUT if role == IMAGE else IMAGE][0]
        outputs = shapes[OUTPUT][1] if role == WEIGHT else shapes[WEIGHT][0]
        inputs = shapes[IMAGE][1] // groups if role == WEIGHT else shapes[WEIGHT][1]
        self.channels = outputs // groups, inputs  # of each group
        leading = (self.samples, inputs * groups), (outputs, inputs), (self.samples, outputs)
        self.result = in_format_of(keys[:2], (*leading[role], *(s[role] for s in self.sides)))
        narrow = self.result.dtype
        is_small = narrow.kind == dtypes.INTEGER and narrow.itemsize < 4
        self.wide = dtypes.int32 if is_small else narrow.computed_as

    def _product(
        self, specs: Sequence[Spec], spatial: Sequence[LoopDim], offsets: Sequence[int] = (0, 0, 0)
    ) -> Launch:
        """``specs`` are of the image, the weight and the output."""
        (x, w, y), (outputs, inputs) = (spec.strides for spec in specs), self.channels
        shape, *strides = zip(
            (self.samples, x[0], 0, y[0]),
            (self.groups, x[1] * inputs, w[0] * outputs, y[1] * outputs),
            (outputs, 0, w[0], y[1]),
            (inputs, x[1], w[1], 0),
            *spatial,
        )
        operands = [
            Operand(TENSOR, argument, self.wide, strides[role], offsets[role])
            for role, argument in zip([*self.roles, self.role], (0, 1, RESULT))
        ]
        return over_windows(shape, operands, specs[self.role])

    def _from_image(self, total: Spec) -> Launch:
        margins = [
            (before, max((output - 1) * stride + (taps - 1) * dilation + 1 - image - before, 0))
            for image, taps, output, stride, dilation, before in self.sides
        ]
        pad, image = _prepared(self.keys[0], margins, self.wide)
        prepare, other = _prepared(self.keys[1], (), self.wide)
        specs = (image, other, total) if self.role == OUTPUT else (image, total, other)
        spatial = []
        for side, x, w, y in zip(self.sides, *(spec.strides[2:] for spec in specs)):
            spatial += [(side.output, x * side.stride, 0, y), (side.taps, x * side.dilation, w, 0)]
        multiply = self._product(specs, spatial)
        return lambda x, y: multiply(pad(x), prepare(y))

    def _to_image(self, total: Spec) -> Launch:
        *outer, last = self.sides
        phases = [list(_phases(side, apart=False)) for side in outer]
        phases.append(list(_phases(last, apart=last.stride <= MOST_INTERLEAVED)))
        margins = [
            (
                max([0, *(-each.outputs[-1] for each in own)]),
                max([0, *(each.outputs[0] + each.length - side.output for each in own)]),
            )
            for side, own in zip(self.sides, phases)
        ]
        pad, output = _prepared(self.keys[1], margins, self.wide)
        prepare, weight = _prepared(self.keys[0], (), self.wide)
        is_strided = any(side.stride > 1 for side in self.sides)
        if is_strided:  # some of the taps are no run in memory, so the channels have to be
            order = layout.strides_in_order(weight.shape, (1, 0, *range(weight.ndim - 1, 1, -1)))
            weight = spec_of(weight.shape, order, self.wide, weight.device)
            prepare = copier(self.keys[0], weight)
        parts = [
            self._part(total, weight, output, margins, each) for each in itertools.product(*phases)
        ]
        if not is_strided:
            ((multiply, _),) = parts
            return lambda w, y: multiply(prepare(w), pad(y))
        is_covered = all(
            sum(each.number * each.length for each in own) == side.image
            for side, own in zip(self.sides, phases)
        )

        def interleave(w: Tensor, y: Tensor) -> Tensor:
            w, y = prepare(w), pad(y)
            out = allocate(total) if is_covered else convert(0, total)
            for multiply, deliver in parts:
                deliver(multiply(w, y), out)
            return out

        return interleave

    def _part(
        self, total: Spec, weight: Spec, output: Spec, margins: Any, phases: Sequence[_Phases]
    ) -> tuple[Launch, Launch]:
        """Launches that work out some phases of the image, and put them in their places."""
        rank, part = len(phases), total
        shape = (*total.shape[:2], *(p.number for p in phases), *(p.length for p in phases))
        inner = [*range(len(shape) - 1, 1, -1)]
        is_last = total.strides[1] == 1
        strides = layout.strides_in_order(shape, [1, *inner, 0] if is_last else [*inner, 1, 0])
        if any(side.stride > 1 for side in self.sides):
            part = total.viewed(shape, strides)
        spatial, offsets = [], [0, 0, 0]
        for dim, (each, (before, _)) in enumerate(zip(phases, margins), 2):
            w, y = weight.strides[dim], output.strides[dim]
            spatial += [(each.number, strides[dim], w, 0), (each.length, strides[dim + rank], 0, y)]
            spatial.append((len(each.taps), 0, w * each.taps.step, y * each.outputs.step))
            offsets[WEIGHT] += each.taps[0] * w
            offsets[OUTPUT] += (each.outputs[0] + before) * y
        steps = [step * side.stride for step, side in zip(total.strides[2:], self.sides)]
        start = sum(step * each.first for step, each in zip(total.strides[2:], phases))
        operands = [
            Operand(TENSOR, 0, self.wide, strides),
            Operand(TENSOR, 1, self.wide, (*total.strides, *steps), start),
        ]
        deliver = gated(
            Loop(copying(self.wide), shape, operands), Call(2, None, device=total.device)
        )
        return self._product((part, weight, output), spatial, offsets), deliver

    def launch(self) -> Launch:
        result = self.result
        total = spec_of(result.shape, result.strides, self.wide, result.device)
        run = self._to_image(total) if self.role == IMAGE else self._from_image(total)
        if len(self.keys) > 2:
            bias, unbiased = self.keys[2], run
            spread = bias.viewed(result.shape, (0, *bias.strides, *[0] * len(self.sides)))
            add = copy_into(spread, total, adding=True)

            def run(first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
                out = unbiased(first, second)
                add(out, bias)
                return out

        if total is result:
            return run
        narrow = copier(total, result)
        return lambda *operands: narrow(run(*operands))

    def _call(self, role: int, pair: Sequence[Tensor], groups: int = 0) -> Tensor:
        return convolution.call(pair, role, groups or self.groups, self.parameters[2])

    def _per_channel(self, bias: Tensor) -> Tensor:
        return bias.view(*bias.shape, *[1] * len(self.sides))

    def saves(self, index: int) -> Sequence[int]:
        return (1 - index,) if index < 2 else ()

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        if index == 2:
            return g.sum((0, *range(2, g._spec.ndim)))
        other, is_first = saved[1 - index], self.role < self.roles[1 - index]
        return self._call(self.roles[index], (g, other) if is_first else (other, g))

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        pairs = (tangents[0], operands[1]), (operands[0], tangents[1])
        terms = [
            self._call(self.role, pair) for t, pair in zip(tangents, pairs) if not is_absent(t)
        ]
        terms += [self._per_channel(each) for each in tangents[2:] if not is_absent(each)]
        if not terms:
            return zero_tensor(out._spec.form)
        return functools.reduce(operator.add, terms).expand(out.shape)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        """More samples if they share the weight, and otherwise more groups."""
        shape, roles = self.result.shape, self.roles
        wholes = [as_batch(level, *each) for each in zip(operands, batched)]
        if WEIGHT in roles and not batched[roles.index(WEIGHT)]:
            pair = [
                x if role == WEIGHT else whole.flatten(0, 1)
                for role, x, whole in zip(roles, operands, wholes)
            ]
            result = self._call(self.role, pair).view(level.size, *shape)
        else:
            dims = [int(role != WEIGHT) for role in (*roles, self.role)]  # that the groups divide
            pair = [x.transpose(0, dim).flatten(dim, dim + 1) for x, dim in zip(wholes, dims[:2])]
            result, dim = self._call(self.role, pair, self.groups * level.size), dims[2]
            result = result.unflatten(dim, (level.size, shape[dim])).transpose(0, dim)
        return result + self._per_channel(wholes[2].unsqueeze(1)) if wholes[2:] else result


convolution = Primitive("convolution", Convolution)
