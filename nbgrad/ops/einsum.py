"""Sums of products over labelled dimensions, as a chain of matrix products."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import re
import string
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core.layout import Shape, as_int, as_ints, wrap_dims
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.out import deliver

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

type Labels = tuple[Hashable, ...]
type Step = tuple[Any, ...]  # the name of a method, then its arguments
type Contraction = Callable[[Sequence[Tensor]], Tensor]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_MOST_SEARCHED = 5  # operands, for which every order is tried


def _labels(term: str, covered: Callable[[int], int]) -> Labels:
    """Letters, and for an ellipsis the negative numbers up to -1, which line up as in broadcasting.

    ``covered`` says how many dimensions an ellipsis stands for, beside so many letters.
    """
    parts = _TERM.fullmatch(term)
    if parts is None:
        raise RuntimeError(
            f"einsum(): invalid subscripts {term!r}: they must be in [a-zA-Z], with at most one ..."
        )
    before, ellipsis, after = parts.groups()
    count = covered(len(before + after)) if ellipsis else 0
    return (*before, *range(-count, 0), *after)


def _parse(equation: str, shapes: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise RuntimeError(
            f"einsum(): the equation {equation!r} has {len(terms)} operands, but got {len(shapes)}"
        )
    inputs = [
        _labels(term, functools.partial(int.__sub__, len(shape)))
        for term, shape in zip(terms, shapes)
    ]
    for position, (term, labels, shape) in enumerate(zip(terms, inputs, shapes)):
        if len(labels) != len(shape):
            raise RuntimeError(
                f"einsum(): the subscripts {term!r} do not match the {len(shape)} dimensions of "
                f"operand {position}"
            )
    seen = collections.Counter(itertools.chain(*inputs))
    if not arrow:
        right = "..." + "".join(letter for letter in _LETTERS if seen[letter] == 1)
    output = _labels(right, lambda _: sum(type(label) is int for label in seen))
    if len(set(output)) < len(output) or not seen.keys() >= set(output):
        raise RuntimeError(
            f"einsum(): each output subscript in {right!r} must appear once, and in an operand"
        )
    return inputs, output


def _sizes(inputs: Sequence[Labels], shapes: Sequence[Shape]) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {}
    for position, (labels, shape) in enumerate(zip(inputs, shapes)):
        for label, size in zip(labels, shape):
            known = sizes.get(label, 1)
            if size != shape[labels.index(label)] or (known != size and 1 not in (known, size)):
                raise RuntimeError(
                    f"einsum(): subscript {label if type(label) is str else '...'} has size {size} "
                    f"in operand {position}, which does not match its size of {known} elsewhere"
                )
            sizes[label] = size if known == 1 else known
    return sizes


class _Term:
    """A tensor to come: its labels, and the steps that lead to it from an operand or a product."""

    def __init__(self, labels: Sequence[Hashable], shape: Sequence[int]) -> None:
        self.labels, self.shape = list(labels), tuple(shape)
        self.steps: list[Step] = []

    def _drop(self, dims: Sequence[int], *step: Any) -> None:
        if dims:
            self.steps.append(step)
            self.labels = [label for d, label in enumerate(self.labels) if d not in dims]
            self.shape = tuple(size for d, size in enumerate(self.shape) if d not in dims)

    def simplify(self, sizes: dict[Hashable, int]) -> None:
        """Take diagonals, and drop the dimensions that only broadcast."""
        for label in list(self.labels):
            if len(dims := [d for d, each in enumerate(self.labels) if each == label][:2]) > 1:
                size = self.shape[dims[0]]
                self._drop(dims, "diagonal", 0, *dims)
                self.labels, self.shape = [*self.labels, label], (*self.shape, size)
        ones = tuple(d for d, label in enumerate(self.labels) if self.shape[d] != sizes[label])
        self._drop(ones, "squeeze", ones)

    def keep(self, wanted: set[Hashable]) -> None:
        dims = tuple(d for d, label in enumerate(self.labels) if label not in wanted)
        self._drop(dims, "sum", dims)

    def arrange(self, labels: Sequence[Hashable], shape: Sequence[int]) -> list[Step]:
        """All the steps to ``shape``, with the dimensions in the order of ``labels``."""
        order = tuple(self.labels.index(label) for label in labels if label in self.labels)
        if order != tuple(sorted(order)):
            self.steps.append(("permute", order))
        if tuple(self.shape[dim] for dim in order) != tuple(shape):
            self.steps.append(("reshape", tuple(shape)))
        return self.steps


type Path = list[tuple[int, int]]  # each pair of places is replaced by its product, at the first


def _cheapest(
    terms: list[frozenset[Hashable]], output: set[Hashable], sizes: dict[Hashable, int]
) -> tuple[int, Path]:
    """The multiplications that the best order needs, and that order."""
    if len(terms) == 1:
        return 0, []
    uses = collections.Counter(itertools.chain(output, *terms))

    def volume(labels: frozenset[Hashable]) -> int:
        return math.prod(sizes[label] for label in labels)

    def product(i: int, j: int) -> frozenset[Hashable]:
        return (terms[i] ^ terms[j]) | {label for label in terms[i] & terms[j] if uses[label] > 2}

    def starting_with(i: int, j: int) -> tuple[int, Path]:
        rest = [product(i, j) if k == i else term for k, term in enumerate(terms) if k != j]
        cost, path = _cheapest(rest, output, sizes)
        return cost + volume(terms[i] | terms[j]), [(i, j), *path]

    def growth_then_work(pair: tuple[int, int]) -> tuple[int, int]:
        a, b = (terms[k] for k in pair)
        return volume(product(*pair)) - volume(a) - volume(b), volume(a | b)

    pairs = list(itertools.combinations(range(len(terms)), 2))
    if len(terms) > _MOST_SEARCHED:
        pairs = [min(pairs, key=growth_then_work)]
    return min(starting_with(*pair) for pair in pairs)


def _multiply(
    left: _Term, right: _Term, wanted: set[Hashable], sizes: dict[Hashable, int]
) -> tuple[_Term, str, list[Step], list[Step]]:
    """The product, the method that gives it, and the steps that prepare each factor."""
    shared = [label for label in left.labels if label in right.labels]
    batch, depth = ([each for each in shared if (each in wanted) is kept] for kept in (True, False))
    rows, columns = ([each for each in x.labels if each not in shared] for x in (left, right))
    labels = [*batch, *rows, *columns]
    result = _Term(labels, [sizes[label] for label in labels])
    if not depth:
        shapes = (
            [sizes[each] if each in x.labels else 1 for each in labels] for x in (left, right)
        )
        return (
            result,
            "mul",
            left.arrange(labels, next(shapes)),
            right.arrange(labels, next(shapes)),
        )
    lead = result.shape[: len(batch)]
    m, k, n = (math.prod(sizes[label] for label in group) for group in (rows, depth, columns))
    if (*lead, m, n) != result.shape:
        result.steps.append(("view", result.shape))
    return (
        result,
        "matmul",
        left.arrange([*batch, *rows, *depth], (*lead, m, k)),
        right.arrange([*batch, *depth, *columns], (*lead, k, n)),
    )


def _after(steps: list[Step], x: Tensor) -> Tensor:
    for method, *arguments in steps:
        x = getattr(x, method)(*arguments)
    return x


def _contraction(inputs: Sequence[Labels], output: Labels, shapes: Sequence[Shape]) -> Contraction:
    sizes, terms = _sizes(inputs, shapes), list(map(_Term, inputs, shapes))

    def needed_beside(*chosen: _Term) -> set[Hashable]:
        return set(output).union(*(term.labels for term in terms if term not in chosen))

    for term in terms:
        term.simplify(sizes)
    for term in terms:
        term.keep(needed_beside(term))
    products: list[Any] = []
    for i, j in _cheapest([frozenset(term.labels) for term in terms], set(output), sizes)[1]:
        terms[i], *how = _multiply(terms[i], terms[j], needed_beside(terms[i], terms[j]), sizes)
        products.append((i, j, *how))
        del terms[j]
    finish = terms[0].arrange(output, [sizes[label] for label in output])
    if len(products) > 1:  # so that the layout does not depend on the order chosen
        finish.append(("contiguous",))
    elif not (products or finish):
        finish.append(("__getitem__", ...))

    def contract(operands: Sequence[Tensor]) -> Tensor:
        values = list(operands)
        for i, j, method, left, right in products:
            values[i] = getattr(_after(left, values[i]), method)(_after(right, values.pop(j)))
        return _after(finish, values[0])

    return contract


@functools.lru_cache(maxsize=1024)
def _plan_equation(equation: str, *shapes: Shape) -> Contraction:
    return _contraction(*_parse(equation, shapes), shapes)


def _spelled(sublist: Any) -> str:
    if not isinstance(sublist, (list, tuple)):
        raise TypeError(f"einsum(): expected a list of subscripts, not {type(sublist).__name__}")
    if any(each is not ... and each not in range(len(_LETTERS)) for each in sublist):
        raise ValueError(f"einsum(): subscripts in a list must be in [0, 52), but got {sublist}")
    return "".join("..." if each is ... else _LETTERS[each] for each in sublist)


def einsum(*args: Any) -> Tensor:
    """``einsum(equation, *operands)``: products summed over the subscripts not in the output.

    Each operand may instead be followed by its subscripts as a list of ints. The output's go last.
    Several operands are multiplied in the order that takes the least arithmetic.

    >>> nbgrad.einsum("ij,j->i", nbgrad.ones(2, 3), nbgrad.arange(3.0))
    tensor([3., 3.])
    """
    if len(args) < 2:
        raise ValueError("einsum(): must specify the equation and at least one operand")
    equation, operands = args[0], args[1:]
    if isinstance(equation, AnyTensor):
        equation, operands = ",".join(map(_spelled, args[1::2])), args[:-1:2]
        equation += f"->{_spelled(args[-1])}" if len(args) % 2 else ""
    elif not isinstance(equation, str):
        raise TypeError(f"einsum(): the equation must be str, not {type(equation).__name__}")
    elif len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    for operand in operands:
        check_tensor(operand, "einsum", "operands")
    return _plan_equation(equation, *[each._spec.shape for each in operands])(operands)


@functools.lru_cache(maxsize=1024)
def _plan_dims(a: Shape, b: Shape, a_dims: Shape, b_dims: Shape) -> Contraction:
    if len(a_dims) != len(b_dims) or (a_dims and not (a and b)):
        raise RuntimeError(
            f"cannot pair dimensions {list(a_dims)} of {list(a)} with {list(b_dims)} of {list(b)}"
        )
    paired = dict(zip(wrap_dims(b_dims, len(b)), wrap_dims(a_dims, len(a))))
    for second, first in paired.items():
        if a[first] != b[second] and 1 not in (a[first], b[second]):
            raise RuntimeError(
                f"contracted dimensions need to match, but first has size {a[first]} in dim "
                f"{first} and second has size {b[second]} in dim {second}"
            )
    inputs = [tuple(range(len(a))), tuple(paired.get(d, len(a) + d) for d in range(len(b)))]
    output = tuple(label for label in itertools.chain(*inputs) if label not in paired.values())
    return _contraction(inputs, output, [a, b])


def tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: Tensor | None = None) -> Tensor:
    """Products summed over the last ``dims`` of ``a`` and the first of ``b``, or over two lists."""
    check_tensor(a, "tensordot", "a")
    check_tensor(b, "tensordot", "b")
    if isinstance(dims, AnyTensor):
        dims = dims.item() if dims.numel() == 1 else dims.tolist()
    if not isinstance(dims, (list, tuple)):
        if not 0 <= (count := as_int(dims, "dims")) <= min(a.ndim, b.ndim):
            raise RuntimeError(
                f"tensordot expects dims from 0 to {min(a.ndim, b.ndim)}, but got dims={count}"
            )
        dims = range(-count, 0), range(count)
    if len(dims) != 2 or a.dtype is not b.dtype:
        raise RuntimeError(
            "tensordot expects two lists of dimensions and one dtype, but got "
            f"{dims}, {a.dtype} and {b.dtype}"
        )
    plan = _plan_dims(a._spec.shape, b._spec.shape, *(as_ints(each, "dims") for each in dims))
    return deliver("tensordot", plan((a, b)).to(a.dtype), out)


def inner(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Products summed over the last dimension of both tensors."""
    check_tensor(input, "inner")
    check_tensor(other, "inner", "other")
    if not (input.ndim and other.ndim):
        return input.mul(other, out=out)
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(
            "inner() the last dimension must match on both input tensors but got shapes "
            f"{list(input.shape)} and {list(other.shape)}"
        )
    return tensordot(input, other, ([-1], [-1]), out)
