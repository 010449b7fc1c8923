"""Fill a tensor with starting values, in place and unseen by autograd. Each returns the tensor."""

import math

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.autograd import no_grad
from nbgrad.core.dtypes import float32, float64
from nbgrad.core.promotion import promote_types
from nbgrad.ops.creation import as_tensor, eye
from nbgrad.ops.generator import Generator
from nbgrad.ops.joining import cat
from nbgrad.ops.random import rand, rand_like, randn, randn_like
from nbgrad.primitives.rows import argsort_rows

_LINEAR = ["linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))]
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"sigmoid": 1.0, "tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights' spread for an activation. ``param`` is leaky_relu's slope."""
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        if isinstance(slope, bool) or not isinstance(slope, (int, float)):
            raise ValueError(f"negative_slope {param!r} not a valid number")
        return math.sqrt(2 / (1 + slope**2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ValueError(f"Unsupported nonlinearity {nonlinearity!r}: expected one of {known}")
    return _GAINS[nonlinearity]


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform on ``[a, b)``."""
    with no_grad():
        return tensor.uniform_(a, b, generator=generator)


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Normally distributed."""
    with no_grad():
        return tensor.normal_(mean, std, generator=generator)


def constant_(tensor: Tensor, val: float) -> Tensor:
    """One value throughout."""
    with no_grad():
        return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0.0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1.0)


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """How many inputs reach an output and the reverse, for a weight of shape (out, in, *kernel).

    It has PyTorch's name, as has the next, because users' layers call them.
    """
    if tensor.ndim < 2:
        raise ValueError(
            f"Fan in and fan out need at least 2 dimensions, but got shape {list(tensor.shape)}"
        )
    outputs, inputs, *kernel = tensor.shape
    return inputs * math.prod(kernel), outputs * math.prod(kernel)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    fan = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor))).get(mode.lower())
    if fan is None:
        raise ValueError(f"Mode {mode!r} not supported: use 'fan_in' or 'fan_out'")
    return fan


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / math.sqrt(max(_calculate_correct_fan(tensor, mode), 1))


def _uniform_with_std(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    bound = math.sqrt(3) * std
    return uniform_(tensor, -bound, bound, generator)


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform, with standard deviation ``gain * sqrt(2 / (fan_in + fan_out))``."""
    return _uniform_with_std(tensor, _xavier_std(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with standard deviation ``gain * sqrt(2 / (fan_in + fan_out))``."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with standard deviation ``calculate_gain(nonlinearity, a) / sqrt(fan)``."""
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with standard deviation ``calculate_gain(nonlinearity, a) / sqrt(fan)``."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def _normals_between(low: float, high: float, like: Tensor, generator: Generator | None) -> Tensor:
    """Standard normal numbers by rejection: on average over a third as many as ``like`` has."""
    if low + high < 0:
        return -_normals_between(-high, -low, like, generator)
    if low < 0 and high - low > 2.5:
        z = randn_like(like, generator=generator)
        return z[(z >= low) & (z <= high)]
    u, chance = rand_like(like, generator=generator), rand_like(like, generator=generator)
    if low < 0 or (high - low) * (high + low) <= 2:  # nearly flat, so propose uniformly
        z, peak = low + (high - low) * u, max(low, 0.0)
        return z[chance <= ((peak - z) * (peak + z) / 2).exp()]
    rate = (low + math.hypot(low, 2)) / 2  # of the exponential that fits the tail best
    z = low - (-u).log1p() / rate
    return z[(chance <= (-(z - rate).square() / 2).exp()) & (z <= high)]


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal, but only between the values ``a`` and ``b``."""
    nearest = min(max(a, mean), b)
    if not (0 < std < math.inf and a <= b and abs(nearest - mean) / std < 1e12):
        raise ValueError(
            "trunc_normal_ needs std > 0, and a <= b within reach of the mean, but got "
            f"mean={mean}, std={std}, a={a} and b={b}"
        )
    if not tensor.is_floating_point():
        raise NotImplementedError(f'"trunc_normal_" is not implemented for {tensor.dtype}')
    wanted, pieces = 0 if tensor.is_meta else tensor.numel(), []
    while wanted:
        like = tensor.new_empty(wanted + 16, dtype=float64)
        pieces.append(
            _normals_between((a - mean) / std, (b - mean) / std, like, generator)[:wanted]
        )
        wanted -= len(pieces[-1])
    if not pieces:
        return tensor
    with no_grad():
        return tensor.copy_((cat(pieces) * std + mean).clamp(a, b).view(tensor.shape))


def _check_ndim(tensor: Tensor, function: str, fits: bool, wanted: str) -> None:
    if not fits:
        raise ValueError(
            f"Only tensors with {wanted} dimensions are supported by {function}, but got shape "
            f"{list(tensor.shape)}"
        )


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix, or as much of it as fits."""
    _check_ndim(tensor, "eye_", tensor.ndim == 2, "2")
    with no_grad():
        return tensor.copy_(eye(*tensor.shape, dtype=tensor.dtype, device=tensor.device))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """A convolution's weight that passes on as many channels of each group as it can."""
    _check_ndim(tensor, "dirac_", tensor.ndim in (3, 4, 5), "3, 4, or 5")
    if groups < 1 or len(tensor) % groups:
        raise ValueError(f"dim 0 must be divisible by groups, but got {len(tensor)} and {groups}")
    with no_grad():
        if tensor.zero_().numel():
            centre = tensor[(..., *(size // 2 for size in tensor.shape[2:]))]
            centre.unflatten(0, (groups, -1)).diagonal(0, 1, 2).fill_(1)
    return tensor


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """A random matrix with orthonormal rows or columns, times ``gain``.

    All but the first dimension count as one. NumPy factorises it, on the host.
    """
    _check_ndim(tensor, "orthogonal_", tensor.ndim >= 2, "2 or more")
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise NotImplementedError(f'"orthogonal_" is not implemented for {tensor.dtype}')
    if tensor.is_meta or not tensor.numel():
        return tensor
    rows, columns = len(tensor), tensor.numel() // len(tensor)
    shape, dtype = (max(rows, columns), min(rows, columns)), promote_types(tensor.dtype, float32)
    noise = randn(shape, generator=generator, dtype=dtype, device=tensor.device)
    q, r = np.linalg.qr(noise.numpy(force=True))
    q *= np.where(r.diagonal().real < 0, -gain, gain)  # or some matrices would never come
    matrix = as_tensor((q.T if rows < columns else q).reshape(tensor.shape), device=tensor.device)
    with no_grad():
        return tensor.copy_(matrix)


def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    """Normal, but with the share ``sparsity`` of each column set to zero."""
    _check_ndim(tensor, "sparse_", tensor.ndim == 2, "2")
    rows, columns = tensor.shape
    keys = rand(columns, rows, generator=generator, dtype=float64, device=tensor.device)
    is_zero = argsort_rows(keys).t() < math.ceil(sparsity * rows)
    with no_grad():
        return tensor.normal_(0.0, std, generator=generator).masked_fill_(is_zero, 0.0)
