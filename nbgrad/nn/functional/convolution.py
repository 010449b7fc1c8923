"""Convolutions, transposed convolutions, and the windows that they multiply."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import bool_
from nbgrad.core.formats import contiguous_format
from nbgrad.core.layout import as_int
from nbgrad.core.spec import Spec
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.graph.naming import named
from nbgrad.nn.functional.arguments import check_at_least, per_dim, window_count
from nbgrad.ops.joining import stack
from nbgrad.primitives.convolution import IMAGE, OUTPUT, Side, convolution
from nbgrad.primitives.padding import constant_pad

type Ints = tuple[int, ...]


def margins_of(padding: Any, kernel: Ints, stride: Ints, dilation: Ints) -> list[tuple[int, int]]:
    """The padding before and after each dimension, from ints, "valid" or "same"."""
    if not isinstance(padding, str):
        return [(each, each) for each in padding]
    if padding not in ("valid", "same"):
        raise RuntimeError(f"Invalid padding string {padding!r}: use 'valid' or 'same'")
    if padding == "same" and max(stride) > 1:
        raise RuntimeError("padding='same' is not supported for strided convolutions")
    totals = (step * (taps - 1) * (padding == "same") for taps, step in zip(kernel, dilation))
    return [(total // 2, total - total // 2) for total in totals]


def _check_operands(x: Spec, w: Spec, bias: Spec | None, rank: int, groups: int, role: int) -> None:
    if x.ndim - rank not in (1, 2) or w.ndim != rank + 2 or 0 in w.shape[2:]:
        raise RuntimeError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input and a {rank + 2}D "
            f"weight with at least one tap, but got sizes {list(x.shape)} and {list(w.shape)}"
        )
    if groups < 1 or w.shape[0] < groups or w.shape[0] % groups:
        raise RuntimeError(
            f"Given groups={groups}, expected that to be positive and to divide the weight at "
            f"dimension 0, but got weight of size {list(w.shape)}"
        )
    inputs, outputs = (w.shape[1] * groups, w.shape[0])[:: 1 if role == OUTPUT else -1]
    given = f"Given groups={groups}, weight of size {list(w.shape)}, expected"
    if x.shape[-rank - 1] != inputs:
        raise RuntimeError(
            f"{given} input{list(x.shape)} to have {inputs} channels, but got "
            f"{x.shape[-rank - 1]} channels instead"
        )
    if 0 in x.shape[-rank:] and 0 not in x.shape[:-rank]:
        raise RuntimeError(f"Only the batch or the channels may be empty, but got {list(x.shape)}")
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(
            f"{given} bias to be 1-dimensional with {outputs} elements, but got bias of size "
            f"{list(bias.shape)} instead"
        )
    for name, each in (("weight", w), ("bias", bias)):
        if each is not None and each.dtype is not x.dtype:
            raise RuntimeError(
                f"Input type ({x.dtype}) and {name} type ({each.dtype}) should be the same"
            )
    if x.dtype is bool_:
        raise NotImplementedError('"convolution" is not implemented for torch.bool')


@functools.lru_cache(maxsize=4096)
def _sides(
    x: Spec, w: Spec, bias: Spec | None, groups: int, stride: Ints, padding: Any, dilation: Ints,
    extra: Ints | None,
) -> tuple[Side, ...]:  # fmt: skip
    """With ``extra`` at the end of each dimension of the result, the convolution is transposed."""
    rank = len(stride)
    _check_operands(x, w, bias, rank, groups, OUTPUT if extra is None else IMAGE)
    check_at_least(1, stride=stride, dilation=dilation)
    margins = margins_of(padding, w.shape[2:], stride, dilation)
    check_at_least(0, padding=tuple(before for before, _ in margins), output_padding=extra or (0,))
    sides = []
    every = zip(x.shape[-rank:], w.shape[2:], stride, dilation, margins)
    for dim, (size, taps, step, gap, (before, after)) in enumerate(every):
        if extra is None:
            image, output = size, window_count(size + before + after, taps, step, gap)
        elif extra[dim] < max(step, gap):
            image = (size - 1) * step + gap * (taps - 1) + 1 - before - after + extra[dim]
            output = size
        else:
            raise RuntimeError(
                "output padding must be smaller than either stride or dilation, but got "
                f"{list(extra)}, {list(stride)} and {list(dilation)}"
            )
        if (output if extra is None else image) < 1:
            raise RuntimeError(
                f"Output size is too small: nothing is left of {list(x.shape[-rank:])} with kernel "
                f"size {list(w.shape[2:])}, dilation {list(dilation)} and padding {padding}"
            )
        sides.append(Side(image, taps, output, step, gap, before))
    return tuple(sides)


def _convolve(name: str, x: Tensor, w: Tensor, bias: Any, groups: Any, *settings: Any) -> Tensor:
    check_tensor(x, name)
    check_tensor(w, name, "weight")
    if bias is not None:
        check_tensor(bias, name, "bias")
    groups, spec = as_int(groups, "groups"), x._spec
    sides = _sides(spec, w._spec, None if bias is None else bias._spec, groups, *settings)
    if spec.ndim < w._spec.ndim:
        return _convolve(name, x.unsqueeze(0), w, bias, groups, *settings).squeeze(0)
    role, pair = (OUTPUT, (x, w)) if settings[-1] is None else (IMAGE, (w, x))
    if not spec.dtype.is_complex:
        return convolution.call(pair if bias is None else (*pair, bias), role, groups, sides)
    parts = itertools.product(*((each.real, each.imag) for each in pair))
    rr, ri, ir, ii = (convolution.call(each, role, groups, sides) for each in parts)
    result = rr - ii + (ri + ir) * 1j
    return result if bias is None else result + bias.view(-1, *[1] * len(sides))


def _plain(rank: int) -> Callable[..., Tensor]:
    name = f"conv{rank}d"

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        return _convolve(
            name, input, weight, bias, groups, per_dim(stride, rank, "stride"),
            padding if isinstance(padding, str) else per_dim(padding, rank, "padding"),
            per_dim(dilation, rank, "dilation"), None,
        )  # fmt: skip

    doc = """Slide a weight of shape (out, in / groups, *kernel) over ([batch,] in, *size).

    ``padding`` may also be "valid", or "same" to keep the size.
    """
    return named(conv, name, doc)


def _transposed(rank: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{rank}d"

    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        return _convolve(
            name, input, weight, bias, groups, per_dim(stride, rank, "stride"),
            per_dim(padding, rank, "padding"), per_dim(dilation, rank, "dilation"),
            per_dim(output_padding, rank, "output_padding"),
        )  # fmt: skip

    doc = """The gradient of a convolution's input, for a weight (in, out / groups, *kernel).

    ``output_padding`` chooses among the sizes that such an input could have had.
    """
    return named(conv_transpose, name, doc)


conv1d, conv2d, conv3d = map(_plain, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))


@fused("Im2Col")
def _unfold(x: Tensor, *, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    check_tensor(x, "unfold")
    check_at_least(1, kernel_size=kernel, dilation=dilation, stride=stride)
    check_at_least(0, padding=padding)
    if x.ndim not in (3, 4) or 0 in x.shape[-3:]:
        raise RuntimeError(
            f"Expected 3D or 4D (batch mode) tensor in which only the batch may be empty, but got "
            f"{list(x.shape)}"
        )
    extents = [gap * (taps - 1) + 1 for taps, gap in zip(kernel, dilation)]
    if any(padding):
        x = constant_pad.call((x, 0), tuple(zip(padding, padding)))
    if any(extent > size for extent, size in zip(extents, x.shape[-2:])):
        raise RuntimeError(
            f"unfold(): windows of size {extents} do not fit into a padded {list(x.shape[-2:])}"
        )
    if all(extent <= step for extent, step in zip(extents, stride)):
        windows = x.unfold(-2, extents[0], stride[0]).unfold(-2, extents[1], stride[1])
        blocks = windows[..., :: dilation[0], :: dilation[1]].movedim((-2, -1), (-4, -3))
        return blocks.clone(memory_format=contiguous_format).flatten(-2).flatten(-4, -2)
    # A slice for each tap, as the gradient of a view that overlaps itself is a scatter.
    rows, columns = (
        [slice(at, at + size - extent + 1, step) for at in range(0, extent, gap)]
        for size, extent, step, gap in zip(x.shape[-2:], extents, stride, dilation)
    )
    blocks = stack([x[..., row, column] for row in rows for column in columns], -3)
    return blocks.flatten(-2).flatten(-3, -2)


def unfold(
    input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    """Each window of an image as a column, in shape ([batch,] channels * taps, windows)."""
    return _unfold(
        input,
        kernel=per_dim(kernel_size, 2, "kernel_size"),
        dilation=per_dim(dilation, 2, "dilation"),
        padding=per_dim(padding, 2, "padding"),
        stride=per_dim(stride, 2, "stride"),
    )
