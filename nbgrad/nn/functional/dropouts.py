"""Dropout of elements, and of whole channels."""

import warnings
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import COMPLEX, FLOATING, bool_
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph.base import check_tensor
from nbgrad.ops.random import coin_flips
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.logic import where


@pointwise(
    name="dropout",
    derivative=[lambda g, kept, scale: g * where(kept, scale, 0)],
    exact=["kept"],
    factors=["scale"],
    kinds=[FLOATING, COMPLEX],
)
def _dropped(x: Any, kept: Any, scale: Any) -> Any:
    return x * where(kept, scale, 0)


def check_dropout(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def survivors_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _drop(input: Tensor, choices: Spec, p: float, inplace: bool) -> Tensor:
    kept = coin_flips(choices, 1 - float(p))
    return (_dropped.in_place if inplace else _dropped)(input, kept, survivors_scale(p))


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability ``p``, and scale the others to keep the mean."""
    check_tensor(input, "dropout")
    check_dropout(p)
    if not training or p == 0:
        return input
    return _drop(input, input._spec.fresh(bool_), p, inplace)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels, for an input of shape ``(N, C, H, W)``."""
    check_tensor(input, "dropout2d")
    check_dropout(p)
    spec = input._spec
    if spec.ndim != 4:
        warnings.warn(
            f"dropout2d: Received a {spec.ndim}D input, not (N, C, H, W). Its first two "
            "dimensions are taken as the batch and the channels.",
            stacklevel=2,
        )
    if not training or p == 0:
        return input
    if spec.ndim < 2:
        raise RuntimeError(f"dropout2d() needs at least 2 dimensions, but got {list(spec.shape)}")
    return _drop(input, _channels(spec, 2), p, inplace)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels, for an input of shape ``([N,] C, L)``."""
    return _drop_channels(1, input, p, training, inplace)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels, for an input of shape ``([N,] C, D, H, W)``."""
    return _drop_channels(3, input, p, training, inplace)


def _channels(spec: Spec, leading: int) -> Spec:
    """One choice for each place in so many leading dimensions."""
    shape = spec.shape[:leading] + (1,) * (spec.ndim - leading)
    return spec_of(shape, None, bool_, spec.device)


def _drop_channels(rank: int, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    check_tensor(input, f"dropout{rank}d")
    check_dropout(p)
    if input.ndim - rank not in (1, 2):
        raise RuntimeError(
            f"dropout{rank}d: Expected {rank + 1}D or {rank + 2}D input, but got shape "
            f"{list(input.shape)}"
        )
    if not training or p == 0:
        return input
    return _drop(input, _channels(input._spec, input.ndim - rank), p, inplace)
