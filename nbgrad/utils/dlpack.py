"""DLPack's two functions, under the name where PyTorch also has them."""

from nbgrad.interop.dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
