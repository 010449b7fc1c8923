"""Back ends: what allocates memory and runs loops on each type of device."""

from nbgrad.backends import cudnn, mps
from nbgrad.backends.base import Backend, backend_of, register_backend, resolve_device
from nbgrad.backends.cpu import CpuBackend
from nbgrad.backends.cuda import CudaBackend
from nbgrad.backends.meta import MetaBackend

__all__ = [
    "Backend",
    "CpuBackend",
    "backend_of",
    "cudnn",
    "mps",
    "register_backend",
    "resolve_device",
]

register_backend("cpu", CpuBackend())
register_backend("cuda", CudaBackend())
register_backend("meta", MetaBackend())
