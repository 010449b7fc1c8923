"""NVIDIA GPUs. A ``device`` argument is an index, a name, a device, or None for the current one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbgrad.backends import resolve_device
from nbgrad.backends.cuda import current
from nbgrad.backends.cuda.discovery import available_gpus, gpu_at
from nbgrad.backends.cuda.memory import OutOfMemoryError
from nbgrad.core import dtypes
from nbgrad.ops.generator import gpu_generators
from nbgrad.ops.typed import TensorType

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor
    from nbgrad.backends.cuda.gpu import Gpu, Mark

__all__ = [
    "DoubleTensor",
    "Event",
    "FloatTensor",
    "LongTensor",
    "OutOfMemoryError",
    "current_device",
    "device",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_rng_state",
    "is_available",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory_allocated",
    "reset_peak_memory_stats",
    "set_device",
    "set_rng_state",
    "synchronize",
]

FloatTensor, DoubleTensor, LongTensor = (
    TensorType(dtype, "cuda") for dtype in (dtypes.float32, dtypes.float64, dtypes.int64)
)


def _gpu(device: Any) -> Gpu:
    where = resolve_device("cuda" if device is None else device)
    if where.type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {where}")
    return gpu_at(where)


def device_count() -> int:
    """The number of usable GPUs. To learn why there is none, ask for a tensor on ``cuda``."""
    try:
        return len(available_gpus())
    except RuntimeError:
        return 0


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    """The index of the GPU that ``"cuda"`` means in this thread."""
    return _gpu(None).where.index or 0


def set_device(device: Any) -> None:
    """Choose what ``"cuda"`` means in this thread. A negative index changes nothing."""
    if not (type(device) is int and device < 0):
        current.index = _gpu(device).where.index or 0


class device:
    """Make a GPU the current one, for a block."""

    def __init__(self, device: Any) -> None:
        self.chosen = -1 if device is None else device

    def __enter__(self) -> None:
        self.before = current.index
        set_device(self.chosen)

    def __exit__(self, *exception: object) -> None:
        current.index = self.before


def get_device_name(device: Any = None) -> str:
    return _gpu(device).name


def get_device_capability(device: Any = None) -> tuple[int, int]:
    return _gpu(device).capability


def synchronize(device: Any = None) -> None:
    """Wait for all work on a GPU. Reading a tensor's values waits by itself."""
    _gpu(device).synchronize()


class Event:
    """A point in the work of the GPU that is current when it is recorded."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._is_timed, self._blocks = enable_timing, blocking
        self._mark: Mark | None = None

    def record(self) -> None:
        self._mark = _gpu(None).mark(self._is_timed, self._blocks)

    def query(self) -> bool:
        """Whether the work before it is done."""
        return self._mark is None or self._mark.is_reached()

    def synchronize(self) -> None:
        if self._mark is not None:
            self._mark.wait()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to a later one."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'")
        if self._mark is None or end_event._mark is None:
            raise ValueError("Both events must be recorded before calculating elapsed time")
        if not (self.query() and end_event.query()):
            raise RuntimeError("Both events must be completed first: call synchronize()")
        return self._mark.milliseconds_to(end_event._mark)


def memory_allocated(device: Any = None) -> int:
    """The bytes that tensors hold, each rounded up to the size of its block."""
    return _gpu(device).heap.lent_bytes if is_available() else 0


def max_memory_allocated(device: Any = None) -> int:
    """The most that `memory_allocated` has been since `reset_peak_memory_stats`."""
    return _gpu(device).heap.peak_bytes if is_available() else 0


def reset_peak_memory_stats(device: Any = None) -> None:
    heap = _gpu(device).heap
    heap.peak_bytes = heap.lent_bytes


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The free and the total bytes of a GPU, over all processes."""
    return _gpu(device).memory_info()


def empty_cache() -> None:
    """Give the memory that waits for reuse back to the driver."""
    for gpu in available_gpus() if is_available() else ():
        if gpu.is_open:
            gpu.heap.empty()


def manual_seed(seed: int) -> None:
    """Seed the current GPU's generator. Like `manual_seed_all`, this needs no GPU."""
    gpu_generators[current.index].manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    gpu_generators.manual_seed(seed)


def get_rng_state(device: Any = "cuda") -> Tensor:
    return gpu_generators[_gpu(device).where.index or 0].get_state()


def set_rng_state(new_state: Tensor, device: Any = "cuda") -> None:
    gpu_generators[_gpu(device).where.index or 0].set_state(new_state)
