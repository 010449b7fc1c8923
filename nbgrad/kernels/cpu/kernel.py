"""A body specialised for the CPU: which loop nest, how wide, and how each operand steps."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbgrad.kernels import narrow, vecmath
from nbgrad.kernels.cpu import jit, target
from nbgrad.kernels.expr import listing, walk
from nbgrad.kernels.loop import Body
from nbgrad.kernels.routines.jobs import USUAL_TURNS

BUFFERED_COLUMNS = 4096  # the widest tile for nests that keep a row on the stack
STAGED_COLUMNS = 256  # the widest tile for a kernel with transposed operands


class Lowered(NamedTuple):
    """A body with its math functions written out, and a measure of its cost."""

    body: Body
    listing: str
    operations: int
    has_loops: bool


@functools.lru_cache(maxsize=4096)
def lower(body: Body) -> Lowered:
    body = body.rewritten(vecmath.expand)
    if not target.CONVERTS_FLOAT16:
        body = body.rewritten(narrow.with_integers)
    weights = {"constant": 0, "load": 0, "div": 8, "rem": 8, "sqrt": 8, "libm": 200}
    weights["routine"] = USUAL_TURNS
    return Lowered(
        body,
        listing(body.roots()),
        operations=sum(weights.get(node.op, 1) for node in walk(body.roots(), rare=False)),
        has_loops=any(node.op == "routine" for node in body.nodes),
    )


class Packing(NamedTuple):
    """Several rows of a few ``columns``, as xyz or RGB, share a vector.

    An operand has an element per row, or per column, or is contiguous across the rows, or constant.
    """

    columns: int
    per_row: tuple[int, ...]
    per_column: tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    """Code for a two-dimensional tile. Its sizes and row strides are run-time arguments.

    ``steps`` holds each operand's stride in bytes along a row, or None where that too is left to
    run time. ``transposed`` operands, given with their item sizes, are contiguous down the columns.
    """

    nest: str
    lowered: Lowered
    lanes: int
    steps: tuple[int | None, ...]
    transposed: tuple[tuple[int, int], ...] = ()
    packing: Packing | None = None
    streams: bool = False  # whether it writes past the caches

    @functools.cached_property
    def varying(self) -> set[int]:
        """The ids of the expressions whose value changes along a row."""
        found: set[int] = set()
        for node in self.lowered.body.nodes:
            moves = node.op in ("load", "position") and (
                self.steps[node.detail[0]] != 0 or node.detail[0] in self.lowered.body.written
            )
            folds = node.op in ("accumulated", "incoming")
            if moves or folds or any(id(arg) in found for arg in node.args):
                found.add(id(node))
        return found


@functools.lru_cache(maxsize=8192)
def address(kernel: Kernel) -> int:
    def define() -> Any:
        from nbgrad.kernels.cpu import nests

        return nests.define(kernel)

    shape = f"{kernel.nest} {kernel.lanes} {kernel.steps} {kernel.transposed} {kernel.packing}"
    return jit.address(f"{shape} {kernel.streams}\n{kernel.lowered.listing}", define)
