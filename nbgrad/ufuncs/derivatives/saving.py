"""Choose which values of a forward routine are taped. The reverse one works out the others again.

It is a minimum cut between what cannot be worked out again and what the reverse routine needs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nbgrad.core.dtypes import bool_, int64
from nbgrad.kernels.expr import Expr, walk
from nbgrad.kernels.routines.statements import Repeat, Routine

_TURNS = 16  # how much more a value costs for each loop around it
_SOURCE, _SINK = "source", "sink"


def to_tape(forward: Routine, roots: Sequence[Expr]) -> dict[Repeat | None, list[Expr]]:
    """By block, for a reverse routine that uses ``roots``."""
    plan, counters = forward.plan, {loop.counter for loop in forward.of_kind(Repeat)}
    dear = {node for node in forward.nodes if node.op in ("call", "item")}
    homes: dict[Expr, Repeat | None] = {}  # of the terms that the forward routine could work out
    from_data: set[Expr] = set()
    edges: dict[Any, dict[Any, float]] = defaultdict(dict)
    nodes = walk(roots)
    for node in nodes:
        is_read = node.op == "read"
        if node.op == "given" and id(node) in plan.home:
            homes[node] = plan.home[id(node)]
        elif node.op == "given" or (is_read and node.detail not in forward.inputs):
            continue
        elif all(arg in homes for arg in node.args):
            homes[node] = max(map(homes.get, node.args), key=plan.depth.__getitem__, default=None)
        else:
            continue
        if (is_read and not node.detail.is_number) or not from_data.isdisjoint(node.args):
            from_data.add(node)
        # An input may be changed behind autograd's back. Indices and counts must not follow it.
        steers = node.dtype is int64 and node.op != "routine" and node in from_data
        steers &= is_read or any(arg in from_data and arg.dtype is not int64 for arg in node.args)
        is_source = steers or node in dear or (node.op == "given" and node not in counters)
        for before in (
            [_SOURCE] if is_source else [(arg, 1) for arg in node.args if (arg, 0) in edges]
        ):
            edges[before][node, 0] = math.inf
            cost = _TURNS ** plan.depth[homes[node]] * (1 if node.dtype is bool_ else 8)
            edges[node, 0][node, 1] = math.inf if node.op == "routine" else cost
    needed = [*roots, *(arg for node in nodes if node not in homes for arg in node.args)]
    for node in needed:
        if (node, 0) in edges:
            edges[node, 1][_SINK] = math.inf
    beyond = _beyond_the_cut(edges)
    taped = defaultdict(list)
    for node in nodes:
        if (node, 1) in beyond and (node, 0) not in beyond:
            taped[homes[node]].append(node)
    return taped


def _beyond_the_cut(edges: dict[Any, dict[Any, float]]) -> dict[Any, Any]:
    """The sink's side of the minimum cut that is nearest to it, which leaves least to do again."""
    room: dict[Any, dict[Any, float]] = defaultdict(dict)  # by an edge's end, then by its start
    for start, ends in edges.items():
        for end, capacity in ends.items():
            room[end][start], room[start][end] = capacity, 0
    while True:
        toward: dict[Any, Any] = {_SINK: None}
        queue = [_SINK]
        for end in queue:
            for start, left in room[end].items():
                if left and start not in toward:
                    toward[start] = end
                    queue.append(start)
            if _SOURCE in toward:
                break
        else:
            return toward
        path: list[tuple[Any, Any]] = []
        start = _SOURCE
        while (end := toward[start]) is not None:
            path.append((start, end))
            start = end
        flow = min(room[end][start] for start, end in path)
        for start, end in path:
            room[end][start] -= flow
            room[start][end] += flow
