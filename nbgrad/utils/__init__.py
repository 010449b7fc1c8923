"""Loading data, sharing it, and trading time for memory in the backward pass."""

from nbgrad.utils import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack"]
