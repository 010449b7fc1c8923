"""Rescale by statistics of the batch, of groups of channels, or of each sample."""

import math
from collections.abc import Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import FLOATING, finfo
from nbgrad.core.layout import as_int, as_ints
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.graph.modes import mode
from nbgrad.graph.out import deliver
from nbgrad.nn.functional.arguments import floating_dtype
from nbgrad.ops.conversion import cast, widened


def _check(name: str, x: Tensor, **per_channel: Any) -> None:
    check_tensor(x, name)
    if x.ndim < 2:
        raise RuntimeError(
            f"{name}(): Expected at least 2 dimensions for input tensor but received {x.ndim}"
        )
    floating_dtype(name, x)
    for argument, each in per_channel.items():
        if each is not None:
            check_tensor(each, name, argument)
            if each.numel() != x.shape[1] or each.dtype not in (x.dtype, x.dtype.computed_as):
                raise RuntimeError(
                    f"{name}(): {argument} should contain {x.shape[1]} elements of {x.dtype}, "
                    f"but it is {each.dtype} of shape {list(each.shape)}"
                )


def _moments(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The input less its mean, the zero that is then left of the mean, the mean and the variance.

    Only that zero carries the mean's derivative, so a gradient needs just two passes.
    """
    mean = x.mean(dims, True)
    constant = mean.detach()
    centred, rest = x - constant, mean - constant
    return centred, rest, constant, (centred * centred).mean(dims, True) - rest * rest


def _affine(
    centred: Tensor, rest: Any, scale: Tensor, weight: Any, bias: Any, shape: Any
) -> Tensor:
    """The factors are joined while they are small. ``shape`` lays the channels' ones out."""
    scale = scale if weight is None else scale * weight.reshape(shape)
    shift = None if bias is None else bias.reshape(shape)
    if rest is not None:
        shift = -rest * scale if shift is None else shift - rest * scale
    return centred * scale if shift is None else centred * scale + shift


@fused("NativeBatchNorm")
def _by_channel(
    x: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, momentum: Any, eps: Any,
    *, name: str, measures: bool,
) -> Tensor:  # fmt: skip
    if isinstance(x, Tensor) and x.shape == (0,):  # PyTorch takes it for an empty batch
        return x.clone()
    _check(name, x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    running = [each for each in (running_mean, running_var) if each is not None]
    if len(running) == 1:
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if any(each.requires_grad for each in running) and mode.grad_enabled:
        raise RuntimeError(f"{name}() is not differentiable with respect to running statistics")
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    if not measures:
        if not running:
            raise RuntimeError(f"{name}(): running_mean must be defined in evaluation mode")
        # Copies, as a training step may change them before this one's backward pass.
        mean, variance = (widened(each.detach()).reshape(shape).clone() for each in running)
        scale = (variance + eps).rsqrt()
        return cast(_affine(widened(x) - mean, None, scale, weight, bias, shape), x.dtype)
    dims = (*([0] if name == "batch_norm" else []), *range(2, x.ndim))
    count = math.prod(x.shape[dim] for dim in dims)
    if count == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {list(x.shape)}"
        )
    centred, rest, mean, variance = _moments(widened(x), dims)
    if not x.numel():  # its statistics are NaN, which would reach the weight's gradient
        return cast(_affine(centred, None, x.new_ones(()), weight, bias, shape), x.dtype)
    result = _affine(centred, rest, (variance + eps).rsqrt(), weight, bias, shape)
    for old, new in zip(running, (mean, variance.detach() * (count / (count - 1)))):
        old.detach().copy_(
            widened(old.detach()) * (1 - momentum) + new.mean(0).view(old.shape) * momentum
        )
    return cast(result, x.dtype)


def _number(value: Any) -> Any:
    return value if isinstance(value, Tensor) else float(value)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Give each channel a mean of 0 and a variance of 1 over the batch, then scale and shift it.

    Unless ``training``, the running statistics stand in for the batch's. Otherwise they move
    toward those by ``momentum``, in place.
    """
    if eps <= 0 and (training or eps < 0):
        raise ValueError(f"batch_norm eps must be positive, but got {eps}")
    return _by_channel(
        input, running_mean, running_var, weight, bias, _number(momentum), float(eps),
        name="batch_norm", measures=bool(training),
    )  # fmt: skip


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm` with statistics for each sample. The running ones follow their means."""
    return _by_channel(
        input, running_mean, running_var, weight, bias, _number(momentum), float(eps),
        name="instance_norm", measures=bool(use_input_stats),
    )  # fmt: skip


@fused("NativeGroupNorm")
def _group_norm(x: Tensor, weight: Any, bias: Any, eps: Any, *, groups: int) -> Tensor:
    _check("group_norm", x, weight=weight, bias=bias)
    _, channels, *size = x.shape
    if groups < 1 or channels % groups:
        raise RuntimeError(
            "Expected number of channels in input to be divisible by num_groups, but got input of "
            f"shape {list(x.shape)} and num_groups={groups}"
        )
    shape = (groups, channels // groups, *[1] * len(size))
    grouped = widened(x).unflatten(1, shape[:2])
    centred, rest, _, variance = _moments(grouped, tuple(range(2, grouped.ndim)))
    scale = (variance + eps).rsqrt()
    if not x.numel():  # as for a batch
        rest, scale = x.new_zeros(()), x.new_ones(())
    return cast(_affine(centred, rest, scale, weight, bias, shape), x.dtype).flatten(1, 2)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each sample over each group of channels, then scale and shift each channel."""
    return _group_norm(input, weight, bias, float(eps), groups=as_int(num_groups, "num_groups"))


def _last_dims(
    name: str, x: Tensor, shape: tuple[int, ...], too_few: type[Exception], **per_element: Any
) -> tuple[int, ...]:
    """Those that have the given shape. PyTorch's error for ``too_few`` depends on the layer."""
    if not shape or x.shape[-len(shape) :] != shape:
        raise (too_few if len(shape) > x.ndim else RuntimeError)(
            f"Given normalized_shape={list(shape)}, expected input with shape [*, "
            f"{str(list(shape))[1:]}, but got input of size {list(x.shape)}"
        )
    for argument, each in per_element.items():
        if each is not None:
            check_tensor(each, name, argument)
            if each.shape != shape:
                raise RuntimeError(
                    f"Expected {argument} to be of same shape as normalized_shape, {list(shape)}, "
                    f"but it is of shape {list(each.shape)}"
                )
    return tuple(range(-len(shape), 0))


@fused("NativeLayerNorm")
def _layer_norm(x: Tensor, weight: Any, bias: Any, eps: Any, *, shape: tuple[int, ...]) -> Tensor:
    check_tensor(x, "layer_norm")
    dtype = floating_dtype("layer_norm", x)
    dims = _last_dims("layer_norm", x, shape, RuntimeError, weight=weight, bias=bias)
    for name, each in (("weight", weight), ("bias", bias)):
        if each is not None and each.dtype not in (dtype, dtype.computed_as):
            raise RuntimeError(f"Expected {name} to be of dtype {dtype}, but it is {each.dtype}")
    wide = widened(x.contiguous())
    centred = wide - wide.mean(dims, True)
    result = centred * ((centred * centred).mean(dims, True) + eps).rsqrt()
    result = result if weight is None else result * weight
    return cast(result if bias is None else result + bias, dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last dimensions a mean of 0 and a variance of 1, then scale and shift them."""
    shape = as_ints(normalized_shape, "normalized_shape")
    return _layer_norm(input, weight, bias, float(eps), shape=shape)


@fused("RmsNorm")
def _rms_norm(x: Tensor, weight: Any, eps: Any, *, shape: tuple[int, ...]) -> Tensor:
    check_tensor(x, "rms_norm")
    if x.dtype.kind < FLOATING:
        raise NotImplementedError(f"rms_norm() needs a floating point input, but got {x.dtype}")
    dims = _last_dims("rms_norm", x, shape, ValueError, weight=weight)
    wide = widened(x)
    eps = finfo(wide.dtype).eps if eps is None else eps
    result = wide * ((wide * wide).mean(dims, True) + eps).rsqrt()
    return cast(result if weight is None else result * weight, x.dtype)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divide by the root mean square over the last dimensions, then scale."""
    shape = as_ints(normalized_shape, "normalized_shape")
    return _rms_norm(input, weight, None if eps is None else float(eps), shape=shape)


@fused("Div")
def _normalize(x: Tensor, *, p: Any, dim: Any, eps: float) -> Tensor:
    check_tensor(x, "normalize")
    return x / x.norm(p, dim, True).clamp_min(eps)


def normalize(
    input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """Divide by the ``p``-norm along ``dim``, or by ``eps`` if that is larger."""
    dims = None if dim is None else as_ints(dim, "dim")
    return deliver("normalize", _normalize(input, p=p, dim=dims, eps=float(eps)), out, casts=True)
