"""The largest or the mean of each window, for windows of a given size or of a given number."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import COMPLEX, bool_, int32
from nbgrad.core.layout import as_int, as_ints
from nbgrad.core.spec import Spec
from nbgrad.graph.base import check_tensor
from nbgrad.graph.naming import named
from nbgrad.nn.functional.arguments import check_at_least, per_dim, window_count
from nbgrad.ops.creation import arange, tensor
from nbgrad.primitives import stencils
from nbgrad.primitives.taps import Links, Taps, links_of, on_device, table_of, tap_count, transposed

type Ints = tuple[int, ...]
type Plan = Callable[[Tensor], Any]

MOST_COMPARED = 27  # elements of a window, in one kernel; more go one dimension at a time


def _sliding(size: int, length: int, taps: int, stride: int, before: int, dilation: int) -> Links:
    starts = np.arange(length)[:, None] * stride - before
    tap = np.maximum(-(starts // dilation), 0) + np.arange(min(taps, size))  # past the padding
    places = starts + tap * dilation
    return Links.of(places, (tap < taps) & (places < size))


def _spread_evenly(size: int, length: int) -> Links:
    ends = np.arange(length + 1) * size
    starts, stops = ends[:-1] // length, -(-ends[1:] // length)
    places = np.add.outer(starts, np.arange((stops - starts).max()))
    return Links.of(places, places < stops[:, None])


def _counts(windows: Taps, with_padding: bool) -> np.ndarray[Any, Any]:
    if not with_padding:
        return (table_of(windows).indices >= 0).sum(0)
    _, size, length, taps, stride, before, _ = windows
    return np.minimum(taps, size + 2 * before - np.arange(length) * stride)


def _averaged(size: int, length: int, windows: Taps, with_padding: bool, divisor: int) -> Links:
    outputs, inputs, _ = links_of(windows)
    counts = np.full(length, divisor) if divisor else _counts(windows, with_padding)
    return Links(outputs, inputs, 1 / counts[outputs])


def _is_tiling(windows: Taps) -> bool:
    """Whether the windows are of one size, and lie end to end over the whole dimension."""
    places = table_of(windows).indices.T.ravel()
    return np.array_equal(places, np.arange(windows[1]))


def _is_whole(every: tuple[Taps, ...]) -> bool:
    return all(taps[2] == 1 and _is_tiling(taps) for taps in every)


def _check_input(name: str, x: Spec, rank: int) -> None:
    if x.ndim - rank not in (1, 2) or 0 in x.shape[-rank - 1 :]:
        raise RuntimeError(
            f"{name}(): Expected {rank + 1}D or {rank + 2}D (batch mode) tensor in which only the "
            f"batch may be empty, but got {list(x.shape)}"
        )
    if x.dtype is bool_ or x.dtype.kind == COMPLEX:
        raise NotImplementedError(f'"{name}" is not implemented for {x.dtype}')


def _settings(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Ints, ...]:
    kernel = per_dim(kernel, rank, "kernel_size")
    stride = kernel if stride in (None, (), []) else per_dim(stride, rank, "stride")
    return kernel, stride, per_dim(padding, rank, "padding"), per_dim(dilation, rank, "dilation")


def _windows(name: str, x: Spec, settings: tuple[Ints, ...], ceil_mode: bool) -> tuple[Taps, ...]:
    kernel, stride, padding, dilation = settings
    check_at_least(1, kernel_size=kernel, stride=stride, dilation=dilation)
    check_at_least(0, pad=padding)
    _check_input(name, x, len(kernel))
    every = []
    for size, taps, step, before, gap in zip(x.shape[-len(kernel) :], *settings):
        if before > taps // 2:
            raise RuntimeError(
                f"pad should be at most half of kernel size, but got {padding} and {kernel}"
            )
        length = window_count(size + 2 * before + (step - 1) * ceil_mode, taps, step, gap)
        length -= (
            ceil_mode and (length - 1) * step >= size + before
        )  # it would start in the padding
        if length < 1:
            raise RuntimeError(
                f"{name}(): Output size is too small: nothing is left of {list(x.shape)} with "
                f"kernel size {kernel}, dilation {dilation} and padding {padding}"
            )
        every.append((_sliding, size, length, taps, step, before, gap))
    return tuple(every)


def _adaptive_windows(name: str, x: Spec, rank: int, lengths: Any) -> tuple[Taps, ...]:
    if isinstance(lengths, tuple) and x.ndim <= len(lengths) and rank > 1:
        raise ValueError(f"Input dimension should be at least {len(lengths) + 1}, but is {x.ndim}")
    _check_input(name, x, rank)
    lengths = lengths if isinstance(lengths, tuple) else (lengths,) * rank
    if len(lengths) != rank:
        raise RuntimeError(f"{name}(): output_size must be {rank} ints, but got {list(lengths)}")
    sizes = x.shape[-rank:]
    lengths = as_ints([size if n is None else n for size, n in zip(sizes, lengths)], "output_size")
    check_at_least(0, output_size=lengths)
    return tuple((_spread_evenly, size, length) for size, length in zip(sizes, lengths))


def _fits_a_kernel(every: tuple[Taps, ...]) -> bool:
    if any(taps[2] == 0 for taps in every):
        return True
    both_ways = every, map(transposed, every)
    return all(math.prod(map(tap_count, each)) <= MOST_COMPARED for each in both_ways)


def _largest_along(every: tuple[Taps, ...], with_indices: bool) -> Plan:
    """Pools along the first of these dimensions, in a tensor that is pooled along the others."""
    taps, dim, lengths = every[0], -len(every), [each[2] for each in every[1:]]
    if _fits_a_kernel((taps,)):
        pool = _largest((taps, *((_sliding, n, n, 1, 1, 0, 1) for n in lengths)), with_indices)
        if not with_indices:
            return lambda x: (pool(x), None)
        return lambda x: ((found := pool(x))[0], found[1] // math.prod(lengths))
    count, is_tiling, spread = tap_count(taps), _is_tiling(taps), [1] * len(lengths)
    has_empty = not _counts(taps, False).all()

    def along(x: Tensor) -> tuple[Tensor, Any]:
        entries = on_device((taps,), int32, x.device).view(count, -1).t()
        picks = entries.maximum(~entries).long()
        windows = x if is_tiling else x.index_select(dim, picks.flatten())
        best, won = windows.unflatten(dim, picks.shape).max(dim)
        if has_empty:
            best = best.masked_fill((entries[:, 0] < 0).view(-1, *spread), stencils.lowest(x.dtype))
        if not with_indices:
            return best, None
        outputs = arange(len(picks), device=x.device).view(-1, *spread)
        return best, picks[outputs, won]

    return along


def _largest(every: tuple[Taps, ...], with_indices: bool) -> Plan:
    rank = len(every)

    def at_once(x: Tensor) -> Any:
        best = stencils.max_pool.call((x,), every)
        return (best, stencils.winners.call((x,), every).long()) if with_indices else best

    def of_plane(x: Tensor) -> Any:
        found = [each.view(*each.shape, *[1] * rank) for each in x.flatten(-rank).max(-1)]
        return tuple(found) if with_indices else found[0]

    if _fits_a_kernel(every):
        return at_once
    if _is_whole(every):
        return of_plane
    # The last dimension goes first, so that the first of equals in memory wins.
    first, *others = (_largest_along(every[dim:], with_indices) for dim in range(-1, -rank - 1, -1))

    def by_dim(x: Tensor) -> Any:
        x, places = first(x)
        for done, step in enumerate(others, 1):
            x, rows = step(x)
            if with_indices:
                pitch = math.prod(taps[1] for taps in every[-done:])
                places = rows * pitch + places.gather(-done - 1, rows)
        return (x, places) if with_indices else x

    return by_dim


def _mean(x: Spec, every: tuple[Taps, ...], with_padding: bool, divisor: int | None) -> Plan:
    if not x.dtype.is_floating_point:
        counts = functools.reduce(np.multiply.outer, (_counts(t, with_padding) for t in every))
        return lambda x: (
            stencils.resample.call((x,), every)
            .div(divisor or tensor(counts, device=x.device), rounding_mode="trunc")
            .to(x.dtype)
        )
    lead = x.ndim - len(every)
    if _is_whole(every) and not divisor and all(_counts(t, with_padding) == t[1] for t in every):
        dims = tuple(range(lead, x.ndim))
        return lambda x: x.mean(dims, True)
    divisors = [divisor or 0, *[1 if divisor else 0] * (len(every) - 1)]
    weighted = tuple((_averaged, *t[1:3], t, with_padding, by) for t, by in zip(every, divisors))
    return lambda x: stencils.resample.call((x,), weighted)


@functools.lru_cache(maxsize=4096)
def _max_plan(name: str, x: Spec, settings: Any, ceil_mode: bool, with_indices: bool) -> Plan:
    return _largest(_windows(name, x, settings, ceil_mode), with_indices)


@functools.lru_cache(maxsize=4096)
def _mean_plan(
    name: str, x: Spec, settings: Any, ceil_mode: bool, with_padding: bool, divisor: int | None
) -> Plan:
    if divisor == 0:
        raise RuntimeError(f"{name}(): divisor must be not zero")
    return _mean(x, _windows(name, x, settings, ceil_mode), with_padding, divisor)


@functools.lru_cache(maxsize=4096)
def _adaptive_plan(name: str, x: Spec, rank: int, lengths: Any, with_indices: bool | None) -> Plan:
    every = _adaptive_windows(name, x, rank, lengths)
    if not x.dtype.is_floating_point:
        raise NotImplementedError(f'"{name}" is not implemented for {x.dtype}')
    return _mean(x, every, False, None) if with_indices is None else _largest(every, with_indices)


def _lengths(output_size: Any) -> Any:
    if not isinstance(output_size, (tuple, list)):
        return as_int(output_size, "output_size")
    return tuple([each if each is None else as_int(each, "output_size") for each in output_size])


def _max_pool(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    def max_pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        check_tensor(input, name)
        settings = _settings(rank, kernel_size, stride, padding, dilation)
        return _max_plan(name, input._spec, settings, bool(ceil_mode), bool(return_indices))(input)

    doc = """The largest element of each window, and perhaps its index in the flattened plane.

    With ``ceil_mode``, the last window may hang over the end.
    """
    return named(max_pool, name, doc)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"avg_pool{rank}d"

    def avg_pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        check_tensor(input, name)
        settings = _settings(rank, kernel_size, stride, padding, 1)
        divisor = None if divisor_override is None else as_int(divisor_override, "divisor_override")
        plan = _mean_plan(
            name, input._spec, settings, bool(ceil_mode), bool(count_include_pad), divisor
        )
        return plan(input)

    return named(avg_pool, name, "The mean of each window. Integers are rounded toward zero.")


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{rank}d"

    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        check_tensor(input, name)
        return _adaptive_plan(name, input._spec, rank, _lengths(output_size), bool(return_indices))(
            input
        )

    return named(pool, name, "The largest of each of so many windows. A None keeps that size.")


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"adaptive_avg_pool{rank}d"

    def pool(input: Tensor, output_size: Any) -> Tensor:
        check_tensor(input, name)
        return _adaptive_plan(name, input._spec, rank, _lengths(output_size), None)(input)

    return named(pool, name, "The mean of each of so many windows. A None keeps that size.")


_RANKS = 1, 2, 3
max_pool1d, max_pool2d, max_pool3d = map(_max_pool, _RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, _RANKS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, _RANKS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, _RANKS)
