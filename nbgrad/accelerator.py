"""The GPU that programs should prefer, whatever its make. For nbgrad that can only be CUDA."""

from nbgrad.core.devices import device
from nbgrad.cuda import device_count, is_available, synchronize

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> device | None:
    """``cuda``, or None without a usable GPU. Availability is always checked."""
    return device("cuda") if is_available() else None
