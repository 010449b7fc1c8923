"""Shape and stride algebra. Strides count elements and are never negative."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

type Shape = tuple[int, ...]
type Strides = tuple[int, ...]

MAX_DIMS = 256
MAX_REDUCED_DIMS = 64  # PyTorch's limit for reductions, and NumPy's for everything
MAX_EXTENT = 2**63 - 1


class Size(tuple[int, ...]):
    """The shape of a tensor: a tuple that can count its elements."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return Size(item) if type(index) is slice else item

    def __add__(self, other: tuple[Any, ...]) -> Size:
        return Size(tuple.__add__(self, other))

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"


def as_int(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")
    return operator.index(value)


def as_ints(values: Any, what: str) -> tuple[int, ...]:
    """One int, or a sequence of them, as a tuple."""
    if not isinstance(values, (tuple, list, range)):
        return (as_int(values, what),)
    for value in values:
        if type(value) is not int:
            return tuple([as_int(each, f"each element of {what}") for each in values])
    return tuple(values)


def check_shape(shape: Shape) -> None:
    if len(shape) > MAX_DIMS:
        raise RuntimeError(f"a tensor has at most {MAX_DIMS} dimensions, but got {len(shape)}")
    for size in shape:
        if size < 0:
            raise RuntimeError(
                f"Trying to create tensor with negative dimension {size}: {list(shape)}"
            )
    if math.prod(size for size in shape if size) > MAX_EXTENT:
        raise RuntimeError(f"Storage size calculation overflowed with sizes={list(shape)}")


def wrap_dim(dim: Any, ndim: int) -> int:
    """A dimension as a non-negative int. A 0-dim tensor accepts 0 and -1."""
    if type(dim) is not int:
        dim = as_int(dim, "dim")
    bound = ndim or 1
    if not -bound <= dim < bound:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-bound}, {bound - 1}], "
            f"but got {dim})"
        )
    return dim % bound


def wrap_dims(dims: Any, ndim: int) -> tuple[int, ...]:
    wrapped = tuple(wrap_dim(dim, ndim) for dim in as_ints(dims, "dim"))
    for dim in wrapped:
        if wrapped.count(dim) > 1:
            raise RuntimeError(f"dim {dim} appears multiple times in the list of dims")
    return wrapped


def replaced(values: Sequence[int], dim: int, *new: int) -> tuple[int, ...]:
    """``values`` with the entry at ``dim`` replaced by any number of others."""
    return (*values[:dim], *new, *values[dim + 1 :])


def strides_in_order(shape: Shape, innermost_first: Iterable[int]) -> Strides:
    strides, step = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def contiguous_strides(shape: Shape) -> Strides:
    return strides_in_order(shape, range(len(shape) - 1, -1, -1))


def same_addresses(shape: Shape, first: Strides, second: Strides) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, first, second))


def span(shape: Shape, strides: Strides) -> int:
    """The number of storage elements from the first element to the last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))


def is_nested(shape: Shape, strides: Strides) -> bool:
    """Whether each dimension steps over all the finer ones, which rules out any overlap."""
    reach = 0
    for stride, size in sorted((s, n) for s, n in zip(strides, shape) if n != 1):
        if stride <= reach:
            return 0 in shape
        reach += (size - 1) * stride
    return True


def is_dense(shape: Shape, strides: Strides) -> bool:
    """Whether the layout is a permutation of a contiguous one."""
    return is_nested(shape, strides) and span(shape, strides) == math.prod(shape)


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        ndim = max(len(result), len(shape))
        left, right = ((1,) * (ndim - len(s)) + s for s in (result, shape))
        for dim in reversed(range(ndim)):
            a, b = left[dim], right[dim]
            if a != b and a != 1 and b != 1:
                raise RuntimeError(
                    f"The size of tensor a ({a}) must match the size of tensor b ({b}) at "
                    f"non-singleton dimension {dim} (shapes {list(result)} and {list(shape)})"
                )
        result = tuple(b if a == 1 else a for a, b in zip(left, right))
    return result


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(
        a in (1, b) for a, b in zip(reversed(shape), reversed(target))
    )


def check_broadcasts(shape: Shape, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target))
    if len(shape) > len(target) or any(n != m and n != 1 for n, m in pairs):
        raise RuntimeError(f"shape {list(shape)} cannot be broadcast to {list(target)}")


def broadcast_strides(shape: Shape, strides: Strides, target: Shape) -> Strides:
    """The strides that read a tensor as if it had the shape ``target``."""
    lead = len(target) - len(shape)
    kept = (s if n == m else 0 for n, m, s in zip(shape, target[lead:], strides))
    return (*(0,) * lead, *kept)


def strides_following(shape: Shape, operands: Sequence[Strides]) -> Strides:
    """Dense strides that order dimensions as the operands do, the first having the most say."""

    def compare(inner: int, outer: int) -> int:
        for strides in operands:
            a, b = strides[inner], strides[outer]
            if a and b and (a != b or shape[inner] > shape[outer]):
                return -1 if a < b else 1
        return 0

    # Broadcast dimensions have no opinion, so this is no total order and `sorted` cannot do it.
    order = list(range(len(shape) - 1, -1, -1))
    for start in range(1, len(order)):
        moving = start
        for other in range(start - 1, -1, -1):
            verdict = compare(order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
    return strides_in_order(shape, order)


def infer_shape(requested: Shape, numel: int) -> Shape:
    """Fill in the ``-1`` of a shape given to ``view`` or ``reshape``."""
    if requested.count(-1) > 1:
        raise RuntimeError(f"only one dimension can be inferred, but got {list(requested)}")
    if min(requested, default=0) < -1:
        raise RuntimeError(f"invalid shape dimension {min(requested)} in {list(requested)}")
    known = math.prod(size for size in requested if size != -1)
    if -1 in requested and known == 0 and numel == 0:
        raise RuntimeError(
            f"cannot reshape tensor of 0 elements into shape {list(requested)} because the "
            "unspecified dimension size -1 can be any value and is ambiguous"
        )
    shape = tuple(numel // (known or 1) if size == -1 else size for size in requested)
    if math.prod(shape) != numel:
        raise RuntimeError(f"shape '{list(requested)}' is invalid for input of size {numel}")
    return shape


def view_strides(shape: Shape, strides: Strides, target: Shape) -> Strides | None:
    """Strides that read the same elements in the same order under another shape, if any do."""
    if 0 in shape or not shape:
        return strides if shape == target else contiguous_strides(target)
    runs: list[list[int]] = []  # [length, stride] of evenly spaced elements, outermost first
    for size, stride in zip(shape, strides):
        if size == 1:
            continue
        if runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        else:
            runs.append([size, stride])
    left, step = runs.pop() if runs else (1, strides[-1])
    result = []
    for size in reversed(target):
        if left == 1 and size != 1:
            left, step = runs.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))
