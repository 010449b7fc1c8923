"""Loading data, and trading time for memory in the backward pass."""

from nbgrad.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
