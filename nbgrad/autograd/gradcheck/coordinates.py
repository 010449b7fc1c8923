"""Tensors as vectors of real numbers on the host, where all the comparing is done.

A complex element is two coordinates. PyTorch's convention for complex gradients is then just the
transpose of the real Jacobian, so nothing else in the checks needs to know of complex numbers.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core.formats import strided
from nbgrad.ops.host import NDArray, from_data, host_values


def dense_values(tensor: Tensor) -> NDArray:
    return host_values(tensor if tensor.layout is strided else tensor.detach().to_dense())


class Space:
    """The coordinates of tensors like one input or output, which stands at ``position``."""

    def __init__(self, tensor: Tensor, position: int) -> None:
        self.tensor, self.position = tensor, position
        self.elements = np.arange(tensor.numel())  # the flat indices of those that are checked
        self.parts = 2 if tensor.dtype.is_complex else 1
        self.wide = np.complex128 if tensor.dtype.is_complex else np.float64

    @property
    def size(self) -> int:
        return len(self.elements) * self.parts

    def vector(self, tensor: Tensor | None) -> NDArray:
        """A copy of the coordinates. An absent gradient or tangent counts as zeros."""
        if tensor is None:
            return np.zeros(self.size)
        return dense_values(tensor).reshape(-1)[self.elements].astype(self.wide).view(np.float64)

    def tensor_at(self, vector: NDArray) -> Tensor:
        """A dense tensor with these coordinates, on the device of the one that it stands for."""
        values = np.zeros(self.tensor.numel(), self.wide)
        values[self.elements] = vector.view(self.wide)
        shaped = values.reshape(self.tensor.shape)
        return from_data(shaped, self.tensor.dtype).to(self.tensor.device)

    def zeros(self) -> Tensor:
        return self.tensor_at(np.zeros(self.size))

    def random(self, generator: np.random.Generator) -> Tensor:
        return self.tensor_at(generator.uniform(-1, 1, self.size))

    def axis(self, coordinate: int) -> NDArray:
        return np.eye(1, self.size, coordinate)[0]

    def probes(self, generator: np.random.Generator) -> Iterator[NDArray]:
        """A random unit vector along the real axes, and one along any imaginary axes."""
        for part in range(self.parts if self.size else 0):
            probe = np.zeros(self.size)
            probe[part :: self.parts] = generator.random(len(self.elements))
            yield probe / np.linalg.norm(probe)

    def describe(self, coordinate: int) -> str:
        element, part = divmod(coordinate, self.parts)
        index = [int(each) for each in np.unravel_index(self.elements[element], self.tensor.shape)]
        return f"element {index}" + (f" ({('real', 'imaginary')[part]} part)" * (self.parts == 2))


class DenseInput(Space):
    """An input that is moved in place, since a function may reach it through a closure."""

    def __init__(self, tensor: Tensor, position: int) -> None:
        super().__init__(tensor, position)
        if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride())):
            raise RuntimeError(
                f"input {position} has a dimension with stride 0 (shape {list(tensor.shape)}, "
                f"strides {list(tensor.stride())}), so its elements cannot be moved one at a time. "
                "Pass a contiguous() copy, or expand it inside the function."
            )
        self.origin, self.original = self.vector(tensor), tensor.detach().clone()

    @contextlib.contextmanager
    def moved(self, step: NDArray) -> Iterator[Tensor]:
        data = self.tensor.data  # writes to it leave the recorded graph usable
        try:
            data.copy_(self.tensor_at(self.origin + step))
            yield self.tensor
        finally:
            data.copy_(self.original)


class SparseInput(Space):
    """An input that is moved in its specified elements if ``masked``, and otherwise in all."""

    def __init__(self, tensor: Tensor, position: int, masked: bool) -> None:
        super().__init__(tensor, position)
        ones = self.tensor_at(np.ones(self.size))
        if masked:
            self.mask = tensor.detach().coalesce() if tensor.is_sparse else tensor.detach()
            self.elements = np.flatnonzero(dense_values(ones.sparse_mask(self.mask)))
        else:
            self.mask = ones.to_sparse(**tensor._storage.pattern.format._asdict())
        self.origin = self.vector(tensor)

    @contextlib.contextmanager
    def moved(self, step: NDArray) -> Iterator[Tensor]:
        yield self.tensor_at(self.origin + step).sparse_mask(self.mask).requires_grad_()


Input = DenseInput | SparseInput
