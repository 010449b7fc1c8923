"""An accelerator in host memory, for testing what crosses devices where there is no GPU."""

from nbgrad.backends import CpuBackend, register_backend
from nbgrad.core.devices import device
from nbgrad.core.layout import as_int


class MockBackend(CpuBackend):
    def __init__(self, count: int) -> None:
        self.count = count

    def locate(self, requested: device) -> device:
        index = requested.index or 0
        if index >= self.count:
            raise RuntimeError(f"invalid device {requested}: there are {self.count} of that type")
        return device(requested.type, index)


_registered: dict[str, int] = {}


def register_mock_device(name: str = "mock", count: int = 2) -> None:
    """Add ``count`` devices of a new type. Asking for the same again does nothing."""
    if as_int(count, "count") < 1:
        raise ValueError(f"count must be at least 1, but got {count}")
    if _registered.get(name) != count:
        register_backend(name, MockBackend(count))
        _registered[name] = count
