"""Loops, variables and vector memory access on top of llvmlite's IR builder."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu import target
from nbgrad.kernels.instructions import close_loop, element_type

BIT, BYTE, INT32, WORD = (ir.IntType(bits) for bits in (1, 8, 32, 64))


def word(value: Any) -> Any:
    return WORD(value) if isinstance(value, int) else value


def vector_type(dtype: DType, lanes: int) -> Any:
    return ir.VectorType(element_type(dtype), lanes)


def vector_of(element: Any, values: Sequence[Any]) -> Any:
    return ir.Constant(ir.VectorType(element, len(values)), list(values))


def suffix(vector: Any) -> str:
    """A vector type as the names of LLVM's intrinsics spell it."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


class Builder:
    """Addresses are 64-bit integers here, and Python ints stand for such constants."""

    def __init__(self, ir_builder: Any) -> None:
        self.ir = ir_builder

    def add(self, a: Any, b: Any) -> Any:
        return self.ir.add(word(a), word(b))

    def sub(self, a: Any, b: Any) -> Any:
        return self.ir.sub(word(a), word(b))

    def less(self, a: Any, b: Any) -> Any:
        return self.ir.icmp_signed("<", word(a), word(b))

    def smaller(self, a: Any, b: Any) -> Any:
        return self.ir.select(self.less(a, b), word(a), word(b))

    def round_down(self, count: Any, power_of_two: int) -> Any:
        return self.ir.and_(count, word(-power_of_two))

    def advance(self, address: Any, count: Any, stride: Any) -> Any:
        return self.add(address, self.ir.mul(word(count), word(stride)))

    def call(self, name: str, result: Any, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, signature, name), args)

    def variable(self, initial: Any) -> Any:
        slot = cgutils.alloca_once(self.ir, initial.type)
        self.ir.store(initial, slot)
        return slot

    def scratch(self, size: int) -> Any:
        """The address of ``size`` bytes on the stack, aligned to a cache line."""
        with self.ir.goto_entry_block():
            memory = self.ir.alloca(ir.ArrayType(BYTE, size))
        memory.align = 64
        return self.ir.ptrtoint(memory, WORD)

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        test, body, end = (self.ir.append_basic_block(name) for name in ("test", "body", "end"))
        entry = self.ir.block
        self.ir.branch(test)
        self.ir.position_at_end(test)
        index = self.ir.phi(WORD)
        index.add_incoming(word(start), entry)
        self.ir.cbranch(self.less(index, stop), body, end)
        self.ir.position_at_end(body)
        yield index
        index.add_incoming(self.ir.add(index, word(step), flags=["nsw"]), self.ir.block)
        # Unrolling loops that are already vectors only slows compilation.
        close_loop(self.ir, test, "llvm.loop.disable_nonforced")
        self.ir.position_at_end(end)

    def shuffle(self, a: Any, b: Any, picks: Sequence[int]) -> Any:
        return self.ir.shuffle_vector(a, b, vector_of(INT32, picks))

    def splat(self, value: Any, lanes: int) -> Any:
        """A scalar, or a vector's first lane, in every lane."""
        if not isinstance(value.type, ir.VectorType):
            single = ir.Constant(ir.VectorType(value.type, 1), None)
            value = self.ir.insert_element(single, value, INT32(0))
        return self.shuffle(value, value, [0] * lanes)

    def first_lanes(self, count: Any, lanes: int) -> Any:
        """The mask of the lanes below ``count``."""
        bound = self.splat(self.ir.trunc(self.smaller(count, lanes), INT32), lanes)
        return self.ir.icmp_signed("<", vector_of(INT32, range(lanes)), bound)

    def any_lane(self, mask: Any) -> Any:
        return self.call(f"llvm.vector.reduce.or.{suffix(mask.type)}", BIT, mask)

    def load(self, address: Any, kind: Any, mask: Any = None) -> Any:
        """Lanes outside ``mask`` touch no memory and come back as zero."""
        pointer = self.ir.inttoptr(address, kind.as_pointer())
        if mask is None:
            return self.ir.load(pointer, align=1)
        name = f"llvm.masked.load.{suffix(kind)}.p0"
        return self.call(name, kind, pointer, INT32(1), mask, ir.Constant(kind, None))

    def spread(self, vector: Any, pitch: int) -> Any:
        """The lanes moved ``pitch`` apart, with zeros between."""
        width = vector.type.count
        picks = [width if i % pitch else i // pitch for i in range(pitch * width)]
        return self.shuffle(vector, ir.Constant(vector.type, None), picks)

    def load_every(self, pitch: int, address: Any, kind: Any, size: int, mask: Any = None) -> Any:
        """Elements of ``size`` bytes that are ``pitch`` apart. Nothing past the last is touched."""
        width = kind.count
        if pitch == 1:
            return self.load(address, kind, mask)
        if mask is not None or target.HAS_CHEAP_MASKS:
            chosen = self.spread(mask or vector_of(BIT, [1] * width), pitch)
            spaced = self.load(address, ir.VectorType(kind.element, pitch * width), chosen)
            return self.shuffle(spaced, spaced, range(0, pitch * width, pitch))
        values, lanes = ir.Constant(kind, None), range(width)
        for start in range(0, pitch * width, width):  # the last overlaps the one before
            start = min(start, (pitch - 1) * (width - 1))
            picks = [
                width + i * pitch - start if 0 <= i * pitch - start < width else i for i in lanes
            ]
            values = self.shuffle(values, self.load(self.add(address, start * size), kind), picks)
        return values

    def store(self, address: Any, value: Any, mask: Any = None) -> None:
        pointer = self.ir.inttoptr(address, value.type.as_pointer())
        if mask is None:
            self.ir.store(value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{suffix(value.type)}.p0"
            self.call(name, ir.VoidType(), value, pointer, INT32(1), mask)

    def stream(self, address: Any, value: Any, nbytes: int) -> None:
        """Store past the caches if the address allows. Other cores see it after a `fence`."""
        code = self.ir
        with code.if_else(self.less(0, code.and_(address, WORD(nbytes - 1)))) as (askew, aligned):
            with askew:
                self.store(address, value)
            with aligned:
                store = code.store(value, code.inttoptr(address, value.type.as_pointer()), nbytes)
                store.set_metadata("nontemporal", code.module.add_metadata([INT32(1)]))

    def fence(self) -> None:
        self.call("llvm.x86.sse.sfence", ir.VoidType())

    def masks_if(self, is_short: Any, masks: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Emit the caller's code with some masks, and again with none for when they are full."""
        if target.HAS_CHEAP_MASKS:
            yield masks
            return
        with self.ir.if_else(is_short, likely=False) as (short, whole):
            with short:
                yield masks
            with whole:
                yield [None] * len(masks)

    def update(self, places: Sequence[Any], values: Sequence[Any], masks: Any, adds: Any) -> None:
        """Store some vectors, or if ``adds`` holds add them to what is there."""
        code, totals = self.ir, [*map(self.variable, values)]
        with code.if_then(adds):
            for at, value, mask, total in zip(places, values, masks, totals):
                code.store(self.plus(self.load(at, value.type, mask), value), total)
        for at, mask, total in zip(places, masks, totals):
            self.store(at, code.load(total), mask)

    def plus(self, a: Any, b: Any) -> Any:
        return (self.ir.add if isinstance(a.type.element, ir.IntType) else self.ir.fadd)(a, b)

    def sum_of_lanes(self, vector: Any) -> Any:
        """A scalar, by adding halves."""
        while (count := vector.type.count) > 1:
            halves = range(count // 2), range(count // 2, count)
            vector = self.plus(*(self.shuffle(vector, vector, half) for half in halves))
        return self.ir.extract_element(vector, INT32(0))

    def prefetch(self, address: Any) -> None:
        """Start reading a cache line. Any address will do, as this never faults."""
        pointer = self.ir.inttoptr(address, BYTE.as_pointer())
        for_reading, into_second_level, as_data = INT32(0), INT32(2), INT32(1)
        self.call(
            "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_second_level, as_data
        )

    def spaced(self, first: Any, stride: Any, lanes: int) -> Any:
        """A vector of addresses, ``stride`` bytes apart."""
        offsets = self.ir.mul(vector_of(WORD, range(lanes)), self.splat(stride, lanes))
        return self.ir.add(self.splat(first, lanes), offsets)

    def _pointers(self, addresses: Any, kind: Any) -> Any:
        return self.ir.inttoptr(addresses, ir.VectorType(kind.element.as_pointer(), kind.count))

    def gather(self, addresses: Any, kind: Any, mask: Any) -> Any:
        name = f"llvm.masked.gather.{suffix(kind)}.v{kind.count}p0"
        pointers = self._pointers(addresses, kind)
        return self.call(name, kind, pointers, INT32(1), mask, ir.Constant(kind, None))

    def scatter(self, addresses: Any, value: Any, mask: Any) -> None:
        name = f"llvm.masked.scatter.{suffix(value.type)}.v{value.type.count}p0"
        self.call(name, ir.VoidType(), value, self._pointers(addresses, value.type), INT32(1), mask)

    def load_words(self, address: Any, count: int) -> list[Any]:
        return [self.load(self.add(address, 8 * i), WORD) for i in range(count)]


type Emit = Callable[[Builder, Any, Any, Any, Any], Any]


def as_kernel(emit: Emit) -> Callable[[int, int, int, int], int]:
    """A function for `numba.njit` whose whole body is what ``emit`` writes."""

    @intrinsic
    def tile(_: Any, pointers: Any, parameters: Any, rows: Any, columns: Any) -> Any:
        def generate(context: Any, ir_builder: Any, signature: Any, args: Any) -> Any:
            return emit(Builder(ir_builder), *args)

        return types.int64(*[types.int64] * 4), generate

    def kernel(pointers: int, parameters: int, rows: int, columns: int) -> int:
        return tile(pointers, parameters, rows, columns)

    return kernel
