"""Evaluate scalar expressions on several neighbouring elements of a row at once."""

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir

from nbgrad.kernels.cpu import nearby, target
from nbgrad.kernels.cpu.builder import BIT, INT32, WORD, Builder, vector_of, vector_type
from nbgrad.kernels.cpu.kernel import Kernel
from nbgrad.kernels.cpu.routines import Emitter
from nbgrad.kernels.cpu.vectors import Vectors
from nbgrad.kernels.expr import Expr, walk
from nbgrad.kernels.loop import Store


class Frame:
    """A kernel's arguments: where each operand's tile starts, and its strides in bytes."""

    def __init__(self, build: Builder, kernel: Kernel, pointers: Any, parameters: Any) -> None:
        count = len(kernel.steps)
        self.build = build
        self.kernel = kernel
        self.steps = list(kernel.steps)
        self.starts = build.load_words(pointers, count)
        strides = build.load_words(parameters, 2 * count)
        self.row_strides = strides[count:]
        self.column_strides = [
            given if step is None else WORD(step) for step, given in zip(kernel.steps, strides)
        ]
        self.failed = build.variable(BIT(0))

    def row(self, index: Any, roots: Iterable[Expr]) -> Row:
        pairs = zip(self.starts, self.row_strides)
        return Row(self, [self.build.advance(start, index, step) for start, step in pairs], roots)


class Row:
    """One row of a tile. What does not change along it is computed here, once."""

    def __init__(self, frame: Frame, starts: Sequence[Any], roots: Iterable[Expr]) -> None:
        self.frame, self.starts = frame, starts
        self.uniform: dict[int, Any] = {}
        varying = frame.kernel.varying
        roots = list(roots)
        needed = [*roots, *(a for node in walk(roots) if id(node) in varying for a in node.args)]
        steady = [node for node in needed if id(node) not in varying]
        values = Lanes(self, WORD(0), 1).evaluate(steady)
        self.uniform = {id(node): value for node, value in zip(steady, values)}


class Lanes(Vectors):
    """``width`` elements of a row from ``column`` on; with a ``mask``, only some of them."""

    def __init__(self, row: Row, column: Any, width: int, mask: Any = None) -> None:
        super().__init__(row.frame.build, width, mask)
        self.row, self.column, self.frame = row, column, row.frame
        self.values = {key: self.build.splat(value, width) for key, value in row.uniform.items()}
        self.bound: dict[str, Sequence[Any]] = {}  # the values of a fold's placeholders

    def _emit(self, node: Expr) -> Any:
        if node.op in self.bound:
            return self.bound[node.op][node.detail]
        code = self.build.ir
        match node.op:
            case "load":
                return self._load(node)
            case "select" if id(node.args[0]) in self.row.uniform and node.dtype.is_floating_point:
                return self._select_for_row(node)
            case "position":
                return self._addresses(node)
            case "require":
                holds, value = self.evaluate(node.args)
                broken = self.build.any_lane(self._active(code.not_(holds)))
                code.store(code.or_(code.load(self.frame.failed), broken), self.frame.failed)
                return value
            case "routine":
                emitter = Emitter(self.build, self.width, node.detail, self.mask)
                return emitter.results(self.evaluate(node.args))
        return super()._emit(node)

    def _select_for_row(self, node: Expr) -> Any:
        """With a mask of whole words. LLVM would widen one of bits again for every vector."""
        code, (yes, no) = self.build.ir, self.evaluate(node.args[1:])
        holds = code.extract_element(self.row.uniform[id(node.args[0])], INT32(0))
        mask = self.build.splat(code.sext(holds, ir.IntType(8 * node.dtype.itemsize)), self.width)
        yes, no, kind = code.bitcast(yes, mask.type), code.bitcast(no, mask.type), yes.type
        return code.bitcast(code.or_(code.and_(yes, mask), code.and_(no, code.not_(mask))), kind)

    def _is_scattered(self, place: Expr) -> bool:
        return bool(place.args) and id(place.args[0]) not in self.row.uniform

    def _first_address(self, place: Expr) -> Any:
        operand, offset = place.detail
        start = self.build.add(self.row.starts[operand], offset)
        if place.args and not self._is_scattered(place):
            displacement = self.row.uniform[id(place.args[0])]
            start = self.build.add(start, self.build.ir.extract_element(displacement, INT32(0)))
        return self.build.advance(start, self.column, self.frame.column_strides[operand])

    def _addresses(self, place: Expr) -> Any:
        stride = self.frame.column_strides[place.detail[0]]
        addresses = self.build.spaced(self._first_address(place), stride, self.width)
        if self._is_scattered(place):
            return self.build.ir.add(addresses, self.evaluate(place.args)[0])
        return addresses

    def _pitch(self, place: Expr) -> int | None:
        """The distance between lanes in elements, if a plain vector access can cover them."""
        step = self.frame.steps[place.detail[0]]
        if self._is_scattered(place):
            return None
        return 1 if self.width == 1 else None if step is None else step // place.dtype.itemsize

    def _full_mask(self) -> Any:
        return vector_of(BIT, [1] * self.width) if self.mask is None else self.mask

    def _gather(self, place: Expr, kind: Any) -> Any:
        build, size = self.build, place.dtype.itemsize

        def gather() -> Any:
            return build.gather(self._addresses(place), kind, self._full_mask())

        is_plain = self._is_scattered(place) and self.frame.steps[place.detail[0]] == 0
        found = is_plain and nearby.split(place, self.frame.kernel.varying, self.width)
        if not found:
            return gather()
        start, (*shared, indices) = self._first_address(place), self.evaluate([*found[0], found[1]])
        for term in shared:
            start = build.advance(start, build.ir.extract_element(term, INT32(0)), size)
        return nearby.load(build, start, indices, kind, size, self.mask, gather)

    def _load(self, place: Expr) -> Any:
        build, pitch = self.build, self._pitch(place)
        kind = vector_type(place.dtype, self.width)
        if pitch is None:
            return self._gather(place, kind)
        address = self._first_address(place)
        if pitch == 0:
            return build.splat(build.load(address, kind.element), self.width)
        if pitch == -1:
            backwards = range(self.width - 1, -1, -1)
            mask = self.mask and build.shuffle(self.mask, self.mask, backwards)
            values = build.load(
                build.advance(address, 1 - self.width, place.dtype.itemsize), kind, mask
            )
            return build.shuffle(values, values, backwards)
        return build.load_every(pitch, address, kind, place.dtype.itemsize, self.mask)

    def store(self, stores: Sequence[Store]) -> None:
        """Compute every value before writing any, as an operand may be both read and written."""
        values = self.evaluate([store.value for store in stores])
        for (place, _), value in zip(stores, values):
            pitch = self._pitch(place)
            if pitch == 1 and self.mask is None and self.frame.kernel.streams:
                nbytes = self.width * place.dtype.itemsize
                self.build.stream(self._first_address(place), value, nbytes)
            elif pitch == 1:
                self.build.store(self._first_address(place), value, self.mask)
            elif pitch and self.mask is None and not target.HAS_CHEAP_MASKS:
                first, step = self._first_address(place), pitch * place.dtype.itemsize
                for lane in range(self.width):
                    element = self.build.ir.extract_element(value, INT32(lane))
                    self.build.store(self.build.add(first, lane * step), element)
            elif pitch:
                mask = self.build.spread(self._full_mask(), pitch)
                self.build.store(self._first_address(place), self.build.spread(value, pitch), mask)
            else:
                self.build.scatter(self._addresses(place), value, self._full_mask())


class PackedLanes(Lanes):
    """All the elements of ``count`` short rows."""

    def __init__(self, row: Row, count: Any, width: int) -> None:
        build, packing = row.frame.build, row.frame.kernel.packing
        assert packing is not None
        self.count, self.packing = count, packing
        super().__init__(
            row, WORD(0), width, build.first_lanes(build.advance(0, count, packing.columns), width)
        )

    def _load(self, place: Expr) -> Any:
        columns, per_row, per_column = self.packing
        operand, lanes = place.detail[0], range(self.width)
        if operand in per_row:
            last = self.width // columns - 1
            count, picks = self.count, [min(lane // columns, last) for lane in lanes]
        elif operand in per_column:
            count, picks = columns, [lane % columns for lane in lanes]
        else:
            return super()._load(place)
        held = 1 << max(picks).bit_length()
        kind, mask = vector_type(place.dtype, held), self.build.first_lanes(count, held)
        values = self.build.load(self._first_address(place), kind, mask)
        return self.build.shuffle(values, values, picks)
