"""Normalisation layers."""

from typing import Any, ClassVar

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import int64
from nbgrad.core.layout import as_ints
from nbgrad.nn import functional as F
from nbgrad.nn import init
from nbgrad.nn.module import Module
from nbgrad.nn.parameter import Parameter
from nbgrad.nn.settings import settings_of
from nbgrad.ops.creation import empty


class _Affine(Module):
    """A learnt scale that starts at 1 and a shift that starts at 0, each of which may be absent."""

    weight: Parameter | None
    bias: Parameter | None

    def _add_parameters(self, shape: Any, device: Any, dtype: Any, **wanted: bool) -> None:
        for name, is_learnt in wanted.items():
            values = empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, Parameter(values) if is_learnt else None)

    def reset_parameters(self) -> None:
        for name, value in (("weight", 1), ("bias", 0)):
            if (parameter := getattr(self, name, None)) is not None:
                init.constant_(parameter, value)


class _NormBase(_Affine):
    _ranks: ClassVar[tuple[int, ...]]  # of the input
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._add_parameters(num_features, device, dtype, weight=affine, bias=affine and bias)
        statistics = {
            "running_mean": empty(num_features, device=device, dtype=dtype),
            "running_var": empty(num_features, device=device, dtype=dtype),
            "num_batches_tracked": empty((), device=device, dtype=int64),
        }
        for name, values in statistics.items():
            self.register_buffer(name, values if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            expected = " or ".join(f"{rank}D" for rank in self._ranks)
            raise ValueError(f"expected {expected} input (got {input.ndim}D input)")

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, {settings_of(self, 'eps', 'momentum', 'affine')}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_NormBase):
    """With a ``momentum`` of None, the running statistics are plain means over all batches."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        momentum: Any = self.momentum or 0.0
        counts = self.training and self.track_running_stats and count is not None
        if counts and self.momentum is None:
            momentum = (count + 1).to(mean.dtype.computed_as).reciprocal()
        if self.training and not self.track_running_stats:
            mean = variance = None
        measures = self.training or (mean is None and variance is None)
        result = F.batch_norm(
            input, mean, variance, self.weight, self.bias, measures, momentum, self.eps
        )
        if counts:
            count.add_(1)
        return result


class BatchNorm1d(_BatchNorm):
    """`functional.batch_norm` of (N, C[, L]), with its parameters and running statistics."""

    _ranks = 2, 3


class BatchNorm2d(_BatchNorm):
    """`functional.batch_norm` of (N, C, H, W), with its parameters and running statistics."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`functional.batch_norm` of (N, C, D, H, W), with its parameters and running statistics."""

    _ranks = (5,)


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        is_single = input.ndim == self._ranks[0]
        batch = input.unsqueeze(0) if is_single else input
        if self.affine and batch.shape[1] != self.num_features:
            raise ValueError(
                f"expected the input's channels to match num_features ({self.num_features}), but "
                f"got shape {list(input.shape)}"
            )
        result = F.instance_norm(
            batch, self.running_mean, self.running_var, self.weight, self.bias,
            self.training or not self.track_running_stats, self.momentum or 0.0, self.eps,
        )  # fmt: skip
        return result.squeeze(0) if is_single else result


class InstanceNorm1d(_InstanceNorm):
    """`functional.instance_norm` of ([N,] C, L)."""

    _ranks = 2, 3


class InstanceNorm2d(_InstanceNorm):
    """`functional.instance_norm` of ([N,] C, H, W)."""

    _ranks = 3, 4


class InstanceNorm3d(_InstanceNorm):
    """`functional.instance_norm` of ([N,] C, D, H, W)."""

    _ranks = 4, 5


class GroupNorm(_Affine):
    """`functional.group_norm`, with a learnt scale and shift."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"num_channels ({num_channels}) must be divisible by num_groups ({num_groups})"
            )
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self._add_parameters(num_channels, device, dtype, weight=affine, bias=affine and bias)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        settings = f"{settings_of(self, 'eps', 'affine')}, bias={self.bias is not None}"
        return f"{self.num_groups}, {self.num_channels}, {settings}"


class LayerNorm(_Affine):
    """`functional.layer_norm`, with a learnt scale and shift."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = as_ints(normalized_shape, "normalized_shape")
        self.eps, self.elementwise_affine = eps, elementwise_affine
        wanted = {"weight": elementwise_affine, "bias": elementwise_affine and bias}
        self._add_parameters(self.normalized_shape, device, dtype, **wanted)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        settings = settings_of(self, "eps", "elementwise_affine")
        return f"{self.normalized_shape}, {settings}, bias={self.bias is not None}"


class RMSNorm(_Affine):
    """`functional.rms_norm`, with a learnt scale."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = as_ints(normalized_shape, "normalized_shape")
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._add_parameters(self.normalized_shape, device, dtype, weight=elementwise_affine)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {settings_of(self, 'eps', 'elementwise_affine')}"
