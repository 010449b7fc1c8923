"""What the back end asks of one GPU, real or simulated."""

import abc
import functools
from typing import Any, NamedTuple

import numpy as np

from nbgrad.backends.cuda.memory import Heap, Storage
from nbgrad.backends.launch import Memory
from nbgrad.core.devices import device
from nbgrad.kernels.cuda.frame import Geometry
from nbgrad.kernels.cuda.program import Program


class Handles(NamedTuple):
    """What native code needs to queue work. The functions have the CUDA driver's signatures."""

    context: int
    stream: int
    flags: int
    launch: int
    synchronize: int
    get_context: int = 0
    set_context: int = 0


class Gpu(abc.ABC):
    geometry = Geometry()
    has_cublas = True
    name: str
    capability: tuple[int, int]

    def __init__(self, index: int) -> None:
        self.where = device("cuda", index)
        self.heap = Heap(self)
        self.memory = Memory(Storage, self.heap.allocator, self.error)

    @functools.cached_property
    def handles(self) -> Handles:
        return self.open()

    @property
    def is_open(self) -> bool:
        return "handles" in vars(self)

    @abc.abstractmethod
    def open(self) -> Handles:
        """Start using the device, which until then costs none of its memory."""

    @abc.abstractmethod
    def load(self, program: Program) -> int:
        """A kernel for `Handles.launch`."""

    @abc.abstractmethod
    def error(self, reason: int) -> BaseException:
        """What to raise for a launch that failed."""

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> int:
        """An address, or MemoryError."""

    @abc.abstractmethod
    def free(self, address: int) -> None:
        """It takes effect once the work so far is done."""

    @abc.abstractmethod
    def drain(self) -> None:
        """Wait for our stream. Never raises, as a finaliser calls it."""

    @abc.abstractmethod
    def trim(self) -> None:
        """Make freed memory available to other libraries and processes."""

    @abc.abstractmethod
    def memory_info(self) -> tuple[int, int]:
        """The free and the total bytes."""

    @abc.abstractmethod
    def owns(self, address: int, nbytes: int) -> bool:
        """Whether this is memory of the device."""

    @abc.abstractmethod
    def copy_in(self, address: int, values: np.ndarray[Any, Any]) -> None:
        """The host array may change as soon as this returns."""

    @abc.abstractmethod
    def copy_out(self, values: np.ndarray[Any, Any], address: int) -> None:
        """Finished on return."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for every stream of the device."""

    @abc.abstractmethod
    def follow(self, stream: int) -> None:
        """Make our later work wait for what another stream holds now."""

    @abc.abstractmethod
    def lead(self, stream: int) -> None:
        """Make another stream's later work wait for what ours holds now."""

    @abc.abstractmethod
    def mark(self, timed: bool, blocking: bool) -> Mark:
        """Record an event after the work so far."""


class Mark(abc.ABC):
    @abc.abstractmethod
    def is_reached(self) -> bool: ...

    @abc.abstractmethod
    def wait(self) -> None: ...

    @abc.abstractmethod
    def milliseconds_to(self, later: Any) -> float: ...
