"""`compile` and `explain`."""

from nbgrad.jit.compiled import compile
from nbgrad.jit.explanation import explain
from nbgrad.jit.tracer import CaptureError

__all__ = ["CaptureError", "compile", "explain"]
