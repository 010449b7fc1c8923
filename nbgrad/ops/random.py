"""Random tensors.

Each function takes a ``generator``, and the factories take `creation`'s keywords.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.core import dtypes, layout
from nbgrad.core.dtypes import FLOATING, INTEGER, bool_, float64, int64
from nbgrad.core.layout import as_int, as_ints
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph import batching
from nbgrad.graph.base import AnyTensor, check_tensor, zero_tensor
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import check_history_is_writable, check_writable, refreshed
from nbgrad.graph.out import deliver
from nbgrad.graph.widening import stacked
from nbgrad.ops.creation import Maker, finish, finish_like, shape_argument
from nbgrad.ops.generator import Generator, next_stream, return_stream
from nbgrad.ops.scalars import as_real, check_fits
from nbgrad.primitives import generated
from nbgrad.primitives.define import Operator, pointwise
from nbgrad.primitives.logic import where
from nbgrad.primitives.ordering import rank_rows
from nbgrad.primitives.rows import argsort_rows

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

MOST_CATEGORIES = 2**24  # PyTorch's limit for multinomial


def _draw(
    distribution: Operator, spec: Spec, generator: Generator | None, *parameters: Any
) -> Tensor:
    varying = []
    for level in batching.running.levels:
        if level.randomness == "error":
            raise RuntimeError(
                "vmap: called random operation while in randomness error mode. Pass randomness="
                "'different' or 'same' to vmap, or draw the numbers outside it."
            )
        varying += [level] if level.randomness == "different" else []
    for level in reversed(varying):
        spec = stacked(spec, level.size)
    stream = next_stream(generator, spec.device)
    if mode.recorder is not None:
        stream = mode.recorder.draw(stream, next_stream, return_stream, generator, spec.device)
    sample = distribution.primitive.call((*stream, *parameters), spec)
    for level in varying:
        sample = batching.wrap(level, sample)
    return sample


def _refill(self: Tensor, maker: Maker) -> Tensor:
    check_writable(self._spec)
    check_history_is_writable(refreshed(self))
    return self.copy_(maker(self._spec.fresh()))


def _check_inexact(spec: Spec, name: str) -> None:
    if spec.dtype.kind < FLOATING:
        raise NotImplementedError(f'"{name}" is not implemented for {spec.dtype}: use randint')


def _uniform(generator: Generator | None, low: Any = 0.0, high: Any = 1.0) -> Maker:
    low, high = float(as_real(low, "from")), float(as_real(high, "to"))
    if not (low <= high and math.isfinite(high - low)):
        raise RuntimeError(
            f"uniform_ expects to return a [from, to) range, but found from={low} and to={high}"
        )

    def make(spec: Spec) -> Tensor:
        _check_inexact(spec, "uniform")
        check_fits(max(-low, high, high - low), spec.dtype)
        return _draw(generated.uniform, spec, generator, low, high)

    return make


def _normal(generator: Generator | None, mean: Any = 0.0, std: Any = 1.0) -> Maker:
    mean, std = float(as_real(mean, "mean")), float(as_real(std, "std"))
    if not std >= 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std}")

    def make(spec: Spec) -> Tensor:
        _check_inexact(spec, "normal")
        return _draw(generated.normal, spec, generator, mean, std)

    return make


def _integers(generator: Generator | None, low: Any, high: Any) -> Maker:
    low, high = as_int(low, "low"), as_int(high, "high")
    if low >= high:
        raise RuntimeError(
            f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}"
        )

    def make(spec: Spec) -> Tensor:
        least, most = _whole_numbers(spec.dtype)
        if low < least or high - 1 > most:
            raise RuntimeError(f"the range [{low}, {high}) is out of bounds for {spec.dtype}")
        return _draw(generated.integers, spec, generator, low, (high - low + 2**63) % 2**64 - 2**63)

    return make


@functools.cache
def _whole_numbers(dtype: dtypes.dtype) -> tuple[int, int]:
    """The range in which a dtype holds every integer."""
    if dtype.kind == INTEGER:
        return dtypes.iinfo(dtype).min, dtypes.iinfo(dtype).max
    most = 1 if dtype is bool_ else int(2 / dtypes.finfo(dtype).eps)
    return 0 if dtype is bool_ else -most, most


def rand(
    *sizes: Any, size: Any = None, generator: Generator | None = None, **options: Any
) -> Tensor:
    """Numbers that are uniform on [0, 1)."""
    return finish(_uniform(generator), shape_argument(sizes, size, "rand"), **options)


def randn(
    *sizes: Any, size: Any = None, generator: Generator | None = None, **options: Any
) -> Tensor:
    """Numbers from the standard normal distribution."""
    return finish(_normal(generator), shape_argument(sizes, size, "randn"), **options)


def _low_and_high(args: tuple[Any, ...], low: Any, high: Any, name: str) -> tuple[Any, Any]:
    bounds = [*args, *(bound for bound in (low, high) if bound is not None)]
    if len(bounds) not in (1, 2) or (low is not None and high is None):
        raise TypeError(f"{name}() takes high, or low and high")
    return bounds[0] if len(bounds) == 2 else 0, bounds[-1]


def randint(
    *args: Any,
    low: Any = None,
    high: Any = None,
    size: Any = None,
    generator: Generator | None = None,
    **options: Any,
) -> Tensor:
    """``randint([low,] high, size)``: integers that are uniform on [low, high)."""
    if size is None:
        if not args or not isinstance(args[-1], (tuple, list)):
            raise TypeError("randint() needs a size, as a tuple of ints")
        args, size = args[:-1], args[-1]
    maker = _integers(generator, *_low_and_high(args, low, high, "randint"))
    return finish(maker, as_ints(size, "size"), int64, **options)


def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Any) -> Tensor:
    """`rand`, with the shape, dtype and device of ``input``."""
    return finish_like(_uniform(generator), "rand_like", input, **options)


def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Any) -> Tensor:
    """`randn`, with the shape, dtype and device of ``input``."""
    return finish_like(_normal(generator), "randn_like", input, **options)


def randint_like(
    input: Tensor,
    *args: Any,
    low: Any = None,
    high: Any = None,
    generator: Generator | None = None,
    **options: Any,
) -> Tensor:
    """`randint`, with the shape, dtype and device of ``input``."""
    maker = _integers(generator, *_low_and_high(args, low, high, "randint_like"))
    return finish_like(maker, "randint_like", input, **options)


def randperm(n: int, *, generator: Generator | None = None, **options: Any) -> Tensor:
    """The integers below ``n``, in random order."""

    def make(spec: Spec) -> Tensor:
        if spec.numel - 1 > _whole_numbers(spec.dtype)[1]:
            raise RuntimeError(
                f"n cannot be {n} for {spec.dtype}, which does not hold every integer below it"
            )
        keys = _draw(
            generated.integers, spec_of((1, spec.numel), None, int64, spec.device), generator, 0, 0
        )
        return rank_rows(keys, False, 0, spec.numel).view(-1).to(spec.dtype)

    return finish(make, (as_int(n, "n"),), int64, **options)


def uniform_(
    self: Tensor,
    from_: Any = 0.0,
    to: Any = 1.0,
    *,
    generator: Generator | None = None,
    **named: Any,
) -> Tensor:
    """Fill with numbers that are uniform on [from, to)."""
    if named.keys() - {"from"}:
        raise TypeError(f"uniform_() got unexpected keyword arguments {sorted(named)}")
    return _refill(self, _uniform(generator, named.get("from", from_), to))


def normal_(
    self: Tensor, mean: Any = 0.0, std: Any = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with numbers from a normal distribution."""
    return _refill(self, _normal(generator, mean, std))


def random_(
    self: Tensor, *bounds: Any, to: Any = None, generator: Generator | None = None
) -> Tensor:
    """``random_([from,] to)``: fill with uniform integers, by default any that are not negative."""
    if to is None and not bounds:
        to = _whole_numbers(self.dtype)[1] + 1
    return _refill(self, _integers(generator, *_low_and_high(bounds, None, to, "random_")))


def _holds(condition: Tensor) -> bool:
    """Whether a check on values passes. With no values, as on the meta device, it cannot fail."""
    return condition.is_meta or batching.fully_unwrapped(condition).all().item()


def normal(
    mean: Any,
    std: Any = 1.0,
    size: Any = None,
    *,
    generator: Generator | None = None,
    **options: Any,
) -> Tensor:
    """Normal numbers, each with its own ``mean`` and ``std`` if those are tensors.

    No gradient flows.
    """
    tensors = [each for each in (mean, std) if isinstance(each, AnyTensor)]
    if not tensors:
        return finish(_normal(generator, mean, std), shape_argument((), size, "normal"), **options)
    if size is not None or options.keys() - {"out"}:
        raise TypeError("normal() takes its size, dtype and device from its tensor arguments")
    if not (_holds(std >= 0) if isinstance(std, AnyTensor) else std >= 0):
        raise RuntimeError("normal expects all elements of std >= 0.0")
    first = tensors[0]._spec
    shape = layout.broadcast_shapes(each._spec.shape for each in tensors)
    noise = _normal(generator)(spec_of(shape, None, first.dtype, first.device))
    fixed = [each.detach() if isinstance(each, AnyTensor) else each for each in (mean, std)]
    result = _with_zero_gradient((noise * fixed[1] + fixed[0]).to(first.dtype), tensors)
    return deliver("normal", result, options.get("out"), casts=True)


def _with_zero_gradient(sample: Tensor, parameters: list[Any]) -> Tensor:
    """As in PyTorch, a sample is in the graph of its parameters, and gives them zeros."""
    for parameter in parameters:
        if parameter.requires_grad:
            sample = sample + parameter * zero_tensor(spec_of((), (), sample.dtype, sample.device))
    return sample


def coin_flips(spec: Spec, p: float, generator: Generator | None = None) -> Tensor:
    """Ones with probability ``p``, and zeros."""
    return _draw(generated.below, spec, generator, math.ceil(p * 2**53))


@pointwise(name="bernoulli")
def _is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


def _bernoulli(generator: Generator | None, p: Any) -> Maker:
    if isinstance(p, AnyTensor):
        p = p.detach()
        if not p.is_floating_point() or not _holds(_is_probability(p)):
            raise RuntimeError(
                f"bernoulli expects floating point probabilities in [0, 1] (got {p.dtype})"
            )
    elif not 0 <= as_real(p, "p") <= 1:
        raise RuntimeError(f"bernoulli expects p to be in [0, 1], but got p={p}")

    def make(spec: Spec) -> Tensor:
        if not isinstance(p, AnyTensor):
            return coin_flips(spec, float(p), generator)
        chance = p.to(spec.device).expand(spec.shape)
        return (_uniform(generator)(spec.fresh(float64)) < chance).to(spec.dtype)

    return make


def bernoulli(
    input: Tensor, p: Any = None, *, generator: Generator | None = None, out: Tensor | None = None
) -> Tensor:
    """Ones with the probabilities in ``input``, or with ``p`` throughout, and zeros otherwise."""
    check_tensor(input, "bernoulli")
    sample = finish_like(_bernoulli(generator, input if p is None else p), "bernoulli", input)
    return deliver("bernoulli", _with_zero_gradient(sample, [input]), out, casts=True)


def bernoulli_(self: Tensor, p: Any = 0.5, *, generator: Generator | None = None) -> Tensor:
    return _refill(self, _bernoulli(generator, p))


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Indices drawn in proportion to the weights in each row."""
    check_tensor(input, "multinomial")
    count = as_int(num_samples, "num_samples")
    if input.ndim not in (1, 2) or not input.is_floating_point():
        raise RuntimeError(
            f"multinomial needs a floating-point vector or matrix, got {input.dtype} of "
            f"shape {list(input.shape)}"
        )
    categories = input.shape[-1]
    if categories > MOST_CATEGORIES:
        raise RuntimeError(f"number of categories cannot exceed 2^24, but got {categories}")
    if count <= 0 or (count > categories and not replacement):
        raise RuntimeError(
            f"cannot sample {count} of {categories} categories with replacement={replacement}"
        )
    weights = (input if input.ndim == 2 else input[None]).detach().to(float64)
    if not _holds(weights.isfinite() & (weights >= 0)) or not _holds((weights > 0).any(1)):
        raise RuntimeError(
            "invalid multinomial distribution: weights must be finite, non-negative and "
            "not all zero"
        )
    weights = weights / weights.amax(1, True)
    picks = (_with_replacement if replacement else _without_replacement)(weights, count, generator)
    return deliver("multinomial", picks if input.ndim == 2 else picks[0], out)


def _without_replacement(weights: Tensor, count: int, generator: Generator | None) -> Tensor:
    """Race exponential clocks that run at the weights' rates, and take the first to ring."""
    times = -(-rand_like(weights, generator=generator)).log1p()
    times = where(weights > 0, times.log() - weights.log(), math.inf)
    return times.argmin(1, True) if count == 1 else argsort_rows(times)[:, :count].contiguous()


def _with_replacement(weights: Tensor, count: int, generator: Generator | None) -> Tensor:
    """Bisect the running totals for the first that exceeds each uniform draw."""
    totals, categories = weights.cumsum(1), weights.shape[1]
    totals = totals / totals[:, -1:]
    draws = rand(len(weights), count, generator=generator, dtype=float64, device=weights.device)
    picks = draws.new_zeros(draws.shape, dtype=int64)
    for bit in reversed(range((categories - 1).bit_length())):
        probe = (picks + (2**bit - 1)).clamp_max(categories - 1)
        picks = picks.add(totals.gather(1, probe) <= draws, alpha=2**bit)
    return picks


def _by_quantiles(
    self: Tensor, name: str, generator: Generator | None, quantile: Callable[[Tensor], Tensor]
) -> Tensor:
    """Fill with a function of numbers that are uniform on [0, 1)."""

    def make(spec: Spec) -> Tensor:
        if not spec.dtype.is_floating_point:
            raise NotImplementedError(f'"{name}" is not implemented for {spec.dtype}')
        return quantile(_uniform(generator)(spec.fresh(spec.dtype.computed_as)))

    return _refill(self, make)


def _positive(value: Any, name: str, parameter: str) -> float:
    if not as_real(value, parameter) > 0:
        raise RuntimeError(f"{name} expects {parameter} > 0.0, but found {parameter}={value}")
    return float(value)


def exponential_(self: Tensor, lambd: Any = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with positive waiting times, for events at a rate of ``lambd``."""
    rate = _positive(lambd, "exponential_", "lambda")

    def quantile(u: Tensor) -> Tensor:  # never 0, whose logarithm Gumbel noise would take
        return (-u.clamp_min(dtypes.finfo(u.dtype).eps / 4)).log1p() / -rate

    return _by_quantiles(self, "exponential_", generator, quantile)


def cauchy_(
    self: Tensor, median: Any = 0.0, sigma: Any = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with numbers from a Cauchy distribution."""
    centre, scale = as_real(median, "median"), _positive(sigma, "cauchy_", "sigma")
    return _by_quantiles(
        self, "cauchy_", generator, lambda u: centre + scale * (math.pi * (u - 0.5)).tan()
    )


def log_normal_(
    self: Tensor, mean: Any = 1.0, std: Any = 2.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with numbers whose logarithms are normal, with this ``mean`` and ``std``."""
    draw = _normal(generator, mean, _positive(std, "log_normal_", "std"))
    return _refill(self, lambda spec: draw(spec).exp())
