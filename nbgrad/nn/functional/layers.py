"""Layers as functions of their weights."""

from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.autograd import Function
from nbgrad.core.dtypes import int32, int64
from nbgrad.core.layout import as_int, broadcasts_to
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.kernels.expr import require
from nbgrad.ops.creation import arange
from nbgrad.ops.products import matmul
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.logic import where
from nbgrad.sparse.construction import sparse_coo_tensor


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``input @ weight.T + bias``, over the last dimension of ``input``."""
    check_tensor(input, "linear")
    check_tensor(weight, "linear", "weight")
    if input._spec.ndim > 2 and not input._spec.contiguous:
        input = input.contiguous()  # so that the weight's gradient is one product, not a batch
    product = matmul(input, weight.t())
    if bias is None:
        return product
    check_tensor(bias, "linear", "bias")
    have, want = bias._spec, product._spec
    fits = have.shape == want.shape[-1:] or broadcasts_to(have.shape, want.shape)
    if have.dtype is not want.dtype or not fits:
        raise RuntimeError(
            f"linear(): bias ({have.dtype}, {list(have.shape)}) must have the dtype of the "
            f"output ({want.dtype}, {list(want.shape)}) and broadcast to its shape"
        )
    return product + bias


@pointwise(
    name="one_hot",
    factors=["count"],
    integer_error=lambda: RuntimeError(
        "Class values must be non-negative and smaller than num_classes."
    ),
)
def _is_class(value: Any, column: Any, count: Any) -> Any:
    return require((value >= 0) & (value < count), (value == column).cast(int64))


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension, with a 1 at each class index and zeros elsewhere.

    By default it is just long enough for the largest, which `compile` cannot capture.
    """
    check_tensor(tensor, "one_hot", "tensor")
    if tensor.dtype is not int64:
        raise RuntimeError(f"one_hot() needs indices of dtype torch.int64, but got {tensor.dtype}")
    count = as_int(num_classes, "num_classes")
    if count == -1 and tensor.numel():
        count = max(int(tensor.max()) + 1, 1)
    if count < 1:
        raise RuntimeError(
            f"one_hot(): num_classes must be positive, or -1 with a tensor that is not empty, but "
            f"got {count} with shape {list(tensor.shape)}"
        )
    return _one_hot(tensor, count=count)


@fused("OneHot")
def _one_hot(tensor: Tensor, *, count: int) -> Tensor:
    return _is_class(tensor.unsqueeze(-1), arange(count, device=tensor.device), count)


@pointwise(name="embedding", derivative=[lambda g, share: where(share == 0, 0, g * share)])
def _with_gradient_scaled(x: Any, share: Any) -> Any:
    return x


class _SparseLookup(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, picks: Tensor) -> Tensor:
        ctx.shape = weight.shape
        ctx.save_for_backward(picks)
        ctx.save_for_forward(picks)
        return weight.index_select(0, picks)

    @staticmethod
    def vjp(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        return sparse_coo_tensor(ctx.saved_tensors[0][None], g, ctx.shape), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.index_select(0, ctx.saved_tensors[0])


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of ``weight`` that ``input`` names. Row ``padding_idx`` gets no gradient.

    With ``max_norm``, those rows are first shrunk to that norm, in ``weight`` itself. With
    ``sparse``, the gradient is a sparse tensor, which `compile` and `vmap` cannot make.
    """
    check_tensor(input, "embedding")
    check_tensor(weight, "embedding", "weight")
    if weight.ndim != 2 or input.dtype not in (int32, int64):
        raise RuntimeError(
            f"embedding() needs int32 or int64 indices and a 2-D weight, but got {input.dtype} "
            f"and shape {list(weight.shape)}"
        )
    count, picks = len(weight), input.reshape(-1)
    if padding_idx is not None and not -count <= as_int(padding_idx, "padding_idx") < count:
        raise AssertionError(f"Padding_idx must be within num_embeddings, {count}: {padding_idx}")
    sparse, scale_grad_by_freq = bool(sparse), bool(scale_grad_by_freq)  # before any write
    if max_norm is not None:
        rows = weight.detach().index_select(0, picks)
        sizes = rows.norm(norm_type, 1, True)
        weight.detach()[picks] = where(sizes > max_norm, rows * (max_norm / (sizes + 1e-7)), rows)
    rows = _SparseLookup.apply(weight, picks) if sparse else weight.index_select(0, picks)
    if scale_grad_by_freq:
        uses = picks.new_zeros(count).index_add(0, picks, picks.new_ones(len(picks)))
        rows = _with_gradient_scaled(rows, uses[picks].to(rows.dtype).reciprocal()[:, None])
    if padding_idx is not None:
        rows = _with_gradient_scaled(rows, (picks != padding_idx % count)[:, None])
    return rows.view(*input.shape, weight.shape[1])
