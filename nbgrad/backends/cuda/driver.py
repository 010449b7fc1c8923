"""A real GPU, through NVIDIA's bindings for its driver."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from nbgrad.backends.cuda.gpu import Gpu, Handles, Mark
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cuda import jit
from nbgrad.kernels.cuda.program import Program

_STATUS, _ATTRIBUTE, _POINTER = cu.CUresult, cu.CUdevice_attribute, cu.CUpointer_attribute
_FUNCTIONS = b"cuLaunchKernel", b"cuStreamSynchronize", b"cuCtxGetCurrent", b"cuCtxSetCurrent"
_INTERFACE = 12000  # the version of those functions' signatures


class DriverError(RuntimeError):
    def __init__(self, status: int) -> None:
        self.status = _STATUS(status)
        super().__init__(
            f"CUDA error: {cu.cuGetErrorString(self.status)[1].decode()} ({self.status.name})"
        )


def checked(outcome: tuple[Any, ...]) -> Any:
    status, *results = outcome
    if status:
        raise DriverError(status)
    return results[0] if len(results) == 1 else results


def _attribute_of(address: int, attribute: Any) -> int:
    """The plural function, as the other counts ordinary memory as an error."""
    return int(checked(cu.cuPointerGetAttributes(1, [attribute], address))[0])


def find() -> list[Gpu]:
    try:
        (status,) = cu.cuInit(0)
    except Exception as error:  # the bindings' type for this differs between releases
        raise RuntimeError(f"Found no NVIDIA driver on your system: {error}".strip()) from None
    if status == _STATUS.CUDA_ERROR_NO_DEVICE:
        raise RuntimeError("No CUDA GPUs are available: the driver is installed but sees none")
    checked((status,))
    version = checked(cu.cuDriverGetVersion()) // 1000
    if version < cu.CUDA_VERSION // 1000:
        raise RuntimeError(
            f"The NVIDIA driver is too old: it supports CUDA {version}, and the installed packages "
            f"are for CUDA {cu.CUDA_VERSION // 1000}"
        )
    return [RealGpu(index) for index in range(checked(cu.cuDeviceGetCount()))]


class RealGpu(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.device = checked(cu.cuDeviceGet(index))
        self.name = checked(cu.cuDeviceGetName(256, self.device)).partition(b"\0")[0].decode()
        major = _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        minor = _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        self.capability = (
            checked(cu.cuDeviceGetAttribute(major, self.device)),
            checked(cu.cuDeviceGetAttribute(minor, self.device)),
        )
        self._kernels: dict[bytes, int] = {}
        self._opening, self._opened = threading.Lock(), None
        self._wait = (
            cu.cuStreamSynchronize
        )  # finalisers need it after the module's globals are gone

    def open(self) -> Handles:
        with self._opening:
            self._opened = self._opened or self._open()
            return self._opened

    def _open(self) -> Any:
        context = checked(cu.cuDevicePrimaryCtxRetain(self.device))  # as other libraries use
        checked(cu.cuCtxPushCurrent(context))
        try:
            # A blocking stream: it keeps order with the default one, where users' kernels run.
            self.stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_DEFAULT))
            self.pool = self._new_pool()
            nbytes = 8 * (1 + t.FLAG_COUNT)
            flags = checked(cu.cuMemHostAlloc(nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP))
            ctypes.memset(flags, 0, nbytes)
        finally:
            cu.cuCtxPopCurrent()
        functions = [
            int(checked(cu.cuGetProcAddress(name, _INTERFACE, 0))[0]) for name in _FUNCTIONS
        ]
        return Handles(int(context), int(self.stream), int(flags), *functions)

    def _new_pool(self) -> Any:
        """The driver's pool, under ours: it splits and joins blocks, and frees without waiting."""
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.where.index
        pool = checked(cu.cuMemPoolCreate(properties))
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        checked(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(2**64 - 1)))
        return pool

    def __enter__(self) -> Any:
        """Make the device current in this thread, for calls to NVIDIA's libraries."""
        checked(cu.cuCtxPushCurrent(self.handles.context))
        return self

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()

    def load(self, program: Program) -> int:
        code = jit.cubin(program, self.capability)
        if code not in self._kernels:
            with self:
                module = checked(cu.cuModuleLoadData(code))
                name = jit.entry_name(program).encode()
                self._kernels[code] = int(checked(cu.cuModuleGetFunction(module, name)))
        return self._kernels[code]

    def error(self, reason: int) -> BaseException:
        status = reason >> t.CODE_SHIFT
        if reason & t.CUBLAS_FAILED:
            from nbgrad.backends.cuda import cublas

            return cublas.error(status)
        return DriverError(status)

    def allocate(self, nbytes: int) -> int:
        with self:
            status, address = cu.cuMemAllocFromPoolAsync(nbytes, self.pool, self.stream)
        if status == _STATUS.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError
        return int(checked((status, address)))

    def free(self, address: int) -> None:
        with self:
            checked(cu.cuMemFreeAsync(address, self.stream))

    def drain(self) -> None:
        if self.is_open:
            self._wait(self.stream)

    def trim(self) -> None:
        with self:
            checked(cu.cuStreamSynchronize(self.stream))
            checked(cu.cuMemPoolTrimTo(self.pool, 0))

    def memory_info(self) -> tuple[int, int]:
        with self:
            return tuple(checked(cu.cuMemGetInfo()))

    def owns(self, address: int, nbytes: int) -> bool:
        return all(
            _attribute_of(end, _POINTER.CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            and _attribute_of(end, _POINTER.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) == self.where.index
            for end in (address, address + nbytes - 1)
        )

    def copy_in(self, address: int, values: np.ndarray[Any, Any]) -> None:
        start = values.ctypes.data
        with self:
            checked(cu.cuMemcpyHtoDAsync(address, start, values.nbytes, self.stream))
            # The driver has staged pageable memory by now, but reads pinned memory later.
            if _attribute_of(start, _POINTER.CU_POINTER_ATTRIBUTE_MEMORY_TYPE):
                checked(cu.cuStreamSynchronize(self.stream))

    def copy_out(self, values: np.ndarray[Any, Any], address: int) -> None:
        with self:
            checked(cu.cuMemcpyDtoHAsync(values.ctypes.data, address, values.nbytes, self.stream))
            checked(cu.cuStreamSynchronize(self.stream))

    def synchronize(self) -> None:
        with self:
            checked(cu.cuCtxSynchronize())

    def follow(self, stream: int) -> None:
        with self:
            event = _Event(cu.CUstream(stream), cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            checked(cu.cuStreamWaitEvent(self.stream, event.handle, 0))

    def lead(self, stream: int) -> None:
        with self:
            event = _Event(self.stream, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            checked(cu.cuStreamWaitEvent(cu.CUstream(stream), event.handle, 0))

    def mark(self, timed: bool, blocking: bool) -> Mark:
        flags = cu.CUevent_flags
        with self:
            untimed = 0 if timed else flags.CU_EVENT_DISABLE_TIMING
            return _Event(self.stream, untimed | (flags.CU_EVENT_BLOCKING_SYNC if blocking else 0))


class _Event(Mark):
    handle = None

    def __init__(self, stream: Any, flags: int) -> None:
        self.handle = checked(cu.cuEventCreate(flags))
        checked(cu.cuEventRecord(self.handle, stream))

    def __del__(self, destroy: Callable[[Any], Any] = cu.cuEventDestroy) -> None:
        if self.handle is not None:
            destroy(self.handle)

    def is_reached(self) -> bool:
        outcome = cu.cuEventQuery(self.handle)
        return outcome[0] != _STATUS.CUDA_ERROR_NOT_READY and checked(outcome) == []

    def wait(self) -> None:
        checked(cu.cuEventSynchronize(self.handle))

    def milliseconds_to(self, later: Any) -> float:
        return checked(cu.cuEventElapsedTime(self.handle, later.handle))
