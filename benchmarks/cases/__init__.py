"""The work that is timed, written once for any library with PyTorch's API.

A case takes the library's module, and optionally a ``device``, and returns the call to time. That
call returns a tensor or a sequence of tensors. Inputs come from a seeded NumPy generator, so every
library gets the same.
"""

from collections.abc import Callable

Call = Callable[[], object]
Case = Callable[..., Call]
