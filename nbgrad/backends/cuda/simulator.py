"""Two small GPUs in host memory, whose kernels run on Numba's simulator.

They stand behind the same native launcher as real ones, and check every access that a kernel makes.
"""

import bisect
import ctypes
import threading
import time
from typing import Any

import numpy as np

from nbgrad.backends.cuda.gpu import Gpu, Handles, Mark
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cuda.frame import Geometry
from nbgrad.kernels.cuda.interpreter import simulate
from nbgrad.kernels.cuda.program import Program

CAPACITY = 1 << 30
_ALIGNMENT, _UNSET = 256, 0xA5

_Launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 11)
_Synchronize = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)


def find() -> list[Gpu]:
    return [SimulatedGpu(index) for index in range(2)]


class SimulatedGpu(Gpu):
    geometry = Geometry(threads=4, warp=2, tile=4, fill=32, small=8, most_blocks=3)
    has_cublas = False
    name, capability = "Numba's CUDA simulator", (0, 0)

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.programs: list[Program] = []
        self.blocks: dict[int, np.ndarray[Any, Any]] = {}  # by address
        self.failure = threading.local()
        self.callbacks = _Launch(self._launch), _Synchronize(lambda stream: 0)
        self.flags = self._reserve(8 * (1 + t.FLAG_COUNT), 0)

    def _reserve(self, nbytes: int, byte: int) -> int:
        whole = np.full(nbytes + _ALIGNMENT, byte, np.uint8)
        block = whole[-whole.ctypes.data % _ALIGNMENT :][:nbytes]
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def _memory(self) -> Any:
        starts = sorted(self.blocks)

        def bytes_at(address: int, nbytes: int) -> np.ndarray[Any, Any]:
            start = starts[bisect.bisect(starts, address) - 1]
            block = self.blocks.get(start, ())
            if not start <= address <= start + len(block) - nbytes:
                raise ValueError(f"an access of {nbytes} bytes is outside {self.where}'s memory")
            return block[address - start :][:nbytes]  # type: ignore[return-value]

        return bytes_at

    def open(self) -> Handles:
        launch, synchronize = (ctypes.cast(each, ctypes.c_void_p).value for each in self.callbacks)
        return Handles(0, 0, self.flags, launch or 0, synchronize or 0)

    def load(self, program: Program) -> int:
        self.programs.append(program)
        return self.programs.index(program)

    def _launch(self, kernel: int, blocks: int, *rest: int) -> int:
        try:
            program = self.programs[kernel]
            places = (ctypes.c_size_t * len(program.parameters)).from_address(rest[-2])
            arguments = [
                np.frombuffer(ctypes.string_at(place, each.dtype.itemsize), each.dtype.numpy)[0]
                for each, place in zip(program.parameters, places)
            ]
            simulate(program, blocks, arguments, self._memory(), self.geometry.warp)
        except BaseException as error:  # it cannot pass through native code
            self.failure.error = error
            return 1
        return 0

    def error(self, reason: int) -> BaseException:
        return vars(self.failure).pop("error", KeyboardInterrupt())  # that alone can escape

    def allocate(self, nbytes: int) -> int:
        if nbytes > self.memory_info()[0]:
            raise MemoryError
        return self._reserve(nbytes, _UNSET)

    def free(self, address: int) -> None:
        del self.blocks[address]

    def memory_info(self) -> tuple[int, int]:
        return CAPACITY - sum(map(len, list(self.blocks.values()))), CAPACITY

    def owns(self, address: int, nbytes: int) -> bool:
        blocks = list(self.blocks.items())
        return any(start <= address <= start + len(block) - nbytes for start, block in blocks)

    def copy_in(self, address: int, values: np.ndarray[Any, Any]) -> None:
        self._memory()(address, values.nbytes)[:] = values.view(np.uint8)

    def copy_out(self, values: np.ndarray[Any, Any], address: int) -> None:
        values.view(np.uint8)[:] = self._memory()(address, values.nbytes)

    def mark(self, timed: bool, blocking: bool) -> Mark:
        return _Moment()

    def synchronize(self, stream: int = 0) -> None:
        """A launch has ended when it returns, and freed memory is gone at once."""

    drain = trim = follow = lead = synchronize


class _Moment(Mark):
    def __init__(self) -> None:
        self.time = time.perf_counter()

    def is_reached(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def milliseconds_to(self, later: Any) -> float:
        return 1000 * (later.time - self.time)
