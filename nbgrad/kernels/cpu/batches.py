"""The tile kernel of a routine over a batch: its loop over elements, and its memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from nbgrad.kernels.cpu.builder import BIT, BYTE, INT32, WORD, Builder, as_kernel, vector_of
from nbgrad.kernels.cpu.routines import Emitter, is_vector
from nbgrad.kernels.expr import Expr
from nbgrad.kernels.instructions import element_type
from nbgrad.kernels.routines.jobs import ELEMENT, Pattern
from nbgrad.kernels.routines.statements import Buffer, Check, Clear, Load, Routine, Store


class _BatchEmitter(Emitter):
    """A row of an interleaved buffer is that of the first lane. The others follow it in memory."""

    def __init__(self, build: Builder, lanes: int, flat: Routine, pattern: Pattern) -> None:
        self.slots = {buffer: slot for slot, buffer in enumerate(flat.buffers)}
        self.pattern, self.lanes = pattern, lanes
        self.loaded = {each.result for each in flat.of_kind(Load)}
        own = (node.detail for node in flat.nodes if node.op == "lane")
        super().__init__(build, next(own, lanes), flat)
        self.starts: Sequence[Any] = ()
        self.sizes: dict[Expr, Any] = {}
        self.real: Any = None  # the lanes that do not just repeat the batch's last element
        self.status, self.exit = build.variable(WORD(0)), build.ir.append_basic_block("exit")

    def _is_interleaved(self, buffer: Buffer) -> bool:
        return self.lanes > 1 and self.pattern.is_interleaved(self.slots[buffer])

    def varies(self, node: Expr) -> bool:
        if node.op == "read":
            return self._is_interleaved(node.detail)
        if node.op == "lane":
            return True
        return self.lanes > 1 and (node is ELEMENT or node in self.loaded)

    def term(self, node: Expr) -> Any:
        if node.op == "read":
            return self._fetch(node, node.detail, node.args[1:], node.args[0])
        return self.sizes[node] if node.op == "size" else super().term(node)

    def _pointer(self, buffer: Buffer, *indices: Any) -> Any:
        kind = element_type(buffer.dtype).as_pointer()
        pointer = self.code.inttoptr(self.starts[self.slots[buffer]], kind)
        for index in indices:
            pointer = self.code.gep(pointer, [index])
        return pointer

    def _lane(self, value: Any, lane: Any) -> Any:
        lane = INT32(lane) if isinstance(lane, int) else lane
        return self.code.extract_element(value, lane) if is_vector(value) else value

    def _addresses(self, buffer: Buffer, row: Any, offset: Any) -> Any:
        index = self.code.add(self.spread(row), self.spread(offset))
        if self._is_interleaved(buffer):
            index = self.code.add(index, vector_of(WORD, range(self.lanes)))
        distance = self.code.mul(index, self.spread(WORD(buffer.dtype.itemsize)))
        return self.code.add(self.spread(self.starts[self.slots[buffer]]), distance)

    def _all(self, mask: Any) -> Any:
        return vector_of(BIT, [1] * self.lanes) if mask is None else mask

    def _get(self, buffer: Buffer, row: Any, offset: Any, mask: Any) -> Any:
        code, kind = self.code, ir.VectorType(element_type(buffer.dtype), self.lanes)
        if not is_vector(offset) and self._is_interleaved(buffer):
            address = code.ptrtoint(self._pointer(buffer, row, offset), WORD)
            return self.build.load(address, kind, mask)
        if not is_vector(offset) and not is_vector(row):
            return code.load(self._pointer(buffer, row, offset))
        if is_vector(offset) or mask is not None:
            return self.build.gather(self._addresses(buffer, row, offset), kind, self._all(mask))
        value = ir.Constant(kind, None)
        for lane in range(self.lanes):  # quicker than a gather
            element = code.load(self._pointer(buffer, self._lane(row, lane), offset))
            value = code.insert_element(value, element, INT32(lane))
        return value

    def _put(self, buffer: Buffer, row: Any, offset: Any, mask: Any, value: Any) -> None:
        code = self.code
        if not is_vector(offset) and self._is_interleaved(buffer):
            address = code.ptrtoint(self._pointer(buffer, row, offset), WORD)
            self.build.store(address, self.spread(value), mask)
        elif is_vector(offset) or mask is not None:
            addresses = self._addresses(buffer, row, offset)
            self.build.scatter(addresses, self.spread(value), self._all(mask))
        else:
            for lane in range(self.lanes):
                pointer = self._pointer(buffer, self._lane(row, lane), offset)
                code.store(self._lane(value, lane), pointer)

    def _fetch(self, node: Expr, buffer: Buffer, indices: Sequence[Expr], guard: Expr) -> Any:
        zero, place = self.held(node, element_type(buffer.dtype)(0)), self.of(indices)

        def get(mask: Any) -> Any:
            value = self.held(node, self._get(buffer, *place, mask))  # type: ignore[call-arg]
            return self.code.select(mask, value, zero) if guard in self.varying else value

        return self.value_if(guard, zero, get)

    def _load(self, load: Load) -> None:
        self.values[load.result] = self._fetch(load.result, load.buffer, load.indices, load.guard)

    def _store(self, store: Store) -> None:
        buffer, value = store.buffer, self.values[store.value]
        row, offset = self.of(store.indices)
        with self.when(store.guard) as mask:
            if self.lanes > 1 and self.slots[buffer] in self.pattern.shared:
                self._add_shared(
                    buffer, row, offset, self.code.and_(self._all(mask), self.real), value
                )
                return
            if store.adds:
                old = self._get(buffer, row, offset, mask)
                pair = map(self.spread, (old, value)) if self.lanes > 1 else (old, value)
                value = self.code.fadd(*pair)
            self._put(buffer, row, offset, mask, value)

    def _add_shared(self, buffer: Buffer, row: Any, offset: Any, mask: Any, value: Any) -> None:
        """Several lanes may add to one place."""
        code, value = self.code, self.spread(value)

        def add(lane: Any, addend: Any) -> None:
            pointer = self._pointer(buffer, self._lane(row, lane), self._lane(offset, lane))
            code.store(code.fadd(code.load(pointer), addend), pointer)

        if is_vector(row) or is_vector(offset):
            with self.build.loop(0, self.lanes) as lane, code.if_then(self._lane(mask, lane)):
                add(lane, self._lane(value, lane))
            return
        value = code.select(mask, value, ir.Constant(value.type, None))
        add(0, self.build.sum_of_lanes(value))

    def _clear(self, clear: Clear) -> None:
        """The lanes' rows lie one after another, or are interleaved."""
        code, (row, length, pitch) = self.code, self.of(clear.indices)
        first, last = self._lane(row, 0), self._lane(row, self.lanes - 1)
        count = code.add(code.sub(last, first), code.mul(length, pitch))
        nbytes = code.mul(count, WORD(clear.buffer.dtype.itemsize))
        pointer = code.bitcast(self._pointer(clear.buffer, first), BYTE.as_pointer())
        self.build.call("llvm.memset.p0.i64", ir.VoidType(), pointer, BYTE(0), nbytes, BIT(0))

    def _check(self, check: Check) -> None:
        code, failed = self.code, self.values[check.guard]
        failed = self.build.any_lane(self.active(failed)) if is_vector(failed) else failed
        with code.if_then(failed, likely=False):
            code.store(WORD(int(check.fault is not None)), self.status)
            code.branch(self.exit)


def _emit(
    flat: Routine, pattern: Pattern, lanes: int, sizes: Sequence[Expr], build: Builder, *given: Any
) -> Any:
    pointers, parameters, _, _ = given
    emitter, count = _BatchEmitter(build, lanes, flat, pattern), len(flat.buffers) + 1
    *emitter.starts, worker = build.load_words(pointers, count)
    groups, workers, elements, *values = build.load_words(
        build.add(parameters, 16 * count), 3 + len(sizes)
    )
    emitter.sizes = dict(zip(sizes, values))
    code = build.ir
    start, stop = (code.sdiv(code.mul(groups, build.add(worker, k)), workers) for k in (0, 1))
    with build.loop(start, stop) as group:
        element = first = code.mul(group, WORD(lanes))
        if lanes > 1:
            element, last = build.spaced(first, WORD(1), lanes), build.sub(elements, 1)
            emitter.real = code.icmp_signed("<=", element, emitter.spread(last))
            element = code.select(emitter.real, element, emitter.spread(last))
        emitter.results([element, worker, first])
    code.branch(emitter.exit)
    code.position_at_end(emitter.exit)
    return code.load(emitter.status)


def define(
    flat: Routine, pattern: Pattern, lanes: int, sizes: Sequence[Expr]
) -> Callable[..., int]:
    """Its last operand is the number of its tile. Its parameters are the numbers of groups of
    lanes, of tiles and of elements, and then the sizes."""
    return as_kernel(functools.partial(_emit, flat, pattern, lanes, sizes))
