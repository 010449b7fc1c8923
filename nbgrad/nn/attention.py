"""Attention with several heads and learnt projections."""

import math
from collections.abc import Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import bool_
from nbgrad.graph.base import check_tensor
from nbgrad.nn import functional as F
from nbgrad.nn import init
from nbgrad.nn.functional.attention import attend
from nbgrad.nn.layers import Linear
from nbgrad.nn.module import Module
from nbgrad.nn.parameter import Parameter
from nbgrad.ops.creation import empty
from nbgrad.ops.joining import cat


class NonDynamicallyQuantizableLinear(Linear):
    """`Linear`, under the name that PyTorch prints for attention's output projection."""


def _additive(mask: Tensor, role: str, like: Tensor) -> Tensor:
    """A mask as what it adds to the scores. A bool one is true where a query may not look."""
    check_tensor(mask, "MultiheadAttention", role)
    if mask.dtype is bool_:
        return like.new_zeros(()).masked_fill(mask, -math.inf)
    if not mask.dtype.is_floating_point:
        raise AssertionError(f"only bool and floating types of {role} are supported: {mask.dtype}")
    return mask


def _with_one_more(tensor: Tensor, dim: int, extra: Tensor) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = 1
    return cat([tensor, extra.expand(shape)], dim)


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in ``num_heads`` groups of features, and projects.

    Sequences are ``(L, N, E)``, or ``(N, L, E)`` with ``batch_first``, or ``(L, E)``.
    ``add_bias_kv`` appends a learnt key and value to each, and ``add_zero_attn`` ones of zeros.
    """

    in_proj_weight: Parameter | None
    q_proj_weight: Parameter
    k_proj_weight: Parameter
    v_proj_weight: Parameter
    in_proj_bias: Parameter | None
    bias_k: Parameter | None
    bias_v: Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if embed_dim <= 0 or num_heads <= 0:
            raise ValueError(
                f"embed_dim and num_heads must be greater than 0, got {embed_dim} and {num_heads}"
            )
        if embed_dim % num_heads:
            raise AssertionError(
                f"embed_dim must be divisible by num_heads, got {embed_dim} and {num_heads}"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if each is None else each for each in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        is_packed = self.kdim == self.vdim == embed_dim
        for name, shape, is_learnt in (
            ("in_proj_weight", (3 * embed_dim, embed_dim), is_packed),
            ("q_proj_weight", (embed_dim, embed_dim), not is_packed),
            ("k_proj_weight", (embed_dim, self.kdim), not is_packed),
            ("v_proj_weight", (embed_dim, self.vdim), not is_packed),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ):
            self.register_parameter(
                name, Parameter(empty(shape, device=device, dtype=dtype)) if is_learnt else None
            )
        self.out_proj = NonDynamicallyQuantizableLinear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if name.endswith("weight"):
                init.xavier_uniform_(parameter)
            else:
                (init.zeros_ if name == "in_proj_bias" else init.xavier_normal_)(parameter)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        for role, tensor in (("query", query), ("key", key), ("value", value)):
            check_tensor(tensor, "MultiheadAttention", role)
        q, k, v = query._spec.shape, key._spec.shape, value._spec.shape
        batch = 0 if self.batch_first else 1
        if not (
            len(q) == len(k) in (2, 3)
            and k[:-1] == v[:-1]
            and (q[-1], k[-1], v[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and (len(q) == 2 or q[batch] == k[batch])
        ):
            form = "(N, {}, {})" if self.batch_first else "({}, N, {})"
            wanted = map(form.format, "LSS", (self.embed_dim, self.kdim, self.vdim))
            raise AssertionError(
                f"expected query, key and value of shapes {', '.join(wanted)}, or all without N, "
                f"but got {list(q)}, {list(k)} and {list(v)}"
            )

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if weight is None:
            weights: Sequence[Tensor] = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif query is key is value:
            return F.linear(query, weight, bias).chunk(3, -1)
        else:
            weights = weight.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        return list(map(F.linear, (query, key, value), weights, biases))

    def _joint_mask(self, attn_mask: Any, padding: Any, queries: Tensor, count: int) -> Any:
        """What is added to the scores, for queries of shape ``([N,] heads, L, width)``."""
        *batch, heads, length, _ = queries.shape
        if attn_mask is not None:
            attn_mask = _additive(attn_mask, "attn_mask", queries)
            shapes = (length, count), (math.prod(batch) * heads, length, count)
            if attn_mask.shape not in shapes:
                raise RuntimeError(
                    f"The shape of attn_mask is {list(attn_mask.shape)}, but should be "
                    f"{list(shapes[0])} or {list(shapes[1])}"
                )
            if attn_mask.ndim == 3:
                attn_mask = attn_mask.unflatten(0, (*batch, heads))
        if padding is None:
            return attn_mask
        padding = _additive(padding, "key_padding_mask", queries)
        if padding.shape != (*batch, count):
            raise AssertionError(
                f"Expected key_padding_mask of shape {[*batch, count]}, got {list(padding.shape)}"
            )
        padding = padding[..., None, None, :]
        return padding if attn_mask is None else attn_mask + padding

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and with ``need_weights`` the attention's weights.

        ``key_padding_mask`` is ``(N, S)``, and ``attn_mask`` is ``(L, S)`` or
        ``(N * num_heads, L, S)``. A bool mask is true where a query may not look, and a float one
        is added to the scores. ``is_causal`` promises that ``attn_mask`` is the causal one.
        """
        self._check(query, key, value)
        if is_causal and attn_mask is None:
            raise RuntimeError(
                "Need attn_mask if specifying the is_causal hint: "
                "Transformer.generate_square_subsequent_mask() makes one"
            )
        time = 1 if self.batch_first and query._spec.ndim == 3 else 0
        per_head = self.num_heads, self.head_dim
        queries, keys, values = (
            each.unflatten(-1, per_head).movedim(time, -2)
            for each in self._projected(query, key, value)
        )
        mask = self._joint_mask(attn_mask, key_padding_mask, queries, keys.size(-2))
        extras = [] if self.bias_k is None else [(self.bias_k, self.bias_v)]
        if self.add_zero_attn:
            extras.append((keys.new_zeros(self.embed_dim),) * 2)  # type: ignore[arg-type]
        for pair in extras:
            keys, values = (
                _with_one_more(each, -2, extra.view(self.num_heads, 1, -1))  # type: ignore[union-attr]
                for each, extra in zip((keys, values), pair)
            )
            mask = None if mask is None else _with_one_more(mask, -1, mask.new_zeros(()))
        is_causal = bool(is_causal) and key_padding_mask is None and not (extras or need_weights)
        result = attend(
            queries,
            keys,
            values,
            None if is_causal else mask,
            self.dropout if self.training else 0.0,
            is_causal,
            weights=("mean" if average_attn_weights else "each") if need_weights else None,
        )
        mixed, weights = result if need_weights else (result, None)
        merged = mixed.movedim(-2, time).flatten(-2)
        return F.linear(merged, self.out_proj.weight, self.out_proj.bias), weights
