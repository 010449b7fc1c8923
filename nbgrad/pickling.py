"""Copying and pickling tensors.

Pickles name `rebuild_tensor` and hold its arguments, so both are a stored format: they may gain
optional arguments, but must not move or change.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from nbgrad.backends import backend_of, resolve_device
from nbgrad.backends.base import Extent
from nbgrad.core import dtypes
from nbgrad.core.spec import READONLY, TRACKING, ZERO, spec_of
from nbgrad.graph.base import Aliases, alias, allocate, as_class, make, zero_tensor
from nbgrad.graph.capture import interrupt
from nbgrad.ops import host

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def rebuild_tensor(
    cls: type[Tensor],
    values: Any,
    shape: tuple[int, ...],
    dtype: str,
    device: str,
    requires_grad: bool,
) -> Tensor:
    """``values`` is a NumPy array, or "zero" for a zero tensor, or "none" on a device
    without values.
    """
    spec = spec_of(shape, None, dtypes.BY_NAME[dtype], resolve_device(device))
    if isinstance(values, str):
        tensor = zero_tensor(spec) if values == "zero" else allocate(spec)
    else:
        tensor = host.from_data(values, spec.dtype).to(spec.device)
    return as_class(tensor, cls).requires_grad_(requires_grad)


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name != "_leaf_node"}


def reduce(self: Tensor, protocol: Any) -> tuple[Any, ...]:
    values: Any = "zero" if self._spec.flags & ZERO else "none"
    if not isinstance(self._storage, Extent):
        values = host.host_values(self)
    arguments = (
        type(self),
        values,
        self._spec.shape,
        self.dtype.name,
        str(self.device),
        self.requires_grad,
    )
    return rebuild_tensor, arguments, attributes_of(self) or None


def shallow_copy(self: Tensor) -> Tensor:
    twin = as_class(alias(self, self._spec.untracked), type(self)).requires_grad_(
        self.requires_grad
    )
    vars(twin).update(attributes_of(self))
    return twin


def deep_copy(self: Tensor, memo: dict[Any, Any]) -> Tensor:
    """Tensors that share memory, and are copied together, share memory afterwards."""
    if not self.is_leaf:
        raise RuntimeError(
            "Only Tensors created explicitly by the user (graph leaves) support the deepcopy "
            "protocol: use detach().clone()"
        )
    interrupt("it deep-copies a tensor")
    spec, storage = self._spec, self._storage
    key = "storage", id(storage)
    if key not in memo:
        backend = backend_of(spec.device)
        copied = (
            storage
            if isinstance(storage, Extent)
            else backend.upload(backend.download(storage).copy(), spec.device)
        )
        memo[key] = copied, Aliases(), storage  # the original is held so that its id stays its own
    copied, aliases, _ = memo[key]
    twin = make(spec.with_flags(spec.flags & ~(TRACKING | READONLY)), copied, self._offset, aliases)
    twin = memo[id(self)] = as_class(twin, type(self)).requires_grad_(self.requires_grad)
    twin._grad = copy.deepcopy(None if self._grad is None else self._grad.detach(), memo)
    vars(twin).update(copy.deepcopy(attributes_of(self), memo))
    return twin
