"""Users' own kernels, as operators."""

from nbgrad.ufuncs.general import guvectorize
from nbgrad.ufuncs.language.builder import KernelError
from nbgrad.ufuncs.scalar import vectorize

__all__ = ["KernelError", "guvectorize", "vectorize"]
