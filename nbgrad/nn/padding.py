"""Padding layers."""

from typing import Any, ClassVar

from nbgrad._tensor import Tensor
from nbgrad.core.layout import as_ints
from nbgrad.nn import functional as F
from nbgrad.nn.module import Module
from nbgrad.nn.settings import settings_of


class _PadNd(Module):
    _rank: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value: Any = 0.0

    def __init__(self, padding: Any) -> None:
        super().__init__()
        amounts = as_ints(padding, "padding")
        self.padding = amounts if isinstance(padding, (tuple, list)) else amounts * 2 * self._rank

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: Any, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return settings_of(self, "padding", "value")


class ConstantPad1d(_ConstantPadNd):
    """`functional.pad` of 1 dimension, with a value."""

    _rank = 1


class ConstantPad2d(_ConstantPadNd):
    """`functional.pad` of 2 dimensions, with a value."""

    _rank = 2


class ConstantPad3d(_ConstantPadNd):
    """`functional.pad` of 3 dimensions, with a value."""

    _rank = 3


class ZeroPad1d(_PadNd):
    """`functional.pad` of 1 dimension, with zeros."""

    _rank = 1


class ZeroPad2d(_PadNd):
    """`functional.pad` of 2 dimensions, with zeros."""

    _rank = 2


class ZeroPad3d(_PadNd):
    """`functional.pad` of 3 dimensions, with zeros."""

    _rank = 3


class ReflectionPad1d(_PadNd):
    """`functional.pad` of 1 dimension, with its mirror image."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_PadNd):
    """`functional.pad` of 2 dimensions, with their mirror image."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_PadNd):
    """`functional.pad` of 3 dimensions, with their mirror image."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_PadNd):
    """`functional.pad` of 1 dimension, with the elements at the edge."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_PadNd):
    """`functional.pad` of 2 dimensions, with the elements at the edge."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_PadNd):
    """`functional.pad` of 3 dimensions, with the elements at the edge."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_PadNd):
    """`functional.pad` of 1 dimension, with the elements from the other end."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_PadNd):
    """`functional.pad` of 2 dimensions, with the elements from the other end."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_PadNd):
    """`functional.pad` of 3 dimensions, with the elements from the other end."""

    _rank, _mode = 3, "circular"
