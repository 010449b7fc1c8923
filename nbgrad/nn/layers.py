"""Layers that are dense, drop out, look up or only reshape."""

from collections.abc import Sequence
from typing import Any, Self

from nbgrad._tensor import Tensor
from nbgrad.core.layout import as_ints
from nbgrad.nn import functional as F
from nbgrad.nn import init
from nbgrad.nn.functional.dropouts import check_dropout
from nbgrad.nn.module import Module
from nbgrad.nn.parameter import Parameter
from nbgrad.nn.settings import settings_of
from nbgrad.ops.creation import empty


class Identity(Module):
    """Returns its input. It accepts any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input


class Flatten(Module):
    """Merges a range of dimensions, by default all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return settings_of(self, "start_dim", "end_dim")


class Unflatten(Module):
    """Splits one dimension into several."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        as_ints(unflattened_size, "unflattened_size")
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return settings_of(self, "dim", "unflattened_size")


class Linear(Module):
    """``input @ weight.T + bias``, over the last dimension."""

    bias: Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(empty(out_features, in_features, device=device, dtype=dtype))
        self.register_parameter(
            "bias", Parameter(self.weight.new_empty(out_features)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias uniformly from ``±1 / sqrt(in_features)``."""
        bound = self.in_features**-0.5 if self.in_features else 0.0
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class _Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_dropout(p)
        self.p, self.inplace = p, inplace

    def extra_repr(self) -> str:
        return settings_of(self, "p", "inplace")


class Dropout(_Dropout):
    """`functional.dropout`, while the module is training."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    """`functional.dropout2d`, while the module is training."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropout):
    """`functional.dropout1d`, while the module is training."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout3d(_Dropout):
    """`functional.dropout3d`, while the module is training."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout3d(input, self.p, self.training, self.inplace)


class Embedding(Module):
    """A table of vectors, looked up by `functional.embedding`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        shape = num_embeddings, embedding_dim
        if _weight is not None and _weight.shape != shape:
            raise AssertionError(f"Shape of weight, {list(_weight.shape)}, is not {list(shape)}")
        values = empty(shape, device=device, dtype=dtype) if _weight is None else _weight
        self.weight = Parameter(values, requires_grad=not _freeze)
        nothing = self.weight.new_empty(0, dtype=int)
        F.embedding(nothing, self.weight, padding_idx)  # checks the index
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, *args: Any, **options: Any
    ) -> Self:
        """A table over these vectors. The other arguments follow the constructor's two sizes."""
        if embeddings.ndim != 2:
            raise AssertionError("Embeddings parameter is expected to be 2-dimensional")
        count, width = embeddings.shape
        return cls(count, width, *args, _weight=embeddings, _freeze=freeze, **options)  # type: ignore[misc]

    def reset_parameters(self) -> None:
        """Draw the vectors from the standard normal distribution. The padding's is zero."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type,
            self.scale_grad_by_freq, self.sparse,
        )  # fmt: skip

    def extra_repr(self) -> str:
        usual = {"padding_idx": None, "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False}
        usual["sparse"] = False
        options = [
            f"{key}={vars(self)[key]}" for key, each in usual.items() if vars(self)[key] != each
        ]
        return ", ".join([str(self.num_embeddings), str(self.embedding_dim), *options])
