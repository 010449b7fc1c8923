"""Nested tuples, lists and dicts, whose other items are leaves."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.layout import Size


def _is_branch(tree: Any) -> bool:
    return isinstance(tree, (tuple, list, dict)) and not isinstance(tree, Size)


def leaves(tree: Any) -> list[Any]:
    if not _is_branch(tree):
        return [tree]
    return [
        leaf
        for item in (tree.values() if isinstance(tree, dict) else tree)
        for leaf in leaves(item)
    ]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if not _is_branch(tree):
        return function(tree)
    if isinstance(tree, dict):
        items = {key: mapped(function, value) for key, value in tree.items()}
        return (
            defaultdict(tree.default_factory, items)
            if isinstance(tree, defaultdict)
            else type(tree)(items)
        )
    return getattr(tree, "_make", type(tree))([mapped(function, item) for item in tree])


def refilled(tree: Any, new_leaves: Iterable[Any]) -> Any:
    """The tree's structure around other leaves."""
    remaining = iter(new_leaves)
    return mapped(lambda leaf: next(remaining), tree)


def matched(tree: Any, other: Any, what: str, *, may_stop_short: bool = False) -> list[Any]:
    """The leaf of ``other`` for each leaf of ``tree``. One that stops short stands for a branch."""
    if not _is_branch(other) and (may_stop_short or not _is_branch(tree)):
        return [other] * len(leaves(tree))
    pairs: Any = None
    if isinstance(tree, dict) and isinstance(other, dict) and tree.keys() == other.keys():
        pairs = ((tree[key], other[key]) for key in tree)
    elif all(isinstance(each, (tuple, list)) for each in (tree, other)) and len(tree) == len(other):
        pairs = zip(tree, other)
    if pairs is None:
        raise ValueError(
            f"{what} has the structure {_outline(other)} where {_outline(tree)} is needed"
        )
    return [leaf for a, b in pairs for leaf in matched(a, b, what, may_stop_short=may_stop_short)]


def _outline(tree: Any) -> str:
    return repr(mapped(lambda leaf: "*", tree)).replace("'*'", "*")


def tensors(tree: Any, what: str) -> list[Tensor]:
    """The leaves, of which there must be some, all tensors."""
    found = leaves(tree)
    for leaf in found or [tree]:
        if not isinstance(leaf, Tensor):
            raise RuntimeError(
                f"{what} must be a Tensor or a nest of Tensors, but has {type(leaf).__name__}"
            )
    return found
