"""Evaluate a body on the few elements that one thread handles together."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from nbgrad.core.dtypes import float32, float64, int64
from nbgrad.kernels.cuda import atomics
from nbgrad.kernels.cuda.frame import Frame, Site
from nbgrad.kernels.cuda.routines import Translator, for_gpu
from nbgrad.kernels.expr import Expr, walk
from nbgrad.kernels.loop import Store

type Parts = Sequence[Expr]  # the real components of a value


class Elements:
    """At each of ``sites``, ``width`` neighbours along the first dimension: a lane for each.

    Every lane's loads come before any store, so that they are in flight together.
    """

    def __init__(self, frame: Frame, sites: Sequence[Site], width: int = 1) -> None:
        self.frame, self.program, self.sites, self.width = frame, frame.program, sites, width
        self.lanes = range(len(sites) * width)
        self.values: dict[int, list[Any]] = {}  # by a node's id, then by lane
        self.loaded: dict[tuple[int, ...], list[Parts]] = {}
        self.totals: Sequence[Parts] = ()  # of the fold, by lane

    def evaluate(self, roots: Sequence[Expr]) -> list[Parts]:
        """The values of ``roots`` in each lane."""
        for node in walk(roots, self.values):
            self.values[id(node)] = self._in_each_lane(node)
        return [[self.values[id(root)][lane] for root in roots] for lane in self.lanes]

    def _in_each_lane(self, node: Expr) -> list[Any]:
        frame = self.frame
        if self._is_by_value(node):  # left as it is until its use shows which width to pass
            return [node for _ in self.lanes]
        if node.op == "load":
            return [parts[node.detail[1] // node.dtype.itemsize] for parts in self.read(node)]
        if node.op == "position":
            operand = node.detail[0]
            step = frame.stride(0, operand) if self.width > 1 else 0
            offsets = (frame.offset(operand, site) for site in self.sites)
            each = (first + step * k for first in offsets for k in range(self.width))
            return [frame.start(operand) + offset.cast(int64) for offset in each]
        if node.op == "item":
            return [results[node.detail] for results in self.values[id(node.args[0])]]
        if node.op == "accumulated":
            return [total[node.detail] for total in self.totals]
        if node.op == "cast" and self._is_by_value(node.args[0]):  # noqa: SIM102
            if (node.args[0].dtype, node.dtype) == (float64, float32):
                return [frame.value(node.args[0], as_float32=True) for _ in self.lanes]
        args = [self._passed(self.values[id(arg)]) for arg in node.args]
        if node.op == "require":
            with self.program.when(~functools.reduce(Expr.__and__, args[0])):
                frame.report_failure()
            return args[1]
        if node.op == "routine":  # for each lane, its results
            return [Translator(self.program, node.detail).results(each) for each in zip(*args)]
        if all(each is arg[0] for arg in args for each in arg):
            return [for_gpu(node, [arg[0] for arg in args])] * len(self.lanes)
        return [for_gpu(node, operands) for operands in zip(*args)]

    def _is_by_value(self, node: Expr) -> bool:
        return node.op == "load" and not self.frame.kernel.itemsizes[node.detail[0]]

    def _passed(self, values: Sequence[Expr]) -> list[Expr]:
        return [self.frame.value(each) if each.op == "load" else each for each in values]

    def computed(self, roots: Sequence[Expr]) -> list[Parts]:
        return [self._passed(values) for values in self.evaluate(roots)]

    def _addresses(self, place: Expr) -> list[Expr]:
        """By site. A displaced operand is never accessed as vectors, so there a site is a lane."""
        addresses = [self.frame.address(place.detail[0], site) for site in self.sites]
        if not place.args:
            return addresses
        return [address + by for address, (by,) in zip(addresses, self.computed(place.args))]

    def read(self, place: Expr) -> list[Parts]:
        """The whole element that a load reads part of, in each lane."""
        operand, kernel = place.detail[0], self.frame.kernel
        key = operand, *map(id, place.args)
        if key not in self.loaded:
            parts = kernel.itemsizes[operand] // place.dtype.itemsize
            count = self.width if kernel.steps[0][operand] != 0 else 1
            runs = [
                self.program.load(at, place.dtype, parts * count) for at in self._addresses(place)
            ]
            self.loaded[key] = [
                run[k % count * parts :][:parts] for run in runs for k in range(self.width)
            ]
        return self.loaded[key]

    def store(self, guards: Sequence[Expr] = ()) -> None:
        """Run the body's stores, at each site only if its guard holds."""
        body = self.frame.kernel.body
        if atomics.are_separable(body):
            for store in body.stores:
                self._update(store)
        else:
            self.write(body.stores, guards)

    def write(self, wanted: Sequence[Store], guards: Sequence[Expr] = ()) -> None:
        writes = []
        for operand in dict.fromkeys(store.place.detail[0] for store in wanted):
            stores = [store for store in wanted if store.place.detail[0] == operand]
            values = self.computed([store.value for store in stores])
            writes.append((self._addresses(stores[0].place), values))
        for site in range(len(self.sites)):
            with self.program.when(guards[site]) if guards else contextlib.nullcontext():
                for addresses, values in writes:
                    lanes = values[site * self.width :][: self.width]
                    self.program.store(addresses[site], [part for each in lanes for part in each])

    def _update(self, store: Store) -> None:
        """A store whose value depends on what it replaces, which other threads may be changing."""
        old = Expr("old", store.place.dtype)
        for node in atomics.old_values(self.frame.kernel.body, store):
            self.values[id(node)] = [old for _ in self.lanes]
        for address, (new,) in zip(self._addresses(store.place), self.computed([store.value])):
            atomics.update(self.program, address + store.place.detail[1], old, new)
