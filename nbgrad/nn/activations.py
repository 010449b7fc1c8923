"""The activations of `nn.functional`, as modules."""

from collections.abc import Callable
from typing import Any, ClassVar

from nbgrad._tensor import Tensor
from nbgrad.nn import functional as F
from nbgrad.nn.module import Module
from nbgrad.nn.parameter import Parameter
from nbgrad.ops.creation import empty


class _Activation(Module):
    """Calls a function with the input and then the settings, each of which is an attribute."""

    _function: ClassVar[Callable[..., Tensor]]
    _settings: tuple[str, ...]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None) -> None:
        super().__init_subclass__()
        if function is not None:
            cls._function = staticmethod(function)
            cls.__doc__ = function.__doc__

    def __init__(self, **settings: object) -> None:
        super().__init__()
        vars(self).update(settings, _settings=tuple(settings))

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, *map(self.__getattribute__, self._settings))

    def extra_repr(self) -> str:
        shown = (name for name in self._settings if name != "inplace" or getattr(self, name))
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)


class _MaybeInPlace(_Activation):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class _QuietlyInPlace(_MaybeInPlace):
    def extra_repr(self) -> str:
        return ""  # as PyTorch prints them


class _WithoutSettings(_Activation):
    def __init__(self) -> None:
        super().__init__()


class _AlongDim(_Activation):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__(dim=dim)


class ReLU(_MaybeInPlace, function=F.relu): ...


class ReLU6(_MaybeInPlace, function=F.relu6): ...


class SELU(_MaybeInPlace, function=F.selu): ...


class SiLU(_MaybeInPlace, function=F.silu): ...


class Mish(_MaybeInPlace, function=F.mish): ...


class Hardsigmoid(_QuietlyInPlace, function=F.hardsigmoid): ...


class Hardswish(_QuietlyInPlace, function=F.hardswish): ...


class Sigmoid(_WithoutSettings, function=F.sigmoid): ...


class LogSigmoid(_WithoutSettings, function=F.logsigmoid): ...


class Tanh(_WithoutSettings, function=F.tanh): ...


class Softsign(_WithoutSettings, function=F.softsign): ...


class Softmin(_AlongDim, function=F.softmin): ...


class Softmax(_AlongDim, function=F.softmax): ...


class LogSoftmax(_AlongDim, function=F.log_softmax): ...


class LeakyReLU(_Activation, function=F.leaky_relu):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(negative_slope=negative_slope, inplace=inplace)


class ELU(_Activation, function=F.elu):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha=alpha, inplace=inplace)


class GELU(_Activation, function=F.gelu):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__(approximate=approximate)


class Softplus(_Activation, function=F.softplus):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__(beta=beta, threshold=threshold)


class Hardtanh(_Activation, function=F.hardtanh):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(min_val=min_val, max_val=max_val, inplace=inplace)


class GLU(_Activation, function=F.glu):
    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim=dim)


class PReLU(Module):
    """`functional.prelu`, with slopes that start at ``init``."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(empty(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.weight.detach().fill_(self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"
