"""The view family: the same memory under another layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core.spec import CONJ, NEG, Spec
from nbgrad.graph.base import aliases_of, counting, make, zero_tensor
from nbgrad.graph.forward import is_absent
from nbgrad.graph.instance import Instance, Patch
from nbgrad.graph.mutation import base_of, watch_view
from nbgrad.graph.regions import Region, overlaps_itself

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def view_of(source: Tensor, spec: Spec, offset: int) -> Tensor:
    """A view, noted so that a later write to its base can bring it up to date."""
    view = make(spec, source._storage, offset, source._aliases or aliases_of(source))
    base = None if source._base is None else base_of(source)
    view._base = source if base is None else base
    watch_view(view)
    return view


class View(Instance):
    """A member says only how it changes a layout. Its derivatives follow from that."""

    is_view = reads_zero_tensors = True

    def __init__(self, keys: tuple[Any, ...], *parameters: Any) -> None:
        self.keys, self.parameters = keys, parameters
        self.source: Spec = keys[0]
        self.result, self.shift = self.arrange(self.source, *parameters)

    def arrange(self, spec: Spec, *parameters: Any) -> tuple[Spec, int]:
        """The view's spec, and its first element's distance from the source's."""
        raise NotImplementedError

    def launch(self) -> Launch:
        result, shift = self.result, self.shift
        scale = self.source.dtype.itemsize // result.dtype.itemsize
        return lambda source: view_of(source, result, source._offset * scale + shift)

    @functools.cached_property
    def region(self) -> Region:
        """Where the view would lie in a contiguous source."""
        holder = self.source.form
        view, shift = self.arrange(holder, *self.parameters)
        return Region(holder, view, shift * view.dtype.itemsize)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor | Patch:
        return patch(self.region, g)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return self.primitive.call([tangents[0], *operands[1:]], *self.parameters)


class Rearrangement(View):
    """A view that holds each element once, so that its gradient is just another view."""

    def undo(self, g: Spec) -> Spec | None:
        """The layout that reads a gradient in the source's shape, if there is one."""
        raise NotImplementedError

    def fused_pull(self, index: int, g: Spec, saved: Sequence[int], addend: Spec | None) -> Any:
        spec = None if addend is not None else self.undo(g.untracked)
        return spec and relabelling(spec)


def relabelling(spec: Spec) -> Launch:
    """A pull that reads the gradient under another spec."""
    return lambda g: make(spec, g._storage, g._offset, g._aliases or aliases_of(g))


def patch(region: Region, g: Tensor) -> Tensor | Patch:
    """The gradient of a holder, given that of a region in which no element repeats."""
    if is_absent(g):
        return zero_tensor(region.holder.form)
    return Patch(region.holder, lambda buffer: region.of(buffer).add_(g), [g])


def pull_region(region: Region, g: Tensor) -> Tensor | Patch:
    """The same for any region."""
    holder, view, _ = region
    if region.is_inside and not overlaps_itself(holder):
        repeated = [d for d, (n, s) in enumerate(zip(view.shape, view.strides)) if n > 1 and s == 0]
        if repeated:
            g = g.sum(repeated, keepdim=True)
            region = region._replace(view=view.viewed(g._spec.shape, view.strides))
        if not overlaps_itself(region.view):
            return patch(region, g)
    return _pull_overlapping(region, g)


def _pull_overlapping(region: Region, g: Tensor) -> Tensor:
    """Add up the gradient by address. Elements of the holder at one address share its total."""
    holder, view, start = region
    shift = start // view.dtype.itemsize
    before = max(0, -shift)
    length = before + max(holder.span, shift + view.span)
    addresses = counting(length, g)

    def totals(spec: Spec, first: int, values: Tensor) -> Tensor:
        places = addresses.as_strided(spec.shape, spec.strides, first).reshape(-1)
        return g.new_zeros(length).index_add(0, places, values.reshape(-1))

    total = totals(view, before + shift, g.conj() if view.flags & CONJ else g)
    if view.flags & NEG:
        total = -total
    if overlaps_itself(holder):
        sharers = totals(holder, before, g.new_ones(holder.shape))
        total = total / (sharers + (sharers == 0))
    return total.as_strided(holder.shape, holder.strides, before)
