"""Convolutional layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from nbgrad._tensor import Tensor
from nbgrad.nn import functional as F
from nbgrad.nn import init
from nbgrad.nn.functional.arguments import per_dim
from nbgrad.nn.functional.convolution import margins_of
from nbgrad.nn.module import Module
from nbgrad.nn.parameter import Parameter
from nbgrad.nn.settings import settings_of
from nbgrad.ops.creation import empty


class _ConvNd(Module):
    _rank: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]
    transposed: ClassVar[bool] = False
    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must be positive and divide in_channels and out_channels, but got "
                f"{groups}, {in_channels} and {out_channels}"
            )
        modes = ["zeros"] if self.transposed else ["zeros", "reflect", "replicate", "circular"]
        if padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, but got {padding_mode!r}")
        rank, is_named = self._rank, isinstance(padding, str) and not self.transposed
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_dim(kernel_size, rank, "kernel_size")
        self.stride = per_dim(stride, rank, "stride")
        self.dilation = per_dim(dilation, rank, "dilation")
        self.padding = padding if is_named else per_dim(padding, rank, "padding")
        self.padding_mode, self.output_padding = padding_mode, (0,) * rank
        try:
            self._margins()
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        rows, columns = (out_channels, in_channels)[:: -1 if self.transposed else 1]
        shape = rows, columns // groups, *self.kernel_size
        self.weight = Parameter(empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", Parameter(self.weight.new_empty(out_channels)) if bias else None
        )
        self.reset_parameters()

    def _margins(self) -> list[int]:
        margins = margins_of(self.padding, self.kernel_size, self.stride, self.dilation)
        return [amount for pair in reversed(margins) for amount in pair]

    def reset_parameters(self) -> None:
        """Draw the weight and the bias uniformly from ``±1 / sqrt(weight[0].numel())``."""
        bound = max(math.prod(self.weight.shape[1:]), 1) ** -0.5
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._margins(), self.padding_mode), 0
        return self._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        usual = {"kernel_size": None, "stride": None, "padding": zeros, "dilation": ones}
        usual |= {"output_padding": zeros, "groups": 1, "bias": True, "padding_mode": "zeros"}  # type: ignore[dict-item]
        actual = vars(self) | {"bias": self.bias is not None}
        options = [f"{key}={actual[key]}" for key, each in usual.items() if actual[key] != each]
        return ", ".join([str(self.in_channels), str(self.out_channels), *options])


class Conv1d(_ConvNd):
    """`functional.conv1d`, with a learnt weight and bias."""

    _rank, _function = 1, staticmethod(F.conv1d)


class Conv2d(_ConvNd):
    """`functional.conv2d`, with a learnt weight and bias."""

    _rank, _function = 2, staticmethod(F.conv2d)


class Conv3d(_ConvNd):
    """`functional.conv3d`, with a learnt weight and bias."""

    _rank, _function = 3, staticmethod(F.conv3d)


class _ConvTransposeNd(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode, device, dtype,
        )  # fmt: skip
        self.output_padding = per_dim(output_padding, self._rank, "output_padding")

    def _padding_for(self, input: Tensor, size: Sequence[int]) -> list[int]:
        rank = self._rank
        settings = zip(
            input.shape[-rank:], self.kernel_size, self.stride, self.padding, self.dilation
        )
        least = [
            (n - 1) * step + gap * (taps - 1) + 1 - 2 * pad for n, taps, step, pad, gap in settings
        ]
        extra = [wanted - n for wanted, n in zip(size[-rank:], least)]
        if len(size) not in (rank, input.ndim) or not all(
            0 <= each < step for each, step in zip(extra, self.stride)
        ):
            raise ValueError(
                f"requested an output size of {list(size)}, but valid sizes range from {least} to "
                f"{[n + step - 1 for n, step in zip(least, self.stride)]}"
            )
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = (
            self.output_padding if output_size is None else self._padding_for(input, output_size)
        )
        return self._function(
            input, self.weight, self.bias, self.stride, self.padding, extra, self.groups,
            self.dilation,
        )  # fmt: skip


class ConvTranspose1d(_ConvTransposeNd):
    """`functional.conv_transpose1d`, with a learnt weight and bias."""

    _rank, _function = 1, staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_ConvTransposeNd):
    """`functional.conv_transpose2d`, with a learnt weight and bias."""

    _rank, _function = 2, staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_ConvTransposeNd):
    """`functional.conv_transpose3d`, with a learnt weight and bias."""

    _rank, _function = 3, staticmethod(F.conv_transpose3d)


class Unfold(Module):
    """`functional.unfold`."""

    def __init__(
        self, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
    ) -> None:
        super().__init__()
        self.kernel_size, self.dilation = kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)

    def extra_repr(self) -> str:
        return settings_of(self, "kernel_size", "dilation", "padding", "stride")
