"""The loops over one tile: a map, and reductions and scans in either direction."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbgrad.kernels.cpu import transpose
from nbgrad.kernels.cpu.builder import WORD, Builder, as_kernel
from nbgrad.kernels.cpu.kernel import BUFFERED_COLUMNS, STAGED_COLUMNS, Kernel
from nbgrad.kernels.cpu.lanes import Frame, Lanes, PackedLanes, Row
from nbgrad.kernels.expr import Expr
from nbgrad.kernels.loop import Fold, Store

type State = Sequence[Any]  # a fold's value: one vector per component

# Rows that are folded in registers before they join the running total. Few enough for the
# prefetcher to follow, and the two levels keep float32 sums from drifting.
ROW_GROUP = 16


def define(kernel: Kernel) -> Callable[..., int]:
    def emit(build: Builder, pointers: Any, parameters: Any, rows: Any, columns: Any) -> Any:
        frame = Frame(build, kernel, pointers, parameters)
        nest = (FoldNest if kernel.lowered.body.fold else Nest)(frame, rows, columns)
        getattr(nest, kernel.nest)()
        return build.ir.zext(build.ir.load(frame.failed), WORD)

    return as_kernel(emit)


def _inputs(stores: Sequence[Store]) -> list[Expr]:
    return [root for place, value in stores for root in (*place.args, value)]


class Nest:
    def __init__(self, frame: Frame, rows: Any, columns: Any) -> None:
        self.frame, self.build, self.rows, self.columns = frame, frame.build, rows, columns
        self.lanes = frame.kernel.lanes
        self.stores = frame.kernel.lowered.body.stores
        self.stored = _inputs(self.stores)

    def vectors(self, start: Any = 0) -> Iterator[tuple[Any, Any]]:
        """Emit the caller's code for the whole vectors of a row, then for a masked last one."""
        build = self.build
        if self.frame.kernel.lowered.has_loops:  # too long to have twice, and masked anyway
            with build.loop(start, self.columns, self.lanes) as column:
                yield column, build.first_lanes(build.sub(self.columns, column), self.lanes)
            return
        whole = build.round_down(self.columns, self.lanes)
        with build.loop(start, whole, self.lanes) as column:
            yield column, None
        if self.lanes > 1:
            with build.ir.if_then(build.less(whole, self.columns)):
                yield whole, build.first_lanes(build.sub(self.columns, whole), self.lanes)

    def map(self) -> None:
        if self.frame.kernel.transposed:
            self._map_in_strips()
        elif self.frame.kernel.packing:
            self._map_packed(self.frame.kernel.packing.columns)
        else:
            self._map_rows(0, self.rows)
        if self.frame.kernel.streams:
            self.build.fence()

    def _map_rows(self, start: Any, stop: Any) -> None:
        with self.build.loop(start, stop) as index:
            row = self.frame.row(index, self.stored)
            for column, mask in self.vectors():
                Lanes(row, column, self.lanes, mask).store(self.stores)

    def _map_packed(self, columns: int) -> None:
        build, height = self.build, self.lanes // columns
        with build.loop(0, self.rows, height) as top:
            count = build.smaller(build.sub(self.rows, top), height)
            PackedLanes(self.frame.row(top, self.stored), count, self.lanes).store(self.stores)

    def _map_in_strips(self) -> None:
        """Stage a few rows of each transposed operand on the stack, where they are contiguous."""
        build, frame = self.build, self.frame
        height = min(transpose.side(itemsize) for _, itemsize in frame.kernel.transposed)
        with build.loop(0, self.rows, height) as top:
            count = build.smaller(build.sub(self.rows, top), height)
            for operand, itemsize in frame.kernel.transposed:
                pitch = STAGED_COLUMNS * itemsize
                buffer = build.scratch(transpose.side(itemsize) * pitch)
                source = build.advance(frame.starts[operand], top, itemsize)
                stride = frame.column_strides[operand]
                transpose.transpose_strip(
                    build, source, stride, self.columns, count, itemsize, buffer, pitch
                )
                frame.starts[operand] = build.advance(buffer, top, -pitch)
                frame.row_strides[operand] = WORD(pitch)
                frame.column_strides[operand], frame.steps[operand] = WORD(itemsize), itemsize
            self._map_rows(top, build.add(top, count))


class FoldNest(Nest):
    def __init__(self, frame: Frame, rows: Any, columns: Any) -> None:
        super().__init__(frame, rows, columns)
        assert frame.kernel.lowered.body.fold is not None
        self.fold: Fold = frame.kernel.lowered.body.fold
        self.beside = frame.kernel.lowered.body.beside
        self.each = [*self.fold.terms, *_inputs(self.beside)]  # what every element needs

    def _apart(self, width: int) -> Lanes:
        """Lanes for expressions that read no operand."""
        return Lanes(Row(self.frame, (), ()), WORD(0), width)

    def _identity(self, width: int) -> State:
        return self._apart(width).evaluate(self.fold.identity)

    def _combine(self, accumulated: State, incoming: State) -> State:
        lanes = self._apart(accumulated[0].type.count)
        lanes.bound = {"accumulated": accumulated, "incoming": incoming}
        return lanes.evaluate(self.fold.combined)

    def _pick(self, state: State, picks: Sequence[int], filler: State | None = None) -> State:
        return [self.build.shuffle(a, b, picks) for a, b in zip(state, filler or state)]

    def _narrow(self, state: State, width: int) -> State:
        while (count := state[0].type.count) > width:
            halves = range(count // 2), range(count // 2, count)
            state = self._combine(*(self._pick(state, half) for half in halves))
        return state

    def _start(self, width: int) -> State:
        return [self.build.variable(value) for value in self._identity(width)]

    def _get(self, variables: State) -> State:
        return [self.build.ir.load(variable) for variable in variables]

    def _set(self, variables: State, state: State) -> None:
        for variable, value in zip(variables, state):
            self.build.ir.store(value, variable)

    def _absorb(self, variables: State, lanes: Lanes, mask: Any = None) -> State:
        terms = lanes.evaluate(self.fold.terms)
        lanes.store(self.beside)
        if mask is not None:
            terms = [
                self.build.ir.select(mask, *each) for each in zip(terms, self._identity(self.lanes))
            ]
        state = self._combine(self._get(variables), terms)
        self._set(variables, state)
        return state

    def _finish(self, lanes: Lanes, state: State) -> None:
        lanes.bound = {"accumulated": state}
        lanes.store(self.stores)

    def reduce_along_rows(self) -> None:
        build = self.build
        # Several vectors at once hide the latency of combining; a long body hides it by itself.
        operations = self.frame.kernel.lowered.operations
        wide = self.lanes * (4 if operations < 16 else 2 if operations < 100 else 1)
        widely = build.round_down(self.columns, wide) if wide > self.lanes else 0
        with build.loop(0, self.rows) as index:
            row = self.frame.row(index, self.each)
            total = self._start(self.lanes)
            if wide > self.lanes:
                with build.ir.if_then(build.less(0, widely)):
                    partial = self._start(wide)
                    with build.loop(0, widely, wide) as column:
                        self._absorb(partial, Lanes(row, column, wide))
                    self._set(total, self._narrow(self._get(partial), self.lanes))
            for column, mask in self.vectors(widely):
                self._absorb(total, Lanes(row, column, self.lanes, mask), mask)
            result = Lanes(self.frame.row(index, self.stored), WORD(0), 1)
            self._finish(result, self._narrow(self._get(total), 1))

    def reduce_down_columns(self) -> None:
        build, identity = self.build, self._identity(self.lanes)
        sizes = [term.dtype.itemsize for term in self.fold.terms]  # generous for booleans' bits
        buffers = [build.scratch(BUFFERED_COLUMNS * size) for size in sizes]

        def totals(column: Any) -> State:
            addresses = (
                build.advance(buffer, column, size) for buffer, size in zip(buffers, sizes)
            )
            return [
                build.ir.inttoptr(at, x.type.as_pointer()) for at, x in zip(addresses, identity)
            ]

        with build.loop(0, self.columns, self.lanes) as column:
            self._set(totals(column), identity)
        with build.loop(0, self.rows, ROW_GROUP) as top:
            bottom = build.smaller(build.add(top, ROW_GROUP), self.rows)
            for column, mask in self.vectors():
                group, total = self._start(self.lanes), totals(column)
                with build.loop(top, bottom) as index:
                    row = self.frame.row(index, self.each)
                    self._absorb(group, Lanes(row, column, self.lanes, mask))
                self._set(total, self._combine(self._get(total), self._get(group)))
        result = self.frame.row(0, self.stored)
        for column, mask in self.vectors():
            self._finish(Lanes(result, column, self.lanes, mask), self._get(totals(column)))

    def scan_along_rows(self) -> None:
        width = self.lanes
        with self.build.loop(0, self.rows) as index:
            row = self.frame.row(index, [*self.fold.terms, *self.stored])
            carry, identity = self._start(width), self._identity(width)
            for column, mask in self.vectors():
                lanes = Lanes(row, column, width, mask)
                prefix: State = lanes.evaluate(self.fold.terms)
                for shift in (1 << bit for bit in range(width.bit_length() - 1)):
                    earlier = [i - shift if i >= shift else width for i in range(width)]
                    prefix = self._combine(self._pick(prefix, earlier, identity), prefix)
                before = self._get(carry)
                self._finish(lanes, self._combine(before, prefix))
                self._set(carry, self._combine(before, self._pick(prefix, [width - 1] * width)))

    def scan_down_columns(self) -> None:
        for column, mask in self.vectors():
            running = self._start(self.lanes)
            with self.build.loop(0, self.rows) as index:
                row = self.frame.row(index, [*self.fold.terms, *self.stored])
                lanes = Lanes(row, column, self.lanes, mask)
                self._finish(lanes, self._absorb(running, lanes))
